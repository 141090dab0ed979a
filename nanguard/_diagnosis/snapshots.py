"""Saves one object's own state, and not that of the objects that it refers to."""

from __future__ import annotations

import array
import contextvars
import logging
import operator
import random
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._diagnosis.lineage import key_of
from nanguard._diagnosis.random_state import is_same_state
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._torch.replay import gradient_hooks
from nanguard._tree import attributes, native_base, per_type, slots_of

_INERT = (
    type | types.ModuleType | Enum | logging.Logger | slice | types.CodeType | contextvars.ContextVar
    | BaseException | np.ufunc | np.generic | type(threading.Lock()) | type(threading.RLock())
)  # fmt: skip
_OURS = frozenset({"nanguard", "lightning_nanguard", "accelerate_nanguard"})
_ONLY_READ = frozenset({"torch", "tokenizers", "numpy", "functools", "operator"})  # their native objects
_CHANNELS = frozenset({"queue", "threading", "concurrent", "multiprocessing", "subprocess", "asyncio"})
_ABSENT: Any = object()


@dataclass
class Snapshot:
    """Each of ``undo`` puts a part back, and returns whether it had changed."""

    items: list[Any] = field(default_factory=list)  # reached by any code that has the object
    named: dict[str, Any] = field(default_factory=dict)  # reached only by code that names them
    undo: list[Callable[[], bool]] = field(default_factory=list)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@per_type
def is_inert(kind: type) -> bool:
    """Whether a replay has nothing to put back in such an object, or beyond it."""
    if issubclass(kind, _INERT) or _package(kind) in _OURS:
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
    """Whether all of such an object's state is in its attributes, and no other thread waits on it."""
    return native_base(kind) is None and not any(_package(base) in _CHANNELS for base in kind.__mro__)


def _are(first: Iterable[Any], second: list[Any]) -> bool:
    now = list(first)
    return len(now) == len(second) and all(map(operator.is_, now, second))


def _mapping(value: Any, saved: Snapshot) -> None:
    base: Any = OrderedDict if isinstance(value, OrderedDict) else dict  # a subclass may refuse changes
    keys, values = list(base.keys(value)), list(base.values(value))

    def undo() -> bool:
        if _are(base.keys(value), keys) and _are(base.values(value), values):
            return False
        base.clear(value)
        for key, each in zip(keys, values, strict=True):
            base.__setitem__(value, key, each)
        return True

    saved.items += values
    saved.undo.append(undo)


def _collection(value: Any, saved: Snapshot) -> None:
    base: Any = next(kind for kind in (list, deque, set) if isinstance(value, kind))
    items = list(base.__iter__(value))

    def undo() -> bool:
        if _are(base.__iter__(value), items):
            return False
        base.clear(value)
        (base.update if base is set else base.extend)(value, items)
        return True

    saved.items += items
    saved.undo.append(undo)


def _by_state(
    saved: Snapshot, get: Callable[[], Any], put: Callable[[Any], Any], same: Any = operator.is_
) -> Any:
    before = get()

    def undo() -> bool:
        if same(get(), before):
            return False
        put(before)
        return True

    saved.undo.append(undo)
    return before


def _attribute(saved: Snapshot, owner: Any, name: str, same: Any = operator.is_) -> Any:
    return _by_state(saved, partial(getattr, owner, name), partial(setattr, owner, name), same)


def _array(value: np.ndarray[Any, Any], saved: Snapshot) -> None:
    if value.flags.writeable:
        plain = np.asarray(value)
        _by_state(saved, plain.copy, partial(np.copyto, plain), lambda a, b: a.tobytes() == b.tobytes())
    if value.dtype == object:
        saved.items += value.flat


def _bytes(value: Any, saved: Snapshot) -> None:
    _by_state(saved, lambda: value[:], partial(value.__setitem__, slice(None)), operator.eq)


def _tensor(value: Tensor, saved: Snapshot) -> None:
    """Writes to its values are ops, which the tracer takes back. These changes are not."""
    if not nn.parameter.is_lazy(value):
        _attribute(saved, value, "data", lambda a, b: key_of(a) == key_of(b))
    if value.is_leaf:
        _attribute(saved, value, "requires_grad")
        _attribute(saved, value, "grad")
    if (hooks := gradient_hooks(value)) is not None:
        saved.items.append(hooks)
    else:
        _by_state(saved, lambda: bool(gradient_hooks(value)), lambda _: (gradient_hooks(value) or {}).clear())


def _cell(value: types.CellType, saved: Snapshot) -> Any:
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


def _function(value: types.FunctionType, saved: Snapshot) -> None:
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        saved.named[name] = _cell(cell, saved)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    saved.named |= {f"<default {at}>": each for at, each in enumerate(defaults)}
    # A decorator's frame may be one that is not followed.
    saved.items += [each for each in saved.named.values() if type(each) in (type(value), types.MethodType)]


def _refers_to(find: Callable[[Any], Iterable[Any]]) -> Callable[[Any, Snapshot], None]:
    return lambda value, saved: saved.items.extend(find(value))


def _behind_proxy(proxy: Any) -> list[Any]:
    try:
        return [proxy.__repr__.__self__]
    except (ReferenceError, AttributeError):
        return []


_SAVERS: dict[Any, Callable[[Any, Snapshot], Any]] = {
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
def _saver(kind: type) -> Callable[[Any, Snapshot], Any] | None:
    return next((saver for kinds, saver in _SAVERS.items() if issubclass(kind, kinds)), None)


def _slot(value: Any, slot: Any, saved: Snapshot) -> None:
    _by_state(
        saved,
        lambda: attributes(value).get(slot.__name__, _ABSENT),
        lambda before: slot.__delete__(value) if before is _ABSENT else slot.__set__(value, before),
    )


def take(value: Any) -> Snapshot:
    """Raises ``Unsafe`` for an object whose state cannot be put back."""
    kind, saved = type(value), Snapshot()
    if saver := _saver(kind):
        saver(value, saved)
    elif not is_plain(kind):
        raise Unsafe(f"the step uses a {kind.__name__}, whose state could not be put back")
    if kind.__dictoffset__ and not issubclass(kind, threading.local):
        own = Snapshot()
        _mapping(object.__getattribute__(value, "__dict__"), own)
        saved.undo += own.undo
    for slot in slots_of(kind).values():
        _slot(value, slot, saved)
    if not issubclass(kind, threading.local):
        saved.named |= attributes(value)
    return saved
