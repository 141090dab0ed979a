"""Reads how long the other ranks will wait for this one."""

from __future__ import annotations

import math
import time
from contextlib import suppress

import torch.distributed as dist

from nanguard._core.ranks import world_size

_DEFAULT_TIMEOUT = 600.0  # seconds, as under NCCL, whose default is the shortest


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
