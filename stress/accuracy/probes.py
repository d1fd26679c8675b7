"""Compile this package's Cython as setup.py compiles the kernels."""

import runpy
import tempfile
from contextlib import chdir
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from setuptools import Distribution

ROOT = Path(__file__).parents[2]


@cache
def compiled(name: str, level: str) -> ModuleType:
    with chdir(ROOT), tempfile.TemporaryDirectory() as folder:
        setup = runpy.run_path("setup.py")
        source, flags = f"stress/accuracy/{name}.pyx", setup["LEVELS"][level]
        extension = setup["extension"](f"_{name}_{level}", source, flags)
        build = setup["BuildExtensions"](Distribution({"ext_modules": [extension]}))
        build.build_lib = build.build_temp = folder
        build.ensure_finalized()
        build.run()
        spec = spec_from_file_location(extension.name, build.get_ext_fullpath(extension.name))
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
