"""Looks at the forwards that lead to no step, because they raise or because the script passes over them.

If a NaN was the reason, that is explained and logged here, by this rank alone, and the buffers that it has
reached are restored.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Arguments, Extension, Fault, FaultKind, Forward
from nanguard._core.gradients import count_losses
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import count
from nanguard._core.policy import CLEAN
from nanguard._core.replaying import is_replaying
from nanguard._extensions.passed_over.pending import Finished, PendingForwards
from nanguard._extensions.passed_over.watched_buffers import WatchedBuffers
from nanguard._incident import Cause, NonFiniteError, Refusal, describe_error, kinds, listed, total
from nanguard._patches import WeakHook
from nanguard._tree import batch_leaves, loss_in

_MOST_RESULTS = 4  # of a forward, that are looked at if no step follows it
_CHECKING = "check a forward that no step followed"


def _results_in(value: Any) -> list[Tensor]:
    """Return a forward's loss if it has one, or else the first of its results that have a gradient."""
    if (loss := loss_in(value)) is not None and loss.numel() == 1:
        return [loss]
    found = (leaf for _, leaf in batch_leaves(value) if isinstance(leaf, Tensor) and leaf.requires_grad)
    return list(islice(found, _MOST_RESULTS))


def _faults_in(results: Iterable[Tensor]) -> tuple[str, ...]:
    """Return which of NaN, +Inf and -Inf the results hold. In any but a scalar, -Inf alone is a mask."""
    found = [(count(each), each.numel()) for each in results if each.is_floating_point()]
    return kinds(*(counts for counts, size in found if counts.nan or counts.posinf or size == 1))


