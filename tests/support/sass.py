"""What a GPU kernel's hot loops cost, read from its disassembly.

A hot loop is an innermost one among those that load 128 bits at a time. Of the ways round it, we
take the shortest that does the most arithmetic and wide accesses, so every optional step counts.
Ways that touch memory by smaller accesses, or call a subroutine, are for other layouts and rare
values, and are left out.
"""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import files
from typing import NamedTuple

WIDE_LOAD = r"(LDG|LDS|LDGSTS)\b.*\.128"
WIDE_ACCESS = r".*\.128|STG.*\.64"  # The second stores a pack of floats as halves.
WORK = rf"F(ADD|MUL|FMA|MNMX)|MUFU|{WIDE_ACCESS}"
ACCESS = r"(LDG?|STG?|LDS|STS|ATOMG?|REDG?)\b"
FLOAT64 = r"D(ADD|SETP|MUL|FMA)|[FI]2[FI].*F64|MUFU.*64"


class MachineCode(NamedTuple):
    text: str

    @property
    def registers(self):
        return int(re.search(r"EIATTR_REGCOUNT.*?\.word\s+(0x\w+)", self.text, re.DOTALL)[1], 16)

    @property
    def local_accesses(self):
        """For spills, or for an array that is indexed at run time."""
        return len(re.findall(r"\b(LDL|STL)\b", self.text))


def disassemble(cubin):
    [program] = (file for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin + b"\0")  # CuPy drops the last byte
        file.flush()
        return MachineCode(subprocess.check_output([program.locate(), file.name], text=True))


class Instruction(NamedTuple):
    opcode: str
    is_certain: bool
    successors: tuple[int, ...]

    @property
    def is_off_the_way(self):
        is_narrow = re.match(ACCESS, self.opcode) and not re.match(WIDE_ACCESS, self.opcode)
        return self.is_certain and bool(is_narrow or self.opcode.startswith(("CALL", "BRX")))


class Loop(NamedTuple):
    opcodes: Counter

    def count(self, pattern=""):
        return sum(n for opcode, n in self.opcodes.items() if re.match(pattern, opcode))


def parse(text):
    lines, labels = [], {}
    for line in text.splitlines():
        if label := re.fullmatch(r"(\S+):", line.strip()):
            labels[label[1]] = len(lines)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(@\S+ )?([A-Z]\S*?)( .*)?;", line):
            lines.append((not found[1], found[2], found[3] or ""))

    def successors(i, is_certain, opcode, operands):
        jumps = opcode.startswith(("BRA", "BRX"))
        targets = [labels[name] for name in re.findall(r"\.L_x_\d+", operands)] if jumps else []
        has_condition = opcode.startswith("BRA") and "," in operands
        leaves = is_certain and not has_condition and (jumps or opcode.startswith(("EXIT", "RET")))
        return (*targets, *[i + 1] * (not leaves and i + 1 < len(lines)))

    return [Instruction(line[1], line[0], successors(i, *line)) for i, line in enumerate(lines)]


class Way(NamedTuple):
    """Better ways sort later."""

    work: int = 0
    shortness: int = 0
    steps: tuple[int, ...] = ()


def hot_loops(text):
    code = parse(text)
    order, back_edges = _search(code)
    is_work = [bool(re.match(WORK, instruction.opcode)) for instruction in code]
    order = [i for i in order if not code[i].is_off_the_way]
    loops = {}
    for latch, header in back_edges:
        ways = {}  # to the latch. Postorder meets an instruction after all that follow it.
        for i in order:
            onward = [ways[j] for j in code[i].successors if j in ways and (i, j) not in back_edges]
            if onward or i == latch:
                best = max(onward, default=Way())
                ways[i] = Way(best.work + is_work[i], best.shortness - 1, (i, *best.steps))
            if i == header:
                break
        way = ways.get(header, Way())
        opcodes = [code[i].opcode for i in way.steps]
        # A copy to shared memory of another alignment stores single elements, under predicates.
        is_shifting = any(re.match(r"STS(?!.*\.128)", opcode) for opcode in opcodes)
        if any(re.match(WIDE_LOAD, opcode) for opcode in opcodes) and not is_shifting:
            loops[header] = max(way, loops.get(header, way))
    innermost = [way.steps for way in loops.values() if not loops.keys() & way.steps[1:]]
    return [Loop(Counter(code[i].opcode for i in steps)) for steps in sorted(innermost)]


def _search(code):
    """Return the instructions in the postorder of a depth-first search, and its back edges."""
    order, back_edges, is_open = [], set(), {0: True}
    stack = [(0, iter(code[0].successors))]
    while stack:
        i, successors = stack[-1]
        j = next(successors, None)
        if j is None:
            is_open[i] = False
            order.append(stack.pop()[0])
        elif j not in is_open:
            is_open[j] = True
            stack.append((j, iter(code[j].successors)))
        elif is_open[j]:
            back_edges.add((i, j))
    return order, back_edges
