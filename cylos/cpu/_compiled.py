"""The compiled runtime probe, or a clear error in a source tree that has not been built."""

import os

try:
    import cylos._runtime as runtime
except ModuleNotFoundError:
    raise ImportError(
        f"cylos in {os.path.dirname(__file__)} is not compiled for this Python: "
        "run from outside its source tree, or build it in place with `pip install -e .`"
    ) from None

__all__ = ["runtime"]
