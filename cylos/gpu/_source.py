"""The CUDA source of each kernel: constants from its declaration, files, and an entry point."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cylos._core.arrays import dtypes
from cylos._core.declarations.formula import ARGUMENT_ROLES, INLINED, Formula, hand_written_kernels
from cylos._core.declarations.kernel import (
    COMMON_ROLES,
    KERNELS,
    MAX_DIMS,
    MAX_OPERANDS,
    MAX_OPTIONS,
    Kernel,
    names_in,
)
from cylos._core.tracing.printing import CUDA, Language, statements
from cylos._core.tracing.program import Program

FOLDER = Path(__file__).with_name("kernels")
ENTRY = "cylos_kernel"
MOST_THREADS, MOST_CLUSTER = 512, 8  # of a block, and blocks of a cluster
MAX_AXES = 150  # of all operands, which keeps a job within the 4 KiB that arguments may take
REDUCTION_BYTES = 4224  # of shared memory
TALLY_REALS = 14  # that are saved of a section of a split row, and twice that of the row
LISTED_REALS = 8  # that are saved of each of a row's several ids
# A job holds its kernel's operands and options, and one more place for each that stays empty.
ROLES, OPTIONS = MAX_OPERANDS + 1, MAX_OPTIONS + 1

_CORE = (
    *("math/types", "math/polynomials", "math/functions", "math/sums"),
    *("core/job", "core/operands", "core/runs", "core/scales", "core/all_reduce"),
    *("core/tiles", "core/grid"),
)
_HEADERS = "cuda_bf16", "cuda_fp16", "cuda_pipeline_primitives"
_APPROXIMATED = (
    *("over_moderate", "exp_nonpositive", "sinh_squared"),
    *("log_any", "log_to_one", "log1p_finite", "log1p_to_one"),
)
_ROUGH = CUDA._replace(
    renamed={"/": "rough_quotient"} | {name: f"rough_{name}" for name in _APPROXIMATED}
)


class CudaKernel(NamedTuple):
    declared: Kernel | None  # None if it needs only the roles that all kernels have
    files: tuple[str, ...]
    call: str  # a statement that uses `job`
    element: str  # the C++ type that it is compiled for. Other dtypes are converted as read.
    # Its most threads to a block, and how many such blocks its registers must leave room for.
    bounds: tuple[int, int] = (MOST_THREADS, 1)
    cluster: int = 1  # blocks. CuPy launches clusters only of a size that the source gives.
    constants: tuple[tuple[str, str], ...] = ()  # the job's fields that it is specialised on
    inlined: tuple[str, ...] = ()  # functions in Python that its files call

    @property
    def formula(self) -> Formula[...] | None:
        return self.declared if isinstance(self.declared, Formula) else None

    def specialised(self, constants: Mapping[str, str]) -> "CudaKernel":
        """A kernel with no files of its own has no loops that constants would shorten."""
        return self._replace(constants=(*constants.items(),)) if self.files else self

    @property
    def options(self) -> tuple[str, ...]:
        """The compiler's. A user's formula is computed as written, with each product rounded."""
        is_custom = self.formula is not None and not self.formula.is_built_in
        return "--std=c++17", *["--fmad=false"] * is_custom

    @property
    def source(self) -> str:
        # An unspecialised kernel needs more registers.
        bounds = f"__launch_bounds__{self.bounds if self.constants else (self.bounds[0], 1)}"
        bounds += f" __cluster_dims__({self.cluster})" * (self.cluster > 1)
        own = {field: value for field, value in self.constants if field.isidentifier()}
        members = (f"static constexpr decltype(Fields::{f}) {f} = {v};" for f, v in own.items())
        entry = [
            f'extern "C" __global__ void {bounds}',
            f"{ENTRY}(const __grid_constant__ Argument given) {{",
            "    Job job = {given.job, given.axes};",
            *(f"    job.{field} = {value};" for field, value in self.constants if field not in own),
            f"    {self.call};",
            "}\n",
        ]
        # Files are joined, since CuPy's cache would not notice a change in one that is included.
        parts = [f"#include <{header}.h>\n" for header in _HEADERS]
        parts += [f"typedef {self.element} Element;\n#define IS_CLUSTERED {self.cluster > 1:d}\n"]
        parts += [f"#define CONSTANT_FIELDS {' '.join(members)}\n"]
        parts += [_enums(self.declared), *map(_text_of, _CORE), *map(inlined_source, self.inlined)]
        parts += [*map(_text_of, self.files), '#line 1 "entry"\n']
        parts += [formula_source(self.formula)] if self.formula else []
        return "".join(parts) + "\n".join(entry)


def formula_source(formula: Formula[...]) -> str:
    head = f"INLINE Terms formula_{formula.name}(Options options, Arguments arguments)"
    return _function(head, formula.trace(), _ROUGH if formula.is_rough_on_halves else CUDA)


def inlined_source(name: str) -> str:
    program = INLINED[name]
    count = sum(step.operation == "argument" for step in program.steps)
    head = f"INLINE Strip<real, {len(program.outputs)}> {name}(Strip<real, {count}> arguments)"
    return _function(head, program)


def _function(head: str, program: Program, language: Language = CUDA) -> str:
    lines, outputs = statements(program, language)
    body = "\n    ".join([*lines, f"return {{{', '.join(outputs)}}};"])
    return f"{head} {{\n    {body}\n}}\n"


def _enums(kernel: Kernel | None) -> str:
    """Number the kernel's own roles, options and dimensions.

    It may share files with kernels that have others. Those get a place that stays empty.
    """
    own_roles = kernel.roles if kernel else COMMON_ROLES
    roles = dict.fromkeys(names_in(k.roles for k in KERNELS.values()), ROLES - 1)
    roles |= {role: i for i, role in enumerate(own_roles)}
    options = dict.fromkeys(names_in(k.options for k in hand_written_kernels()), OPTIONS - 1)
    if kernel and not isinstance(kernel, Formula):  # A formula's code has its options' positions.
        options |= {option: i for i, option in enumerate(kernel.options)}
    dims = {f"dim_{name}": i for i, name in enumerate(kernel.dims if kernel else ())}
    sizes = {"roles": ROLES, "options": OPTIONS, "own_roles": len(own_roles)}
    sizes |= {
        "max_dims": MAX_DIMS,
        "arguments": len({*own_roles} & {*ARGUMENT_ROLES}),
        "max_axes": MAX_AXES,
        "most_threads": MOST_THREADS,
        "most_cluster": MOST_CLUSTER,
        "tally_reals": TALLY_REALS,
        "listed_reals": LISTED_REALS,
        "reduction_bytes": REDUCTION_BYTES,
    }
    enums = {
        "Role": roles,
        "Option": options,
        "Dim": dims,
        "Dtype": {name: i for i, name in enumerate([*dtypes.NAMES, "dtypes"])},
        "Size": sizes,
    }
    return "".join(
        f"enum {kind} {{ {', '.join(f'{name.upper()} = {n}' for name, n in members.items())} }};\n"
        for kind, members in enums.items()
    )


@cache
def _text_of(name: str) -> str:
    return f'#line 1 "{name}.cuh"\n{(FOLDER / f"{name}.cuh").read_text()}'
