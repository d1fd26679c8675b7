"""How much memory a call takes."""

import tracemalloc


def extra_bytes(function, *args, **keywords):
    """Return the most that it held at once, beyond its results."""
    tracemalloc.start()  # it sees the kernels' scratch memory too
    results = function(*args, **keywords)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - sum(r.nbytes for r in (results if isinstance(results, tuple) else [results]))
