"""Finds out when a run has diverged and would be better off in an older state, for ``rewind=True``.

After a streak of bad steps, a test runs the next steps on older weights and on the run's own in turn. Bad
data is bad for both. The decisions use only values that the ranks have agreed on, so all act alike. Swapping
the older weights in is local.
"""

from __future__ import annotations

import copy
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace

from nanguard._core.attachment import Attachment
from nanguard._core.copies import TensorCopy
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.policy import AtFault, Update
from nanguard._core.reports import StepReport
from nanguard._extensions.rollback.saved_states import SavedStates, SavedWeights
from nanguard._extensions.spikes import FACTOR, Norms, Spikes, as_spike

ROUNDS = 2  # of older weights, then the run's own. With one, a lull in bad data would often blame them
_TAINTED = "its gradients may be those of other weights, as older ones were being tested for a rewind"
_RECOVERY = 10  # older weights must undo all but this part of a rise in the loss


@dataclass(frozen=True)
class Baseline:
    """How one optimizer's steps looked when a state was saved.

    Attributes:
        usual: The median gradient norm.
        bar: The norm above which a step may be one of a diverged run.
        loss: The loss, or ``None`` where the guard sees none.
    """

    usual: float
    bar: float
    loss: float | None

    def is_exceeded(self, norm: float, loss: float | None) -> bool:
        """Return whether a step looks diverged.

        Healthy gradients may grow a thousandfold too, but then the loss falls.
        """
        if loss is None or self.loss is None:
            return norm > FACTOR * self.bar
        return norm > self.bar and self._has_risen(loss)

    def is_regained(self, norm: float, loss: float | None, own_loss: float | None) -> bool:
        """Return whether older weights do as they used to, on data where the run's own had ``own_loss``."""
        if loss is None or self.loss is None or own_loss is None or not self._has_risen(own_loss):
            return norm <= self.bar
        return norm <= self.bar and loss - self.loss < (own_loss - self.loss) / _RECOVERY

    def _has_risen(self, loss: float) -> bool:
        return self.loss is not None and loss - self.loss > abs(self.loss)


@dataclass(frozen=True)
class RewindTest:
    """A test of whether a streak of bad steps comes from the data or from the weights.

    Attributes:
        optimizer: The optimizer whose steps are bad.
        own_loss: The loss of its latest step on the run's own weights, if all in that step was finite.
        steps: How many steps have spoken against the run's own weights.
        waited: How many steps other optimizers have taken since.
    """

    optimizer: GuardedOptimizer
    own_loss: float | None
    steps: int = 0
    waited: int = 0

    @property
    def wants_older_weights(self) -> bool:
        return self.steps % 2 == 0

    @property
    def is_proven(self) -> bool:
        return self.steps == 2 * ROUNDS

    def further(self, own_loss: float | None) -> RewindTest:
        return replace(self, own_loss=own_loss, steps=self.steps + 1, waited=0)


SAVE_EVERY = 100  # updates
_FIRST_TEST = 10  # bad steps in a row. The next come at twice and four times that, and so on
_NEW_BASELINE = 80  # applied steps in a row above the baseline, from which theirs is the run's
_MOST_WAITED = 10  # steps of other optimizers, before a test is given up


@dataclass
class RewindPoint:
    """What is known of a saved state that a rewind may return to.

    Attributes:
        norms: Each optimizer's recent gradient norms then.
        baselines: For each optimizer, how its first good step after that state looked.
    """

    norms: dict[int, Norms]
    baselines: dict[GuardedOptimizer, Baseline] = field(default_factory=dict)


