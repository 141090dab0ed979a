"""Saves the user's Python objects just before a replay's code can change them, and restores them after.

A step may count, append to a list or fill a cache, and a replay must not do so twice. This is no twin of the
core's copies of tensors: it saves attributes, containers, closures and generators in place.

Nor would ``copy.deepcopy`` do. A Trainer leads to datasets, loggers and all the rest, which is too much to
copy and mostly never touched. So a ``sys.setprofile`` hook follows the replay's thread. Before each function
runs, it saves the older objects that the function is given, and those that it can get from them by the names
in its bytecode. So it does for the global variables, Python modules and classes that the function names,
unless they are torch's or another framework's.
"""

from __future__ import annotations

import array
import contextvars
import gc
import logging
import operator
import random
import sys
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
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard import _core, _diagnosis, _torch, _tree
from nanguard._diagnosis.calls import is_same_state
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.replay import outputs
from nanguard._diagnosis.replay.bytecode import Names, names_in
from nanguard._diagnosis.tensors import key_of
from nanguard._owners import OWN_PACKAGES, Owner, owner_of, owner_of_module
from nanguard._torch.autograd import gradient_hooks, is_custom_node
from nanguard._torch.frames import Role, per_code, role_of, source_of
from nanguard._torch.modules import is_wrapper
from nanguard._tree import are_same, attributes, native_base, per_type, slots_of

_MOST_OBJECTS = 500_000
_MOST_BYTES = 256 << 20
_SHORT = 256  # entries of a container that are searched
# The tracer's own code runs in every op, and touches none of the user's objects. Nor do torch's internals,
# nor does Python's import.
_NOT_FOLLOWED = (
    *(each.__name__ for each in (_diagnosis, _tree, _torch, _core)),
    "torch._", "importlib._bootstrap",
)  # fmt: skip
# Code that uses one of these can reach any attribute.
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})
# Tensor methods after which its memory can be written with no op.
_RAW_ACCESS = frozenset({"data_ptr", "numpy"})
_NO_NAMES = Names()
# These are saved name by name, since to restore a whole one would undo what other threads assign meanwhile.
_NAMESPACES = type, ModuleType

_INERT = (
    Enum | logging.Logger | slice | types.CodeType | contextvars.ContextVar
    | BaseException | np.ufunc | np.generic | type(threading.Lock()) | type(threading.RLock())
)  # fmt: skip
# Packages whose native objects a step only reads, and packages whose objects other threads may wait on.
_ONLY_READ = frozenset({"torch", "tokenizers", "numpy", "functools", "operator"})
_CHANNELS = frozenset({"queue", "threading", "concurrent", "multiprocessing", "subprocess", "asyncio"})
_ABSENT: Any = object()

_MOST_HELD_OBJECTS = 200_000


