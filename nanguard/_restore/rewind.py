"""``rewind=True``: keeps two earlier states, and finds out when the run would be better off in the older.

All but the loan of weights follows from findings that the ranks share, so all ranks act alike.
"""

from __future__ import annotations

import copy
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace

from nanguard._measure.gradients import PendingStep
from nanguard._measure.reports import StepReport, Verdict
from nanguard._measure.spikes import FACTOR, Norms, as_spike
from nanguard._options import Options
from nanguard._policy import Update
from nanguard._record.counters import Counters
from nanguard._restore.copies import TensorCopy
from nanguard._restore.module_state import ModuleState
from nanguard._restore.saved_states import SavedStates, SavedWeights
from nanguard._training import Setup

ROUNDS = 2  # of older weights, then the run's own. With one, a lull in bad data would often convict them
_RECOVERY = 10  # older weights must undo all but this part of a rise in the loss


@dataclass(frozen=True)
class Baseline:
    """How one optimizer's steps looked when a state was kept."""

    usual: float  # the median norm
    bar: float
    loss: float | None  # None where the guard sees no loss

    def is_exceeded(self, norm: float, loss: float | None) -> bool:
        """Healthy gradients may grow a thousandfold too, but then the loss falls."""
        if loss is None or self.loss is None:
            return norm > FACTOR * self.bar
        return norm > self.bar and self._has_risen(loss)

    def is_regained(self, norm: float, loss: float | None, own_loss: float | None) -> bool:
        """Whether older weights do as they used to, on data on which the run's own had ``own_loss``."""
        if loss is None or self.loss is None or own_loss is None or not self._has_risen(own_loss):
            return norm <= self.bar
        return norm <= self.bar and loss - self.loss < (own_loss - self.loss) / _RECOVERY

    def _has_risen(self, loss: float) -> bool:
        return self.loss is not None and loss - self.loss > abs(self.loss)


@dataclass(frozen=True)
class RewindTest:
    index: int  # of the optimizer whose steps are bad
    own_loss: float | None  # of its latest step on the run's own weights, if all in that was finite
    steps: int = 0  # that have spoken against the run's own weights
    waited: int = 0  # other optimizers' steps since

    @property
    def wants_older_weights(self) -> bool:
        return self.steps % 2 == 0

    @property
    def is_proven(self) -> bool:
        return self.steps == 2 * ROUNDS

    def further(self, own_loss: float | None) -> RewindTest:
        return replace(self, own_loss=own_loss, steps=self.steps + 1, waited=0)


KEEP_EVERY = 100  # updates
_FIRST_TRIAL = 10  # bad steps in a row. The next come at twice and four times that, and so on
_NEW_LEVEL = 80  # applied steps in a row above the level, from which theirs is the run's
_MOST_WAITED = 10  # steps of other optimizers, before a trial is given up


@dataclass
class _Kept:
    norms: dict[int, Norms]
    levels: dict[int, Baseline] = field(
        default_factory=dict
    )  # from each optimizer's first good step after it


