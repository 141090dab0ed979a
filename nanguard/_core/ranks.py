"""Lets the ranks that train one model agree."""

from __future__ import annotations

import atexit
import hashlib
import math
import pickle
import time
from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nanguard._incident import Counts, total
from nanguard._torch.distributed import device_types, global_rank, world_size

_CPU = torch.device("cpu")
_T = TypeVar("_T")
Shard = Hashable  # equal on the ranks that hold the same part of a tensor


class Check(NamedTuple):
    """What the check of a step has found, on one rank or on all.

    Attributes:
        is_suspect: Whether the step needs a closer look.
        norm: If not, its gradients' norm before clipping, or one rank's share of it. ``None`` if unknown.
        tally: A count that an extension has sent along.
    """

    is_suspect: bool
    norm: float | None = None
    tally: float | None = None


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
    """

    def __init__(self, groups: Sequence[Any] = (), device: torch.device = _CPU) -> None:
        members = {frozenset(dist.get_process_group_ranks(group)): group for group in groups}
        widest = {own: g for own, g in members.items() if len(own) > 1 and not any(own < o for o in members)}
        self.rank = global_rank()
        self.size = min(math.prod(map(len, widest)), world_size())
        self.root_of_size = math.sqrt(self.size)
        self.is_main = all(self.rank == min(own) for own in widest)
        spans_world = len(widest) > 1 and self.size == world_size()
        self._groups = [dist.group.WORLD] if spans_world else list(widest.values())
        self._device = _carrier(self._groups[0], device) if self._groups else device
        if self._groups:
            _pause_at_exit()

    def combine(self, own: Check) -> Check:
        """Return all ranks' check, from each one's own. It takes one sum, of one number without a tally.

        That number is the squared norm, or +Inf for a suspect step, or -Inf for an unknown norm.
        """
        if not self._groups:
            return own
        square = math.inf if own.is_suspect else -math.inf if own.norm is None else own.norm * own.norm
        return _decoded(*self.sum([square] if own.tally is None else [square, own.tally]))

    def combine_on_device(self, is_safe: Tensor, norm: Tensor, tally: float | None) -> Check:
        """Do the same for a check that has not been read from the device yet."""
        square = norm.square().masked_fill(~is_safe, math.inf)
        numbers = square[None] if tally is None else torch.stack([square, square.new_full((), tally)])
        return _decoded(*self._all_reduce(numbers.to(self._device)).tolist())

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        """Add up each of these numbers over the ranks. There is no maximum, because gloo's drops a NaN."""
        if not self._groups:
            return numbers
        if self._device != _CPU:  # filled there, as a copy from the host would wait for the device
            filled = [torch.full((1,), each, dtype=torch.float32, device=self._device) for each in numbers]
            return self._all_reduce(torch.cat(filled) if len(filled) > 1 else filled[0]).tolist()
        # In an array's own memory, which spares a small model's step the ops that fill and read a tensor.
        summed = array("f", numbers)
        self._all_reduce(torch.frombuffer(summed, dtype=torch.float32))
        return summed

    def _all_reduce(self, numbers: Tensor, **how: Any) -> Tensor:
        for group in self._groups:
            dist.all_reduce(numbers, group=group, **how)
        return numbers

    def gather(self, item: _T) -> dict[int, _T]:
        """Return every rank's item, by global rank. It pickles, so it is not for clean steps.

        The ranks first exchange their items' lengths and digests. An item that many ranks have is then sent
        and unpickled once, and they share that one object.

        ``all_gather_object`` would not do. In a group with two backends it talks by the CPU's, as does the
        thread of ``async_save``, and the two would garble each other's collectives.
        """
        if not self._groups:
            return {self.rank: item}
        data = pickle.dumps(item)
        own = len(data), int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 1
        table = torch.zeros(world_size(), 2, dtype=torch.int64, device=_CPU)
        table[self.rank] = torch.tensor(own, device=_CPU)
        keys = {rank: tuple(row) for rank, row in enumerate(self._overlay(table).tolist()) if row[0]}
        places, end = {}, 0
        for key in dict.fromkeys(keys.values()):
            places[key] = slice(end, end := end + key[0])
        sent = bytearray(end)
        sent[places[own]] = data
        received = self._overlay(torch.frombuffer(sent, dtype=torch.uint8)).numpy().data
        items = {key: pickle.loads(received[place]) for key, place in places.items()}
        return {rank: items[key] for rank, key in keys.items()}

    def _overlay(self, numbers: Tensor) -> Tensor:
        """Return what all ranks have written into a tensor of zeros. None of it may be negative."""
        return self._all_reduce(numbers.to(self._device), op=dist.ReduceOp.MAX).cpu()


def _decoded(squares: float, tally: float | None = None) -> Check:
    """Read the sum that ``Ranks.combine`` takes. One rank's +Inf and another's -Inf give a NaN."""
    if squares == -math.inf:
        return Check(False, None, tally)
    return Check(False, math.sqrt(squares), tally) if squares < math.inf else Check(True, None, tally)


def merge_counts(pieces: Iterable[tuple[str, Shard, Counts]]) -> dict[str, Counts]:
    """Add up the shards of each tensor, counting a shard that several ranks hold once."""
    worst: dict[tuple[str, Shard], Counts] = {}
    for name, shard, counts in pieces:
        worst[name, shard] = max(worst.get((name, shard), counts), counts, key=total)
    merged: dict[str, Counts] = {}
    for (name, _), counts in worst.items():
        merged[name] = merged.get(name, Counts()) + counts
    return merged
