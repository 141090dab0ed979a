"""Optimizers, and the helpers that torch's clip functions call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn.utils import clip_grad

TOTAL_NORM, GROUPING = "_get_total_norm", "_group_tensors_by_device_and_dtype"


def takes_hooks(optimizer: Any) -> bool:
    """Wrappers often inherit from ``Optimizer`` and never initialise it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def mark_as_stepped(optimizer: Any) -> None:
    """Or a scheduler warns that it was stepped first."""
    optimizer._opt_called = True


def clip_helper(name: str) -> Callable[..., Any]:
    helper: Callable[..., Any] = getattr(clip_grad, name)
    return helper


def set_clip_helper(name: str, helper: Callable[..., Any]) -> None:
    setattr(clip_grad, name, helper)
