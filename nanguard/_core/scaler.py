"""Keeps a GradScaler's scale unchanged over a skipped step, and keeps it from sinking under a real fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard._core.policy import LOWEST_SCALE, Decision, History
from nanguard._core.training import Training
from nanguard._patches import Patches
from nanguard._torch.optim import has_unscaled, overflow_flags, require_scaler_state, unscales_itself


class LossScale:
    """Makes one GradScaler follow the guard's verdicts, by wrapping its ``update``."""

    def __init__(self, scaler: Any, patches: Patches) -> None:
        self._scaler = scaler
        self._decisions: list[Decision] = []  # since the scaler's latest update
        self._before_overflows: float | None = None  # the scale at which the present run of them began
        self._has_failed = False  # whether that run has outlasted the lowest scale
        self._hid_outlier = False  # whether a finite outlier ended it, so the scale need not stay low
        patches.wrap(scaler, "update", self._update)

    @property
    def value(self) -> float:
        return float(self._scaler.get_scale())

    def history(self) -> History:
        return History(loss_scale=self.value, scaling_failed=self._has_failed)

    def follow(self, decision: Decision, optimizer: Any, is_outlier: bool) -> None:
        """Make the scaler's own verdict agree with the guard's."""
        self._decisions.append(decision)
        self._hid_outlier |= is_outlier and self._before_overflows is not None
        is_overflow = decision.update == "leave_to_scaler"
        if is_overflow:
            self._before_overflows = self._before_overflows or self.value
            if not has_unscaled(self._scaler, optimizer) and not unscales_itself(optimizer):
                self._scaler.unscale_(optimizer)
        if is_overflow or decision.action:
            for flag in overflow_flags(self._scaler, optimizer):
                flag.fill_(is_overflow)

    def _update(self, original: Callable[..., None], new_scale: Any = None) -> None:
        """Update the scale as usual after clean steps and routine overflows, and leave it after a skip."""
        decisions, self._decisions = self._decisions, []
        floors = [each.lowest_scale for each in decisions if each.update == "leave_to_scaler"]
        if new_scale is not None or all(each.update == "apply" for each in decisions):
            if new_scale is None and self._hid_outlier:
                new_scale = self._before_overflows
            self._before_overflows, self._has_failed, self._hid_outlier = None, False, False
            original(new_scale)
        elif floors:
            original()
            if self.value < max(floors):
                original(max(floors))
        elif self._before_overflows and self.value <= LOWEST_SCALE:
            self._has_failed = True
            original(min(self._before_overflows, 1.0))
        else:
            original(self.value)  # ends the iteration, and counts no clean step


class LossScales:
    """Holds a ``LossScale`` for each scaler that the loop has used. Only a launched loop can have several."""

    def __init__(self, training: Training, patches: Patches) -> None:
        self._training, self._patches = training, patches
        self._all: dict[Any, LossScale] = {}

    def add(self, scaler: Any) -> bool:
        """Take a scaler on, and return whether it is new."""
        if is_new := scaler is not None and scaler not in self._all:
            require_scaler_state(scaler)
            self._all[scaler] = LossScale(scaler, self._patches)
        return is_new

    @property
    def current(self) -> LossScale | None:
        return self._all.get(self._training.scaler)

    def history(self) -> History:
        if (engine := self._training.engine) and (scaler := engine.scaler):
            # In units of its floor, below which DeepSpeed would raise, so the policy must not go lower.
            return History(
                loss_scale=scaler.get_scale() / max(scaler.floor(), LOWEST_SCALE), scaling_failed=True
            )
        return current.history() if (current := self.current) else History()
