"""The table of losses. One `@case` on a plain formula puts a loss through tests and benchmarks.

It lives here because asv imports no other package.
"""

import cylos

from . import of_elements, of_rows  # noqa: F401
from .entry import ENTRIES

LOSSES = {name: entry for name, entry in ENTRIES.items() if hasattr(cylos, name)}