class PassedOver(Extension):
    """Reports the non-finite values that no step's verdict covers."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._events, self._log = attachment, attachment.events, attachment.state.log
        self._pending, self._buffers = PendingForwards(), WatchedBuffers(attachment)
        self._checks_before_evaluation = True
        at_exit = WeakHook(self._at_exit)
        atexit.register(at_exit)
        attachment.patches.on_undo(partial(atexit.unregister, at_exit))

    # Forwards

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        """Look at the forwards that the loop has passed over, before this one begins."""
        kind, pending = forward.kind, self._pending
        if kind == "evaluation":
            if self._checks_before_evaluation and not getattr(forward.function, "training", True):
                self._catch_up()
                if pending.latest:  # if they are finite, the loop may evaluate in the middle of every step
                    self._checks_before_evaluation = self._check(pending.take_all())
        elif kind != "inner":
            self._catch_up()
            if passed_over := pending.before_forward():
                self._check(passed_over)
            if kind == "unwatched":
                pending.add(forward, [])

    def after_forward(self, forward: Forward, result: Any) -> None:
        if forward.kind == "module":
            self._pending.add(forward, [result] if isinstance(result, Tensor) else _results_in(result))
        elif forward.kind == "watched" and not forward.has_run_backward:
            if (loss := loss_in(result)) is not None:
                self._pending.add(forward, [loss])
            elif result is None:
                self._after_call_without_loss(forward, "the watched function returned None")

    def on_error(self, forward: Forward, error: BaseException) -> None:
        if forward.kind == "evaluation":
            self.on_crash(error)
            return
        if isinstance(error, SystemExit) and forward.kind == "watched" and not forward.has_run_backward:
            self._after_call_without_loss(forward, "the script exited")
        if cause := self._events.explain(Fault(FaultKind.ERROR, error=error, forwards=[forward])):
            self._note_error(error, cause, [forward])
        elif forward.kind == "module":
            self._pending.add(forward, [])

    def on_crash(self, error: BaseException) -> Cause | None:
        if isinstance(error, NonFiniteError | Refusal):
            return None
        cause: Cause | None = self._events.explain(Fault(FaultKind.CRASH, error=error))
        if cause:
            self._catch_up()
            finished = self._pending.take_all()
            self._pending.leave_out(len(finished))
            self._note_error(error, cause, [each.forward for each in finished])
        return cause

    def settle(self) -> None:
        """Look at every forward that has led to no backward, as none is expected any more."""
        if not (self._attachment.forwards.in_watched_call or is_replaying()):
            self._catch_up()
            if passed_over := self._pending.take_all():
                self._check(passed_over)

    def _at_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.on_crash(error)
        self.settle()

    def _catch_up(self) -> None:
        """Tell the pending forwards of backwards and steps. In anomaly mode, a backward may fail halfway."""
        backwards = 0 if torch.is_anomaly_enabled() else self._attachment.backwards.count
        self._pending.advance_to((backwards, self._log.counters.steps))

    # Steps

    def gradients_cleared(self, optimizer: GuardedOptimizer) -> None:
        """Report a step that the script has given up, on seeing the non-finite norm that a clip returned."""
        found, backwards = optimizer.step.found, optimizer.step.backwards
        if found and found.bad_gradients and not (found.was_clamped or any(b.is_judged for b in backwards)):
            with self._log.surviving(_CHECKING):
                has_bad_loss = any(map(total, count_losses(backwards)))
                if has_bad_loss or not self._attachment.training.scaler:  # or it is a routine overflow
                    reason = "loss" if has_bad_loss else "gradients"
                    cause = self._events.explain(Fault(FaultKind.NO_STEP, symptom=reason))
                    what = (
                        f"{listed(kinds(*found.bad_gradients.values()))} in gradients that the script zeroed"
                    )
                    self._note(what, cause, [], reason)

    def model_changed(self) -> None:
        self._buffers.look_up_again()

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        optimizer.step.flags += self._buffers.current()

    def before_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        """Look at the forwards that had no part in a step, before its buffers are taken as good.

        A skip restores the buffers by itself, and its own incident stands for those forwards.
        """
        pending, backwards = (
            self._pending,
            0 if torch.is_anomaly_enabled() else self._attachment.backwards.count,
        )
        pending.advance_to((backwards, self._log.counters.steps - 1))
        passed_over = pending.before_update(backwards > 0)
        if passed_over and is_applied:
            self._check(passed_over)
        pending.end_step()
        if optimizer.check.is_suspect and self._attachment.state.decision is CLEAN:
            with self._log.surviving(_CHECKING):
                if names := self._buffers.poisoned():
                    cause = self._events.explain(Fault(FaultKind.NO_STEP, symptom="buffers"))
                    what = f"a forward made {listed(names, 3)} non-finite, although the step was finite"
                    self._attachment.restore_buffers(optimizer, only_non_finite=False)  # a mean may be huge
                    self._log.note("training", what, "buffers", cause)
                self._buffers.leave_out_odd_ones()

    # Reporting

    def _check(self, finished: list[Finished]) -> bool:
        """Report these forwards and undo their damage if they are non-finite, and return whether they are."""
        events, forwards = self._events, [each.forward for each in finished]
        with self._log.surviving(_CHECKING):
            losses = [loss for forward in forwards for loss in events.losses_of(forward) or ()]
            reason, cause = "loss", None
            if found := _faults_in([*losses, *(result for each in finished for result in each.results)]):
                what = f"{listed(found)} in a training forward that no step followed"
            elif names := self._attachment.buffers.non_finite_buffers():
                reason = "buffers"
                what = f"a training forward that no step followed made {listed(names, 3)} non-finite"
            elif cause := events.explain(Fault(FaultKind.NO_BACKWARD, forwards=forwards)):
                what = "a non-finite value in a batch that no step followed"
            else:
                events.forget(self._pending.done_with(finished), False)
                return False
            cause = cause or events.explain(Fault(FaultKind.NO_STEP, forwards=forwards, symptom=reason))
            self._note(what, cause, forwards, reason)
            self._pending.leave_out(len(finished))
            return True
        return False

    def _after_call_without_loss(self, forward: Forward, what: str) -> None:
        """Report a watched call that has given up on its batch, if a non-finite value was the reason."""
        with self._log.surviving(_CHECKING):
            cause = self._events.explain(Fault(FaultKind.NO_LOSS, forwards=[forward]))
            if cause or self._attachment.buffers.non_finite_buffers():
                self._note(f"{what} after a non-finite forward", cause, [forward])

    def _note_error(self, error: BaseException, cause: Cause, forwards: list[Forward]) -> None:
        with self._log.surviving("log the cause of an error"):
            self._note(describe_error(error), cause, forwards, "exception")

    def _note(
        self, what: str, cause: Cause | None, forwards: Sequence[Forward], reason: str = "loss"
    ) -> None:
        """Log an incident for forwards that are over, and undo what they left non-finite in the modules."""
        self._attachment.restore_buffers(None, only_non_finite=True)
        self._events.forget(forwards, True)
        self._log.note("training", what, reason, cause)
