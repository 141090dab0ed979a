"""Saves the user's Python objects just before a replay's code can change them, and puts them back.

A Trainer leads to datasets, loggers and all the rest, which is too much to copy and mostly never touched.
So the keeper follows the replay's own thread as a profiler does. Before each function runs, it saves the
older objects that the function is given, and those that it can get from them by the names in its code.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn

from nanguard._diagnosis import snapshots
from nanguard._diagnosis.snapshots import Snapshot, is_inert
from nanguard._diagnosis.threads import held_by_other_threads
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._torch.frames import Role, role_of, source_of
from nanguard._torch.replay import is_custom_node
from nanguard._tree import attributes, native_base

_MOST_OBJECTS = 500_000
_MOST_BYTES = 256 << 20
_SHORT = 256  # entries
_NOT_FOLLOWED = ("nanguard._diagnosis", "nanguard._tree", "nanguard._torch", "nanguard._measure", "torch._")
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})
_RAW_ACCESS = frozenset({"data_ptr", "numpy"})
Names = frozenset[str]
_NO_NAMES: Names = frozenset()


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    constants = (each for c in code.co_consts for each in (c if isinstance(c, tuple) else (c,)))
    return frozenset({code.co_name, *code.co_names, *(each for each in constants if isinstance(each, str))})


class Keeper:
    """Only objects known to be older than the replay are put back: a cache may keep one that it made."""

    def __init__(self, on_unseen_write: Callable[[Tensor | None], None]) -> None:
        """``on_unseen_write`` hears of code that may write to memory with no op: to which, if known."""
        self._on_unseen_write = on_unseen_write
        self._theirs = held_by_other_threads()
        self._old: dict[int, Any] = {}
        self._new_modules: dict[int, nn.Module] = {}
        self._saved: dict[int, Snapshot] = {}
        self._followed: set[tuple[int, Names]] = set()
        self._bytes = 0
        self.saw_compiled_code = False

    def keep(self, roots: Iterable[Any]) -> None:
        for root in roots:
            self._old[id(root)] = root
            self._follow(root, _NO_NAMES)

    def put_back(self) -> bool:
        """Returns whether anything had changed."""
        changed = [undo() for saved in reversed(self._saved.values()) for undo in saved.undo]
        for table in (self._old, self._new_modules, self._saved):
            table.clear()
        return any(changed)

    @contextmanager
    def following(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            raise Unsafe("a profiler is running")
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":  # such as a property's value
            if id(argument) in self._old and frame.f_back is not None and _is_followed(frame.f_back):
                self._follow(argument, _names_in(frame.f_back.f_code))
        elif event == "call":
            if _is_followed(frame):
                self._before_function(frame)
            else:
                self.saw_compiled_code |= role_of(frame) is Role.COMPILED
        elif event == "c_call" and _is_followed(frame):
            owner = getattr(argument, "__self__", None)
            if id(owner) in self._old:
                self._follow(owner, _names_in(frame.f_code))
            if argument.__name__ in _RAW_ACCESS and isinstance(owner, Tensor):
                self._on_unseen_write(owner)
                if argument.__name__ == "data_ptr":
                    self._on_unseen_write(None)

    def _before_function(self, frame: FrameType) -> None:
        code, variables, role = frame.f_code, frame.f_locals, role_of(frame)
        if role is Role.GRAPH:
            raise Unsafe("the step runs a CUDA graph, which cannot be seen into")
        if role in (Role.FUNCTION, Role.KERNEL):
            self._on_unseen_write(None)
        this: Any = variables.get("self")
        if issubclass(type(this), nn.Module) and id(this) not in self._old:  # one that a global holds
            if code.co_name in ("__init__", "__setstate__"):
                self._new_modules[id(this)] = this
            elif id(this) not in self._new_modules:
                self._old[id(this)] = this
        if variables is not frame.f_globals:
            for value in list(variables.values()):
                self._search(value, _names_in(code), depth=2)

    def _search(self, value: Any, names: Names, depth: int) -> None:
        """An old object may come in a new wrapping, such as ``*args`` or an autograd ``ctx``."""
        kind = type(value)
        if id(value) in self._old:
            self._follow(value, names)
        elif depth and not is_inert(kind):
            inside: Iterable[Any] = ()
            if kind in (tuple, list, dict):
                inside = value.values() if kind is dict else value
            elif native_base(kind) is None or is_custom_node(kind):
                inside = (each for name, each in attributes(value).items() if name in names)
            for each in list(islice(inside, _SHORT)):
                self._search(each, names, depth - 1)

    def _follow(self, start: Any, names: Names) -> None:
        waiting = [(start, names)]
        while waiting:
            value, names = waiting.pop()
            if (id(value), names) in self._followed or is_inert(type(value)):
                continue
            self._followed.add((id(value), names))
            saved = self._saved.get(id(value)) or self._save(value)
            waiting += [(item, names) for item in saved.items]
            by_any_name = not names.isdisjoint(_BY_ANY_NAME)
            for name, each in saved.named.items() if names else ():
                if name in names:
                    waiting.append((each, names))
                elif by_any_name and _is_small_and_plain(each):
                    waiting.append((each, _NO_NAMES))
            for base in type(value).__mro__[:-1] if saved.named else ():
                for name in names & vars(base).keys():  # a list that the class holds, or a method's closure
                    each = self._old[id(vars(base)[name])] = vars(base)[name]
                    waiting.append((each, names))

    def _save(self, value: Any) -> Snapshot:
        self._bytes += value.nbytes if type(value) in (np.ndarray, np.memmap) and value.flags.writeable else 0
        if len(self._old) > _MOST_OBJECTS or self._bytes > _MOST_BYTES:
            raise Unsafe("the step reaches more state than could be put back")
        saved = snapshots.take(value)
        if saved.undo and id(value) in self._theirs:
            raise Unsafe(f"another thread is working with the step's {type(value).__name__}")
        self._saved[id(value)] = saved
        saved.items = [item for item in saved.items if not is_inert(type(item))]
        inside = (*saved.items, *saved.named.values())
        self._old.update((id(each), each) for each in inside if not is_inert(type(each)))
        return saved


def _is_followed(frame: FrameType) -> bool:
    return not source_of(frame).startswith(_NOT_FOLLOWED)


def _is_small_and_plain(value: Any) -> bool:
    """For attributes that the code may or may not get at, which are no reason to give up."""
    if isinstance(value, np.ndarray):
        return value.size <= _SHORT**2
    if type(value).__module__ in ("builtins", "collections") and isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= _SHORT and all(
            is_inert(type(each)) or isinstance(each, Tensor) for each in items
        )
    return snapshots.is_plain(type(value))
