"""Walks and rebuilds nested tuples, lists, mappings and dataclasses, and the plain objects that batches are.

Torch's own pytree is private, and does not look inside classes that were not registered with it, which users'
batch classes are not.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from types import (
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_NO_BATCHES = (nn.Module, Optimizer, Dataset, DataLoader, Iterator)
_DEEPEST = 4  # levels searched for an object's first tensor, and objects within objects
_WIDEST = 64  # entries searched at each level
_LONGEST = 1024  # an object with a longer list is a store of data, too slow to walk at every step
Above = tuple[int, ...] | None  # the objects that the walk is inside of; None if it enters none
_T = TypeVar("_T")


def per_type(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class, without keeping the class alive.

    ``functools.cache`` would keep it, and a class that is defined in a function may hold a model in its
    closures.
    """
    known: dict[int, _T] = {}

    def cached(kind: type) -> _T:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            weakref.finalize(kind, known.pop, id(kind), None)
        return known[id(kind)]

    return cached


@per_type
def native_base(kind: type) -> type | None:
    """Return the nearest base class that keeps state where Python cannot see it, if there is one."""
    for base in kind.__mro__:
        methods = (m for m in vars(base).values() if type(m) in (MethodDescriptorType, WrapperDescriptorType))
        has_state = base.__basicsize__ > object.__basicsize__ and base is not SimpleNamespace
        if has_state and any(method.__objclass__ is base for method in methods):
            return base
    return None


@per_type
def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's ``__slots__``, inherited ones too, by name."""
    declared = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: slot for items in declared for name, slot in items if type(slot) is MemberDescriptorType}


def attributes(value: Any) -> dict[str, Any]:
    """Return what an object stores in its ``__dict__`` and slots, without running any of its code."""
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in slots_of(kind).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


@per_type
def _is_copyable(kind: type) -> bool:
    """Return whether an object of this type may be a batch, and can be copied by its attributes."""
    return not (native_base(kind) or issubclass(kind, _NO_BATCHES) or hasattr(kind, "__del__"))


def _holds_arrays(value: Any, depth: int = _DEEPEST) -> bool:
    """Return whether a short search finds a tensor or a numpy array in a value."""
    if isinstance(value, Tensor | np.ndarray):
        return True
    if isinstance(value, tuple | list | dict):
        children = value.values() if isinstance(value, dict) else value
    else:
        children = attributes(value).values() if _is_copyable(type(value)) else ()
    return depth > 0 and any(_holds_arrays(child, depth - 1) for child in islice(children, _WIDEST))


def _children(value: Any, above: Above) -> tuple[Mapping[Any, Any], bool] | None:
    """Return what a container holds, and whether the keys are attribute names. A leaf gives ``None``."""
    if type(value) in SCALARS or isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return value, False
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None)
        return (dict(zip(names, value, strict=True)), True) if names else (dict(enumerate(value)), False)
    if above and (id(value) in above or len(above) >= _DEEPEST):
        return None
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names}, True
    if above is None or not _is_copyable(type(value)):
        return None
    held = attributes(value)
    is_store = any(isinstance(each, list | dict) and len(each) > _LONGEST for each in held.values())
    return (held, True) if not is_store and _holds_arrays(value) else None


def _like(value: Any, children: dict[Any, Any]) -> Any:
    """Return a container of the same type around other children."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return kind(*children.values()) if hasattr(value, "_fields") else kind(children.values())
    # Only these mappings are known not to share their contents with a shallow copy.
    by_key = isinstance(value, MutableMapping) and (isinstance(value, dict) or hasattr(kind, "__copy__"))
    if isinstance(value, Mapping) and not by_key:
        return kind(children)
    if by_key or dataclasses.is_dataclass(value):
        value = copy.copy(value)
    else:  # copy.copy would recurse for ever in many a __getattr__
        value = (SimpleNamespace if isinstance(value, SimpleNamespace) else object).__new__(kind)
    for key, child in children.items():
        if by_key:
            value[key] = child
        elif kind.__dictoffset__ and key not in slots_of(kind):
            vars(value)[key] = child
        else:
            object.__setattr__(value, key, child)
    return value


def _leaves(value: Any, path: str | None, above: Above) -> Iterator[tuple[str, Any]]:
    """Yield the leaves for ``leaves`` and ``batch_leaves``."""
    if (found := _children(value, above)) is None:
        yield path or "", value
        return
    children, by_name = found
    above = (*above, id(value)) if by_name and above is not None else above
    for key, child in children.items():
        yield from _leaves(
            child, path if path is None else path + (f".{key}" if by_name else f"[{key!r}]"), above
        )


def _rebuild(value: Any, change: Callable[[Any], Any], is_leaf: Any, above: Above) -> Any:
    """Do the work of ``rebuild`` and ``rebuild_batch``."""
    kind = type(value)
    if kind is Tensor or (is_leaf and is_leaf(value)):
        return change(value)
    if kind is tuple or kind is list or kind is dict:  # at speed: a batch is rebuilt at every step
        changed = []
        for child in value.values() if kind is dict else value:
            is_simple = type(child) is Tensor or type(child) in SCALARS
            changed.append(change(child) if is_simple else _rebuild(child, change, is_leaf, above))
        return dict(zip(value, changed)) if kind is dict else kind(changed)  # noqa: B905
    if (found := _children(value, above)) is None:
        return change(value)
    above = (*above, id(value)) if found[1] and above is not None else above
    return _like(value, {key: _rebuild(child, change, is_leaf, above) for key, child in found[0].items()})


def are_same(first: Iterable[Any], second: Sequence[Any]) -> bool:
    """Return whether two sequences hold the very same objects."""
    now = list(first)
    return len(now) == len(second) and all(map(operator.is_, now, second))


def parts_of(value: Any, enters_objects: bool) -> tuple[Mapping[Any, Any], bool]:
    """Return what a value holds one level down, and whether it is an object and no container."""
    if found := _children(value, None):
        return found[0], False
    return attributes(value) if enters_objects and not isinstance(value, type | ModuleType) else {}, True


def leaves(value: Any, path: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its place below ``path``. Without a path the places are empty, which is faster."""
    return _leaves(value, path, None)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors among a value's leaves."""
    return (leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor))


def rebuild(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Return new containers around changed leaves. ``is_leaf`` may hand a whole container to ``change``."""
    return _rebuild(value, change, is_leaf, None)


def is_batch_object(value: Any) -> bool:
    """Return whether ``batch_leaves`` looks inside a value."""
    return _children(value, ()) is not None


def batch_leaves(value: Any, path: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield leaves as ``leaves`` does, and also from plain objects that hold tensors or arrays."""
    return _leaves(value, path, ())


def rebuild_batch(
    value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Rebuild as ``rebuild`` does, and also the plain objects that hold tensors or arrays."""
    return _rebuild(value, change, is_leaf, ())


def loss_in(result: Any) -> Tensor | None:
    """Return the loss in a step's result: a tensor, the first of a tuple, or the entry named ``loss``."""
    if not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif hasattr(result, "loss"):
            result = result.loss
        elif isinstance(result, tuple | list) and result:
            result = result[0]
    return result if isinstance(result, Tensor) else None
