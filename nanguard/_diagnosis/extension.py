"""Makes diagnosis an extension: it passes the core's events on to ``Diagnoser`` and ``Evaluations``."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Arguments, Extension, Fault, FaultKind, Forward
from nanguard._core.guarded_optimizer import Backward, GuardedOptimizer
from nanguard._core.policy import CLEAN
from nanguard._diagnosis import errors
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.diagnoser import Diagnoser
from nanguard._diagnosis.evaluations import Evaluations
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.tape import TapedLoss
from nanguard._incident import Cause
from nanguard._torch.autograd import key_of, numbers_behind
from nanguard._tree import loss_in

_MOST_AWAITED = 64
_RUNS_BACKWARD = "the watched function runs backward itself"


class Diagnosis(Extension):
    """Follows a guard's loaders, explains its validation steps, and gives each attachment a listener.

    Attributes:
        loaders: The loaders that are followed, for the dataset indices of their batches.
    """

    def __init__(self, explains: bool, loaders: Loaders | None = None) -> None:
        """Without ``explains`` it only keeps each step's calls, for captures."""
        self._explains, self.loaders = explains, loaders or Loaders()
        self._evaluations = Evaluations(self.loaders)

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(StepDiagnosis(attachment, self.loaders))

    def follow_loader(self, loader: Any) -> None:
        if self._explains:
            self.loaders.follow(loader)

    def stop_following(self) -> None:
        self.loaders.stop()

    def before_evaluation(self, forward: Forward, models: Sequence[nn.Module], arguments: Arguments) -> None:
        if self._explains:
            forward.kept = self._evaluations.note(models, forward.function, arguments)

    def after_evaluation(self, forward: Forward, is_finite: bool) -> None:
        self.loaders.after_evaluation()
        if forward.kept and is_finite:
            self._evaluations.note_clean(forward.kept)

    def explain(self, fault: Fault) -> Cause | None:
        evaluations, error = self._evaluations, fault.error
        call = fault.forwards[0].kept if fault.forwards else None
        if error is None:
            return call and evaluations.explain(fault.models, call, fault.symptom, fault.step)
        if not self._explains or errors.is_explained(error):
            return None
        if fault.kind is FaultKind.CRASH:
            return _noted_on(error, evaluations.explain_crash(error, [], 0))
        errors.mark_replayed(error)
        return _noted_on(error, call and evaluations.explain_error(fault.models, call, error, fault.step))


def _noted_on(error: BaseException, cause: Cause | None) -> Cause | None:
    if cause:
        errors.add_cause(error, cause)
    return cause


@dataclass(slots=True)
class _Kept:
    """What is kept of a forward.

    Attributes:
        call: All that it takes to run it again, if its batch could be kept.
        is_taped: Whether a tape goes on after it.
        taped_loss: The loss that a tape has shown to be computed from it.
    """

    call: Call | None
    is_taped: bool = False
    taped_loss: TapedLoss | None = None


