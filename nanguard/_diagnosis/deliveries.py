"""What the data loaders have delivered lately: each batch's keys, and enough of its values to know it by.

The batches themselves are not kept. They may be large, hold shared memory, or be written to later.
"""

from __future__ import annotations

import weakref
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nanguard._diagnosis.batch import leaves
from nanguard._torch import loaders

_WHOLE_BYTES = 256 << 10  # a tensor up to this size is copied whole
_SAMPLED, _SAMPLED_PER_ROW = 1 << 14, 16  # elements that are copied of a larger one
_MOST_TENSORS = 32  # of a batch
_MOST_BYTES, _MOST_BATCHES = 32 << 20, 256  # of a loader
_FEWEST = 2  # batches, however large: a framework fetches one ahead
_AHEAD = 8  # batches that outlast a step, for loops that prefetch


class Sketch(NamedTuple):
    """Every ``stride``-th element of each row of a tensor."""

    values: Tensor
    shape: torch.Size
    stride: int


class Delivery(NamedTuple):
    keys: Any
    sketches: list[Sketch]
    samples: list[Any] | None
    nbytes: int  # that this record keeps alive
    bytes_so_far: int  # that its loader's records have taken, up to and with this one


def has_plain_rows(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.ndim > 0 and tensor.numel() > 0


class Trail:
    """One loader's latest deliveries. A prefetching thread may add to them."""

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque(maxlen=_MOST_BATCHES)

    def bytes_kept(self) -> int:
        if not self.deliveries:
            return 0
        oldest, newest = self.deliveries[0], self.deliveries[-1]
        return newest.bytes_so_far - oldest.bytes_so_far + oldest.nbytes

    def hear(self, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        deliveries, sketches = self.deliveries, []
        try:
            size = batch_size = 0
            for _, tensor in islice(leaves(batch, None), _MOST_TENSORS):
                if has_plain_rows(tensor) and (sketch := _sketch(tensor)):
                    sketches.append(sketch)
                    size, batch_size = size + sketch.values.nbytes, batch_size + tensor.nbytes
            if samples:  # which are larger than the batch if the collate function crops them
                first = sum(each.nbytes for _, each in leaves(samples[0], None) if has_plain_rows(each))
                size += max(batch_size, first * len(samples))
            total = size + (deliveries[-1].bytes_so_far if deliveries else 0)
            deliveries.append(Delivery(keys, sketches, samples, size, total))
            while len(deliveries) > _FEWEST and self.bytes_kept() > _MOST_BYTES:
                deliveries.popleft()
        except Exception:  # a batch that cannot be read has no indices, and is delivered all the same
            return


def _sketch(tensor: Tensor) -> Sketch | None:
    values = tensor.detach() if tensor.requires_grad else tensor
    if tensor.nbytes <= _WHOLE_BYTES:
        return Sketch(values.clone(), tensor.shape, 1)
    if not tensor.is_contiguous():  # to flatten it would copy it
        return None
    rows = values.view(len(values), -1)
    stride = rows.shape[1] // max(_SAMPLED // len(rows), _SAMPLED_PER_ROW) | 1  # odd, unlike an image's width
    return Sketch(rows[:, ::stride].clone(), tensor.shape, stride)


class Loaders:
    """The loaders that are followed. It keeps none of them alive."""

    def __init__(self) -> None:
        self.trails: weakref.WeakKeyDictionary[DataLoader[Any], Trail] = weakref.WeakKeyDictionary()

    def follow(self, loader: Any) -> None:
        """From its next iterator on. What is no DataLoader over a map-style dataset is passed over."""
        loader = getattr(loader, "__dict__", {}).get("base_dataloader", loader)  # inside Accelerate's
        loader = getattr(loader, "__dict__", {}).get("_dataloader", loader)  # inside Fabric's
        if loaders.can_be_tapped(loader) and type(loader).__hash__ is object.__hash__:
            loaders.tap(loader, self.trails.setdefault(loader, Trail()))

    def records_behind(self, rows: int) -> set[int]:
        """How many records were collated into each of the latest batches that have so many rows."""
        latest = (each for trail in self.trails.values() for each in list(trail.deliveries))
        return {
            len(each.keys)
            for each in latest
            if isinstance(each.keys, list) and any(sketch.shape[0] == rows for sketch in each.sketches)
        }

    def bytes_kept(self) -> int:
        """Return the memory that the records take. No loader counts for more than its own limit."""
        return sum(min(each.bytes_kept(), _MOST_BYTES) for each in self.trails.values()) if self.trails else 0

    def end_step(self) -> None:
        for trail in self.trails.values() if self.trails else ():
            while len(trail.deliveries) > _AHEAD:
                trail.deliveries.popleft()

    def stop(self) -> None:
        while self.trails:
            loaders.untap(*self.trails.popitem())
