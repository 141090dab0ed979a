"""Tells a spike: in one optimizer's gradient norm, or in a normalisation layer's running statistics.

Healthy runs jump by large factors, as with rare classes or sparse rewards, so nothing here is a z-score.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._core.copies import Slot
from nanguard._core.extension import Extension
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import SAFE, read
from nanguard._core.policy import Decision, Update
from nanguard._core.reports import RankReport, StepReport
from nanguard._torch.distributed import world_size
from nanguard._torch.modules import own_buffers

FACTOR = 1000.0
JUMP = 100.0  # at BatchNorm's default momentum, it takes a batch with FACTOR times the usual variance
_LEAP = 30.0
_WINDOW = 100
_ENOUGH = 5  # norms, before their median is remembered: the very first may be a spike that nothing can tell
_MOST_SLACK, _EASING = 100.0, 0.99
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Spikes(Extension):
    """Remembers the recent gradient norms, which ``skip_spikes`` and ``rewind`` both go by.

    Attributes:
        norms: Those of each optimizer, by its number.
    """

    def __init__(self) -> None:
        self.begin_run()

    def begin_run(self) -> None:
        self.norms: dict[int, Norms] = defaultdict(Norms)

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(_NormKeeper(self, attachment))
        if attachment.state.options.skip_spikes:
            attachment.events.add(_SpikeFinder(self, attachment))

    def state_dict(self) -> dict[str, Any]:
        return {"norms": {str(n): each.state_dict() for n, each in self.norms.items() if each.recent} or None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.norms = defaultdict(
            Norms, {int(n): Norms.of(each) for n, each in state.get("norms", {}).items()}
        )


class _NormKeeper(Extension):
    """Learns from each step's norm, once every other extension has acted on the norms before it."""

    needs_norms = True

    def __init__(self, spikes: Spikes, attachment: Attachment) -> None:
        self._spikes, self._counters = spikes, attachment.state.counters
        self._report: StepReport | None = None

    def act(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        self._counters.spikes += "spike" in report.reasons
        self._report = None if decision.rewinds else report

    def before_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        if self._report:
            self._spikes.norms[optimizer.number].note(self._report, is_applied)


class _SpikeFinder(Extension):
    """Makes a finite step bad if its norm is a spike, or if it has made running statistics jump."""

    def __init__(self, spikes: Spikes, attachment: Attachment) -> None:
        self._spikes, self._attachment = spikes, attachment

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        if bar := self._spikes.norms[optimizer.number].jump_bar:
            optimizer.step.flags += jump_flags(self._running_statistics(optimizer), bar)

    def rank_report(self, optimizer: GuardedOptimizer, report: RankReport) -> RankReport:
        bar = self._spikes.norms[optimizer.number].jump_bar
        jump = first_jump(self._running_statistics(optimizer), bar) if bar else None
        return replace(report, details={**report.details, "jumps": jump}) if jump else report

    def review(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> StepReport:
        return self._spikes.norms[optimizer.number].judge(report) if update == "apply" else report

    def _running_statistics(self, optimizer: GuardedOptimizer) -> list[RunningStatistics]:
        """List the running statistics of the layers that are in training mode. Nothing is read."""
        buffers, options, found = self._attachment.buffers, self._attachment.state.options, []
        before = buffers.latest_copies(optimizer)
        for name, module in self._attachment.training.modules:
            table = own_buffers(module)
            if "running_var" in table and "running_mean" in table and module.training:
                copies = (before.get(Slot(module, each)) for each in _STATISTICS)
                mean, variance, batches = (saved and saved.copy for saved in copies)
                four = mean, table["running_mean"], variance, table["running_var"]
                is_exempt = options.exempt and options.exempts(buffers.name(Slot(module, "running_var")))
                if not is_exempt and _are_vectors_alike(four):
                    found.append(RunningStatistics(name, *four, batches))  # type: ignore
        return found


def _are_vectors_alike(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    is_vector = type(first) is Tensor and first.ndim == 1 and len(first) > 0
    return is_vector and all(
        type(each) is Tensor and each.shape == first.shape and each.device == first.device for each in tensors
    )


@dataclass(frozen=True)
class Jump:
    """A normalisation layer whose running statistics a step has made far larger.

    Attributes:
        module: The layer's name.
        factor: How many times as large they are.
        ranks: The ranks that have seen a jump.
    """

    module: str
    factor: float
    ranks: tuple[int, ...] = ()


@dataclass
class Norms:
    """One optimizer's recent gradient norms.

    It gets only norms that the ranks have agreed on, so it is the same on all.

    Attributes:
        recent: The norms of the latest steps that were applied.
        highest_median: The highest that their median has been. A run that has converged may meet a hard batch
            again.
        slack: A factor that raises the bar after each spike, so that a lasting change of scale gets through.
            A spike under 100 times the bar doubles it, up to 100, and each applied step lowers it by 1%.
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
        if is_spike := bool(self.recent and report.norm and report.norm > bar):
            report = as_spike(report, self.usual, bar)
        if jumps := report.details.get("jumps"):
            jump = replace(max(jumps.values(), key=lambda each: each.factor), ranks=tuple(jumps))
            finding = f"a spike: the running statistics of {jump.module} grew {jump.factor:.3g} times"
            report = report if is_spike else replace(report, ranks=jump.ranks)
            report = report.with_reason("spike", finding, jump=jump)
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
            jump = report.details["jump"].factor / JUMP if "jump" in report.details else 0.0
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
    norm = report.norm or 0.0
    finding = f"a spike: the gradient norm is {norm:.3g}, {norm / usual:.3g} times the usual {usual:.3g}"
    return replace(report, ranks=ranks).with_reason("spike", finding, bar=bar)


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
    """Return scalars for the step's check, which find a step suspect if a layer has grown past ``bar``."""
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
