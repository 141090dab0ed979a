"""Optimizers, and the helpers that torch's clip functions call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.nn import utils
from torch.nn.utils import clip_grad

TOTAL_NORM, GROUPING = "_get_total_norm", "_group_tensors_by_device_and_dtype"
PUBLIC_NORM = "get_total_norm"  # another name for the first, by which Accelerate and transformers clip
CLIP_BY_NORM = clip_grad.__name__, "clip_grad_norm_"
_HOMES = {TOTAL_NORM: clip_grad, GROUPING: clip_grad, PUBLIC_NORM: utils}


def takes_hooks(optimizer: Any) -> bool:
    """Wrappers often inherit from ``Optimizer`` and never initialise it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def mark_as_stepped(optimizer: Any) -> None:
    """Or a scheduler warns that it was stepped first."""
    optimizer._opt_called = True


def clip_helper(name: str) -> Callable[..., Any]:
    helper: Callable[..., Any] = getattr(_HOMES[name], name)
    return helper


def set_clip_helper(name: str, helper: Callable[..., Any]) -> None:
    setattr(_HOMES[name], name, helper)


def caller_of_helper() -> tuple[str, str] | None:
    """Asked by a stand-in for ``GROUPING``: the module and function that called the helper around it."""
    try:
        frame = sys._getframe(4)  # beyond the stand-in, the helper and its no_grad wrapper
    except ValueError:  # such as the autograd engine, on a thread of its own
        return None
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
