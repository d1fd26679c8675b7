"""Each loss in plain NumPy and extended precision, with the error that it is allowed."""

from .of_elements import *  # noqa: F403
from .of_rows import *  # noqa: F403
