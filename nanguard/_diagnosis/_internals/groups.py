"""Reads how long the other ranks will wait for this one, and what a rerun must know of them and of FSDP."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from nanguard._core.ranks import world_size
from nanguard._torch import or_else
from nanguard._torch.distributed import groups_of

_DEFAULT_TIMEOUT = 600.0  # seconds, as under NCCL, whose default is the shortest
_WAIT_FOR_ERRORS = 30.0  # seconds


def search_deadline() -> float:
    """Return when a search that begins now must end: after a third of the shortest timeout of any group."""
    if world_size() == 1:
        return math.inf
    timeouts = []
    with suppress(AttributeError):
        for group in list(dist.distributed_c10d._world.pg_map):
            for device in group._device_types:
                with suppress(AttributeError, RuntimeError):  # a backend that does not tell
                    timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return time.monotonic() + min(timeouts, default=_DEFAULT_TIMEOUT) / 3


@or_else(lambda _: False, "an error while the ranks run a step again ends the run")
def have_all_reached(key: str) -> bool:
    """Return whether all ranks call this with the same key, and soon.

    It goes by the store. Another rank may be waiting in a collective, which a collective here would garble.
    """
    store, end = dist.distributed_c10d._get_default_store(), time.monotonic() + _WAIT_FOR_ERRORS
    store.add(key, 1)
    while (is_short := store.add(key, 0) % world_size() != 0) and time.monotonic() < end:
        time.sleep(0.05)
    return not is_short


def keeps_whole_gradients(fsdp1: list[Any], fsdp2: list[Any]) -> bool:
    """Return whether FSDP is set to keep a backward's gradients for a later one, as under ``no_sync``."""
    groups = (group for module in fsdp2 for group in groups_of(module._get_fsdp_state()))
    reduces = all(group.reduce_grads and group.all_reduce_grads for group in groups)
    return not (reduces and all(each._sync_gradients for each in fsdp1))