@per_code
def _code_facts(frame: FrameType) -> tuple[Names | None, Role | None]:
    """Return the names that a frame may use (``None`` if it is not followed), and its role."""
    if outputs.leaves_the_process(frame):
        raise outputs.refusal(f"{source_of(frame)}.{frame.f_code.co_name}")
    return None if source_of(frame).startswith(_NOT_FOLLOWED) else names_in(frame), role_of(frame)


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
        self._namespaces: set[tuple[int, Names]] = set()  # the classes and globals that have been followed
        self._variables: dict[tuple[int, str], SavedObject] = {}  # by their namespace's id and their name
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
        every = [*self._variables.values(), *self._saved.values()]
        changed = [undo() for saved in reversed(every) for undo in saved.undo]
        for container in filter(None, self._empty):
            container.clear()
            changed.append(True)
        for key in self._of_one_replay:
            if not issubclass(type(self._old[key]), nn.Module):
                del self._old[key]
                self._saved.pop(key, None)
        self._of_one_replay = []
        self._new_modules.clear()
        self._namespaces.clear()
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
        try:
            if event == "call":
                names, role = _code_facts(frame)
                if names is not None:
                    self._before_function(frame, names, role)
                elif role is Role.COMPILED:
                    self.saw_compiled_code = True
            elif event == "return":  # such as a property's value
                caller = frame.f_back
                if id(argument) in self._old and caller and (names := _code_facts(caller)[0]):
                    self._follow(argument, names)
            elif event == "c_call":
                owner, name = getattr(argument, "__self__", None), argument.__name__
                matters = id(owner) in self._old or name in _RAW_ACCESS or name in outputs.SUSPECT_NAMES
                if matters and (names := _code_facts(frame)[0]):
                    self._before_native_call(owner, name, names)
        except ReplayAborted:
            self._follow_on(frame if event == "c_call" else frame.f_back or frame)
            raise

    def _follow_on(self, frame: FrameType) -> None:
        """Set the profile hook again as soon as the abort that it is raising has reached ``frame``.

        Python removes a hook that raises. But the user's ``finally``, ``__exit__`` or bare ``except`` is
        still to run, and may write too. Only a trace function gets to run before those.
        """
        tracers = sys.gettrace(), frame.f_trace

        def resume(*_: Any) -> None:
            sys.settrace(tracers[0])
            frame.f_trace = tracers[1]
            sys.setprofile(self._on_event)

        self.was_interrupted = True
        self._namespaces.clear()
        for saved in self._saved.values():  # the search from any of them may be unfinished
            saved.followed.clear()
        frame.f_trace = resume
        sys.settrace(resume)

    def _before_native_call(self, owner: Any, name: str, names: Names) -> None:
        """Save the object whose native method is about to run, or abort if the call could not be undone."""
        if id(owner) in self._old:
            self._follow(owner, names)
        if name in outputs.SUSPECT_NAMES:
            outputs.check_native_call(name, owner)
        if name in _RAW_ACCESS and isinstance(owner, Tensor):
            self.on_unseen_write(owner)
            if name == "data_ptr":
                self.on_unseen_write(None)

    def _before_function(self, frame: FrameType, names: Names, role: Role | None) -> None:
        """Save what a Python function can reach, and note if it launches a kernel."""
        if role is not None:
            if role is Role.GRAPH:
                raise ReplayAborted("the step runs a CUDA graph or the like, which cannot be traced")
            if role in (Role.FUNCTION, Role.KERNEL):
                self.on_unseen_write(None)
        variables = frame.f_locals
        this: Any = variables.get("self")
        if id(this) not in self._old and issubclass(type(this), nn.Module):  # one that torch holds
            if frame.f_code.co_name in ("__init__", "__setstate__"):
                self._new_modules[id(this)] = this
            elif id(this) not in self._new_modules:
                self._old[id(this)] = this
        if not self._has_entered_model and frame.f_code.co_name in ("forward", "training_step"):
            self._note_autocast(this)
        if variables is not frame.f_globals:
            self._search(list(variables.values()), names, depth=2)
        if names.variables or names.imports:
            imported = [sys.modules[name] for name in names.imports if name in sys.modules]
            for value in (*self._enter(frame.f_globals, names, names.variables), *imported):
                self._follow(value, names)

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
            if id(value) in self._old or issubclass(kind, _NAMESPACES):
                self._follow(value, names)
            elif not depth or kind is Tensor or kind is str or value is None:
                continue
            elif kind is tuple or kind is list or kind is dict:
                if value:
                    self._search(
                        list(islice(value.values() if kind is dict else value, _SHORT)), names, depth - 1
                    )
            elif not is_inert(kind) and (native_base(kind) is None or is_custom_node(kind)):
                named = [each for name, each in attributes(value).items() if name in names.used]
                self._search(named[:_SHORT], names, depth - 1)

    def _follow(self, start: Any, names: Names) -> None:
        """Save an old object, and all that code which uses ``names`` can reach from it."""
        saved = self._saved.get(id(start))
        if saved is not None and names in saved.followed:
            return
        waiting, by_any_name = [start], not names.used.isdisjoint(_BY_ANY_NAME)
        while waiting:
            value = waiting.pop()
            if (saved := self._saved.get(id(value))) is None:
                if is_inert(type(value)):
                    continue
                if issubclass(type(value), _NAMESPACES):
                    waiting += self._enter(value, names, names.used) if _is_the_users(value) else ()
                    continue
                saved = self._save(value)
            elif names in saved.followed:
                continue
            saved.followed.add(names)
            waiting += saved.items
            if not (names.used and saved.has_attributes):
                continue
            for name, each in saved.named.items():
                if name in names.used:
                    waiting.append(each)
                elif by_any_name and id(each) not in self._saved and _is_small_and_plain(each):
                    self._follow(each, _NO_NAMES)
            waiting += self._enter(type(value), names, names.used)  # its class's lists, its methods' closures

    def _enter(self, namespace: Any, names: Names, wanted: frozenset[str]) -> list[Any]:
        """Save the variables that code may assign in a namespace, and return the values of ``wanted`` ones.

        The namespace is a class, a Python module, or a frame's globals.
        """
        if (id(namespace), names) in self._namespaces:
            return []
        self._namespaces.add((id(namespace), names))
        found = []
        for owner in namespace.__mro__[:-1] if issubclass(type(namespace), type) else (namespace,):
            variables = _variables_of(owner)
            place = owner if issubclass(type(owner), type) else variables
            for name in names.assigned & wanted:
                if (id(place), name) not in self._variables:
                    self._variables[id(place), name] = _variable(place, name)
            found += [variables[name] for name in wanted if name in variables]
        found = [each for each in found if not is_inert(type(each))]
        self._old.update((id(each), each) for each in found)
        return found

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
        saved.has_attributes |= _is_the_users_class(type(value))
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
        has_attributes: Whether it or a class of the user's has any, even if none of them needs saving.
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
    if issubclass(kind, _NAMESPACES):
        return False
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


