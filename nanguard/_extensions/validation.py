"""Logs and explains non-finite results and errors outside training: in validation, and in inference.

Each rank acts alone, as ranks may validate unequally.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nanguard._core.kernels import count, local
from nanguard._core.ranks import global_rank, world_size
from nanguard._core.replaying import is_replaying
from nanguard._diagnosis import Evaluations, Loaders, errors
from nanguard._incident import Cause, Incident, describe_error, kinds, listed
from nanguard._log.log import Log
from nanguard._options import Options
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


def noted(
    recorder: Log,
    stage: Literal["training", "validation", "inference"],
    what: str,
    reason: str,
    cause: Cause | None,
    remark: str = "",
) -> Incident:
    """Return the incident for something that this rank has seen, and that no step's verdict covers."""
    steps, rank = recorder.counters.steps, global_rank()
    when = "" if stage == "inference" else f", after {recorder.backend.steps_done(steps)} steps"
    where = f", on rank {rank}" if world_size() > 1 else ""
    label = f"{recorder.label}: " if recorder.label and stage == "training" else ""
    headline = f"{label}noted in {stage}{when}: {what}{where}{remark}"
    return Incident(
        step=steps,
        action="noted",
        reasons=(reason,),
        ranks=(rank,),
        cause=cause,
        _headline=headline,
        _stage=stage,
    )


class Validation:
    """Checks the result of each validation step, and records an incident for one that is not finite.

    It changes nothing: the result is returned as it is.
    """

    def __init__(self, options: Options, recorder: Log, loaders: Loaders) -> None:
        self._recorder = recorder
        self._loaders = loaders
        self._evaluations = Evaluations(loaders) if options.diagnose else None
        self._in_call = False
        self.begin()

    def begin(self) -> None:
        """Start counting incidents anew, for another validation.

        After a training step this happens by itself.
        """
        self._after_steps, self._notes = self._recorder.counters.steps, 0

    def call(
        self,
        models: Sequence[nn.Module],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        results: Callable[[Any], Results] = _its_loss,
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run a validation step, and check its result.

        ``results`` picks the values to check from what the step returns. ``replay`` is called in place of
        ``function`` when the step is run again.
        """
        if self._after_steps != self._recorder.counters.steps:
            self.begin()
        if self._in_call or is_replaying() or self._notes >= _MOST_NOTES:
            return function(*args, **kwargs)
        has_grad, evaluations = torch.is_grad_enabled(), self._evaluations
        bad: dict[str, Tensor] = {}

        @functools.wraps(function, assigned=(), updated=())  # diagnosis asks whose method it is
        def first_bad_result(*args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(has_grad):
                value = results((replay or function)(*args, **kwargs)).get(next(iter(bad), ""))
            return value if isinstance(value, Tensor) else _as_tensor(value)

        call = evaluations.note(models, first_bad_result, (args, kwargs)) if evaluations else None
        try:
            with replaced(self, "_in_call", True):
                result = function(*args, **kwargs)
        except Exception as error:
            if evaluations and call and not errors.is_explained(error):
                errors.mark_replayed(error)
                self._note_error(
                    "validation", error, evaluations.explain_error(models, call, error, self._after_steps)
                )
            raise
        self._loaders.after_evaluation()
        with self._recorder.surviving("check a validation result"):
            bad.update(_non_finite(results(result)))
            cause = None
            if evaluations and call and bad:
                cause = evaluations.explain(models, call, next(iter(bad)), self._after_steps)
            elif evaluations and call:
                evaluations.note_clean(call)
            if bad:
                self._note(bad, cause)
        return result

    def end(self, totals: Results) -> None:
        """Check the values that were computed from all batches, unless a batch was reported already."""
        with self._recorder.surviving("check a validation result"):
            if not self._notes and self._recorder.is_main and (bad := _non_finite(totals)):
                hint = "no step on this rank showed it: return or log a loss in the step, to learn the batch"
                self._note(bad, Cause(hint=hint))

    def note_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep a little of the forward of a model that has no guard, for ``explain_crash``."""
        if self._evaluations and not is_replaying():
            with suppress(Exception):  # a batch that cannot be read
                self._evaluations.latest.note(module, args, kwargs)

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Explain and log an error that a NaN in such a forward has led to, and add a note to it."""
        if self._evaluations is None or errors.is_explained(error):
            return None
        self._note_error("inference", error, cause := self._evaluations.explain_crash(error, [], 0))
        return cause

    def _note_error(
        self, stage: Literal["validation", "inference"], error: BaseException, cause: Cause | None
    ) -> None:
        if cause:
            errors.add_cause(error, cause)
            with self._recorder.surviving("log the cause of an error"):
                self._recorder.report(noted(self._recorder, stage, describe_error(error), "exception", cause))

    def _note(self, bad: Mapping[str, Tensor], cause: Cause | None) -> None:
        """Record an incident for non-finite results."""
        self._notes += 1
        what = f"{listed(kinds(*map(count, bad.values())))} in {listed(bad, 3)}"
        remark = ". No more of this validation is checked" if self._notes == _MOST_NOTES else ""
        self._recorder.report(noted(self._recorder, "validation", what, "loss", cause, remark))
