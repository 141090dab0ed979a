"""Gathers an FSDP model's weights for a replay. Every rank takes part, whichever one replays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from nanguard._diagnosis.call import Call
from nanguard._measure.kernels import local
from nanguard._names import is_a, named_modules
from nanguard._setup import Setup
from nanguard._torch import fsdp

_MOST_HOST_BYTES = 2 << 30
_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"


def others_of(setup: Setup, calls: Sequence[Call]) -> list[nn.Module]:
    """The modules of a Trainer's other sharded models, such as DPO's reference. They span the same ranks."""
    held = next((vars(call.trainer).values() for call in calls if call.trainer is not None), ())
    models = [each for each in held if isinstance(each, nn.Module) and is_a(each, _FSDP1, _FSDP2)]
    guarded = {id(module) for _, module in setup.modules}
    return [module for _, module in named_modules(models) if id(module) not in guarded]


def all_can_gather(setup: Setup, others: Sequence[nn.Module]) -> bool:
    """Every rank must call it. None gathers unless all have room, and know of the same models."""
    counts = set(setup.ranks.gather(len(others) if has_room(setup, others) else None).values())
    return counts == {len(others)}


def has_room(setup: Setup, others: Sequence[nn.Module] = ()) -> bool:
    """On this rank, and with a wide margin: to run out of memory inside a collective would hang the rest."""
    held = [*setup.parameters, *(each for module in others for each in module.parameters(recurse=False))]
    size = sum(local(parameter).nbytes for parameter in held) * setup.ranks.size
    device = setup.device
    if setup.is_reducing():
        return False
    if device.type == "cuda":
        return 4 * size < torch.cuda.mem_get_info(device)[0] + _cached(device)
    return device.type == "cpu" and size <= _MOST_HOST_BYTES


def _cached(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def gathered(setup: Setup, others: Sequence[Any] = ()) -> Iterator[None]:
    with ExitStack() as stack:
        for module in (*setup.fsdp2, *(each for each in others if is_a(each, _FSDP2))):
            stack.enter_context(fsdp.unsharded(module))
        for root in filter(fsdp.is_root, (*setup.fsdp1, *(each for each in others if is_a(each, _FSDP1)))):
            stack.enter_context(root.summon_full_params(root, writeback=False))
        yield
