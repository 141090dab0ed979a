"""Saves the user's Python objects just before a replay's code can change them, and restores them after.

A step may count, append to a list or fill a cache, and a replay must not do so twice. This is no twin of the
core's copies of tensors: it saves attributes, containers, closures and generators in place.

Nor would ``copy.deepcopy`` do. A Trainer leads to datasets, loggers and all the rest, which is too much to
copy and mostly never touched. So a ``sys.setprofile`` hook follows the replay's thread. Before each function
runs, it saves the older objects that the function is given, and those that it can get from them by the names
in its bytecode.
"""

from __future__ import annotations

import array
import contextvars
import gc
import logging
import operator
import random
import sys
import sysconfig
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard import _diagnosis, _measure, _torch, _tree
from nanguard._diagnosis.calls import is_same_state
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.tensors import key_of
from nanguard._diagnosis.trace.provenance import OWN_PACKAGES
from nanguard._torch.autograd import gradient_hooks, is_custom_node
from nanguard._torch.frames import Role, per_code, role_of, source_of
from nanguard._torch.modules import is_wrapper
from nanguard._tree import are_same, attributes, native_base, per_type, slots_of

_MOST_OBJECTS = 500_000
_MOST_BYTES = 256 << 20
_SHORT = 256  # entries of a container that are searched
# The tracer's own code runs in every op, and touches none of the user's objects. Nor do torch's internals.
_NOT_FOLLOWED = (*(each.__name__ for each in (_diagnosis, _tree, _torch, _measure)), "torch._")
# Code that uses one of these can reach any attribute.
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})
# Tensor methods after which its memory can be written with no op.
_RAW_ACCESS = frozenset({"data_ptr", "numpy"})
Names = frozenset[str]
_NO_NAMES: Names = frozenset()

_INERT = (
    type | types.ModuleType | Enum | logging.Logger | slice | types.CodeType | contextvars.ContextVar
    | BaseException | np.ufunc | np.generic | type(threading.Lock()) | type(threading.RLock())
)  # fmt: skip
# Packages whose native objects a step only reads, and packages whose objects other threads may wait on.
_ONLY_READ = frozenset({"torch", "tokenizers", "numpy", "functools", "operator"})
_CHANNELS = frozenset({"queue", "threading", "concurrent", "multiprocessing", "subprocess", "asyncio"})
_ABSENT: Any = object()

_MOST_HELD_OBJECTS = 200_000


@per_code
def _code_facts(frame: FrameType) -> tuple[Names | None, Role | None]:
    """Return the attribute names that a frame may use (``None`` if it is not followed), and its role.

    The names include strings, which the code may pass to ``getattr``.
    """
    code = frame.f_code
    if source_of(frame).startswith(_NOT_FOLLOWED):
        return None, role_of(frame)
    constants = (each for c in code.co_consts for each in (c if isinstance(c, tuple) else (c,)))
    strings = (each for each in constants if isinstance(each, str))
    return frozenset({code.co_name, *code.co_names, *strings}), role_of(frame)


