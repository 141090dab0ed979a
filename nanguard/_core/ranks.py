"""Lets the ranks that train one model agree."""

from __future__ import annotations

import atexit
import math
import pickle
import time
from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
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
    """Return a device whose tensors the group takes.

    Under NCCL with offloading, or gloo, it is not the model's.
    """
    kinds = device_types(group)
    if models_device.type in kinds or not kinds:
        return models_device
    return (
        _CPU if "cpu" in kinds else torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())
    )


@cache
def _pause_at_exit() -> None:
    """Make the process sleep for a moment before the interpreter shuts down, so that gloo's threads finish.

    Such a thread wakes the caller of a collective first, and frees the collective's tensors afterwards, for
    which it needs the GIL. If it still waits for the GIL when the interpreter shuts down, the process aborts
    with "terminate called without an active exception". DDP alone can cause that, but the guard adds a
    collective to the very end of the last step. Neither a barrier nor ``destroy_process_group`` prevents it.
    """
    atexit.register(time.sleep, 0.1)


class Ranks:
    """The ranks that some process groups span, such as the dimensions of a device mesh.

    Attributes:
        rank: This process's global rank.
        size: How many ranks there are.
        root_of_size: A norm that all of them have, divided by this, is each one's share of it.
        is_main: Whether this is the lowest of them.
        carried: A second number, which ``total`` replaces by its sum at no further cost. All ranks set it, or
            none.
    """

    def __init__(self, groups: Sequence[Any] = (), device: torch.device = _CPU) -> None:
        members = {frozenset(dist.get_process_group_ranks(group)): group for group in groups}
        widest = {own: g for own, g in members.items() if len(own) > 1 and not any(own < o for o in members)}
        self.rank = global_rank()
        self.carried: float | None = None
        self.size = min(math.prod(map(len, widest)), world_size())
        self.root_of_size = math.sqrt(self.size)
        self.is_main = all(self.rank == min(own) for own in widest)
        spans_world = len(widest) > 1 and self.size == world_size()
        self._groups = [dist.group.WORLD] if spans_world else list(widest.values())
        self._device = _carrier(self._groups[0], device) if self._groups else device
        if self._groups:
            _pause_at_exit()

    def total(self, share: Tensor | float) -> float:
        """Return the sum of one number from each rank. It is a sum because gloo's MAX drops a NaN."""
        if not self._groups:
            return float(share)
        if self._device == _CPU and not isinstance(share, Tensor):
            return self._total_on_host(share)
        summed = (
            share.to(self._device)
            if isinstance(share, Tensor)
            else torch.full((), share, dtype=torch.float32, device=self._device)
        )
        if self.carried is not None:
            summed = torch.stack([summed.float(), summed.new_full((), self.carried, dtype=torch.float32)])
        for group in self._groups:
            dist.all_reduce(summed, group=group)
        if self.carried is None:
            return float(summed)
        result, self.carried = summed.tolist()
        return float(result)

    def _total_on_host(self, share: float) -> float:
        """Sum in an array's own memory, which spares a small model's step the ops that fill and read it."""
        numbers = array("f", [share] if self.carried is None else [share, self.carried])
        for group in self._groups:
            dist.all_reduce(torch.frombuffer(numbers, dtype=torch.float32), group=group)
        if self.carried is not None:
            self.carried = numbers[1]
        return numbers[0]

    def gather(self, item: _T) -> dict[int, _T]:
        """Return every rank's item, by global rank. It pickles, so it is not for clean steps."""
        items = {self.rank: item}
        for group in self._groups:
            items = {rank: each for part in self._all_gather(items, group) for rank, each in part.items()}
        return dict(sorted(items.items()))

    def _all_gather(self, item: _T, group: Any) -> list[_T]:
        """Do as ``all_gather_object``, but on the device that training uses.

        In a group with two backends, torch sends objects by the CPU's. The thread of ``async_save`` talks on
        that one too, and the two would garble each other's collectives.
        """
        data, ranks = pickle.dumps(item), dist.get_world_size(group)
        sizes = [torch.zeros(1, dtype=torch.int64, device=self._device) for _ in range(ranks)]
        dist.all_gather(sizes, torch.full((1,), len(data), device=self._device), group)
        longest = int(torch.cat(sizes).max())
        own = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8).to(self._device)
        parts = [torch.empty_like(own) for _ in range(ranks)]
        dist.all_gather(parts, own, group)
        # pickle.loads ignores the padding.
        return [pickle.loads(part.tobytes()) for part in torch.stack(parts).cpu().numpy()]


def merge_counts(pieces: Iterable[tuple[str, Shard, Counts]]) -> dict[str, Counts]:
    """Add up the shards of each tensor, counting a shard that several ranks hold once."""
    worst: dict[tuple[str, Shard], Counts] = {}
    for name, shard, counts in pieces:
        worst[name, shard] = max(worst.get((name, shard), counts), counts, key=total)
    merged: dict[str, Counts] = {}
    for (name, _), counts in worst.items():
        merged[name] = merged.get(name, Counts()) + counts
    return merged
