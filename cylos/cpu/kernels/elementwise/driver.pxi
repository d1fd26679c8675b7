# The driver of the elementwise losses, which cuts a task into blocks.


cdef void run_blocks(const Job* job, Task* task, real* scratch) noexcept nogil:
    cdef index start = task.start, count
    while start < task.stop:
        count = next_block_size(job, ARGUMENT_0, start, task.stop)
        run_block(job, task, start, count, scratch, False)
        start += count


cdef void elementwise_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_blocks(job, task, <double*>task.scratch)
    else:
        run_blocks(job, task, <float*>task.scratch)


cdef int run_elementwise(Job* job) except -1 nogil:
    cdef Schedule schedule = schedule_items(job, elementwise_task, TASK_ELEMENTS)
    if has_transposed_second(job):
        return run_transposed(job)
    return run_schedule(job, schedule, BUFFERS * BUFFER * real_size(job))
