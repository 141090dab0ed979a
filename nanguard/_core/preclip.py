"""Checks the gradients before something changes them, such as clipping, and keeps what it finds for the step.

No other rank is asked here, and the verdict itself is taken in the step. The clip sees the gradients as they
are, so a script's own test of their norm still works. Only ``policy="zero"`` clamps them first.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from nanguard._core.gradients import GradientTracker, PendingStep
from nanguard._core.kernels import zero_all_, zero_nonfinite_elements_
from nanguard._core.policy import Decision, History, decide
from nanguard._core.reports import StepReport, agree
from nanguard._core.scaler import LossScales
from nanguard._core.training import Pairs, Training
from nanguard._log.log import Log
from nanguard._options import Options
from nanguard._torch.autograd import is_staging
from nanguard._torch.tensors import stamp

# The checks of every guard in the process: when one guard zeroes a fault, another must have seen it first.
_checks: dict[int, weakref.ref[PreClipCheck]] = {}
DueCheck = tuple["PreClipCheck", PendingStep, list[Tensor]]  # a step to check, with its gradients


def due_before_changing(
    tensors: list[Tensor], but: PendingStep | None = None, mixes: bool = False
) -> list[DueCheck]:
    """List the steps that hold one of these gradients, and have not checked it as it is now.

    If the change ``mixes`` the gradients, as clipping by norm does, a step must have checked them all.
    """
    due, changing = [], stamp(tensors)
    for reference in list(_checks.values()):
        if (check := reference()) is None:
            continue
        for step in check.tracker.steps:
            if step is but or changing.items() <= step.checked.items():
                continue
            are_these = len(changing) == len(tensors) and changing == step.after_backward
            gradients = tensors if are_these else check.training.gradients(step.index)
            shared = () if are_these else changing.keys() & map(id, gradients)
            if are_these or any(mixes or step.checked.get(key) != changing[key] for key in shared):
                if is_staging():
                    return []
                step.checked = changing if are_these else stamp(gradients)
                due.append((check, step, gradients))
    return due


def run(due: Iterable[DueCheck], together: Sequence[Tensor] = (), norm: Tensor | None = None) -> bool:
    """Run the checks that are due, and return whether they changed any gradient.

    ``together`` are the tensors that are clipped by one norm, and ``norm`` is that norm, if it is known.
    """
    suspects = []
    for check, step, gradients in due:  # all look before any zeroes
        if pairs := check.find(step, gradients, together, norm):
            suspects.append((check, step, pairs))
    were_changed = False
    for check, step, pairs in suspects:
        were_changed |= check.clamp(step, pairs)
    return were_changed


def zero_gradients(training: Training, pairs: Pairs, report: StepReport, decision: Decision) -> None:
    """Zero all the gradients, or only their non-finite elements, as the decision says."""
    if decision.gradients == "zero":
        zero_all_([gradient for _, gradient in pairs])
    else:
        bad = [gradient for parameter, gradient in pairs if training.name_of(parameter) in report.parameters]
        zero_nonfinite_elements_(bad)


class PreClipCheck:
    """One guard's check before clipping. The functions above find it for as long as it is not closed."""

    def __init__(self, tracker: GradientTracker, options: Options, recorder: Log, scales: LossScales) -> None:
        self.tracker, self.training = tracker, tracker.training
        self._options, self._recorder, self._scales = options, recorder, scales
        if self.training.engine is None:  # DeepSpeed clips within its step, after the verdict
            key = id(self)
            _checks[key] = weakref.ref(self, lambda _: _checks.pop(key, None))

    def close(self) -> None:
        _checks.pop(id(self), None)

    def check_now(self, indices: Iterable[int]) -> None:
        """Check these optimizers' gradients, as code that the guard cannot see into may change them next."""
        run(
            due_before_changing(
                [gradient for index in indices for gradient in self.training.gradients(index)]
            )
        )

    def find(
        self, step: PendingStep, gradients: list[Tensor], together: Sequence[Tensor], norm: Tensor | None
    ) -> Pairs:
        """Return the gradients if they are suspect, and then the step holds what was counted in them."""
        others = []
        if together and together is not gradients and set(map(id, together)) != step.checked.keys():
            others, norm = [each for each in together if id(each) not in step.checked], None
        wants_norm = norm is None and self._recorder.wants_norm()
        if not self.tracker.is_suspect(step, gradients, others, norm, wants_norm):
            return []
        pairs = self.training.pairs(step.index)
        if others:
            self.training.refresh()
            owners = {id(parameter.grad): parameter for parameter in self.training.parameters}
            step.clipped_with = [(owners.get(id(each), each), each) for each in others]
            pairs = pairs + step.clipped_with
        step.found = self.tracker.count(step, pairs)
        return pairs

    def clamp(self, step: PendingStep, pairs: Pairs) -> bool:
        """Zero the non-finite elements, if the step would do so had no other rank seen anything."""
        assert step.found is not None
        if self._options.policy != "zero":
            return False
        report = agree({0: self.tracker.with_losses(step, step.found)}, self._options.check_loss)
        # Whether an overflow is routine depends on the others' losses. Ranks that will step must clamp alike.
        clamps_anyway = self.training.ranks.size > 1
        decision = decide(report, self._options, History() if clamps_anyway else self._scales.history())
        if decision.gradients != "clamp" or "gradients" not in report.reasons:
            return False
        zero_gradients(self.training, pairs, report, decision)
        step.found = replace(step.found, was_clamped=True)
        step.after_backward = step.checked = stamp(self.training.gradients(step.index))
        return True
