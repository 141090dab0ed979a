"""Gathers an FSDP model's weights for a replay. Every rank takes part, whichever one replays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from nanguard._measure.kernels import local
from nanguard._setup import Setup
from nanguard._torch import fsdp

_MOST_HOST_BYTES = 2 << 30


def has_room(setup: Setup) -> bool:
    """On this rank, and with a wide margin: to run out of memory inside a collective would hang the rest."""
    size = sum(local(parameter).nbytes for parameter in setup.parameters) * setup.ranks.size
    device = setup.device
    if setup.is_reducing():
        return False
    if device.type == "cuda":
        return 4 * size < torch.cuda.mem_get_info(device)[0] + _cached(device)
    return device.type == "cpu" and size <= _MOST_HOST_BYTES


def _cached(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def gathered(setup: Setup) -> Iterator[None]:
    with ExitStack() as stack:
        for module in setup.fsdp2:
            stack.enter_context(fsdp.unsharded(module))
        for root in filter(fsdp.is_root, setup.fsdp1):
            stack.enter_context(root.summon_full_params(root, writeback=False))
        yield
