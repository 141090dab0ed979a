"""Optimizers, and the helpers that torch's clip functions call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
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


def _state(scaler: Any, optimizer: Any) -> dict[str, Any]:
    state: dict[str, Any] = scaler._per_optimizer_states.get(id(optimizer), {})
    return state


def scale_of(scaler: Any) -> Tensor | None:
    scale: Tensor | None = scaler._scale
    return scale


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    return _state(scaler, optimizer).get("stage") is torch.amp.grad_scaler.OptState.UNSCALED


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """What ``unscale_`` found, 0 or 1 for each device."""
    return list(_state(scaler, optimizer).get("found_inf_per_device", {}).values())


def unscales_itself(optimizer: Any) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@cache
def _code_of_step() -> Any:
    return inspect.unwrap(torch.amp.GradScaler.step).__code__  # the launcher wraps it


def is_called_by_a_scaler() -> bool:
    frame: FrameType | None = sys._getframe(1)
    step = _code_of_step()
    while frame is not None:
        if frame.f_code is step and frame.f_locals["self"].is_enabled():
            return True
        frame = frame.f_back
    return False
