"""A stand-in for CuPy that runs unmodified CUDA source on the CPU, and checks it as it runs.

`fake_cupy` has the few parts of CuPy that cylos uses. `runner` compiles a kernel with g++,
whose sanitizer instrumentation reports every memory access to `checker.h`. `scheduler.cpp`
runs a block's threads as fibers. Races, accesses out of bounds or out of alignment, reads of
unset shared memory, divergent barriers and wrong argument types all become exceptions.

It cannot see the GPU's own rounding of exp and log, its flushing of subnormals, real memory
ordering, streams or speed. Shared memory must be dynamic.
"""