class PythonStateSaver:
    """Saves each object that a replay is about to reach, so that ``restore`` can undo its changes.

    Only objects known to be older than the replay are restored, as a cache may keep one that the replay made.
    One saver serves all the replays of a search: after ``restore`` its snapshots are true again, so a later
    replay pays only for the objects that it is the first to reach.

    Attributes:
        on_unseen_write: Is told of code that may write to memory with no op, and to which if that is known.
        saw_compiled_code: Whether a compiled function was called.
        autocast: The dtype of the autocast that was on when the first module's own code began, if any was.
        was_interrupted: Whether a replay ended in the middle of saving. The next needs a new saver then.
    """

    def __init__(self, device_type: str) -> None:
        self.on_unseen_write: Callable[[Tensor | None], None] = lambda _: None
        self.saw_compiled_code = False
        self.autocast: torch.dtype | None = None
        self.was_interrupted = False
        self._device_type, self._has_entered_model = device_type, False
        self._theirs = held_by_other_threads()
        self._old: dict[int, Any] = {}
        self._new_modules: dict[int, nn.Module] = {}
        self._saved: dict[int, SavedObject] = {}
        self._empty: list[Any] = []  # modules' empty containers, such as the dozen hook tables of each
        self._classes: set[tuple[int, Names]] = set()  # those whose attributes have been followed
        self._of_one_replay: list[int] = []
        self._bytes = 0

    def save_roots(self, roots: Iterable[Any]) -> None:
        """Save the objects from which the replay starts."""
        for root in roots:
            self._old[id(root)] = root
            self._follow(root, _NO_NAMES)

    def save_arguments(self, arguments: Iterable[Any]) -> None:
        """Save one replay's copy of the batch, and what it leads to. ``restore`` lets go of these."""
        known, size = len(self._old), self._bytes
        self.save_roots(arguments)
        self._of_one_replay, self._bytes = list(islice(self._old, known, None)), size

    def modules(self) -> list[nn.Module]:
        """Return the modules that the replays have reached, in the order in which they came."""
        return [
            each
            for each in self._old.values()
            if issubclass(type(each), nn.Module) and id(each) in self._saved
        ]

    def restore(self) -> bool:
        """Restore every saved object, and return whether any had changed."""
        changed = [undo() for saved in reversed(self._saved.values()) for undo in saved.undo]
        for container in filter(None, self._empty):
            container.clear()
            changed.append(True)
        for key in self._of_one_replay:
            if not issubclass(type(self._old[key]), nn.Module):
                del self._old[key]
                self._saved.pop(key, None)
        self._of_one_replay = []
        self._new_modules.clear()
        self.on_unseen_write = lambda _: None
        return any(changed)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Save objects as this thread's code reaches them. A thread has room for only one profile hook."""
        if sys.getprofile() is not None:
            raise ReplayAborted("a profiler is running")
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle a call or a return, as the ``sys.setprofile`` hook. It runs thousands of times a replay."""
        if event == "c_return":
            return
        if event == "call":
            names, role = _code_facts(frame)
            if names is not None:
                self._before_function(frame, names, role)
            elif role is Role.COMPILED:
                self.saw_compiled_code = True
        elif event == "return":  # such as a property's value
            is_old = id(argument) in self._old
            if is_old and frame.f_back is not None and (names := _code_facts(frame.f_back)[0]) is not None:
                self._follow(argument, names)
        elif event == "c_call":
            owner = getattr(argument, "__self__", None)
            is_old, is_raw = id(owner) in self._old, argument.__name__ in _RAW_ACCESS
            if (is_old or is_raw) and (names := _code_facts(frame)[0]) is not None:
                if is_old:
                    self._follow(owner, names)
                if is_raw and isinstance(owner, Tensor):
                    self.on_unseen_write(owner)
                    if argument.__name__ == "data_ptr":
                        self.on_unseen_write(None)

    def _before_function(self, frame: FrameType, names: Names, role: Role | None) -> None:
        """Save what a Python function can reach from its arguments, and note if it launches a kernel."""
        if role is not None:
            if role is Role.GRAPH:
                raise ReplayAborted("the step runs a CUDA graph or the like, which cannot be traced")
            if role in (Role.FUNCTION, Role.KERNEL):
                self.on_unseen_write(None)
        variables = frame.f_locals
        this: Any = variables.get("self")
        if id(this) not in self._old and issubclass(type(this), nn.Module):  # one that a global holds
            if frame.f_code.co_name in ("__init__", "__setstate__"):
                self._new_modules[id(this)] = this
            elif id(this) not in self._new_modules:
                self._old[id(this)] = this
        if not self._has_entered_model and frame.f_code.co_name in ("forward", "training_step"):
            self._note_autocast(this)
        if variables is not frame.f_globals:
            self._search(list(variables.values()), names, depth=2)

    def _note_autocast(self, this: Any) -> None:
        """Note an autocast that a framework enters inside the watched function, which a capture needs."""
        if issubclass(type(this), nn.Module) and not is_wrapper(this):
            self._has_entered_model, kind = True, self._device_type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                self.autocast = torch.get_autocast_dtype(kind)

    def _search(self, values: list[Any], names: Names, depth: int) -> None:
        """Find old objects in values, which may be new wrappings like ``*args`` or an autograd ``ctx``."""
        for value in values:
            kind = type(value)
            if id(value) in self._old:
                self._follow(value, names)
            elif not depth or kind is Tensor or kind is str or value is None:
                continue
            elif kind is tuple or kind is list or kind is dict:
                if value:
                    self._search(
                        list(islice(value.values() if kind is dict else value, _SHORT)), names, depth - 1
                    )
            elif not is_inert(kind) and (native_base(kind) is None or is_custom_node(kind)):
                named = [each for name, each in attributes(value).items() if name in names]
                self._search(named[:_SHORT], names, depth - 1)

    def _follow(self, start: Any, names: Names) -> None:
        """Save an old object, and all that code which uses ``names`` can reach from it."""
        saved = self._saved.get(id(start))
        if saved is not None and names in saved.followed:
            return
        waiting, by_any_name = [start], not names.isdisjoint(_BY_ANY_NAME)
        while waiting:
            value = waiting.pop()
            if (saved := self._saved.get(id(value))) is None:
                if is_inert(type(value)):
                    continue
                saved = self._save(value)
            elif names in saved.followed:
                continue
            saved.followed.add(names)
            waiting += saved.items
            if not (names and saved.has_attributes):
                continue
            for name, each in saved.named.items():
                if name in names:
                    waiting.append(each)
                elif by_any_name and id(each) not in self._saved and _is_small_and_plain(each):
                    self._follow(each, _NO_NAMES)
            if (id(type(value)), names) not in self._classes:
                self._classes.add((id(type(value)), names))
                for base in type(value).__mro__[:-1]:
                    for name in names & vars(base).keys():  # a list of the class, or a method's closure
                        each = self._old[id(vars(base)[name])] = vars(base)[name]
                        waiting.append(each)

    def _save(self, value: Any) -> SavedObject:
        """Take one object's snapshot, or abort the replay if it is too much or another thread is using it."""
        self._bytes += value.nbytes if type(value) in (np.ndarray, np.memmap) and value.flags.writeable else 0
        if len(self._old) > _MOST_OBJECTS or self._bytes > _MOST_BYTES:
            raise ReplayAborted("the step reaches more state than could be put back")
        saved = save_object(value)
        if saved.undo and id(value) in self._theirs:
            raise ReplayAborted(f"another thread is working with the step's {type(value).__name__}")
        self._saved[id(value)] = saved
        saved.items = [item for item in saved.items if not is_inert(type(item))]
        named, saved.named, saved.has_attributes = saved.named, {}, bool(saved.named)
        is_module = issubclass(type(value), nn.Module)
        for name, each in named.items():
            kind = type(each)
            is_table = is_module and (kind is OrderedDict or kind is dict or kind is set)
            if is_table and not each and id(each) not in self._theirs and id(each) not in self._saved:
                self._empty.append(each)
            elif not is_inert(kind):
                saved.named[name] = self._old[id(each)] = each
        for each in saved.items:
            self._old[id(each)] = each
        return saved


