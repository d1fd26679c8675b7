"""The kernels' files are joined as text, so no compiler would object to a cycle among them."""

import re
from pathlib import Path

import pytest

import cylos
from cylos.cpu._source import generated_files
from cylos.gpu import _source
from tests.support.gpu_kernels import every_kernel

PACKAGE = Path(cylos.__file__).parent
# A file may use its own folder and those of lower rank. Any other folder holds a driver.
RANKS = {"math": 0, "core": 1, "rows": 2, "softmax": 3, "ops": 5, "calls": 6}
DRIVER = 4
# The exception is ops/, where a file may use another only if both are parts of one operator.
PARTS_OF_ONE_OPERATOR = {
    ("cross_entropy_product.cuh", "cross_entropy.cuh"),
    ("dice_gradient.cuh", "dice_slopes.cuh"),
    ("dice_sigmoid.cuh", "dice_slopes.cuh"),
    ("half_distillation.cuh", "distillation.cuh"),
    ("token_statistics.cuh", "token_lists.cuh"),
}

IGNORED = {".pxi": r'""".*?"""|(#|from \S+ cimport)[^\n]*', ".cuh": r"//[^\n]*"}
DEFINITIONS = {
    ".pxi": [
        r"^c(?:type)?def (?!extern|enum:)[^(\n=]*?\(?\*?(\w+)(?:\)?\(|:| =|$)",
        r"^    (?!return|if|elif|while|cdef)(?:const )?\w+\*? (\w+)(?:\(|(?<=[A-Z])$)",  # external
        r"(?:(?<=^    )|(?<=[A-Z], ))([A-Z][A-Z_\d]+)(?= =|(?:, [A-Z_]+)* *$)",  # members of enums
    ],
    ".cuh": [
        r"^(?:template <[^\n]*?>\s)?(?:INLINE [^(\n]*?(\w+)\(|(?:struct|using|enum) (\w+))",
        r"^(?:#define|constexpr \w+|typedef [\w ]+) (\w+)",
        r"(?<=[{,])\s+([A-Z][A-Z_\d]+)(?= = |(?:,\s+[A-Z_\d]+)*,?\s+\};)",  # members of enums
    ],
}


def units():
    """Yield the files of each module, and of each GPU kernel, in the order that joins them."""
    operators = generated_files()["operators.pxi"]
    for module in PACKAGE / "_kernels.pyx", PACKAGE / "_formulas.pyx":
        source = module.read_text().replace('include "operators.pxi"', operators)
        yield [PACKAGE / name for name in re.findall(r'include "(cpu/.*)"', source)]
    for names in sorted({kernel.files for kernel in every_kernel()}):
        yield [_source.FOLDER / f"{name}.cuh" for name in (*_source._CORE, *names)]


def code_of(file):
    return re.sub(IGNORED[file.suffix], "", file.read_text(), flags=re.DOTALL)


def defined_in(file):
    found = [m for p in DEFINITIONS[file.suffix] for m in re.finditer(p, code_of(file), re.M)]
    return {match[match.lastindex] for match in found}


def used_in(file):
    """A lone word in lower case is taken for a variable, unless it is called."""
    return set(re.findall(r"(?<![.\w])(?:\w*[A-Z_]\w*|\w+(?=(?:[<\[]\w+[>\]])?\())", code_of(file)))


def may_use(file, other):
    folders = file.parent.name, other.parent.name
    if folders == ("ops", "ops"):
        return file == other or (file.name, other.name) in PARTS_OF_ONE_OPERATOR
    rank, other_rank = (RANKS.get(folder, DRIVER) for folder in folders)
    return folders[0] == folders[1] or other_rank < rank


@pytest.mark.parametrize("files", list(units()), ids=lambda files: files[-1].name)
def test_a_file_uses_only_earlier_files_of_its_own_folder_or_a_lower_layer(files):
    definitions = {file: defined_in(file) for file in files}
    assert all(definitions.values())
    misuses = []
    for position, file in enumerate(files):
        allowed = [other for other in files[: position + 1] if may_use(file, other)]
        foreign = used_in(file).difference(*(definitions[other] for other in allowed))
        misuses += [(file.name, name) for name in foreign & set().union(*definitions.values())]
    assert not misuses


def test_every_cpu_operator_is_checked():
    checked = {file for files in units() for file in files}
    assert set((PACKAGE / "cpu/kernels/ops").glob("*.pxi")) <= checked