class StepDiagnosis(Extension):
    """Keeps the calls of each training step, and explains the faults in them.

    Attributes:
        diagnoser: Does that work.
    """

    def __init__(self, attachment: Attachment, loaders: Loaders) -> None:
        self._attachment, self._state = attachment, attachment.state
        self._optimizers = attachment.training.optimizers
        self.diagnoser = diagnoser = Diagnoser(
            attachment.training, attachment.buffers, attachment.patches, loaders, self._state.options
        )
        diagnoser.obstacle, self._tapes = attachment.obstacle, diagnoser.tapes
        self._latest: _Kept | None = None  # of the forwards on the tape
        self._awaited: dict[int, tuple[weakref.ref[Call], Tensor]] = {}  # calls, with their losses
        self._calls_without_loss = 0  # since the last that a non-finite value was behind
        if attachment.hides_losses:
            self._tapes.enable()

    # Every step

    def before_step(self) -> None:
        if len(self._optimizers) > 1 and self._has_unstepped_backward():
            self._end_step()

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        kind, tapes, (args, kwargs), was_taping = forward.kind, self._tapes, arguments, False
        if tapes.is_enabled and kind != "watched":
            was_taping = tapes.pause()
            if self._latest and kind != "inner":
                self._latest.taped_loss = tapes.latest_loss()
        if kind == "evaluation":
            assert isinstance(forward.function, nn.Module)
            self.diagnoser.note_evaluation(forward.function, args, kwargs)
            forward.kept = _Kept(None, was_taping)
            return
        call = self.diagnoser.note_call(forward.function, args, kwargs, kind == "watched")
        forward.kept = kept = _Kept(call, kind == "module")
        if tapes.is_enabled and kind != "inner":
            self._latest = kept
            if call and kind == "module":
                tapes.before_forward(call, arguments)

    def after_forward(self, forward: Forward, result: Any) -> None:
        kept: _Kept = forward.kept
        if kept.is_taped and self._tapes.is_enabled:
            self._tapes.after_forward(result)
        elif forward.kind == "watched" and kept.call and (loss := loss_in(result)) is not None:
            self._await_backward(kept.call, loss, forward.has_run_backward)

    def _await_backward(self, call: Call, loss: Tensor, has_run: bool) -> None:
        """Count a call for the step once backward reaches its loss. Until then the loop may yet drop it."""
        if has_run:
            call.obstacle = _RUNS_BACKWARD
            self.diagnoser.keep(call, loss.detach().clone())
        elif (node := loss.grad_fn) is not None:
            # By the node's number, which keeps no graph alive. A hook on the node would cost far more.
            self._awaited[key_of(node)] = weakref.ref(call), loss.detach()
            if len(self._awaited) > _MOST_AWAITED:
                del self._awaited[next(iter(self._awaited))]

    def before_backward(self, backward: Backward) -> None:
        for number in sorted(numbers_behind(backward.losses, self._awaited)) if self._awaited else ():
            reference, loss = self._awaited.pop(number)
            if call := reference():
                self.diagnoser.keep(call, loss.clone())  # a CUDA graph writes every loss to one place
        for loss in backward.losses:
            self.diagnoser.note_loss(loss)

    def gradients_cleared(self, optimizer: GuardedOptimizer) -> None:
        if optimizer.step.backwards and not self._has_unstepped_backward(but=optimizer):
            self.diagnoser.forget_finished_calls()

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        self.diagnoser.stop_tracing()

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        if len(self._optimizers) == 1 or not self._has_unstepped_backward():
            self._end_step()

    def _end_step(self) -> None:
        self._latest = None
        self._awaited.clear()
        self.diagnoser.end_step(clean=self._state.decision is CLEAN)

    def _has_unstepped_backward(self, but: GuardedOptimizer | None = None) -> bool:
        """Return whether an optimizer has yet to step on the batches that are being kept."""
        return any(each.step.backwards for each in self._optimizers if each is not but)

    # Forwards that lead to no step

    def losses_of(self, forward: Forward) -> list[Tensor] | None:
        self._tapes.pause()
        kept: _Kept | None = forward.kept
        if kept and kept is self._latest and self._tapes.is_enabled:
            kept.taped_loss = self._tapes.latest_loss()
        return [kept.taped_loss.value] if kept and kept.taped_loss else None

    def forget(self, forwards: Sequence[Forward], were_reported: bool) -> None:
        if not were_reported:
            self.diagnoser.release(_calls_of(forwards))
        elif forwards:
            self.diagnoser.forget(_calls_of(forwards))

    # Faults

    def explain(self, fault: Fault) -> Cause | None:
        diagnoser, kind, report, calls = self.diagnoser, fault.kind, fault.report, _calls_of(fault.forwards)
        if report and report.audit_failure and not report.reasons:
            step = fault.step if kind is FaultKind.UPDATE else None
            return diagnoser.explain_audit_failure(report.audit_failure, step)
        if report:
            if report.reasons == {"rewind"}:  # which says only that it ran on older weights
                return None
            return diagnoser.explain(report, fault.step, fault.is_decisive, fault.zeroed)
        if fault.error is not None:
            return self._explain_error(fault, fault.error, calls)
        losses = [each.kept.taped_loss for each in fault.forwards if each.kept and each.kept.taped_loss]
        if kind is FaultKind.NO_STEP:
            return diagnoser.explain_passed_over(calls or diagnoser.calls_of_step(), losses, fault.symptom)
        if kind is FaultKind.NO_BACKWARD:
            return diagnoser.explain_finite(calls, losses)
        return self._explain_missing_loss(calls[0]) if calls else None

    def _explain_error(self, fault: Fault, error: BaseException, calls: list[Call]) -> Cause | None:
        if errors.is_explained(error):
            return None
        if fault.kind is FaultKind.CRASH:
            return _noted_on(error, self.diagnoser.explain_crash(error))
        if not calls or errors.was_replayed(error):
            return None
        call = calls[0]
        if fault.forwards[0].has_run_backward:
            call.obstacle = _RUNS_BACKWARD
        if fault.is_decisive and (call.obstacle or self.diagnoser.obstacle):  # only a replay is a proof
            return None
        errors.mark_replayed(error)
        if fault.is_decisive:  # the step goes on, and this becomes its cause
            call.cause = self.diagnoser.explain_error(call, error, needs_proof=True)
            return call.cause
        return _noted_on(error, self.diagnoser.explain_error(call, error))

    def _explain_missing_loss(self, call: Call) -> Cause | None:
        """A call may return nothing in every step, for other reasons. So vain replays become ever rarer."""
        self._calls_without_loss = number = self._calls_without_loss + 1
        if cause := self.diagnoser.explain_missing_loss(call, may_replay=number.bit_count() == 1):
            self._calls_without_loss = 0
        return cause

    def capture(self, fault: Fault) -> str | None:
        report, log = fault.report, self._state.log
        if report and report.reasons - {"rewind"} and log.captures < (self._state.options.capture or 0):
            return self.diagnoser.capture(report, fault.step, log)
        return None


def _calls_of(forwards: Sequence[Forward]) -> list[Call]:
    return [each.kept.call for each in forwards if each.kept and each.kept.call]
