"""Tells the user's code that the guard is running again from the real thing, which alone the hooks follow."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager

from nanguard._patches import replaced


class _Thread(threading.local):
    is_replaying = False


_thread = _Thread()


def is_replaying() -> bool:
    return _thread.is_replaying


def replaying() -> AbstractContextManager[None]:
    """Make the guard's hooks ignore what this thread runs in the block."""
    return replaced(_thread, "is_replaying", True)
