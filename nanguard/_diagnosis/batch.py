"""Batches: tensors in tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanguard._tensors import local

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LEAVES = (Tensor, np.ndarray)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def loss_in(result: Any) -> Tensor | None:
    """The loss in what a step returns: a tensor, the first of a tuple, or the entry named ``loss``."""
    if not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif hasattr(result, "loss"):
            result = result.loss
        elif isinstance(result, tuple | list) and result:
            result = result[0]
    return result if isinstance(result, Tensor) else None


def _fields(value: Any) -> list[str]:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)
    return (
        [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        if is_instance
        else []
    )


def rebuild(value: Any, change: Callable[[Any], Any], lists: Callable[[list[Any]], Any] | None = None) -> Any:
    """New containers around changed tensors and arrays. ``lists`` may replace a whole list instead."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return {key: rebuild(each, change, lists) for key, each in value.items()}
    if kind is tuple:
        return tuple([rebuild(each, change, lists) for each in value])
    if isinstance(value, _LEAVES):
        return change(value)
    if isinstance(value, tuple | list):
        if lists and isinstance(value, list) and (replacement := lists(value)) is not None:
            return replacement
        items = [rebuild(each, change, lists) for each in value]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if isinstance(value, Mapping):
        changed = {key: rebuild(each, change, lists) for key, each in value.items()}
        # Only these are known not to share their contents with a shallow copy.
        if isinstance(value, MutableMapping) and (isinstance(value, dict) or hasattr(kind, "__copy__")):
            value = copy.copy(value)
            for key, each in changed.items():
                value[key] = each
            return value
        return kind(changed)
    if names := _fields(value):
        value = copy.copy(value)
        for name in names:
            object.__setattr__(value, name, rebuild(getattr(value, name), change, lists))
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "fiub" and value.flags.writeable and min(value.strides, default=0) >= 0:
            yield path, torch.from_numpy(value)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from leaves(each, f"{path}[{key!r}]")
    elif names := getattr(value, "_fields", None) if isinstance(value, tuple) else _fields(value):
        for name in names:
            yield from leaves(getattr(value, name), f"{path}.{name}")
    elif isinstance(value, tuple | list):
        for index, each in enumerate(value):
            yield from leaves(each, f"{path}[{index}]")


def inputs(arguments: Arguments) -> list[tuple[str, Tensor]]:
    """The tensors among a call's arguments, by path. An argument that alone holds rows is ``batch``."""
    args, kwargs = arguments
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    with_rows = [key for key, value in given.items() if any(leaf.ndim for _, leaf in leaves(value))]
    with_rows = with_rows or list(given)
    found: list[tuple[str, Tensor]] = []
    for key, value in given.items():
        is_the_batch = with_rows == [key] and (isinstance(key, int) or not isinstance(value, Tensor))
        found += leaves(value, "batch" if is_the_batch else f"batch[{key!r}]")
    return found


def row_count(arguments: Arguments) -> int:
    """The leading dimension that most of the tensors share."""
    sizes = Counter(local(leaf).shape[0] for _, leaf in inputs(arguments) if leaf.ndim and not leaf.is_nested)
    return sizes.most_common(1)[0][0] if sizes else 0


def with_rows(arguments: Arguments, rows: Sequence[int]) -> Arguments:
    """A batch of the same size, made of the given rows of this one."""
    size, index = len(rows), list(rows)

    def pick(leaf: Any) -> Any:
        if not leaf.ndim or len(leaf) != size:
            return leaf
        return (
            leaf.detach()[index].requires_grad_(leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf[index]
        )

    def pick_from_list(items: list[Any]) -> list[Any] | None:
        per_row = len(items) == size and all(type(item) in _SCALARS for item in items)
        return [items[row] for row in rows] if per_row else None

    changed: Arguments = rebuild(arguments, pick, pick_from_list)
    return changed
