# Running a job's tasks on threads, each with scratch memory of its own.

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.time cimport perf_counter
from cython.parallel cimport prange
from libc.math cimport INFINITY
from libc.stdint cimport uintptr_t

cdef extern from "platform.h" nogil:
    index fetch_add(index* counter, index amount)
    index load_counter(const index* counter)

cdef extern from "system.h" nogil:
    double thread_seconds()

cdef enum:
    # Processors fetch cache lines in pairs, so what different threads write is kept this far apart.
    SHARING_DISTANCE = 2 * CACHE_LINE

# Looking for signals takes the GIL, for which a busy Python thread makes us wait 5 ms.
cdef double SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


cdef inline void* allocate(size_t size) except NULL nogil:
    cdef void* memory = PyMem_RawMalloc(size)
    if memory == NULL:
        with gil:
            raise MemoryError(f"could not allocate {size} bytes of working memory")
    return memory


cdef inline size_t whole_cache_lines(size_t size) noexcept nogil:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


cdef inline size_t kept_apart(size_t size) noexcept nogil:
    return ceil_div(size, SHARING_DISTANCE) * SHARING_DISTANCE


cdef inline int threads_for(const Job* job, const Schedule* schedule) noexcept nogil:
    return max(1, min(job.threads, schedule.tasks))


cdef inline size_t worker_size(size_t scratch_size) noexcept nogil:
    """A thread's part of a workspace: a Worker, and then its scratch."""
    return SHARING_DISTANCE + kept_apart(scratch_size)


cdef size_t workspace_size(const Job* job, Schedule schedule, size_t scratch_size) noexcept nogil:
    cdef size_t sums_size = schedule.tasks * sizeof(double) if schedule.pieces > 1 else 0
    return SHARING_DISTANCE + threads_for(job, &schedule) * worker_size(scratch_size) + sums_size


cdef void take_tasks(
    const Job* job, const Schedule* schedule, char* workers, size_t pitch, int threads, int thread
) noexcept nogil:
    """Run the thread's own share, then what is left of the others', until the job's deadline.

    With fixed shares, a loop's arrays stay in the same caches from one call to the next.
    """
    cdef Worker* owner
    cdef index number
    cdef int i
    for i in range(threads):
        owner = <Worker*>(workers + (thread + i) % threads * pitch)
        # Every thread looks at every share. Cores can all read a counter at once, but would have to
        # take turns to add to it.
        while load_counter(&owner.next) < owner.stop:
            number = fetch_add(&owner.next, 1)
            if number < owner.stop:
                run_task(job, schedule, number, <Worker*>(workers + thread * pitch))
                if perf_counter() > job.deadline:
                    return


cdef void run_wave(Job* job, const Schedule* schedule, char* workers, size_t pitch) noexcept nogil:
    """Let all threads take tasks, and account for the time that this saves."""
    cdef int threads = threads_for(job, schedule), thread
    if threads == 1:
        take_tasks(job, schedule, workers, pitch, 1, 0)
        return
    cdef double start = perf_counter(), work = 0, own_start
    # The team has all of the job's threads, even if some get no task. libgomp ends those that a
    # team leaves out, and would have to start them again for the next call, or for PyTorch's.
    for thread in prange(threads, num_threads=job.threads, schedule="static"):
        own_start = thread_seconds()
        take_tasks(job, schedule, workers, pitch, threads, thread)
        work += thread_seconds() - own_start
    cdef double elapsed = perf_counter() - start
    job.seconds_saved += work - elapsed
    job.seconds_stalled += elapsed - work / threads


cdef int run_waves(Job* job, const Schedule* schedule, char* workers, size_t pitch) except -1 nogil:
    """Signal handlers run between two waves, where they are free to raise or to call cylos.

    A wave ends by the clock, since one element may cost a thousand times as much as another.
    """
    cdef const Worker* worker
    cdef int thread
    if job.is_in_place:  # stopping would leave its input half written
        job.deadline = INFINITY
    elif job.deadline == 0:
        job.deadline = perf_counter() + SECONDS_BETWEEN_SIGNAL_CHECKS
    for thread in range(threads_for(job, schedule)):
        worker = <const Worker*>(workers + thread * pitch)
        while worker.next < worker.stop:
            run_wave(job, schedule, workers, pitch)
            if perf_counter() > job.deadline:
                with gil:
                    PyErr_CheckSignals()
                job.deadline = perf_counter() + SECONDS_BETWEEN_SIGNAL_CHECKS
    return 0


cdef int run_in(void* workspace, Job* job, Schedule schedule, size_t scratch_size) except -1 nogil:
    """Run every task, and gather what the threads found."""
    cdef int threads = threads_for(job, &schedule), thread
    cdef index group
    cdef size_t pitch = worker_size(scratch_size)
    cdef char* workers = <char*>kept_apart(<uintptr_t>workspace)
    schedule.piece_sums = <double*>(workers + threads * pitch)
    for thread in range(threads):
        (<Worker*>(workers + thread * pitch))[0] = Worker(
            workers + thread * pitch + SHARING_DISTANCE,
            NO_FAULT,
            schedule.tasks * thread // threads,
            schedule.tasks * (thread + 1) // threads,
        )

    if schedule.tasks == 1:  # a small call would feel the cost of reading the clock
        run_task(job, &schedule, 0, <Worker*>workers)
    else:
        run_waves(job, &schedule, workers, pitch)

    for thread in range(threads):
        job.fault = earlier(job.fault, (<Worker*>(workers + thread * pitch)).fault)
    if has(job, VALUE) and schedule.pieces > 1:
        add_pieces(job, &schedule)
    elif has(job, VALUE) and job.group_size == 0:
        for group in range(job.groups):
            write_value(job, group, 0)
    return 0


cdef int run_schedule(Job* job, Schedule schedule, size_t scratch_size) except -1 nogil:
    cdef void* workspace = allocate(workspace_size(job, schedule, scratch_size))
    try:
        return run_in(workspace, job, schedule, scratch_size)
    finally:
        PyMem_RawFree(workspace)
