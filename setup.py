"""Build the extension modules: the runtime probe, and the others once for each SIMD level.

CYLOS_MODULES="_formulas_avx2 _kernels_avx2" builds only those.
"""

import copy
import os
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512"]
LEVELS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    LEVELS |= {"avx2": AVX2, "avx512": AVX512}

# Never -ffast-math: the kernels rely on NaN, infinity and the order of their additions.
FLAGS = ["-O3", "-g0", "-fno-trapping-math", "-fno-math-errno", "-fno-wrapv", "-ffp-contract=fast"]
# A formula that is not inlined is not vectorised.
MACROS = [
    ("CYTHON_INLINE", "inline __attribute__((always_inline))"),
    ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
]
# Used where the compiler has them.
OPTIONAL_FLAGS = [
    "-fno-tree-loop-distribute-patterns",  # keep short copies as vector moves, not calls
    "-fno-thread-jumps",  # which would compute a formula once for each side of a choice
    "-fschedule-insns",  # interleave a line's vectors, as far as
    "-fsched-pressure",  # there are registers for it
    "-Wno-unused-function",  # Cython writes every specialisation of a fused function
]
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
GENERATED = "build/generated"


def extension(name: str, source: str, flags: list[str]) -> Extension:
    return Extension(
        f"cylos.{name}",
        [source],
        include_dirs=["cylos/cpu/kernels/platform", np.get_include()],
        depends=[str(part) for part in sorted(Path("cylos/cpu/kernels").rglob("*.*"))],
        define_macros=MACROS,
        extra_compile_args=FLAGS + flags,
    )


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(self.extensions)

    def accepts(self, flag: str, program: str = "int main(void) { return 0; }") -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile(
                    [str(source)], output_dir=folder, extra_postargs=[flag, "-Werror"]
                )
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=[flag])
            except (CompileError, LinkError):
                return False
        return True

    def build_extensions(self) -> None:
        flags = [flag for flag in OPTIONAL_FLAGS if self.accepts(flag)]
        program = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }"
        openmp = ["-fopenmp"] if self.accepts("-fopenmp", program) else []
        if not openmp:
            warnings.warn("this compiler has no OpenMP: cylos will use one thread", stacklevel=1)
        for module in self.extensions:
            module.extra_compile_args += flags + openmp
            module.extra_link_args += openmp
        subprocess.run([sys.executable, "tools/generate_cython.py", GENERATED], check=True)
        super().build_extensions()

    def build_extension(self, module: Extension) -> None:
        """Run Cython here, so that the levels are translated at once, and each to its own file."""
        translated = copy.copy(module)
        translated.sources = [str(Path(self.build_temp, f"{module.name}.c"))]
        self.mkpath(self.build_temp)
        options = [f"--directive={name}={value}" for name, value in DIRECTIVES.items()]
        options += ["--include-dir", GENERATED]
        options += ["--module-name", module.name, "--output-file", *translated.sources]
        subprocess.run([sys.executable, "-m", "cython", *options, *module.sources], check=True)
        super().build_extension(translated)


if __name__ == "__main__":
    modules = [
        extension(f"{name}_{level}", f"cylos/{name}.pyx", flags)
        for name in ("_kernels", "_formulas")
        for level, flags in LEVELS.items()
    ]
    modules.append(extension("_runtime", "cylos/_runtime.pyx", []))
    if chosen := os.environ.get("CYLOS_MODULES", "").split():
        modules = [module for module in modules if module.name.removeprefix("cylos.") in chosen]
    setup(ext_modules=modules, cmdclass={"build_ext": BuildExtensions})
