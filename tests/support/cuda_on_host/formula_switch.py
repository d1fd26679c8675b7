"""One build for all kernels that differ only in the formula that their entry names.

Each build takes seconds, and there are eight kernels for each formula.
"""

import re
from functools import cache

_CALL = re.compile(r"return (\w+)\(arguments\);")
_DEFINITION = re.compile(r"^FORMULA (\w+)\(Arguments<real> \w+\)", re.MULTILINE)
_ENTRY = '#line 1 "entry"'


@cache
def share_among_formulas(source):
    """Return a source that takes its formula from host_choice(), and this kernel's choice."""
    files, marker, entry = source.partition(_ENTRY)
    call = _CALL.search(entry)
    if call is None:
        return source, 0
    names = _DEFINITION.findall(files)
    cases = " ".join(f"case {i}: return {name}(a);" for i, name in enumerate(names))
    switch = f"""
template <class real> __attribute__((noinline)) Terms<real> chosen(Arguments<real> a) {{
    switch (host_choice()) {{ {cases} }}
    __builtin_trap();
}}
"""
    entry = _CALL.sub("return chosen(arguments);", entry)
    return files + switch + marker + entry, names.index(call[1])
