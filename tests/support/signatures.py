"""A module's public names and signatures as text, to compare with a committed snapshot."""

import inspect
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


def check_snapshot(config, file, *modules):
    text = "".join(f"{line}\n" for module in modules for line in _lines_of(module))
    if config.getoption("rewrite_snapshots"):
        (DATA / file).write_text(text)
    advice = "if released calls still work, run pytest with --rewrite-snapshots"
    assert text.splitlines() == (DATA / file).read_text().splitlines(), advice


def _lines_of(module):
    for name in sorted(module.__all__):
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path + _signature(thing)
        for member in _own_members(thing):
            found = getattr(thing, member)
            yield f"{path}.{member}{_signature(found) if callable(found) else ''}"


def _own_members(thing):
    """Those that cylos defines, and not those of another library's base class."""
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    names = {name for c in classes if c.__module__.startswith("cylos") for name in vars(c)}
    has_call = isinstance(thing, type) and "__call__" in names
    return ["__call__"] * has_call + sorted(name for name in names if not name.startswith("_"))


def _signature(function):
    """Annotations are left out, since each version of Python prints them differently."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))
