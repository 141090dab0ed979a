"""The counters, and the form in which checkpoints store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

STATE_VERSION = 1
COUNTERS = ("steps", "bad_steps", "skipped_steps", "zeroed_steps", "scaler_overflows", "rollbacks")
_MOST_OFFENDERS = 32


class Counters:
    """Plain integers, so that a clean step costs an addition. Every rank counts the same verdicts."""

    def __init__(self) -> None:
        self.steps = self.bad_steps = self.skipped_steps = self.zeroed_steps = 0
        self.scaler_overflows = self.rollbacks = 0
        self.in_a_row: dict[int, int] = {}  # withheld steps, by optimizer
        self.offenders: dict[str, int] = {}

    @property
    def consecutive(self) -> int:
        return max(self.in_a_row.values(), default=0)

    @property
    def skip_rate(self) -> float:
        return self.skipped_steps / self.steps if self.steps else 0.0

    def blame(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.offenders or len(self.offenders) < _MOST_OFFENDERS:
                self.offenders[name] = self.offenders.get(name, 0) + 1

    def values(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in (*COUNTERS, "skip_rate", "consecutive")}

    def state_dict(self) -> dict[str, Any]:
        """Only dicts, lists, strings and numbers, so that it loads anywhere, with ``weights_only`` too."""
        return {
            "version": STATE_VERSION,
            **{key: getattr(self, key) for key in COUNTERS},
            "consecutive": [self.in_a_row.get(i, 0) for i in range(max(self.in_a_row, default=-1) + 1)],
            "parameters": dict(self.offenders),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise ValueError(
                f"nanguard: the stored guard state has format version {version!r}, and this release reads "
                f"version {STATE_VERSION}. If a newer release wrote it, upgrade nanguard."
            )
        try:
            counters = {key: int(state[key]) for key in COUNTERS}
            in_a_row = dict(enumerate(map(int, state["consecutive"])))
            offenders = {str(name): int(steps) for name, steps in state["parameters"].items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"nanguard: the stored guard state is damaged ({error!r})") from error
        vars(self).update(counters, in_a_row=in_a_row, offenders=offenders)