class Rewinder:
    def __init__(
        self,
        setup: Setup,
        options: Options,
        counters: Counters,
        buffers: list[ModuleState],
        states: SavedStates,
    ) -> None:
        self._setup, self._options, self._counters, self._buffers = setup, options, counters, buffers
        self._own: SavedWeights | None = None  # the run's, while the model holds older ones
        self._blind = set(range(len(setup.optimizers)))  # optimizers with no forward seen since their step
        self._spoiled: set[int] = set()  # optimizers whose next gradients may be those of other weights
        self._states = states
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._trial: RewindTest | None = None
        self._streaks: Counter[int] = Counter()
        self._updates = 0  # since a state was kept or restored

    def forget(self) -> None:
        self.end_loan()
        self._own = None
        self._begin_anew()

    # Keeping states

    @property
    def _kept(self) -> list[_Kept]:
        return [state.rewind_point for state in self._states.for_rewind]

    def count_update(self, index: int) -> bool:
        """Returns whether it is time to keep a state."""
        self._updates += 1
        return self.is_due(index)

    def is_due(self, index: int) -> bool:
        return self._updates >= KEEP_EVERY and not (self._streaks[index] or self._trial)

    def new_point(self) -> _Kept:
        """Return what goes with a state that is about to be saved."""
        if len(self._kept) == 2:
            self._counters.rewinds = replace(self._counters.rewinds, fruitless=0)
        self._updates = 0
        return _Kept(copy.deepcopy(self._counters.norms))

    def rewind(self, index: int) -> None:
        self._states.restore(self._states.for_rewind[0])
        (older,) = self._kept
        older.levels.clear()
        self._counters.norms = copy.deepcopy(older.norms)
        self._spoil_all_but(index)
        self._begin_anew()

    # Examining steps

    def examine(self, step: PendingStep, report: StepReport, update: Update) -> StepReport:
        """Adds what a trial has to say. ``update`` is what would become of the step otherwise."""
        index, trial = step.index, self._trial
        is_on_loan = trial is not None and trial.wants_older_weights
        is_spoiled = is_on_loan or index in self._spoiled
        self._spoiled.discard(index)
        if is_on_loan and trial and trial.index == index:
            self._spoil_all_but(index)
        verdict: Verdict = None
        if report.is_new_state or not self._kept or update is Update.LEAVE_TO_SCALER:
            verdict = "open" if trial else None
        elif trial and trial.index != index:
            self._trial = replace(trial, waited=trial.waited + 1) if trial.waited < _MOST_WAITED else None
            verdict = "open"
        elif trial and is_on_loan:
            verdict = self._try_older(trial, step, report, update)
        elif not is_spoiled:
            verdict = self._try_own(step, report, update)
        if verdict == "weights" and update is Update.APPLY:
            level = self._kept[0].levels[index]
            report = report if report.loss and report.reasons else as_spike(report, level.usual, level.bar)
        elif is_spoiled and update is Update.APPLY:
            report = replace(report, reasons=report.reasons | {"rewind"})
        return replace(report, rewind_verdict=verdict) if verdict else report

    def _try_older(self, trial: RewindTest, step: PendingStep, report: StepReport, update: Update) -> Verdict:
        level = self._kept[0].levels[trial.index]
        if _is_sound(report, update) and level.is_regained(
            report.norm or 0.0, self._loss(step), trial.own_loss
        ):
            self._trial = trial.further(trial.own_loss)
            return "open"
        self._trial = None
        return "data"

    def _try_own(self, step: PendingStep, report: StepReport, update: Update) -> Verdict:
        index, norm, older = step.index, report.norm or 0.0, self._kept[0]
        level = older.levels.get(index)
        is_sound = _is_sound(report, update)
        norms = self._counters.norms[index]
        is_high = level and norm > level.bar and norms.is_leap(norm, but_for=self._streaks[index])
        loss = self._loss(step) if is_high and not report.reasons - {"spike"} else None
        if is_sound and level and is_high and level.is_exceeded(norm, loss):
            is_sound = self._streaks[index] >= _NEW_LEVEL and not self._trial
            for kept in self._kept if is_sound else ():
                kept.levels.pop(index, None)
        if is_sound:
            self._trial, self._streaks[index] = None, 0
            return None
        self._streaks[index] = streak = self._streaks[index] + 1
        if self._trial:
            trial = self._trial.further(loss)
            self._trial = None if trial.is_proven else trial
            return "open" if self._trial else "weights"
        in_a_row = self._counters.in_a_row.get(index, 0) + 1
        if level and _calls_for_trial(streak, update is Update.SKIP and in_a_row == self._options.patience):
            self._trial = RewindTest(index, loss)
            return "open"
        return None

    def note_applied(self, step: PendingStep, norm: float | None) -> None:
        new = [kept for kept in self._kept if step.index not in kept.levels]
        if new and norm and not self._streaks[step.index]:
            norms = self._counters.norms[step.index]
            usual = norms.usual if norms.recent else norm
            level = Baseline(usual, FACTOR * max(norms.reference, norm), self._loss(step))
            for kept in new:
                kept.levels[step.index] = level

    def _loss(self, step: PendingStep) -> float | None:
        """The mean over ranks. It costs a read and a collective, so no ordinary step asks for it."""
        own = [float(loss.sum()) for backward in step.backwards for loss in backward.losses]
        losses = [loss for each in self._setup.ranks.gather(own).values() for loss in each]
        finite = list(filter(math.isfinite, losses))
        return statistics.fmean(finite) if finite else None

    def _spoil_all_but(self, index: int) -> None:
        self._spoiled = set(range(len(self._setup.optimizers))) - {index}

    # Lending the older weights, from a step's first forward to its verdict, so that nothing else meets them

    def before_forward(self) -> None:
        self._blind.clear()
        self._lend()

    def after_step(self, index: int) -> None:
        if index in self._blind:  # the next forward will not be seen either
            self._lend()
        self._blind.add(index)

    def _lend(self) -> None:
        if self._trial and self._trial.wants_older_weights and self._own is None:
            older = self._states.for_rewind[0].weights
            if older.fit():
                buffers = self._buffers[0].current().items()
                self._own = SavedWeights(self._setup, ((key, TensorCopy(buffer)) for key, buffer in buffers))
                self._swap_in(older)

    def end_loan(self) -> None:
        if self._own is not None and self._own.fit():
            own, self._own = self._own, None
            self._swap_in(own)

    def state_was_loaded(self) -> None:
        self._own = None

    def _swap_in(self, weights: SavedWeights) -> None:
        weights.restore()
        for buffers in self._buffers:
            buffers.reset()


def _calls_for_trial(streak: int, ends_patience: bool) -> bool:
    multiple, rest = divmod(streak, _FIRST_TRIAL)
    return (multiple.bit_count() == 1 and not rest) or (ends_patience and not multiple)


def _is_sound(report: StepReport, update: Update) -> bool:
    """Under ``policy="zero"`` a run that has diverged goes on stepping, with a loss that is not finite."""
    return update is Update.APPLY and bool(report.dropped or not (report.reasons and report.loss))
