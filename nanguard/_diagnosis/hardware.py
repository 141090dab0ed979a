"""Words the verdict on the hardware: a fault that does not come back on the same data may be the device's."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from nanguard._core.training import Training
from nanguard._incident import Cause


def with_verdict(cause: Cause, device: torch.device, repeated: bool) -> Cause:
    """Return the cause with whether it came back, and where. A UUID tells a device from the host's others."""
    name = str(device)
    with suppress(AttributeError, RuntimeError):  # the CPU has none
        name += f" ({torch.get_device_module(device).get_device_properties(device).uuid})"
    return replace(cause, repeated=repeated, host=socket.gethostname(), device=name)


def not_repeated(training: Training, was_in_loss: bool, saw_custom_code: bool = False) -> Cause:
    """Return the cause for a fault that an exact replay has not brought back on this rank.

    ``was_in_loss`` says that the replayed code itself had returned the non-finite value.
    """
    cause = with_verdict(Cause(_what="unknown: it did not come back"), training.device, repeated=False)
    where = f"rank {training.ranks.rank}, host {cause.host}, device {cause.device}"
    what = "a custom kernel or the device" if saw_custom_code else "the hardware"
    other = "a race or uninitialised memory" if was_in_loss else "lie outside the watched function"
    return replace(
        cause, hint=f"the fault did not come back on replay ({where}): it may be {what}, or {other}"
    )


def with_suspect(causes: Mapping[int, Cause], so_far: Counter[int]) -> dict[int, Cause]:
    """Count each rank's faults that did not come back, and name its device from the second on.

    One alone may be a race. So may any number, if other ranks have them too.
    """
    ranks = [rank for rank, each in causes.items() if each.repeated is False]
    so_far.update(ranks)
    named = dict(causes)
    for rank in ranks if len(so_far) == 1 and so_far.total() > 1 else ():
        cause = causes[rank]
        suspect = (
            f"{so_far[rank]} faults have not come back, all on rank {rank}, so device {cause.device} of "
            f"host {cause.host} is suspect: test it, or train on another"
        )
        named[rank] = replace(cause, hint=f"{cause.hint}. {suspect}")
    return named
