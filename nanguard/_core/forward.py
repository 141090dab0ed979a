"""Follows each forward: of a watched function, which returns the loss, or else of the model itself.

A forward tells the supervisor that a step has begun, and diagnosis which batch it has. Some forwards lead to
no step, because they raise or the script passes over them. If a NaN was the reason, that is explained and
logged here, by this rank alone.
"""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.backward import BackwardHooks
from nanguard._core.kernels import count
from nanguard._core.replaying import is_replaying
from nanguard._core.step import Supervisor
from nanguard._diagnosis import errors
from nanguard._diagnosis.calls import Call
from nanguard._extensions.passed_over.pending import Forward, PendingForwards
from nanguard._extensions.skip_errors import StandInLoss
from nanguard._extensions.validation import noted
from nanguard._incident import Cause, NonFiniteError, Refusal, describe_error, kinds, listed
from nanguard._patches import WeakHook
from nanguard._torch.autograd import NO_BACKWARD, current_backward, is_staging
from nanguard._torch.frames import is_value_check
from nanguard._torch.modules import is_replica, is_scripted
from nanguard._tree import batch_leaves, loss_in

Arguments = tuple[Any, ...]
_RUNS_BACKWARD = "the watched function runs backward itself"
_MOST_RESULTS = 4  # of a forward, that are looked at if no step follows it


def _is_training() -> bool:
    return torch.is_grad_enabled() and not is_replaying() and not is_staging()


def _results_in(value: Any) -> list[Tensor]:
    """Return a forward's loss if it has one, or else the first of its results that have a gradient."""
    if isinstance(value, Tensor):
        return [value]
    if (loss := loss_in(value)) is not None and loss.numel() == 1:
        return [loss]
    found = (leaf for _, leaf in batch_leaves(value) if isinstance(leaf, Tensor) and leaf.requires_grad)
    return list(islice(found, _MOST_RESULTS))


def _faults_in(results: Iterable[Tensor]) -> tuple[str, ...]:
    """Return which of NaN, +Inf and -Inf the results hold. In any but a scalar, -Inf alone is a mask."""
    found = [(count(each), each.numel()) for each in results if each.is_floating_point()]
    return kinds(*(counts for counts, size in found if counts.nan or counts.posinf or size == 1))


class _Running(threading.local):
    """The outermost followed module whose forward this thread is in.

    Attributes:
        forward: The module's id, its ``Call``, whether it trains, and whether a tape goes on after it.
    """

    forward: tuple[int, Call | None, bool, bool] | None = None


