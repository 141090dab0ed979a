"""Looks at gradients before something destroys the evidence in them, and mends this rank's shards.

Nothing is decided here, and no other rank is asked: what a look finds is held for the step.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import is_

from torch import Tensor

from nanguard._measure.gradients import GradientTracker, PendingStep
from nanguard._measure.kernels import zero_all_, zero_nonfinite_elements_
from nanguard._measure.reports import StepReport, agree
from nanguard._options import Options
from nanguard._policy import Decision, History, decide
from nanguard._record.recorder import Recorder
from nanguard._restore.scaler import LossScales
from nanguard._torch.autograd import is_staging
from nanguard._torch.tensors import stamp
from nanguard._training import Pairs, Setup

# Of every guard in the process, as one guard's mend must not hide a fault from another.
_lookouts: dict[int, weakref.ref[PreClipCheck]] = {}


Look = tuple["PreClipCheck", PendingStep, list[Tensor]]  # one that is due, with the step's gradients


def due_before_changing(
    tensors: Sequence[Tensor], but: PendingStep | None = None, mixes: bool = False
) -> list[Look]:
    """The looks of all steps that hold one of these gradients, and have not seen it as it is.

    If the change ``mixes`` the gradients, as a norm does, a step must have seen them all.
    """
    due, changing = [], stamp(tensors)
    for reference in list(_lookouts.values()):
        if (preclip_check := reference()) is None:
            continue
        for step in preclip_check.tracker.steps:
            if step is but or changing.items() <= step.seen.items():
                continue
            gradients = preclip_check.setup.gradients(step.index)
            are_these = len(gradients) == len(tensors) and all(map(is_, gradients, tensors))
            shared = () if are_these else changing.keys() & map(id, gradients)
            if are_these or any(mixes or step.seen.get(key) != changing[key] for key in shared):
                if is_staging():
                    return []
                step.seen = changing if are_these else stamp(gradients)
                due.append((preclip_check, step, gradients))
    return due


def take(looks: Iterable[Look], together: Sequence[Tensor] = (), norm: Tensor | None = None) -> bool:
    """Returns whether gradients were changed. ``together`` are clipped by one ``norm``, if it is known."""
    suspects = []
    for preclip_check, step, gradients in looks:
        if pairs := preclip_check.look(step, gradients, together, norm):
            suspects.append((preclip_check, step, pairs))
    return bool(suspects) and any([each.mend_locally(step, pairs) for each, step, pairs in suspects])  # noqa: C419


def mend(setup: Setup, pairs: Pairs, report: StepReport, decision: Decision) -> None:
    if decision.gradients == "zero":
        zero_all_([gradient for _, gradient in pairs])
    else:
        zero_nonfinite_elements_(
            [gradient for parameter, gradient in pairs if setup.name_of(parameter) in report.parameters]
        )


class PreClipCheck:
    def __init__(
        self, tracker: GradientTracker, options: Options, recorder: Recorder, scale: LossScales
    ) -> None:
        self.tracker, self.setup = tracker, tracker.setup
        self._options, self._recorder, self._scale = options, recorder, scale
        if self.setup.engine is None:  # DeepSpeed clips within its step
            key = id(self)
            _lookouts[key] = weakref.ref(self, lambda _: _lookouts.pop(key, None))

    def retire(self) -> None:
        _lookouts.pop(id(self), None)

    def look_at(self, indices: Iterable[int]) -> None:
        take(due_before_changing([gradient for index in indices for gradient in self.setup.gradients(index)]))

    def look(
        self, step: PendingStep, gradients: list[Tensor], together: Sequence[Tensor], norm: Tensor | None
    ) -> Pairs:
        """Returns the gradients if they are suspect, and then the step holds the evidence."""
        along = []
        if together and set(map(id, together)) != step.seen.keys():
            along, norm = [each for each in together if id(each) not in step.seen], None
        if not self.tracker.look(step, gradients, along, norm, norm is None and self._recorder.wants_norm()):
            return []
        pairs = self.setup.pairs(step.index)
        if along:
            self.setup.refresh()
            owners = {id(parameter.grad): parameter for parameter in self.setup.parameters}
            pairs = pairs + [(owners.get(id(each), each), each) for each in along]
        step.held = self.tracker.collect(step, pairs)
        return pairs

    def mend_locally(self, step: PendingStep, pairs: Pairs) -> bool:
        """Do what the step would if no other rank had seen anything, before a clip spreads the fault."""
        assert step.held is not None
        report = agree({0: self.tracker.with_losses(step, step.held)}, self._options.check_loss)
        # Whether an overflow is routine depends on the others' losses. Ranks that will step must clamp alike.
        clamps_anyway = self._options.policy == "zero" and self.setup.ranks.size > 1
        history = History() if clamps_anyway else self._scale.history()
        decision = decide(report, self._options, history)
        if decision.gradients == "keep" or not report.reasons & {"gradients", "grad_norm"}:
            return False
        mend(self.setup, pairs, report, decision)
        step.held = replace(step.held, mend=decision.gradients)
        step.left = step.seen = stamp(self.setup.gradients(step.index))
        return True
