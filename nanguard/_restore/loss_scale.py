"""Every use of a GradScaler's internals."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from nanguard._hooks.patches import Patches
from nanguard._incident import refusal


class Scaler:
    """Keeps the scale still over a withheld step, and at 1 or more over routine overflows."""

    def __init__(self, scaler: Any, patches: Patches) -> None:
        self._scaler = scaler
        self._withheld = self._overflowed = False
        patches.wrap(scaler, "update", self._update)

    def _state(self, optimizer: Any) -> dict[str, Any]:
        return self._scaler._per_optimizer_states.get(id(optimizer), {})

    def frozen_scale(self, optimizer: Any) -> Tensor | float:
        """The factor that is in the optimizer's gradients now, left on the device."""
        unscaled = self._state(optimizer).get("stage") is OptState.UNSCALED
        return 1.0 if unscaled or self._scaler._scale is None else self._scaler._scale.clone()

    def can_back_off(self) -> bool:
        return self._scaler.get_scale() > 1

    def forgive(self, optimizer: Any) -> None:
        """The guard has dealt with what ``unscale_`` found."""
        for found in self._state(optimizer).get("found_inf_per_device", {}).values():
            found.zero_()

    def withhold(self, optimizer: Any) -> None:
        self.forgive(optimizer)
        self._withheld = True

    def insist(self, optimizer: Any) -> None:
        """Make sure that the scaler skips, even if the overflow is in gradients that it does not check."""
        self._overflowed = True
        unscales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
        if self._state(optimizer).get("stage", OptState.READY) is OptState.READY and not unscales_itself:
            self._scaler.unscale_(optimizer)
        for found in self._state(optimizer).get("found_inf_per_device", {}).values():
            found.fill_(1.0)

    def _update(self, original: Callable[..., None], new_scale: Any = None) -> None:
        if new_scale is None and self._withheld and not self._overflowed:
            original(float(self._scaler.get_scale()))  # ends the iteration, and counts no clean step
        else:
            original(new_scale)
            if self._overflowed and new_scale is None:
                self._scaler._scale.clamp_(min=1.0)
        self._withheld = self._overflowed = False


def refuse_undeclared_scaler() -> None:
    """Raise if the optimizer is being stepped by a GradScaler that the guard was not given."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.amp.GradScaler.step.__code__ and frame.f_locals["self"].is_enabled():
            raise refusal(
                "a GradScaler that it was not given",
                "its routine overflows would pass for faults. Pass it as protect(..., scaler=scaler), "
                "or leave loss scaling to the framework",
            )
        frame = frame.f_back