def _is_small_and_plain(value: Any) -> bool:
    """Return whether an attribute is cheap and safe to save.

    Code that calls ``getattr`` may or may not reach it, which is no reason to abort the replay.
    """
    if isinstance(value, np.ndarray):
        return value.size <= _SHORT**2
    if type(value).__module__ in ("builtins", "collections") and isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= _SHORT and all(
            is_inert(type(each)) or isinstance(each, Tensor) for each in items
        )
    return is_plain(type(value))


@dataclass
class SavedObject:
    """One object's own state, without that of the objects that it refers to.

    Attributes:
        items: The objects that any code which has this one can reach, such as a list's entries.
        named: The objects that only code which names them can reach, such as attributes.
        undo: Functions that each restore a part, and return whether it had changed.
        followed: The sets of names by which what it leads to has been saved too.
        has_attributes: Whether it has any, even if none of them needs saving.
    """

    items: list[Any] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)
    undo: list[Callable[[], bool]] = field(default_factory=list)
    followed: set[Names] = field(default_factory=set)
    has_attributes: bool = False


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@per_type
def is_inert(kind: type) -> bool:
    """Return whether a replay has nothing to restore in an object of this type, or beyond it."""
    if issubclass(kind, _INERT) or _package(kind) in OWN_PACKAGES:
        return True
    base = native_base(kind)
    if base is None or _saver(kind):
        return False
    is_value = base.__hash__ not in (None, object.__hash__)
    maker = _package(kind if _package(base) == "pybind11_builtins" else base)
    is_only_read = maker in _ONLY_READ and not hasattr(kind, "__next__")
    return is_value or is_only_read or hasattr(kind, "__get__")


