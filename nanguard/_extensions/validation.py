"""Logs and explains non-finite results and errors outside training: in validation, and in inference.

It also keeps bad records out of the validations that steer a training run. Each rank acts alone, as ranks may
validate unequally.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._core.extension import (
    Arguments,
    BadRecords,
    Events,
    Extension,
    Fault,
    FaultKind,
    Forward,
    ValidationStep,
    floating,
)
from nanguard._core.guard import GuardState
from nanguard._core.guarded_optimizer import parameters_of
from nanguard._core.kernels import count, count_nonfinite
from nanguard._core.replaying import is_replaying
from nanguard._core.training import Training
from nanguard._incident import Cause, Incident, counted, describe_error, kinds, listed, total
from nanguard._log.log import Log
from nanguard._patches import replaced
from nanguard._torch.modules import unwrapped
from nanguard._tree import SCALARS, loss_in

_MOST_NOTES = 32  # in one validation, all of whose batches may be bad
Results = Mapping[str, Tensor]


def _non_finite(results: Results) -> dict[str, Tensor]:
    """Return the non-finite results. Finite ones cost one wait for the device between them."""
    found = zip(results.items(), count_nonfinite(list(results.values())), strict=True)
    return {name: tensor for (name, tensor), (counts, _) in found if total(counts)}


def _describe(bad: Results) -> str:
    return f"{listed(kinds(*map(count, bad.values())))} in {listed(bad, 3)}"


def _begin(events: Events, step: ValidationStep, bad: Results) -> Forward:
    """Announce a step, as a forward that returns the first of its results that ``bad`` has come to name."""
    has_grad = torch.is_grad_enabled()

    @functools.wraps(step.function, assigned=(), updated=())  # diagnosis asks whose method it is
    def first_bad_result(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(has_grad):
            return step.results_in((step.replay or step.function)(*args, **kwargs)).get(next(iter(bad), ""))

    events.before_evaluation(forward := Forward(first_bad_result, "evaluation"), step.models, step.arguments)
    return forward


def _explain(events: Events, log: Log, step: ValidationStep, forward: Forward, bad: Results) -> Cause | None:
    about: dict[str, Any] = {"forwards": [forward], "models": step.models, "symptom": next(iter(bad))}
    cause: Cause | None = events.explain(Fault(FaultKind.RESULT, log.counters.steps, **about))
    return cause


class Validation(Extension):
    """Checks the result of each validation step, and records an incident for one that is not finite.

    It changes nothing: the result is returned as it is.
    """

    def __init__(self, log: Log, events: Events) -> None:
        self._log, self._events = log, events
        self._in_call = False
        self.begin_validation()

    def attach(self, attachment: Attachment) -> None:
        if attachment.hides_validation:
            attachment.events.add(_EvaluationLoop(self, attachment.training))

    def begin_validation(self) -> None:
        """Start counting incidents anew. After a training step this happens by itself."""
        self._after_steps, self._notes = self._log.counters.steps, 0
        self._is_idle: dict[Hashable, bool] = {}

    def is_checking(self) -> bool:
        if self._after_steps != self._log.counters.steps:
            self.begin_validation()
        return not (self._in_call or is_replaying() or self._notes >= _MOST_NOTES)

    def validate(self, step: ValidationStep) -> tuple[Any] | None:
        if not self.is_checking():
            return None
        bad: dict[str, Tensor] = {}
        forward, (args, kwargs) = _begin(self._events, step, bad), step.arguments
        try:
            with replaced(self, "_in_call", True):
                result = step.function(*args, **kwargs)
        except Exception as error:
            fault = Fault(FaultKind.ERROR, self._after_steps, None, error, [forward], step.models)
            self._explain_error("validation", fault)
            raise
        with self._log.surviving("check a validation result"):
            bad.update(_non_finite(step.results_in(result)))
            self._events.after_evaluation(forward, not bad)
            if bad:
                self._report(step, forward, bad)
        return (result,)

    def check(self, step: ValidationStep, result: Any) -> None:
        """Check a step that has run already."""
        with self._log.surviving("check a validation result"):
            if bad := _non_finite(step.results_in(result)):
                self._report(step, _begin(self._events, step, bad), bad)

    def _report(self, step: ValidationStep, forward: Forward, bad: Results) -> None:
        """Note non-finite results, unless the step has nothing to do and says so with a NaN."""
        key = (*bad, *(each for each in step.arguments[0][2:] if type(each) in SCALARS))  # and which loader
        if not self._is_idle.get(key):
            cause = _explain(self._events, self._log, step, forward, bad)
            if key not in self._is_idle and not (cause and (cause.input or cause.module)):
                self._is_idle[key] = bool(self._events.is_idle(step))
            if not self._is_idle.get(key):
                self._note(bad, cause)

    def end_validation(self, totals: Mapping[str, Any]) -> None:
        """Check the values that were computed from all batches, unless a batch has shown a NaN already."""
        with self._log.surviving("check a validation result"):
            is_news = self._log.is_main and not (self._notes or self._is_idle)
            if is_news and (bad := _non_finite(floating(totals))):
                hint = "no step on this rank showed it: return or log a loss in the step, to learn the batch"
                self._note(bad, Cause(hint=hint))

    def on_crash(self, error: BaseException) -> Cause | None:
        """Explain an error that a NaN has led to in a model that has no guard."""
        return self._explain_error("inference", Fault(FaultKind.CRASH, error=error))

    def _explain_error(self, stage: Literal["validation", "inference"], fault: Fault) -> Cause | None:
        cause: Cause | None = self._events.explain(fault)
        if cause and fault.error:
            with self._log.surviving("log the cause of an error"):
                self._log.note(stage, describe_error(fault.error), "exception", cause)
        return cause

    def _note(self, bad: Results, cause: Cause | None) -> None:
        """Record an incident for non-finite results."""
        self._notes += 1
        remark = ". No more of this validation is checked" if self._notes == _MOST_NOTES else ""
        self._log.note("validation", _describe(bad), "loss", cause, remark)


def _loss_or_output(result: Any) -> dict[str, Any]:
    """Pick a model's loss, or else the largest of its outputs, which a mask's -Inf leaves finite."""
    value = loss_in(result)
    if value is None or value.numel() <= 1:
        return {"loss": value}
    return {"the model's output": value.amax()}


class _EvaluationLoop(Extension):
    """Takes each forward of a trained model in eval mode, and without gradients, for a validation step."""

    def __init__(self, validation: Validation, training: Training) -> None:
        self._validation, self._models = validation, training.models
        self._arguments: Arguments | None = None
        # A teacher runs in eval mode in every training step, which must not wait for the device.
        held = {id(each) for guarded in training.optimizers for each in parameters_of(guarded.optimizer)}
        trained = [model for model in self._models if not held.isdisjoint(map(id, model.parameters()))]
        self._trained = trained or self._models  # or the optimizers hold copies

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        if forward.kind == "evaluation" and self._validation.is_checking():
            is_in_eval_mode = any(
                each is forward.function and not unwrapped(each).training for each in self._trained
            )
            self._arguments = arguments if is_in_eval_mode else None

    def after_forward(self, forward: Forward, result: Any) -> None:
        if arguments := self._arguments:
            models, self._arguments = self._models, None
            self._validation.check(
                ValidationStep(models, forward.function, arguments, _loss_or_output), result
            )

    def on_error(self, forward: Forward, error: BaseException) -> None:
        self._arguments = None


class Screen:
    """Keeps bad records out of one validation during training, and says when a monitor gets a NaN anyway.

    Attributes:
        is_on: Whether the options allow it to leave records out.
        left_out: How many it has left out on this rank, by loader.
    """

    def __init__(self, state: GuardState) -> None:
        self._log, self._events = state.log, state.events
        self.is_on = state.options.diagnose and state.options.repair is not False
        self.left_out: Counter[Hashable] = Counter()
        self._batch_size: Counter[Hashable] = Counter()
        self._notes: list[Incident] = []
        self._is_too_many = False

    def check(
        self,
        steps: Sequence[ValidationStep],
        loader: Hashable,
        number: int,
        batches: int,
        keeps_size: bool = False,
    ) -> BadRecords | None:
        """Return the records to leave out of a batch that is about to be validated, if any.

        Args:
            steps: The step on that batch, and then any that also run the code which uses its results.
            loader: What the batch's loader is known by.
            number: The batch's number in it.
            batches: How many batches it is known to have.
            keeps_size: Whether other rows must be repeated in their place.
        """
        with self._log.surviving("look for bad validation records"):
            found: BadRecords | None = self._events.find_bad_records(steps, loader, number, keeps_size)
            if found is None:
                return None
            self._batch_size[loader] = size = max(self._batch_size[loader], found.size)
            fewest_records = (batches - 1) * size + (found.size if number == batches - 1 else 1)
            if 2 * (self.left_out[loader] + len(found.rows)) > fewest_records:
                self._is_too_many = True
                return None
            self._note(found)
            self.left_out[loader] += len(found.rows)
            return found
        return None

    def _note(self, found: BadRecords) -> None:
        if len(self._notes) < _MOST_NOTES:
            forward = _begin(self._events, found.step, found.bad)
            cause = _explain(self._events, self._log, found.step, forward, found.bad)
            remark = f". Left out of this validation: {counted(len(found.rows), 'record')}"
            remark += ". Further ones are only counted" * (len(self._notes) + 1 == _MOST_NOTES)
            self._log.note("validation", _describe(found.bad), "loss", cause, remark)
            self._notes.append(self._log.incidents[-1])

    def warn_of(self, monitor: str, name: str, value: Any) -> None:
        """Warn, once, if the value that a monitor is about to act on is not finite."""
        if not (bad := _non_finite(floating({name: value}))):
            return
        now = ("validation", self._log.counters.steps)
        noted = (each for each in self._log.incidents if (each._stage, each.step) == now)
        causes = [each.cause for each in noted if each.cause and each.cause.phase and each not in self._notes]
        why = "no batch on this rank showed the cause"
        if self._is_too_many:
            why = "bad records may be more than half of the validation set, so they are not all left out"
        elif causes:
            rule = (
                "only records that a replay proves bad are" if self.is_on else "with these options nothing is"
            )
            why = f"{causes[-1]._what}; {rule} left out"
        self._log.warn((monitor, name), f"{monitor} is about to act on {_describe(bad)}: {why}")
