"""What the user's other threads are working with. A replay must keep away from it."""

from __future__ import annotations

import gc
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from nanguard._diagnosis.snapshots import is_inert

_MOST_OBJECTS = 200_000


def _is_the_users(code: CodeType) -> bool:
    name = code.co_filename
    is_installed = "site-packages" in name or "dist-packages" in name
    return not (is_installed or name.startswith((sysconfig.get_path("stdlib"), "<frozen")))


def _globals_named(code: CodeType, names: dict[str, Any]) -> list[Any]:
    return [names.get(name) for name in code.co_names] if _is_the_users(code) else []


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def held_by_other_threads() -> set[int]:
    """Libraries' own threads do not count, nor one that only waits for another to end."""
    found: deque[Any] = deque()
    innermost = sys._current_frames()  # noqa: SLF001, as Python documents it
    del innermost[threading.get_ident()]  # a frame that held itself would keep the replay's tensors alive
    for frames in (list(_stack(each)) for each in innermost.values()):
        if not any(frame.f_code is threading.Thread.join.__code__ for frame in frames):
            for frame in (frame for frame in frames if _is_the_users(frame.f_code)):
                found += [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
                found += _globals_named(frame.f_code, frame.f_globals)
    held: set[int] = set()
    while found and len(held) < _MOST_OBJECTS:
        value = found.popleft()
        if id(value) not in held and not is_inert(type(value)):
            if type(value) is FunctionType:
                found += (*(value.__closure__ or ()), *_globals_named(value.__code__, value.__globals__))
            else:
                held.add(id(value))
                found += gc.get_referents(value)
    return held
