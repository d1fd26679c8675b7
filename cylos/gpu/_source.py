"""The CUDA source of each kernel."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).with_name("kernels")
OPTIONS = ("--std=c++17",)
ENTRY = "cylos_kernel"
MOST_THREADS = 512


class Kernel(NamedTuple):
    files: tuple[str, ...]
    call: str  # a statement that uses `job`
    # Its most threads to a block, and how many such blocks its registers must leave room for.
    bounds: tuple[int, int] = (MOST_THREADS, 1)

    @property
    def source(self) -> str:
        # Files are joined, since CuPy's cache would not notice a change in one that is included.
        bounds = f"__launch_bounds__{self.bounds}"
        head = f'extern "C" __global__ void {bounds} {ENTRY}(const __grid_constant__ Job job)'
        files = map(_text_of, ("job", "operands", "teams", *self.files))
        return "".join([*files, f'#line 1 "entry"\n{head} {{ {self.call}; }}\n'])


@cache
def _text_of(name: str) -> str:
    return f'#line 1 "{name}.cuh"\n{(KERNELS / f"{name}.cuh").read_text()}'
