"""Batches: tensors in tuples, lists, mappings and plain objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanguard import _tree
from nanguard._measure.kernels import local

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LEAVES = (Tensor, np.ndarray)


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


def leaves(value: Any, path: str | None = "") -> Iterator[tuple[str, Tensor]]:
    for place, leaf in _tree.batch_leaves(value, path):
        if isinstance(leaf, Tensor):
            yield place, leaf
        elif isinstance(leaf, np.ndarray):  # noqa: SIM102
            if leaf.dtype.kind in "fiub" and leaf.flags.writeable and min(leaf.strides, default=0) >= 0:
                yield place, torch.from_numpy(leaf)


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
    """The leading dimension that most of the tensors share, or 0 if its entries are no samples."""
    tensors = [local(leaf) for _, leaf in inputs(arguments) if leaf.ndim and not leaf.is_nested]
    sizes = Counter(map(len, tensors))
    size = sizes.most_common(1)[0][0] if sizes else 0
    integers = (tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64) and tensor.numel())
    return 0 if len(sizes) > 1 and any(_packs(tensor.cpu(), size, sizes) for tensor in integers) else size


def _packs(index: Tensor, size: int, sizes: Collection[int]) -> bool:
    """Whether this tensor shows the rows to be nodes, edges or tokens, of fewer graphs or sequences."""
    if index.ndim > 1:
        return index.ndim == 2 and len(index) == 2 and size != 2  # the ends of each edge
    if len(index) != size:  # lengths, or offsets
        return len(index) < size and size in (int(index.sum()), int(index[-1]))
    owners = int(index[-1]) + 1
    is_ordered = int(index[0]) == 0 and bool((index.diff() >= 0).all())
    return is_ordered and owners < size and (owners in sizes or (owners + 1) in sizes)


def with_rows(arguments: Arguments, rows: Sequence[int]) -> Arguments:
    """A batch of the same size, made of the given rows of this one."""
    size, index = len(rows), list(rows)

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [leaf[row] for row in rows]
        if not isinstance(leaf, _LEAVES) or not leaf.ndim or len(leaf) != size:
            return leaf
        return (
            leaf.detach()[index].requires_grad_(leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf[index]
        )

    def is_per_row(items: Any) -> bool:
        return isinstance(items, list) and len(items) == size and set(map(type, items)) <= _tree.SCALARS

    changed: Arguments = _tree.rebuild_batch(arguments, pick, is_per_row)
    return changed