def _variables_of(namespace: Any) -> Any:
    """Return the mapping behind a class, a Python module or a frame's globals. No lazy module is loaded."""
    if issubclass(type(namespace), ModuleType):
        return object.__getattribute__(namespace, "__dict__")
    return vars(namespace) if issubclass(type(namespace), type) else namespace


def _variable(place: Any, name: str) -> SavedObject:
    """Save what a name is bound to, if anything, in a class or in a dict of globals."""
    is_class, saved = issubclass(type(place), type), SavedObject()
    assign: Any = type.__setattr__ if is_class else operator.setitem
    delete: Any = type.__delattr__ if is_class else operator.delitem
    _by_state(
        saved,
        lambda: _variables_of(place).get(name, _ABSENT),
        lambda before: delete(place, name) if before is _ABSENT else assign(place, name, before),
    )
    return saved


def _is_the_users(namespace: Any) -> bool:
    """Return whether a class or a Python module is neither the guard's nor a framework's."""
    if issubclass(type(namespace), type):
        return _is_the_users_class(namespace)
    variables = _variables_of(namespace)
    return owner_of_module(str(variables.get("__name__")), str(variables.get("__file__"))).is_user


@per_type
def _is_the_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return not isinstance(module, ModuleType) or _is_the_users(module)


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


def _globals_named(code: CodeType, names: dict[str, Any]) -> list[Any]:
    is_the_scripts = owner_of_module(str(names.get("__name__")), code.co_filename) is Owner.SCRIPT
    return [names.get(name) for name in code.co_names] if is_the_scripts else []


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
            for frame in (frame for frame in frames if owner_of(frame) is Owner.SCRIPT):
                found += [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
                found += _globals_named(frame.f_code, frame.f_globals)
    held: set[int] = set()
    while found and len(held) < _MOST_HELD_OBJECTS:
        value = found.popleft()
        if id(value) not in held and not (is_inert(type(value)) or issubclass(type(value), _NAMESPACES)):
            if type(value) is FunctionType:
                found += (*(value.__closure__ or ()), *_globals_named(value.__code__, value.__globals__))
            else:
                held.add(id(value))
                found += gc.get_referents(value)
    return held