class ForwardHooks:
    """Runs watched functions, and hooks the forwards of the modules that the loop calls.

    Attributes:
        in_watched_call: Whether a watched function is running, within which no forward counts.
        has_watched: Whether one has ever run.
    """

    def __init__(self, supervisor: Supervisor, backwards: BackwardHooks) -> None:
        self._supervisor, self._backwards = supervisor, backwards
        self.in_watched_call = False
        self.has_watched = False
        self._running, self._pending = _Running(), PendingForwards()
        self._stand_in = StandInLoss(supervisor.training, supervisor.patches)
        self._checks_before_evaluation = True
        self._calls_without_loss = 0  # since the last that a non-finite value was behind
        self._at_step = 0  # when the latest outermost forward began
        at_exit = WeakHook(self._at_exit)
        atexit.register(at_exit)
        supervisor.patches.on_undo(partial(atexit.unregister, at_exit))
        supervisor.patches.on_undo(self.check_pending)

    # The forwards of modules

    def follow(self, modules: Iterable[nn.Module]) -> None:
        """Hook these modules. Of a container, which has no forward, hook what it holds."""
        for module in modules:
            if type(module) in (nn.ModuleDict, nn.ModuleList):
                self.follow(module.children())
            elif not is_scripted(module):  # which takes no hook
                self._supervisor.patches.before_forward(module, self._before_module)
                self._supervisor.patches.after_forward(module, self._after_module)

    def note(self, function: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> None:
        """Note a function that is about to run on a batch, and whose result the guard will not see."""
        if not self.in_watched_call and _is_training() and current_backward() == NO_BACKWARD:
            self._pending.add(self._begin(function, args, kwargs, watched=False), [])

    def _begin(self, function: Any, args: Arguments, kwargs: dict[str, Any], watched: bool) -> Call | None:
        """Look at the forwards that the loop has passed over, and then start on this one."""
        self._catch_up()
        if passed_over := self._pending.before_forward():
            self._check(passed_over)
        return self._keep(function, args, kwargs, watched)

    def _keep(self, function: Any, args: Arguments, kwargs: dict[str, Any], watched: bool) -> Call | None:
        self._supervisor.before_forward()
        diagnoser = self._supervisor.diagnoser
        return diagnoser.note_call(function, args, kwargs, watched) if diagnoser else None

    def _before_module(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None:
        """Keep a module's forward that is about to run. Only an outermost one that trains begins a step."""
        # In a backward, it is a checkpoint's recomputation.
        if self.in_watched_call or is_replaying() or current_backward() != NO_BACKWARD:
            return
        diagnoser, outer = self._supervisor.diagnoser, self._running.forward
        was_taping = diagnoser is not None and diagnoser.tapes.is_enabled and diagnoser.tapes.pause()
        if is_staging():
            return
        steps, trains = self._supervisor.recorder.counters.steps, torch.is_grad_enabled()
        # After a KeyboardInterrupt torch calls no hook, so a forward may seem to be running still.
        if (outer and outer[0] != id(module) and steps == self._at_step) or is_replica(module):
            if trains:
                self._keep(module, args, kwargs, watched=False)
            return
        call, self._at_step = None, steps
        if trains:
            call = self._begin(module, args, kwargs, watched=False)
            if call and diagnoser and diagnoser.tapes.is_enabled:
                diagnoser.tapes.before_forward(call, (args, kwargs))
        else:
            if not module.training and self._checks_before_evaluation and self._has_pending():
                # If they are finite, the loop may evaluate in the middle of every step.
                self._checks_before_evaluation = self._check(self._pending.take_all())
            if diagnoser:
                diagnoser.note_evaluation(module, args, kwargs)
        self._running.forward = id(module), call, trains, trains or was_taping

    def _after_module(self, module: nn.Module, args: Arguments, result: Any) -> None:
        """Torch calls it for a forward that has raised too, with no result."""
        running = self._running.forward
        if running is None or running[0] != id(module) or is_replaying():
            return
        self._running.forward = None
        _, call, trains, is_taped = running
        if result is None and (error := sys.exc_info()[1]) is not None:
            if not trains:
                self.explain_crash(error)
            elif not self._explain_error(call, error):
                self._pending.add(call, [])
            return
        if trains:
            self._pending.add(call, _results_in(result))
        if is_taped and (diagnoser := self._supervisor.diagnoser) and diagnoser.tapes.is_enabled:
            diagnoser.tapes.after_forward(result)

    # Watched functions

    def call(
        self,
        function: Callable[..., Any],
        args: Arguments,
        kwargs: dict[str, Any],
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run a watched function. ``replay`` stands in for it when a bad step is run again."""
        if self.in_watched_call or not _is_training():
            return function(*args, **kwargs)
        skips_errors = self._supervisor.options.skip_errors
        call = self._begin(replay or function, args, kwargs, watched=True)
        if skips_errors:
            self._stand_in.before_call()
        backwards, error = self._backwards.count, None
        self.in_watched_call = self.has_watched = True
        try:
            result = function(*args, **kwargs)
        except BaseException as raised:
            if not self._survives(call, raised, has_run=self._backwards.count != backwards):
                raise
            self._supervisor.refresh()  # a parameter that the loop has just added needs a gradient too
            error, result = describe_error(raised), self._stand_in.make(function)
        finally:
            self.in_watched_call = False
        if skips_errors and error is None:
            self._stand_in.after_call(function)
        has_run = self._backwards.count != backwards
        if (loss := loss_in(result)) is not None:
            self._await_backward(call, loss, error, has_run)
            if not has_run:
                self._pending.add(call, [loss])
        elif result is None and not has_run:
            self._after_call_without_loss(call, "the watched function returned None")
        return result

    def _survives(self, call: Call | None, error: BaseException, has_run: bool) -> bool:
        """Return whether an error of a watched call becomes a bad step. If not, explain it if possible."""
        diagnoser, skips_errors = self._supervisor.diagnoser, self._supervisor.options.skip_errors
        if skips_errors and is_value_check(error):
            return True
        if call and has_run:
            call.obstacle = _RUNS_BACKWARD
        if isinstance(error, SystemExit) and not has_run:
            self._after_call_without_loss(call, "the script exited")
        if skips_errors and diagnoser and call and not (call.obstacle or diagnoser.obstacle):
            call.cause = diagnoser.explain_error(call, error, needs_proof=True)
            errors.mark_replayed(error)
            return call.cause is not None
        self._explain_error(call, error)
        return False

    def _explain_error(self, call: Call | None, error: BaseException) -> bool:
        """Explain and log an error that a call has raised, and return whether a NaN was behind it."""
        diagnoser = self._supervisor.diagnoser
        if diagnoser is None or call is None or errors.is_explained(error):
            return False
        errors.mark_replayed(error)
        if cause := diagnoser.explain_error(call, error):
            self._note_error(error, cause, [call])
        return cause is not None

    def _await_backward(self, call: Call | None, loss: Tensor, error: str | None, has_run: bool) -> None:
        """Count a call once backward reaches its loss. Until then the loop may yet drop it."""
        value, pending = loss.detach(), [partial(self._note_reached, call)]

        def take_note(*_: Any) -> None:
            if pending and not is_replaying():  # once, and then let go of all: the loop may keep the loss
                pending.pop()(value, error)

        if has_run:  # backward, which a replay must not
            if call:
                call.obstacle = _RUNS_BACKWARD
            take_note()
        elif loss.grad_fn is not None:
            loss.grad_fn.register_prehook(take_note)

    def _note_reached(self, call: Call | None, loss: Tensor, error: str | None) -> None:
        if error and (running := self._backwards.running):
            running[0].error = running[0].error or error
        if call and (diagnoser := self._supervisor.diagnoser):
            diagnoser.keep(call, loss.clone())

    # Forwards that lead to no step

    def _catch_up(self) -> None:
        """Tell the pending forwards of backwards and steps, and give the latest the loss on the tape."""
        supervisor, pending = self._supervisor, self._pending
        backwards = 0 if torch.is_anomaly_enabled() else self._backwards.count  # which may fail halfway there
        pending.advance_to((backwards, supervisor.recorder.counters.steps))
        if pending.latest and supervisor.diagnoser and supervisor.diagnoser.tapes.is_enabled:
            pending.latest[-1].taped_loss = supervisor.diagnoser.tapes.latest_loss()

    def _has_pending(self) -> bool:
        self._catch_up()
        return bool(self._pending.latest)

    def before_update(self, is_applied: bool) -> None:
        """Look at the forwards that had no part in a step, before its buffers are taken as good.

        A skip restores the buffers by itself, and its own incident stands for those forwards.
        """
        pending, anomaly_mode = self._pending, torch.is_anomaly_enabled()
        steps_before = self._supervisor.recorder.counters.steps - 1
        pending.advance_to((0 if anomaly_mode else self._backwards.count, steps_before))
        passed_over = pending.before_update(self._backwards.count > 0 and not anomaly_mode)
        if passed_over and is_applied:
            self._check(passed_over)
        pending.end_step()

    def check_pending(self) -> None:
        """Look at every forward that has led to no backward, as none is expected any more."""
        if not (self.in_watched_call or is_replaying()):
            self._catch_up()
            if passed_over := self._pending.take_all():
                self._check(passed_over)

    def _at_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.explain_crash(error)
        self.check_pending()

    def _check(self, forwards: list[Forward]) -> bool:
        """Report these forwards and undo their damage if they are non-finite, and return whether they are."""
        supervisor, diagnoser = self._supervisor, self._supervisor.diagnoser
        with supervisor.recorder.surviving("check a forward that no step followed"):
            if diagnoser:
                diagnoser.tapes.pause()
            calls = [each.call for each in forwards if each.call]
            losses = [each.taped_loss for each in forwards if each.taped_loss]
            results = [*(loss.value for loss in losses), *(r for each in forwards for r in each.results)]
            reason, cause = "loss", None
            if found := _faults_in(results):
                what = f"{listed(found)} in a training forward that no step followed"
            elif names := supervisor.module_state.non_finite_buffers():
                reason = "buffers"
                what = f"a training forward that no step followed made {listed(names, 3)} non-finite"
            elif diagnoser and (cause := diagnoser.explain_finite(calls, losses)):
                what = "a non-finite value in a batch that no step followed"
            else:
                if diagnoser:
                    diagnoser.release(self._pending.done_with(forwards))
                return False
            if diagnoser and cause is None:
                cause = diagnoser.explain_passed_over(calls, losses, reason)
            self._note(what, cause, calls, reason)
            self._pending.leave_out(len(forwards))
            return True
        return False

    def _after_call_without_loss(self, call: Call | None, what: str) -> None:
        """Explain a watched call that has given up on its batch, if a replay finds a non-finite loss in it.

        It may have other reasons, in every step. So replays that find nothing become ever rarer.
        """
        diagnoser, cause = self._supervisor.diagnoser, None
        self._calls_without_loss = number = self._calls_without_loss + 1
        with self._supervisor.recorder.surviving("check a forward that no step followed"):
            if diagnoser and call:
                cause = diagnoser.explain_missing_loss(call, may_replay=number & (number - 1) == 0)
            if cause or self._supervisor.module_state.non_finite_buffers():
                self._calls_without_loss = 0
                self._note(f"{what} after a non-finite forward", cause, [call] if call else [])

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Explain and log an error that a NaN has led to outside a watched call, and add a note to it."""
        diagnoser = self._supervisor.diagnoser
        if isinstance(error, NonFiniteError | Refusal) or errors.is_explained(error) or not diagnoser:
            return None
        if not (cause := diagnoser.explain_crash(error)):
            return None
        self._catch_up()
        forwards = self._pending.take_all()
        self._pending.leave_out(len(forwards))
        self._note_error(error, cause, [each.call for each in forwards if each.call])
        return cause

    def _note_error(self, error: BaseException, cause: Cause, calls: list[Call]) -> None:
        errors.add_cause(error, cause)
        with self._supervisor.recorder.surviving("log the cause of an error"):
            self._note(describe_error(error), cause, calls, "exception")

    def _note(self, what: str, cause: Cause | None, calls: list[Call], reason: str = "loss") -> None:
        """Log an incident for forwards that are over, and undo what they left non-finite in the modules."""
        supervisor = self._supervisor
        supervisor.module_state.restore(0, only_non_finite=True)
        if supervisor.diagnoser:
            supervisor.diagnoser.forget(calls)
        supervisor.recorder.report(noted(supervisor.recorder, "training", what, reason, cause))
