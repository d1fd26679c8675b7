"""Which stand-ins have outlasted several later calls of a head."""

import threading
import weakref
from collections import deque
from typing import Any

# A step may call a student, a teacher and a reference model before it takes its loss.
_RECENT_CALLS = 4


class _Calls(threading.local):
    """A thread must not touch what another is working on."""

    def __init__(self) -> None:
        self.recent: deque[tuple[weakref.ref[Any], list[weakref.ref[Any]]]] = deque()


_calls = _Calls()


def outlasting(stand_in: Any, call: object) -> list[Any]:
    """Note a stand-in of a call. Return the living ones of a call that is no longer recent."""
    recent = _calls.recent
    for known, stand_ins in recent:
        if known() is call:
            stand_ins[:] = [
                *(each for each in stand_ins if each() is not None),
                weakref.ref(stand_in),
            ]
            return []
    recent.append((weakref.ref(call), [weakref.ref(stand_in)]))
    oldest = recent.popleft()[1] if len(recent) > _RECENT_CALLS else []
    return [alive for each in oldest if (alive := each()) is not None]
