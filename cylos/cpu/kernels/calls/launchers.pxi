# A plan in the kernels' own terms.

from libc.math cimport floor

ctypedef int (*Driver)(Job* job) except -1 nogil

ctypedef struct Launch:
    Driver driver
    Job job
    int operands, arguments  # the arguments come before the results
    Role roles[MAX_OPERANDS]
    Layout layouts[MAX_OPERANDS]


cdef class Launcher:
    """Many threads may call it at once."""

    cdef Launch launch
    cdef list arrays  # each operand's, by name
    cdef tuple options
    cdef int option_slots[MAX_OPTIONS]
    cdef object bytecode, count_threads, account_for

    def __cinit__(self, plan, bytecode, count_threads, account_for):
        cdef Launch* launch = &self.launch
        name, results = plan.kernel.name, plan.results
        copy_plan(plan, &launch.job)
        if name in ENTRIES:
            launch.driver = <Driver><size_t>ENTRIES[name]
        else:
            launch.driver = run_elementwise
            sweeps = FORMULAS[name if bytecode is None else "interpreted"]
            launch.job.formula = <void*><size_t>sweeps[plan.is_double]
        if bytecode is not None:
            self.bytecode = bytecode
            launch.job.bytecode.instructions = <Instruction*>cnp.PyArray_DATA(bytecode.instructions)
            launch.job.bytecode.places = bytecode.places
        self.options, self.arrays = plan.kernel.options, []
        for i, option in enumerate(self.options):
            self.option_slots[i] = OPTION_NAMES.index(option) if name in ENTRIES else i
        self.count_threads, self.account_for = count_threads, account_for
        launch.operands, launch.arguments = len(plan.operands), len(plan.operands) - len(results)
        for i, role in enumerate(sorted(plan.operands, key=results.count)):
            launch.roles[i] = ROLE_NAMES.index(role)
            self.arrays.append(plan.operands[role].array)
            copy_layout(plan.operands[role], &launch.layouts[i])

    def __call__(self, dict addresses, options, bint check):
        """Run on memory that is laid out as planned. A NumPy array may stand for its address."""
        cdef char* data[MAX_OPERANDS]
        cdef int i
        for i in range(self.launch.operands):
            address = addresses[self.arrays[i]]
            if type(address) is int:
                data[i] = <char*><uintptr_t>address
            else:
                data[i] = cnp.PyArray_BYTES(<cnp.ndarray?>address)
        cdef Fault fault = self.run_on(&self.launch, data, options)
        return (fault.position, ROLE_NAMES[fault.role]) if check and is_fault(fault) else None

    cdef Fault run_on(self, const Launch* launch, char** data, options) except *:
        cdef Job job = launch.job
        cdef Operand* operand
        cdef index elements = elements_in(&job)
        cdef int i, argument
        for i in range(launch.operands):
            operand = &job.operands[launch.roles[i]]
            operand.data = data[i] + launch.layouts[i].offset
            operand.layout = <Layout*>launch.layouts + i
            if i >= launch.arguments:  # It is a result.
                for argument in range(launch.arguments):
                    operand.is_in_place |= data[i] == data[argument]
                is_large = elements >= STREAMED_BYTES // operand.layout.itemsize
                operand.is_streamed = is_large and not operand.is_in_place
                job.is_in_place |= operand.is_in_place
        for i in range(len(self.options)):
            job.options[self.option_slots[i]] = options[self.options[i]]
        if elements >= 2 * TASK_ELEMENTS:
            account = self.account_for(elements)
            job.threads = self.count_threads() if account.allows_threads() else 1
        with nogil:
            launch.driver(&job)
        if job.threads > 1:
            account.record(job.seconds_saved, job.seconds_stalled)
        return job.fault


cdef inline bint is_fault(Fault fault) noexcept:
    return fault.position != NO_FAULT.position


# From the batch size that something was planned for, to another.
ctypedef struct Resizing:
    index planned, wanted


cdef inline index resized(index size, index other, Resizing batch) noexcept:
    """`other` is the same size as planned for some other batch, which tells whether it grows."""
    return size if size == other else size // batch.planned * batch.wanted


cdef inline double resized_count(double count, double other, Resizing batch) noexcept:
    return count if count == other else floor(count / batch.planned) * batch.wanted


cdef void resize(Launch* launch, const Launch* other, Resizing batch) noexcept:
    cdef Job* job = &launch.job
    cdef int i, last
    job.groups = resized(job.groups, other.job.groups, batch)
    job.group_size = resized(job.group_size, other.job.group_size, batch)
    job.items_per_scale = resized(job.items_per_scale, other.job.items_per_scale, batch)
    job.scale = resized_count(job.scale, other.job.scale, batch)
    job.divisor = resized_count(job.divisor, other.job.divisor, batch)
    for i in range(launch.operands):
        last = launch.layouts[i].ndim - 1
        launch.layouts[i].shape[last] = resized(
            launch.layouts[i].shape[last], other.layouts[i].shape[last], batch
        )
