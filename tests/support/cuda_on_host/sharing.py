"""One build for all kernels that differ only in their formula or constants. Each takes seconds."""

import re
from functools import cache

from cylos._core.declarations.formula import formulas
from cylos.gpu._source import formula_source

_CALL = re.compile(r"return formula_(\w+)\(options, x\);")
_PARTICULARS = re.compile(
    r"^    job\.\S+ = .*;\n|__launch_bounds__.*|(?<=#define CONSTANT_FIELDS).*", re.MULTILINE
)

keeps_constants = False


def shared_build(source):
    """Return a source that takes its formula from host_choice(), and this kernel's choice."""
    return (source, 0) if keeps_constants else _generalised(source)


@cache
def _generalised(source):
    source = _PARTICULARS.sub("", source)
    call = _CALL.search(source)
    names = [formula.name for formula in formulas()]
    if call is None or call[1] not in names:
        return source, 0
    cases = " ".join(
        f"case {i}: return formula_{name}(options, x);" for i, name in enumerate(names)
    )
    switch = f"""
__attribute__((noinline)) Terms chosen(Options options, Arguments x) {{
    switch (host_choice()) {{ {cases} }}
    __builtin_trap();
}}
"""
    choice, texts = names.index(call[1]), [formula_source(formula) for formula in formulas()]
    shared = _CALL.sub("return chosen(options, x);", source)
    assert texts[choice] in shared
    return shared.replace(texts[choice], "".join(texts) + switch), choice
