"""What a GradScaler keeps to itself."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor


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
