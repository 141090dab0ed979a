"""Learns what is usual for one optimizer's gradient norm, and tells a spike from that.

Healthy runs jump by large factors, as with rare classes or sparse rewards, so nothing here is a z-score.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nanguard._measure.reports import StepReport
from nanguard._ranks import world_size

FACTOR = 1000.0
_LEAP = 30.0
_WINDOW = 100
_ENOUGH = 5  # norms, before their median is remembered: the very first may be a spike that nothing can tell
_MOST_SLACK, _EASING = 100.0, 0.99


@dataclass
class Norms:
    """One optimizer's recent gradient norms. It gets only norms that the ranks have agreed on, so it is the
    same on all.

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
        """Add the reason "spike" to a report whose norm is over the bar."""
        if not (self.recent and report.norm):
            return report
        bar = FACTOR * self.reference * self.slack
        return as_spike(report, self.usual, bar) if report.norm > bar else report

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
        elif "spike" in report.reasons and report.norm < FACTOR * self.reference * _MOST_SLACK:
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
