"""Runs one step that may evaluate its closure many times, and undoes it if it ends non-finite."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._core.copies import TensorCopy, is_copyable, is_same, refill
from nanguard._core.extension import Extension
from nanguard._core.guarded_optimizer import GuardedOptimizer, parameters_of
from nanguard._core.kernels import count_nonfinite, local
from nanguard._core.optimizer import Skipped
from nanguard._core.policy import Update
from nanguard._core.reports import StepReport
from nanguard._core.training import layers_of
from nanguard._incident import Cause, total
from nanguard._torch.tensors import stamp
from nanguard._tree import rebuild, tensors_in

_MOST_BYTES_ON_SPEC = 1 << 28  # that are copied for an optimizer that may well turn out to be ordinary


class Step:
    """One step. Its first evaluation is judged as any step is, unless the weights have moved before it.

    Attributes:
        optimizer: The optimizer that takes it.
        before: The state that it began with.
    """

    def __init__(self, attachment: Attachment, optimizer: GuardedOptimizer, closure: Any) -> None:
        self._attachment, self._hooks = attachment, attachment.optimizer_hooks
        self.optimizer, self._closure, self.before = optimizer, closure, _SavedState(optimizer)
        self._latest_call: Callable[[], Any] | None = None
        self._first_loss: Any = None
        self._update: Update | None = None
        self._is_ordinary = True  # so far
        # The weights at the first and the latest of the non-finite evaluations since the last finite one.
        self._bad_points: list[list[TensorCopy]] = []
        self._has_met_nan = False

    def run(self, run_step: Callable[[Any], Any]) -> Any:
        error = None
        try:
            result = self._hooks.call(run_step, self._evaluate)
        except Skipped:
            self._hooks.finish(self.optimizer, "skip")
            return self._first_loss
        except Exception as raised:  # at NaN weights, a distribution or the line search itself may raise
            if self._is_ordinary or not (self._bad_points or self._has_non_finite_state()):
                raise
            result, error = None, raised
        if self._latest_call is None:
            self._hooks.refuse_unevaluated(self.optimizer)
            return result
        if self.optimizer.evaluates_once is None:
            self.optimizer.evaluates_once = self._is_ordinary
        if not self.optimizer.evaluates_once:
            own = [error is not None or self._has_ended_badly(), self._has_met_nan]
            has_failed, has_met_nan = self._attachment.training.ranks.sum(own)
            if has_failed:
                self._update, result = self._undo(bool(has_met_nan)), self._first_loss
            elif self._update:
                self._attachment.discard(self.optimizer)  # the later evaluations are no part of the next step
        self._hooks.finish(self.optimizer, self._update or self._hooks.judge(self.optimizer))
        return result

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_first, self._latest_call = self._latest_call is None, partial(self._closure, *args, **kwargs)
        self._is_ordinary = is_first and self.before.has_same_weights()
        loss = self._hooks.call(self._latest_call, is_stepping=False)
        self._first_loss = loss if is_first else self._first_loss
        if self._is_ordinary:
            self._update = self._hooks.judge(self.optimizer)
            if self._update != "apply":
                raise Skipped
        else:
            self._note_evaluation(loss)
        return loss

    @torch.compiler.disable
    def _note_evaluation(self, loss: Any) -> None:
        losses = tensors_in(loss) if self._attachment.state.options.check_loss else ()
        if _any_non_finite([*self.optimizer.gradients(), *losses]):
            self._bad_points[1:] = [self.before.weights_now()]
            self._has_met_nan = True
            for backward in self.optimizer.step.backwards:  # or zeroing their gradients would be reported
                backward.is_judged = True
        else:
            self._bad_points = []

    def _has_non_finite_state(self) -> bool:
        states = [list(layer.state.values()) for layer in self.before.layers]
        return _any_non_finite([*self.before.weights, *tensors_in(states)])

    @torch.compiler.disable
    def _has_ended_badly(self) -> bool:
        """Return whether the state is non-finite, or the weights are those of a non-finite evaluation."""
        if self._has_met_nan:  # which a line search's trial may have left in BatchNorm's statistics
            self._attachment.restore_buffers(self.optimizer, only_non_finite=True)
        if any(map(_are_at, self._bad_points)):
            return True
        # Only the audit knows which values are non-finite on purpose.
        return self._has_non_finite_state() and self._attachment.find_non_finite() is not None

    def _undo(self, has_met_nan: bool) -> Update:
        """Evaluate again where the step went wrong, and have that judged, explained and skipped."""
        attachment, state = self._attachment, self._attachment.state
        assert self._latest_call is not None
        if self._update:  # the first verdict is taken back
            state.counters.steps -= 1
            state.counters.bad_steps -= state.decision.action is not None
        self.before.restore()
        attachment.restore_buffers(self.optimizer, only_non_finite=False)
        self.optimizer.optimizer.zero_grad()
        attachment.discard(self.optimizer)
        for point in self._bad_points[:1]:
            if not _any_non_finite(each.value for each in point):
                refill(point)
        attachment.events.add(verdict := _Undone(type(self.optimizer.optimizer).__name__, has_met_nan))
        try:
            with torch.enable_grad():
                self._latest_call()
            return self._hooks.judge(self.optimizer)
        except BaseException:
            self.before.restore()
            raise
        finally:
            attachment.events.remove(verdict)


class _Undone(Extension):
    """Has a step skipped, whatever the policy, and whatever its last evaluation has shown."""

    def __init__(self, name: str, has_met_nan: bool) -> None:
        self._name, self._has_met_nan = name, has_met_nan

    def review(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> StepReport:
        finding = f"{self._name}'s step ended non-finite, and is undone"
        if report.reasons:
            return replace(report, findings=(*report.findings, finding), dropped=0)
        if self._has_met_nan:
            what = f"{self._name} went on to weights at which the closure is not finite"
        else:
            what = f"{self._name} made the weights or its state non-finite, from finite gradients"
        hint = "lower the learning rate, or train in float64"
        cause = Cause(phase="optimizer", hint=hint, _what=what, _kind="found")
        return report.with_reason("weights", finding, cause_of_undone=cause)


class _SavedState:
    """A copy of an optimizer's weights, state and settings, on their own device.

    Attributes:
        layers: The optimizer, and those that it wraps.
        weights: The weights that were copied.
    """

    @torch.compiler.disable
    def __init__(self, optimizer: GuardedOptimizer) -> None:
        self.layers = [each for each in layers_of(optimizer.optimizer) if hasattr(each, "state")]
        self._parameters = parameters_of(optimizer)
        self._versions = stamp(self._parameters)
        self.weights = [each for each in self._parameters if each.requires_grad and is_copyable(each)]
        self._groups = [(group, dict(group)) for layer in self.layers for group in layer.param_groups]
        self._states = [(layer.state, _new_containers(layer.state)) for layer in self.layers]
        held = {id(each): each for layer in self.layers for each in _written_to(layer) if is_copyable(each)}
        size = sum(each.nbytes for each in (*self.weights, *held.values()))
        if optimizer.evaluates_once is None and size > _MOST_BYTES_ON_SPEC:  # the audit must do, this once
            self.weights, self._states, held = [], [], {}
        self._weights, self._held = self.weights_now(), _copies(held.values())

    def weights_now(self) -> list[TensorCopy]:
        return _copies(self.weights)

    @torch.compiler.disable
    def has_same_weights(self) -> bool:
        """An edit through ``.data`` shows in no version, so the values are compared too."""
        return stamp(self._parameters) == self._versions and _are_at(self._weights)

    def restore(self) -> None:
        refill([*self._weights, *self._held])
        for state, saved in self._states:
            state.clear()
            state.update(_new_containers(saved))
        for group, settings in self._groups:
            group.update(settings)


def _written_to(optimizer: Any) -> Iterable[Tensor]:
    """List the state's tensors, but for LBFGS's history: it is huge, and is never changed in place."""
    entries = list(optimizer.state.values())
    if type(optimizer) is torch.optim.LBFGS:
        return [value for entry in entries for value in entry.values() if isinstance(value, Tensor)]
    return tensors_in(entries)


def _new_containers(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: rebuild(entry, lambda leaf: leaf) for key, entry in state.items()}


def _copies(tensors: Iterable[Tensor]) -> list[TensorCopy]:
    return [TensorCopy(each, local(each).detach().clone()) for each in tensors]


def _are_at(copies: list[TensorCopy]) -> bool:
    return all(is_same(each.tensor, each.copy) for each in copies)  # type: ignore[arg-type]


def _any_non_finite(tensors: Iterable[Any]) -> bool:
    return any(total(counts) for counts, _ in count_nonfinite(list(tensors)))
