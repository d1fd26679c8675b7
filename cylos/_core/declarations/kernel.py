"""What a kernel reads and writes, and how each backend runs it.

A *role* is the name by which compiled code knows an operand: INPUT or INPUT_GRAD there is "input"
or "input_grad" here. Options and dimensions become constants in the same way, such as MARGIN and
DIM_FRAMES. A kernel computes only those results that it is given an operand for.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

# With these, a job fits the 4 KiB that the arguments of a CUDA kernel may take.
MAX_OPERANDS, MAX_OPTIONS, MAX_DIMS = 18, 8, 3

# Any kernel may have these. They come first, so that all kernels agree on their positions.
COMMON_ROLES = ("value", "denominator", "grad_output", "sample_weight")

KERNELS: dict[str, "Kernel"] = {}


class Kernel:
    """Each backend builds its code for a kernel from this alone.

    Parameters
    ----------
    cpu : str
        "file.function", for the entry point in a file of `cpu/kernels/ops/`.
    gpu : callable
        Turns a plan into launches. `gpu/_drivers.py` has the usual ways.
    reads, writes : iterable of str
        The roles of its arguments, and of its results besides "value".
    group_sums : iterable of str
        The roles of results that are sums over a group's items, as "value" is.
    options : iterable of str
        Its numbers. Code that several kernels share reads 0 for one that is not declared.
    dims : iterable of str
        Its named dimensions besides the classes. As with a gufunc's core dimensions, each item
        takes them in whole. The kernel is given their lengths, and each operand's stride along the
        one that it has, if any.
    aliases : mapping
        The roles of arrays that it knows by other names than their operator does.
    """

    is_built_in = True

    def __init__(
        self,
        name: str,
        *,
        cpu: str,
        gpu: Callable[..., Any] | None,
        reads: Iterable[str],
        writes: Iterable[str] = (),
        group_sums: Iterable[str] = (),
        options: Iterable[str] = (),
        dims: Iterable[str] = (),
        aliases: Mapping[str, str] = {},
    ) -> None:
        self.name, self.cpu, self.gpu, self._aliases = name, cpu, gpu, aliases
        self.options, self.dims, self.group_sums = tuple(options), tuple(dims), tuple(group_sums)
        self.results = ("value", *writes, *self.group_sums)
        self.roles = tuple(dict.fromkeys([*COMMON_ROLES, *reads, *self.results]))
        for kind, names, most in [
            ("operands", self.roles, MAX_OPERANDS),
            ("options", self.options, MAX_OPTIONS),
            ("dimensions", self.dims, MAX_DIMS),
        ]:
            if len(names) > most:
                raise ValueError(f"{name} has {len(names)} {kind}, expected {most} at most")
        if self.is_built_in and KERNELS.setdefault(name, self) is not self:
            raise ValueError(f"there is already a kernel named {name}")

    def role_of(self, name: str) -> str:
        return self._aliases.get(name, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _kernel_named, (self.name,)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _kernel_named(name: str) -> Kernel:
    return KERNELS[name]


def names_in(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Return each name once, in order, as several kernels' roles or options are numbered."""
    return tuple(dict.fromkeys(name for names in lists for name in names))


def grad_of(name: str) -> str:
    """Return the name of an argument's gradient."""
    return f"{name}_grad"
