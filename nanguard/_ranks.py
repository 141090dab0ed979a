"""Agreement between the ranks that train one model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nanguard._incident import Counts, total
from nanguard._torch.distributed import device_types

_CPU = torch.device("cpu")
_T = TypeVar("_T")
Shard = Hashable  # equal on the ranks that hold the same part of a tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def global_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def _carrier(group: Any, models_device: torch.device) -> torch.device:
    """A device whose tensors the group takes. Under NCCL with offloading, or gloo, it is not the model's."""
    kinds = device_types(group)
    if models_device.type in kinds or not kinds:
        return models_device
    return (
        _CPU if "cpu" in kinds else torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())
    )


class Ranks:
    """The ranks spanned by some process groups, such as the dimensions of a device mesh."""

    def __init__(self, groups: Sequence[Any] = (), device: torch.device = _CPU) -> None:
        members = {frozenset(dist.get_process_group_ranks(group)): group for group in groups}
        widest = {own: g for own, g in members.items() if len(own) > 1 and not any(own < o for o in members)}
        self.rank = global_rank()
        self.size = min(math.prod(map(len, widest)), world_size())
        self.is_main = all(self.rank == min(own) for own in widest)
        spans_world = len(widest) > 1 and self.size == world_size()
        self._groups = [dist.group.WORLD] if spans_world else list(widest.values())
        self._device = _carrier(self._groups[0], device) if self._groups else device

    def total(self, share: Tensor | float) -> float:
        """The sum of one number from each rank. A sum, because gloo's MAX drops a NaN."""
        if not self._groups:
            return float(share)
        summed = (
            share.to(self._device)
            if isinstance(share, Tensor)
            else torch.full((), share, dtype=torch.float32, device=self._device)
        )
        for group in self._groups:
            dist.all_reduce(summed, group=group)
        return float(summed)

    def gather(self, item: _T) -> dict[int, _T]:
        """Every rank's item, by global rank. It pickles, so it is not for clean steps."""
        items = {self.rank: item}
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            for group in self._groups:
                parts: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(parts, items, group)
                items = {rank: each for part in parts for rank, each in part.items()}
        return dict(sorted(items.items()))


def merge_counts(pieces: Iterable[tuple[str, Shard, Counts]]) -> dict[str, Counts]:
    """Add up the shards of each tensor, counting a shard that several ranks hold once."""
    worst: dict[tuple[str, Shard], Counts] = {}
    for name, shard, counts in pieces:
        worst[name, shard] = max(worst.get((name, shard), counts), counts, key=total)
    merged: dict[str, Counts] = {}
    for (name, _), counts in worst.items():
        merged[name] = merged.get(name, Counts()) + counts
    return merged
