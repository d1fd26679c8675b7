"""What only the files that earlier releases stored have a use for.

Format 1 is what release 0.1 wrote, and format 2 what 0.2 did. `tests/data` has a file for each
piece here.
"""

from typing import Self


class StoredCustomLoss:
    @property
    def _namesake(self) -> Self:
        """Format 2 pickles a module's custom loss as `custom_loss(module.loss._namesake)`."""
        return self