@per_type
def is_plain(kind: type) -> bool:
    """Return whether all of such an object's state is in its attributes, and no other thread waits on it."""
    return native_base(kind) is None and not any(_package(base) in _CHANNELS for base in kind.__mro__)


def _mapping(value: Any, saved: SavedObject) -> None:
    """Save a dict's keys and values."""
    base: Any = OrderedDict if isinstance(value, OrderedDict) else dict  # a subclass may refuse changes
    keys, values = list(base.keys(value)), list(base.values(value))

    def undo() -> bool:
        if are_same(base.keys(value), keys) and are_same(base.values(value), values):
            return False
        base.clear(value)
        for key, each in zip(keys, values, strict=True):
            base.__setitem__(value, key, each)
        return True

    saved.items += values
    saved.undo.append(undo)


def _collection(value: Any, saved: SavedObject) -> None:
    """Save the entries of a list, a deque or a set."""
    base: Any = next(kind for kind in (list, deque, set) if isinstance(value, kind))
    items = list(base.__iter__(value))

    def undo() -> bool:
        if are_same(base.__iter__(value), items):
            return False
        base.clear(value)
        (base.update if base is set else base.extend)(value, items)
        return True

    saved.items += items
    saved.undo.append(undo)


def _by_state(
    saved: SavedObject, get: Callable[[], Any], put: Callable[[Any], Any], same: Any = operator.is_
) -> Any:
    """Save a part that has a getter and a setter, and return its present value."""
    before = get()

    def undo() -> bool:
        if same(get(), before):
            return False
        put(before)
        return True

    saved.undo.append(undo)
    return before


def _attribute(saved: SavedObject, owner: Any, name: str, same: Any = operator.is_) -> Any:
    return _by_state(saved, partial(getattr, owner, name), partial(setattr, owner, name), same)


def _array(value: np.ndarray[Any, Any], saved: SavedObject) -> None:
    """Save a numpy array's elements."""
    if value.flags.writeable:
        plain = np.asarray(value)
        _by_state(saved, plain.copy, partial(np.copyto, plain), lambda a, b: a.tobytes() == b.tobytes())
    if value.dtype == object:
        saved.items += value.flat


def _bytes(value: Any, saved: SavedObject) -> None:
    _by_state(saved, lambda: value[:], partial(value.__setitem__, slice(None)), operator.eq)


def _tensor(value: Tensor, saved: SavedObject) -> None:
    """Save what can change about a tensor without an op. The tracer undoes writes to its values."""
    if not nn.parameter.is_lazy(value):
        _attribute(saved, value, "data", lambda a, b: key_of(a) == key_of(b))
    if value.is_leaf:
        _attribute(saved, value, "requires_grad")
        _attribute(saved, value, "grad")
    if (hooks := gradient_hooks(value)) is not None:
        saved.items.append(hooks)
    else:
        _by_state(saved, lambda: bool(gradient_hooks(value)), lambda _: (gradient_hooks(value) or {}).clear())


def _cell(value: types.CellType, saved: SavedObject) -> Any:
    """Save a closure's cell, which may be empty, and return what it holds."""

    def get() -> Any:
        try:
            return value.cell_contents
        except ValueError:
            return _ABSENT

    def put(before: Any) -> None:
        if before is _ABSENT:
            del value.cell_contents
        else:
            value.cell_contents = before

    return _by_state(saved, get, put)


def _function(value: types.FunctionType, saved: SavedObject) -> None:
    """Save a function's closure, and list its default arguments as reachable."""
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        saved.named[name] = _cell(cell, saved)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    saved.named |= {f"<default {at}>": each for at, each in enumerate(defaults)}
    # A decorator's frame may be one that is not followed.
    saved.items += [each for each in saved.named.values() if type(each) in (type(value), types.MethodType)]


def _refers_to(find: Callable[[Any], Iterable[Any]]) -> Callable[[Any, SavedObject], None]:
    """Return a saver for a type that has no state of its own, and only leads to other objects."""
    return lambda value, saved: saved.items.extend(find(value))


