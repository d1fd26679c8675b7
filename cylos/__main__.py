"""`python -m cylos` describes the installation, for bug reports and benchmarks."""

import os

import numpy as np

import cylos
from cylos import _cpu, _runtime


def _openmp() -> str:
    runtime = _runtime.openmp()
    if runtime is None:
        return "none (built without OpenMP, so calls use one thread)"
    version, library = runtime
    return f"{os.fsdecode(library)} (version {version})"


def main() -> None:
    facts = {
        "cylos": cylos.__version__,
        "NumPy": np.__version__,
        "SIMD": f"{_cpu.SIMD_LEVEL} (available: {', '.join(_cpu.SIMD_LEVELS)})",
        "OpenMP": _openmp(),
        "threads": cylos.get_num_threads(),
        "GPU": "none (this version runs on the CPU only)",
    }
    for name, fact in facts.items():
        print(f"{name + ':':9}{fact}")


if __name__ == "__main__":
    main()
