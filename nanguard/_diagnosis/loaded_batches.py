"""Records each batch that a DataLoader has lately yielded: its keys, and enough values to recognise it.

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


class Fingerprint(NamedTuple):
    """A copy of enough of a tensor's elements to recognise its rows.

    Attributes:
        values: Every ``stride``-th element of each row.
        shape: The shape of the whole tensor.
        stride: 1 for a tensor that is small enough to copy whole.
    """

    values: Tensor
    shape: torch.Size
    stride: int


class LoadedBatch(NamedTuple):
    """The record of one batch that a loader has yielded.

    Attributes:
        keys: What the sampler asked the dataset for, which is usually a list of indices.
        fingerprints: One for each tensor of the batch.
        samples: What a collate function of the user's was given, if it ran in this process.
        nbytes: The memory that this record keeps alive.
        bytes_so_far: The sum of ``nbytes`` over its loader's records, up to and including this one.
    """

    keys: Any
    fingerprints: list[Fingerprint]
    samples: list[Any] | None
    nbytes: int
    bytes_so_far: int


def has_plain_rows(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and has rows with elements in them."""
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.ndim > 0 and tensor.numel() > 0


class RecentBatches:
    """One loader's latest batches, within a memory limit. A prefetching thread may add to them."""

    def __init__(self) -> None:
        self.batches: deque[LoadedBatch] = deque(maxlen=_MOST_BATCHES)

    def bytes_kept(self) -> int:
        if not self.batches:
            return 0
        oldest, newest = self.batches[0], self.batches[-1]
        return newest.bytes_so_far - oldest.bytes_so_far + oldest.nbytes

    def record(self, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        """Record a batch, and drop the oldest records that exceed the limit."""
        batches, fingerprints = self.batches, []
        try:
            size = batch_size = 0
            for _, tensor in islice(leaves(batch, None), _MOST_TENSORS):
                if has_plain_rows(tensor) and (fingerprint := _fingerprint(tensor)):
                    fingerprints.append(fingerprint)
                    size, batch_size = size + fingerprint.values.nbytes, batch_size + tensor.nbytes
            if samples:  # which are larger than the batch if the collate function crops them
                first = sum(each.nbytes for _, each in leaves(samples[0], None) if has_plain_rows(each))
                size += max(batch_size, first * len(samples))
            total = size + (batches[-1].bytes_so_far if batches else 0)
            batches.append(LoadedBatch(keys, fingerprints, samples, size, total))
            while len(batches) > _FEWEST and self.bytes_kept() > _MOST_BYTES:
                batches.popleft()
        except Exception:  # a batch that cannot be read has no indices, and is yielded all the same
            return


def _fingerprint(tensor: Tensor) -> Fingerprint | None:
    """Return a tensor's fingerprint, or ``None`` if to make it would copy a large tensor."""
    values = tensor.detach() if tensor.requires_grad else tensor
    if tensor.nbytes <= _WHOLE_BYTES:
        return Fingerprint(values.clone(), tensor.shape, 1)
    if not tensor.is_contiguous():  # to flatten it would copy it
        return None
    rows = values.view(len(values), -1)
    stride = rows.shape[1] // max(_SAMPLED // len(rows), _SAMPLED_PER_ROW) | 1  # odd, unlike an image's width
    return Fingerprint(rows[:, ::stride].clone(), tensor.shape, stride)


class Loaders:
    """The DataLoaders that are followed, each with its recent batches. It keeps no loader alive."""

    def __init__(self) -> None:
        self.recent: weakref.WeakKeyDictionary[DataLoader[Any], RecentBatches] = weakref.WeakKeyDictionary()

    def follow(self, loader: Any) -> None:
        """Record a loader's batches, from its next iterator on.

        Anything but a DataLoader over a map-style dataset is ignored.
        """
        loader = getattr(loader, "__dict__", {}).get("base_dataloader", loader)  # inside Accelerate's
        loader = getattr(loader, "__dict__", {}).get("_dataloader", loader)  # inside Fabric's
        if loaders.can_be_followed(loader) and type(loader).__hash__ is object.__hash__:
            loaders.add_listener(loader, self.recent.setdefault(loader, RecentBatches()))

    def records_behind(self, rows: int) -> set[int]:
        """Return how many records were collated into each recent batch that has this many rows."""
        latest = (each for recent in self.recent.values() for each in list(recent.batches))
        return {
            len(each.keys)
            for each in latest
            if isinstance(each.keys, list)
            and any(fingerprint.shape[0] == rows for fingerprint in each.fingerprints)
        }

    def bytes_kept(self) -> int:
        """Return the memory that the records take. No loader counts for more than its own limit."""
        return sum(min(each.bytes_kept(), _MOST_BYTES) for each in self.recent.values()) if self.recent else 0

    def end_step(self) -> None:
        """Forget the step's batches, but for the last few, which the loop may have fetched ahead."""
        for recent in self.recent.values() if self.recent else ():
            while len(recent.batches) > _AHEAD:
                recent.batches.popleft()

    def stop(self) -> None:
        """Stop following every loader, and leave each as it was."""
        while self.recent:
            loaders.remove_listener(*self.recent.popitem())