def _behind_proxy(proxy: Any) -> list[Any]:
    """Return the object behind a ``weakref.proxy``, which only its bound methods give away."""
    try:
        return [proxy.__repr__.__self__]
    except (ReferenceError, AttributeError):
        return []


_SAVERS: dict[Any, Callable[[Any, SavedObject], Any]] = {
    dict: _mapping,
    list | deque | set: _collection,
    tuple | frozenset | type({}.values()) | type({}.keys()): _refers_to(iter),
    types.MappingProxyType: _refers_to(lambda value: value.values()),
    Tensor: _tensor,
    np.ndarray: _array,
    bytearray | array.array: _bytes,
    types.FunctionType: _function,
    types.MethodType: _refers_to(lambda value: (value.__self__, value.__func__)),
    types.BuiltinMethodType | types.MethodWrapperType: _refers_to(
        lambda value: (
            () if type(value.__self__).__name__.startswith(("PyCapsule", "pybind")) else [value.__self__]
        )
    ),
    partial: _refers_to(lambda value: (value.func, value.args, value.keywords)),
    weakref.ref: _refers_to(lambda value: [value()]),
    weakref.ProxyType | weakref.CallableProxyType: _refers_to(_behind_proxy),
    threading.local: lambda value, saved: _mapping(vars(value), saved),
    random.SystemRandom: _refers_to(lambda value: ()),
    random.Random: lambda value, saved: _by_state(saved, value.getstate, value.setstate, operator.eq),
    np.random.RandomState: lambda value, saved: _by_state(
        saved, partial(value.get_state, legacy=False), value.set_state, is_same_state
    ),
    np.random.Generator: _refers_to(lambda value: [value.bit_generator]),
    np.random.BitGenerator: lambda value, saved: _attribute(saved, value, "state", is_same_state),
    torch.Generator: lambda value, saved: _by_state(saved, value.get_state, value.set_state, torch.equal),
}


@per_type
def _saver(kind: type) -> Callable[[Any, SavedObject], Any] | None:
    return next((saver for kinds, saver in _SAVERS.items() if issubclass(kind, kinds)), None)


def _slot(value: Any, slot: Any, saved: SavedObject) -> None:
    _by_state(
        saved,
        lambda: attributes(value).get(slot.__name__, _ABSENT),
        lambda before: slot.__delete__(value) if before is _ABSENT else slot.__set__(value, before),
    )


def save_object(value: Any) -> SavedObject:
    """Save one object's own state. Raise ``ReplayAborted`` if it could not be restored."""
    kind, saved = type(value), SavedObject()
    if saver := _saver(kind):
        saver(value, saved)
    elif not is_plain(kind):
        raise ReplayAborted(f"the step uses a {kind.__name__}, whose state could not be put back")
    if kind.__dictoffset__ and not issubclass(kind, threading.local):
        own = SavedObject()
        _mapping(object.__getattribute__(value, "__dict__"), own)
        saved.undo += own.undo
    for slot in slots_of(kind).values():
        _slot(value, slot, saved)
    if not issubclass(kind, threading.local):
        saved.named |= attributes(value)
    return saved


def _is_the_users(code: CodeType) -> bool:
    """Return whether code is neither the standard library's nor an installed package's."""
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
    """Return the ids of the objects that the user's other threads can reach.

    To restore one of them would undo that thread's work too. Libraries' own threads do not count, nor does
    one that only waits for another to end.
    """
    found: deque[Any] = deque()
    innermost = sys._current_frames()  # noqa: SLF001, as Python documents it
    del innermost[threading.get_ident()]  # a frame that held itself would keep the replay's tensors alive
    for frames in (list(_stack(each)) for each in innermost.values()):
        if not any(frame.f_code is threading.Thread.join.__code__ for frame in frames):
            for frame in (frame for frame in frames if _is_the_users(frame.f_code)):
                found += [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
                found += _globals_named(frame.f_code, frame.f_globals)
    held: set[int] = set()
    while found and len(held) < _MOST_HELD_OBJECTS:
        value = found.popleft()
        if id(value) not in held and not is_inert(type(value)):
            if type(value) is FunctionType:
                found += (*(value.__closure__ or ()), *_globals_named(value.__code__, value.__globals__))
            else:
                held.add(id(value))
                found += gc.get_referents(value)
    return held
