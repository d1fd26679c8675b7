"""The loops in a compiled module's functions, from objdump."""

import re
import subprocess
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_FUNCTION = re.compile(r"<__pyx_fuse_([01])__pyx_f_\w+?_kernels_[a-z0-9]+_(\w+)[.\w]*>:")
_SWEEP = re.compile(r"<__pyx_f_\w+?_formulas_[a-z0-9]+_(sweep_\w+)_(float|double)[.\w]*>:")
_INSTRUCTION = re.compile(r" *([0-9a-f]+):\t(.*)")
_JUMP = re.compile(r"j\w+ +([0-9a-f]+) ")


def _module_path(level, module="_kernels"):
    return Path(find_spec(f"cylos.{module}_{level}").origin)


def is_built_by_clang(level):
    return b"clang version" in _module_path(level).read_bytes()


@cache
def functions_of(level):
    """Return each fused function's addresses and instructions, by its name and C type."""
    command = ["objdump", "-d", "--no-show-raw-insn", _module_path(level)]
    command.append(_module_path(level, "_formulas"))
    functions, current = defaultdict(list), []
    for line in subprocess.check_output(command, text=True).splitlines():
        if found := _FUNCTION.search(line):
            current = functions[found[2], ["float", "double"][int(found[1])]]
        elif found := _SWEEP.search(line):
            current = functions[found.groups()]
        elif line.endswith(">:"):
            current = []
        elif found := _INSTRUCTION.match(line):
            current.append((int(found[1], 16), found[2]))
    return dict(functions)


def innermost_loops(function):
    """Yield the instructions that each backward branch repeats, if they have no other way out."""
    positions = {address: i for i, (address, _) in enumerate(function)}
    last_exit = -1
    for i, (_, text) in enumerate(function):
        jump = _JUMP.match(text)
        start = positions.get(int(jump[1], 16), i) if jump else i
        if last_exit < start < i and not text.startswith("jmp"):
            yield [text for _, text in function[start:i]]
        if start < i or text.startswith(("jmp", "ret")):
            last_exit = i
