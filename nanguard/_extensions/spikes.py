"""Tells a spike: in one optimizer's gradient norm, or in a normalisation layer's running statistics.

Healthy runs jump by large factors, as with rare classes or sparse rewards, so nothing here is a z-score.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanguard._core.kernels import SAFE, read
from nanguard._core.ranks import world_size
from nanguard._core.reports import Jump, StepReport

FACTOR = 1000.0
JUMP = 100.0  # at BatchNorm's default momentum, it takes a batch with FACTOR times the usual variance
_LEAP = 30.0
_WINDOW = 100
_ENOUGH = 5  # norms, before their median is remembered: the very first may be a spike that nothing can tell
_MOST_SLACK, _EASING = 100.0, 0.99


@dataclass
class Norms:
    """One optimizer's recent gradient norms.

    It gets only norms that the ranks have agreed on, so it is the same on all.

    Attributes:
        recent: The norms of the latest steps that were applied.
        highest_median: The highest that their median has been. A run that has converged may meet a hard batch
            again.
        slack: A factor that raises the bar after each spike, so that a lasting change of scale gets through.
    """

    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    highest_median: float = 0.0
    slack: float = 1.0

    @property
    def reference(self) -> float:
        """The largest norm that counts as ordinary. One outlier that was applied does not raise it."""
        ordered = sorted(self.recent) or [0.0]
        return max(ordered[-2 if len(ordered) > 2 else -1], self.highest_median, 1.0)

    @property
    def usual(self) -> float:
        return statistics.median(self.recent)

    def is_leap(self, norm: float, but_for: int) -> bool:
        """Return whether a norm is far above the median, with the latest ``but_for`` norms left out of that.

        Steady growth, as under a loss whose weight warms up, never leaves the median so far behind.
        """
        earlier = list(self.recent)[: max(len(self.recent) - but_for, 1)]
        return bool(earlier) and norm > _LEAP * statistics.median(earlier)

    def judge(self, report: StepReport) -> StepReport:
        """Add the reason "spike" to a report whose norm is over the bar, or that has a jump."""
        bar = FACTOR * self.reference * self.slack
        if self.recent and report.norm and report.norm > bar:
            return as_spike(report, self.usual, bar)
        if report.jump:
            return replace(report, reasons=report.reasons | {"spike"}, ranks=report.jump.ranks)
        return report

    @property
    def jump_bar(self) -> float | None:
        """The factor by which running statistics may grow in a step. In the first, they may grow freely."""
        return JUMP * self.slack if self.recent else None

    def note(self, report: StepReport, is_applied: bool) -> None:
        """Learn from a step's norm."""
        if not report.norm:  # a step with no gradient says nothing of the scale
            return
        if is_applied:
            self.recent.append(report.norm)
            self.slack = max(self.slack * _EASING, 1.0)
            if len(self.recent) >= _ENOUGH:
                self.highest_median = max(self.highest_median, self.usual)
        # A spike that no slack would let through earns none, so corrupt data never becomes the usual.
        elif "spike" in report.reasons:
            jump = report.jump.factor / JUMP if report.jump else 0.0
            if max(report.norm / (FACTOR * self.reference), jump) < _MOST_SLACK:
                self.slack = min(2 * self.slack, _MOST_SLACK)

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent), "highest_median": self.highest_median, "slack": self.slack}

    @staticmethod
    def of(state: Mapping[str, Any]) -> Norms:
        numbers = [float(each) for each in (state["highest_median"], state["slack"], *state["recent"])]
        if not all(0 <= each < math.inf for each in numbers) or numbers[1] < 1:
            raise ValueError("the gradient norms must be finite and not negative, and their slack at least 1")
        return Norms(deque(numbers[2:], _WINDOW), *numbers[:2])


def as_spike(report: StepReport, usual: float, bar: float) -> StepReport:
    ranks = report.ranks if world_size() > 1 else (0,)  # a norm of reduced gradients points at no rank
    return replace(report, reasons=report.reasons | {"spike"}, usual=usual, bar=bar, ranks=ranks)


class RunningStatistics(NamedTuple):
    """One normalisation layer's running statistics, before a step and now.

    Attributes:
        module: The layer's name.
        mean_before: The guard's copy of ``running_mean``.
        mean: That buffer itself.
        variance_before: The copy of ``running_var``.
        variance: That buffer itself.
        batches_before: How many batches they had seen before the step, if the layer counts them.
    """

    module: str
    mean_before: Tensor
    mean: Tensor
    variance_before: Tensor
    variance: Tensor
    batches_before: Tensor | None


def _growth(layers: Sequence[RunningStatistics]) -> Tensor:
    """Return the largest factor by which a channel's variance, or its squared mean, has grown.

    1 is added to the earlier value, so that a channel which was silent and comes to life is no jump.
    """
    columns = zip(*(layer[1:5] for layer in layers), strict=True)
    mean_before, mean, variance_before, variance = (torch.cat(each).float() for each in columns)
    spread = variance_before + 1
    return torch.maximum(variance / spread, mean.square() / spread.addcmul(mean_before, mean_before)).max()


def jump_flags(layers: Sequence[RunningStatistics], bar: float) -> list[Tensor]:
    """Return scalars for the quick check, which find a step suspect if a layer has grown past ``bar``."""
    by_device: dict[torch.device, list[RunningStatistics]] = {}
    for layer in layers:
        by_device.setdefault(layer.mean.device, []).append(layer)
    return [(_growth(each) > bar) * (2 * SAFE) for each in by_device.values()]


def first_jump(layers: Sequence[RunningStatistics], bar: float) -> Jump | None:
    """Return the first layer that has grown past ``bar``, in a suspect step. A new layer may grow freely."""
    if not any(read(jump_flags(layers, bar))):
        return None
    for layer, factor in zip(layers, read([_growth([each]) for each in layers]), strict=True):
        if bar < factor < math.inf and (layer.batches_before is None or layer.batches_before.item()):
            return Jump(layer.module, factor)
    return None