class Rewinder:
    """Counts streaks of bad steps, runs the tests, and says when to save a state for a rewind."""

    def __init__(self, attachment: Attachment, spikes: Spikes, states: SavedStates) -> None:
        self._attachment, self._training, self._spikes = attachment, attachment.training, spikes
        self._own: SavedWeights | None = None  # the run's, while the model holds older ones
        self._unseen = set(self._training.optimizers)  # those with no forward seen since their step
        self._tainted: set[GuardedOptimizer] = set()  # whose next gradients may be those of other weights
        self._states = states
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._test: RewindTest | None = None
        self._streaks: Counter[GuardedOptimizer] = Counter()
        self._updates = 0  # since a state was saved or restored

    def forget(self) -> None:
        self.swap_back()
        self._own = None
        self._begin_anew()

    # Keeping states

    @property
    def _points(self) -> list[RewindPoint]:
        return [state.rewind_point for state in self._states.for_rewind]

    def count_update(self, optimizer: GuardedOptimizer) -> bool:
        """Count an update, and return whether it is time to save a state."""
        self._updates += 1
        return self.is_due(optimizer)

    def is_due(self, optimizer: GuardedOptimizer) -> bool:
        return self._updates >= SAVE_EVERY and not (self._streaks[optimizer] or self._test)

    def new_point(self) -> RewindPoint:
        """Return what goes with a state that is about to be saved."""
        self._updates = 0
        return RewindPoint(copy.deepcopy(self._spikes.norms))

    def rewind(self, optimizer: GuardedOptimizer) -> None:
        self._states.restore(self._states.for_rewind[0])
        (older,) = self._points
        older.baselines.clear()
        self._spikes.norms = copy.deepcopy(older.norms)
        self._taint_all_but(optimizer)
        self._begin_anew()

    # Examining steps

    def examine(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> StepReport:
        """Add to a report what a test has to say. ``update`` is what would become of the step otherwise."""
        test = self._test
        is_swapped = test is not None and test.wants_older_weights
        is_tainted = is_swapped or optimizer in self._tainted
        self._tainted.discard(optimizer)
        if is_swapped and test and test.optimizer == optimizer:
            self._taint_all_but(optimizer)
        verdict: AtFault = None
        if report.is_new_state or not self._points or update == "leave_to_scaler":
            verdict = "open" if test else None
        elif test and test.optimizer != optimizer:
            self._test = replace(test, waited=test.waited + 1) if test.waited < _MOST_WAITED else None
            verdict = "open"
        elif test and is_swapped:
            verdict = self._try_older(test, optimizer, report, update)
        elif not is_tainted:
            verdict = self._try_own(optimizer, report, update)
        if verdict == "weights" and update == "apply":
            baseline = self._points[0].baselines[optimizer]
            report = (
                report if report.loss and report.reasons else as_spike(report, baseline.usual, baseline.bar)
            )
        elif is_tainted and update == "apply":
            report = report.with_reason("rewind", _TAINTED)
        return replace(report, details={**report.details, "at_fault": verdict}) if verdict else report

    def _try_older(
        self, test: RewindTest, optimizer: GuardedOptimizer, report: StepReport, update: Update
    ) -> AtFault:
        """Judge a step that ran on the older weights."""
        baseline = self._points[0].baselines[test.optimizer]
        if _is_healthy(report, update) and baseline.is_regained(
            report.norm or 0.0, self._loss(optimizer), test.own_loss
        ):
            self._test = test.further(test.own_loss)
            return "open"
        self._test = None
        return "data"

    def _try_own(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> AtFault:
        """Judge a step that ran on the run's own weights, and begin a test if its streak calls for one."""
        norm, older = report.norm or 0.0, self._points[0]
        baseline = older.baselines.get(optimizer)
        is_healthy = _is_healthy(report, update)
        norms = self._spikes.norms[optimizer.number]
        is_high = baseline and norm > baseline.bar and norms.is_leap(norm, but_for=self._streaks[optimizer])
        loss = self._loss(optimizer) if is_high and not report.reasons - {"spike"} else None
        if is_healthy and baseline and is_high and baseline.is_exceeded(norm, loss):
            is_healthy = self._streaks[optimizer] >= _NEW_BASELINE and not self._test
            for point in self._points if is_healthy else ():
                point.baselines.pop(optimizer, None)
        if is_healthy:
            self._test, self._streaks[optimizer] = None, 0
            return None
        self._streaks[optimizer] = streak = self._streaks[optimizer] + 1
        if self._test:
            test = self._test.further(loss)
            self._test = None if test.is_proven else test
            return "open" if self._test else "weights"
        patience = self._attachment.state.options.patience
        in_a_row = optimizer.recent.lost_in_a_row + 1
        if baseline and _calls_for_test(streak, update == "skip" and in_a_row == patience):
            self._test = RewindTest(optimizer, loss)
            return "open"
        return None

    def note_applied(self, optimizer: GuardedOptimizer, norm: float | None) -> None:
        """Take the first good step after a saved state for that state's baseline."""
        new = [point for point in self._points if optimizer not in point.baselines]
        if new and norm and not self._streaks[optimizer]:
            norms = self._spikes.norms[optimizer.number]
            usual = norms.usual if norms.recent else norm
            baseline = Baseline(usual, FACTOR * max(norms.reference, norm), self._loss(optimizer))
            for point in new:
                point.baselines[optimizer] = baseline

    def _loss(self, optimizer: GuardedOptimizer) -> float | None:
        """Return the mean loss over the ranks.

        It costs a read and a collective, so no ordinary step asks for it.
        """
        own = [
            float(loss.sum()) / backward.scale()
            for backward in optimizer.step.backwards
            for loss in backward.losses
        ]
        losses = [loss for each in self._training.ranks.gather(own).values() for loss in each]
        finite = list(filter(math.isfinite, losses))
        return statistics.fmean(finite) if finite else None

    def _taint_all_but(self, optimizer: GuardedOptimizer) -> None:
        self._tainted = set(self._training.optimizers) - {optimizer}

    # The older weights are in the model from a step's first forward to its verdict, and no longer

    def before_forward(self) -> None:
        self._unseen.clear()
        self._swap_in_older()

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        if optimizer in self._unseen:  # the next forward will not be seen either
            self._swap_in_older()
        self._unseen.add(optimizer)

    def _swap_in_older(self) -> None:
        if self._test and self._test.wants_older_weights and self._own is None:
            older = self._states.for_rewind[0].weights
            if older.fit():
                buffers = self._attachment.buffers.current().items()
                self._own = SavedWeights(
                    self._training, ((key, TensorCopy(buffer)) for key, buffer in buffers)
                )
                self._load(older)

    def swap_back(self) -> None:
        """Put the run's own weights back, if older ones are in the model."""
        if self._own is not None and self._own.fit():
            own, self._own = self._own, None
            self._load(own)

    def after_load(self) -> None:
        self._own = None

    def _load(self, weights: SavedWeights) -> None:
        weights.restore()
        self._attachment.note_replaced_state()


def _calls_for_test(streak: int, ends_patience: bool) -> bool:
    multiple, rest = divmod(streak, _FIRST_TEST)
    return (multiple.bit_count() == 1 and not rest) or (ends_patience and not multiple)


def _is_healthy(report: StepReport, update: Update) -> bool:
    """Tell a good step.

    Under ``policy="zero"`` a run that has diverged goes on stepping, with a non-finite loss.
    """
    return update == "apply" and bool(report.dropped or not (report.reasons and report.loss))
