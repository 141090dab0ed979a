"""Lets a rank whose forward has raised go on to backward in step with the other ranks of its DDP model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"  # DDP's methods around the module's forward


def collectives_of(ddp: Any) -> int:
    """Count the collectives of the model's process group. It stays 0 on a backend that keeps no count."""
    try:
        return int(ddp.process_group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0


def make_up_forwards(ddp: Any, loss: Tensor, missing: int, is_inside: bool) -> None:
    """Do what DDP would have done around the forwards that an error has cut short or left out.

    Before a forward DDP may broadcast buffers and rebuild its buckets, which the other ranks wait for. After
    it, the reducer is told to expect a backward, and which parameters that will reach. So it is told again
    even after a whole forward, since ``loss`` reaches other parameters than the real output did.
    """
    before: Callable[..., Any] = getattr(ddp, BEFORE_FORWARD)
    after: Callable[..., Any] = getattr(ddp, AFTER_FORWARD)
    if is_inside:
        after(loss)
    for _ in range(missing):
        before(loss)
        after(loss)
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])
