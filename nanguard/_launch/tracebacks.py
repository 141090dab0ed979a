"""Keeps the guard's wrappers out of the traceback of a script's own error, and lets it add the cause."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType

_OURS = ("nanguard.", "lightning_nanguard.", "accelerate_nanguard.")
_AT_WORK = ("nanguard._supervisor", "nanguard._lookout", "nanguard._setup")  # they call none of the script


def _without_wrappers(whole: TracebackType | None) -> TracebackType | None:
    entries = []
    entry = whole
    while entry:
        entries.append((entry, str(entry.tb_frame.f_globals.get("__name__"))))
        entry = entry.tb_next
    if not entries or entries[-1][1].startswith(_OURS) or any(name in _AT_WORK for _, name in entries):
        return whole  # the error is the guard's own
    kept = None
    for entry, name in reversed(entries):
        if not name.startswith(_OURS):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def on_uncaught_error(explain: Callable[[BaseException], None]) -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        explain(error)
        chain = [error]
        for each in chain:
            each.__traceback__ = _without_wrappers(each.__traceback__)
            chain += [older for older in (each.__cause__, each.__context__) if older and older not in chain]
        show(kind, error, error.__traceback__)

    sys.excepthook = hook
