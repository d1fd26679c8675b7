"""Functions compiled from their source, as `dataclasses` makes its methods.

`torch.fx` and `torch.compile` read parameters from a function's code, and not from its signature.
"""

import linecache
from collections.abc import Iterable
from types import FunctionType
from typing import Any, Unpack

from torch import Tensor

from cylos.torch._arguments import Common


def compile_function(
    namespace: dict[str, Any], qualified_name: str, parameters: Iterable[str], result: str
) -> FunctionType:
    """Return a function of `parameters` and `**common`, whose globals are `namespace`."""
    name, file = qualified_name.rpartition(".")[2], f"<cylos.torch.{qualified_name}>"
    source = f"def {name}({', '.join(parameters)}, **common):\n    return {result}\n"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # for tracebacks
    defined: dict[str, FunctionType] = {}
    exec(compile(source, file, "exec"), namespace, defined)
    function = defined[name]
    function.__qualname__ = qualified_name
    function.__annotations__ = {"common": Unpack[Common], "return": Tensor}
    return function
