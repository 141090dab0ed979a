"""Logs and explains non-finite results and errors outside training: in validation, and in inference.

Each rank acts alone, as ranks may validate unequally.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from nanguard._core.extension import Events, Extension, Fault, FaultKind, Forward, ValidationStep
from nanguard._core.kernels import count, local
from nanguard._core.replaying import is_replaying
from nanguard._incident import Cause, describe_error, kinds, listed
from nanguard._log.log import Log
from nanguard._patches import replaced
from nanguard._tree import loss_in

_MOST_NOTES = 32  # in one validation, all of whose batches may be bad
Results = Mapping[str, Any]  # by name; what is no float or floating-point tensor is passed over


def _its_loss(result: Any) -> Results:
    return {"loss": loss_in(result)}


def _as_tensor(value: Any) -> Tensor | None:
    """Return a float or a floating-point tensor as this rank's tensor, and anything else as ``None``."""
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return local(value.detach()) if isinstance(value, Tensor) and value.is_floating_point() else None


def _non_finite(results: Results) -> dict[str, Tensor]:
    """Return the non-finite results. Tensors come first, as a replay cannot follow a Python float."""
    ordered = sorted(results.items(), key=lambda each: isinstance(each[1], float))
    tensors = {name: tensor for name, value in ordered if (tensor := _as_tensor(value)) is not None}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (math.isfinite(tensor) if tensor.numel() == 1 else tensor.isfinite().all())
    }


class Validation(Extension):
    """Checks the result of each validation step, and records an incident for one that is not finite.

    It changes nothing: the result is returned as it is.
    """

    def __init__(self, log: Log, events: Events) -> None:
        self._log, self._events = log, events
        self._in_call = False
        self.begin_validation()

    def begin_validation(self) -> None:
        """Start counting incidents anew. After a training step this happens by itself."""
        self._after_steps, self._notes = self._log.counters.steps, 0

    def validate(self, step: ValidationStep) -> tuple[Any] | None:
        if self._after_steps != self._log.counters.steps:
            self.begin_validation()
        if self._in_call or is_replaying() or self._notes >= _MOST_NOTES:
            return None
        has_grad, results, (args, kwargs) = torch.is_grad_enabled(), step.results or _its_loss, step.arguments
        bad: dict[str, Tensor] = {}

        @functools.wraps(step.function, assigned=(), updated=())  # diagnosis asks whose method it is
        def first_bad_result(*args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(has_grad):
                value = results((step.replay or step.function)(*args, **kwargs)).get(next(iter(bad), ""))
            return value if isinstance(value, Tensor) else _as_tensor(value)

        forward = Forward(first_bad_result, "evaluation")
        about = functools.partial(Fault, step=self._after_steps, forwards=[forward], models=step.models)
        self._events.before_evaluation(forward, step.models, step.arguments)
        try:
            with replaced(self, "_in_call", True):
                result = step.function(*args, **kwargs)
        except Exception as error:
            self._explain_error("validation", about(FaultKind.ERROR, error=error))
            raise
        with self._log.surviving("check a validation result"):
            bad.update(_non_finite(results(result)))
            self._events.after_evaluation(forward, not bad)
            if bad:
                self._note(bad, self._events.explain(about(FaultKind.RESULT, symptom=next(iter(bad)))))
        return (result,)

    def end_validation(self, totals: Results) -> None:
        """Check the values that were computed from all batches, unless a batch was reported already."""
        with self._log.surviving("check a validation result"):
            if not self._notes and self._log.is_main and (bad := _non_finite(totals)):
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

    def _note(self, bad: Mapping[str, Tensor], cause: Cause | None) -> None:
        """Record an incident for non-finite results."""
        self._notes += 1
        what = f"{listed(kinds(*map(count, bad.values())))} in {listed(bad, 3)}"
        remark = ". No more of this validation is checked" if self._notes == _MOST_NOTES else ""
        self._log.note("validation", what, "loss", cause, remark)
