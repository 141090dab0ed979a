"""Takes bad steps out of the losses that the Trainer logs.

By itself it fills in for a NaN with a share of the sum so far, which is 0 right after a log. With
``logging_nan_inf_filter`` off, the NaN stays in that sum for the rest of the run.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanguard._adapter import Logbook


@dataclass
class _Span:
    """Steps over which the Trainer takes a mean."""

    steps: int = 0
    left_out: float = 0  # a dropped batch is a fraction of a step

    def mend(self, logs: dict[str, Any], key: str) -> None:
        if 0 < self.left_out < self.steps:
            logs[key] *= self.steps / (self.steps - self.left_out)
        elif self.left_out:
            del logs[key]


class Losses:
    """Of one ``train()``. It goes by the counters, so all ranks leave the same steps out."""

    def __init__(self, logbook: Logbook, ranks: int) -> None:
        self._logbook, self._ranks = logbook, ranks
        self._counts = logbook.counts()
        self._batches: list[Tensor] = []  # the losses of the step in progress
        self._sum_before: Tensor | float = 0.0
        self._since_log, self._run = _Span(), _Span()
        self._was_skipped = False

    def note_batch(self, loss: Tensor) -> None:
        self._batches.append(loss)

    def after_step(self, running_sum: Tensor) -> None:
        """Mends the Trainer's sum in place. It is also called at an epoch's end, with no new step."""
        before, self._counts = self._counts, self._logbook.counts()
        batches, self._batches = self._batches, []
        grown = {key: count - before.get(key, 0) for key, count in self._counts.items()}
        if not grown["steps"]:
            return
        left_out = 0.0
        if grown["bad_steps"]:
            running_sum.zero_().add_(self._sum_before)
            left_out = 1
            if batches and (dropped := grown.get("dropped_batches")):
                running_sum.add_(sum(loss.nan_to_num(0, 0, 0) for loss in batches))
                left_out = min(dropped / (len(batches) * self._ranks), 1)
        for span in (self._since_log, self._run):
            span.steps += 1
            span.left_out += left_out
        self._was_skipped = bool(grown["skipped_steps"])

    def remember(self, running_sum: Tensor) -> None:
        """Once the Trainer has logged, which may have emptied the sum."""
        self._sum_before = running_sum.clone()

    def mend_step_log(self, logs: dict[str, Any]) -> None:
        self._since_log.mend(logs, "loss")
        self._since_log = _Span()
        if self._was_skipped:
            logs.pop("grad_norm", None)  # of gradients that the guard had zeroed

    def mend_final_log(self, logs: dict[str, Any]) -> None:
        if self._run.left_out:
            self._run.mend(logs, "train_loss")
            logs.setdefault("train_loss", float("nan"))  # scripts count on this key
        self._run = _Span()
