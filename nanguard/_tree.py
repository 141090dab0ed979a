"""The one walker over nested tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def _children(value: Any) -> tuple[Mapping[Any, Any], bool] | None:
    """What a container holds, and whether the keys are attribute names. ``None`` for a leaf."""
    if type(value) in SCALARS or isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return value, False
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None)
        return (dict(zip(names, value, strict=True)), True) if names else (dict(enumerate(value)), False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names}, True
    return None


def _like(value: Any, children: dict[Any, Any]) -> Any:
    """A container of the same type around other children."""
    kind = type(value)
    if kind is dict:
        return children
    if isinstance(value, tuple | list):
        return kind(*children.values()) if hasattr(value, "_fields") else kind(children.values())
    # Only these mappings are known not to share their contents with a shallow copy.
    is_copyable = isinstance(value, MutableMapping) and (isinstance(value, dict) or hasattr(kind, "__copy__"))
    if isinstance(value, Mapping) and not is_copyable:
        return kind(children)
    value = copy.copy(value)
    for key, child in children.items():
        if is_copyable:
            value[key] = child
        else:
            object.__setattr__(value, key, child)
    return value


def leaves(value: Any, path: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each leaf, with its place below ``path``. Without a path the places are empty, which is faster."""
    if (found := _children(value)) is None:
        yield path or "", value
        return
    for key, child in found[0].items():
        yield from leaves(child, path if path is None else path + (f".{key}" if found[1] else f"[{key!r}]"))


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor))


def rebuild(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """New containers around changed leaves. ``is_leaf`` may hand a whole container to ``change``."""
    if (found := _children(value)) is None or (is_leaf and is_leaf(value)):
        return change(value)
    return _like(value, {key: rebuild(child, change, is_leaf) for key, child in found[0].items()})
