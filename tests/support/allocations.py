"""How much memory a call takes."""

import tracemalloc

from tests.support.operators import flat


def extra_bytes(function, *args, **keywords):
    """Return the most that it held at once, beyond its results."""
    tracemalloc.start()  # it sees the kernels' scratch memory too
    results = function(*args, **keywords)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - sum(r.nbytes for r in flat(results))
