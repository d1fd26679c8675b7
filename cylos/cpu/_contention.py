"""Leaving threads out while other threads hold their cores.

BLAS's idle threads spin, and so do OpenMP's. In a loop that uses both, each side then waits out
the other's time slices, which are milliseconds long. OpenMP's spinning cannot be turned off for
cylos alone, since PyTorch may share the runtime. But the thread count changes no bits, so calls
keep an account of the time that threads save, and run alone while it is overdrawn.
"""

from collections import defaultdict
from time import monotonic, process_time

# Savings cover a stray stall, so that it does not cost a quiet loop its threads.
_MOST_SAVINGS = 0.02  # seconds
# A debt is sat out this many times over, so that trying threads again costs a loop a few percent.
_PATIENCE = 30
_LONGEST_PAUSE = 0.25  # seconds
# A pause goes on while other threads of this process keep a core busy, but only up to this many
# times its length: they may be PyTorch's, which our calls would share.
_MOST_EXTENSION = 17
_BUSY_CORES = 1.5


class Account:
    """Python threads may race to update it, which at worst misjudges one call."""

    _latest_end: float  # of the pause

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._savings = 0.0
        self._pause(0.0)

    def allows_threads(self) -> bool:
        now = monotonic()
        elapsed = now - self._watched_from
        if elapsed < self._seconds:
            return False
        if now < self._latest_end and process_time() - self._processor_time > _BUSY_CORES * elapsed:
            self._watch_cores()
            return False
        self._latest_end = now
        return True

    def record(self, saved: float, stalled: float) -> None:
        """Take the seconds that a call saved over one thread, and lost against idle cores."""
        # The threads that stalled this call will be stalled in turn, where it cannot be seen.
        balance = self._savings + saved - stalled
        self._savings = min(max(balance, 0.0), _MOST_SAVINGS)
        if balance < 0:
            self._pause(min(-balance * _PATIENCE, _LONGEST_PAUSE))

    def _pause(self, seconds: float) -> None:
        self._watch_cores()
        self._seconds, self._latest_end = seconds, monotonic() + _MOST_EXTENSION * seconds

    def _watch_cores(self) -> None:
        self._watched_from, self._processor_time = monotonic(), process_time()


_accounts: defaultdict[int, Account] = defaultdict(Account)


def account_for(elements: int) -> Account:
    """Calls of about one size share an account, since a long call gains where a short one loses."""
    return _accounts[elements.bit_length() // 2]


def reset_accounts() -> None:
    for account in list(_accounts.values()):
        account.reset()
