"""Keeps the calls of each training step, and explains the steps that go wrong.

It turns what went wrong into a ``Symptom``, and leaves the search to ``find_cause``. A failure in here costs
the explanation, and never the run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.audit import AuditFailure
from nanguard._core.buffers import ModuleState
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.reports import StepReport
from nanguard._core.training import Training
from nanguard._diagnosis import hardware, hints
from nanguard._diagnosis._internals.bce import bce_patch
from nanguard._diagnosis._internals.dispatch import unobserved
from nanguard._diagnosis.batch import describe_outlier, find_anomalies
from nanguard._diagnosis.calls import Call, Calls, RandomState, returning_what_it_tested
from nanguard._diagnosis.capture import save_capture
from nanguard._diagnosis.delivered import has_suspect, with_delivered_batch
from nanguard._diagnosis.errors import describe_failure, is_about_nan, may_be_due_to_nan
from nanguard._diagnosis.evaluations import Evaluations
from nanguard._diagnosis.find_cause import Context, Diagnosis, find_cause
from nanguard._diagnosis.history import DIVERGED, RunHistory
from nanguard._diagnosis.indices import with_indices
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.methods import Methods, about_part, with_entries
from nanguard._diagnosis.micro_batches import joined, names_rows, with_other_batches
from nanguard._diagnosis.replay.bytecode import tests_for_nan
from nanguard._diagnosis.replay.memory import gradients_released
from nanguard._diagnosis.replay.run import Symptom, symptom_of_error
from nanguard._diagnosis.replay.sandbox import accelerators, all_can_gather, gathered, other_sharded_modules
from nanguard._diagnosis.rerun import rerun_together
from nanguard._diagnosis.tape import TapedLoss, Tapes
from nanguard._diagnosis.trace.live import LiveTracing
from nanguard._incident import Cause, kinds, without_records
from nanguard._log.log import Log
from nanguard._options import Options
from nanguard._patches import Patches

_LOSS_IS_RECORDED = (
    "the model's forward showed no fault, so it most likely lies in the loss, "
    "which is recorded from now on: the next such step will be explained"
)


@dataclass(frozen=True)
class _Explained:
    """The latest known cause among the bad steps since the last clean one.

    Attributes:
        cause: The cause.
        step: The step at which it was found.
        identity: That step's ``Symptom.identity``.
    """

    cause: Cause
    step: int
    identity: Hashable


class Diagnoser:
    """Keeps the calls of each training step, and explains the steps that go wrong.

    The hooks tell it of each forward (``note_call``) and of each loss that reaches backward (``keep``). On
    a bad step the supervisor calls ``explain`` and then ``capture``. ``end_step`` releases the calls.
    """

    def __init__(
        self, training: Training, buffers: ModuleState, patches: Patches, loaders: Loaders, options: Options
    ) -> None:
        """With ``diagnose=False`` it only keeps the calls, for captures."""
        explains = options.diagnose
        self._training, self._buffers, self._loaders, self._explains = training, buffers, loaders, explains
        self._calls, self._live = Calls(training, loaders.bytes_kept), LiveTracing(training)
        self._history = RunHistory(self._calls.streams, loaders, rewinds=options.rewind)
        self._device: torch.device | None = None
        self._other_devices: set[torch.device] = set()
        self._patches, self._methods = patches, Methods(())
        self._streak: _Explained | None = None
        self.obstacle: str | None = None  # an integration's reason why no step can be replayed
        self.tapes = Tapes(training, explains)
        self._evaluations = Evaluations(loaders)
        self._knows_usual_tape = False
        patches.on_undo(self._live.disarm)
        patches.on_undo(self.tapes.stop)
        patches.on_undo(self._evaluations.latest.clear)
        patches.on_undo(self._calls.clear)

    # Every step

    def note_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watched: bool = True,
    ) -> Call | None:
        """Keep a call that is about to run. A step may have several, of any modules.

        A ``watched`` call returns the loss. Any other is a module's forward, whose loss is not seen.
        """
        try:
            if self._device is None:
                self._device = self._training.device
                self._before_first_call()
            if self._loaders.is_following:
                self._loaders.before_forward()
            if self._live.steps_left:
                self._live.note_inputs((args, kwargs))
                with unobserved():
                    call = self._calls.note(function, (args, kwargs), self._device, watched)
            else:
                call = self._calls.note(function, (args, kwargs), self._device, watched)
            if self._other_devices:
                call.random.others = [RandomState(device, ()) for device in self._other_devices]
            if id(function) in self._methods.parts and not watched:
                self._methods.note(call)
            return call
        except Exception:  # a batch of a type that cannot be copied
            return None

    def _before_first_call(self) -> None:
        devices = accelerators(self._training)
        self._other_devices = {each for each in devices if each != self._device}
        if devices:
            bce_patch.use(self._patches)
        self._methods = Methods(module for _, module in self._training.modules)
        with unobserved():
            self._history.note_start(self._training)

    def note_evaluation(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep a little of a forward without gradients, in case its result leads to an error."""
        with suppress(Exception):  # a batch that cannot be read
            self._evaluations.latest.note(module, args, kwargs)
        if not module.training:
            self._loaders.after_evaluation()

    def keep(self, call: Call, loss: Tensor) -> None:
        """Count a watched call as part of this step, now that backward has reached its loss."""
        self._calls.keep(call, loss)

    def note_loss(self, loss: Tensor) -> None:
        """Show the tape and the live trace, where there are any, the loss that backward starts from."""
        self._methods.running = None
        if self._calls.latest is None:  # no forward was seen, as when a model overrides __call__
            self._loaders.before_forward()
        if self.tapes.open:
            self.tapes.close(loss)
        if self._live.tracer:
            self._live.tracer.note_loss(loss)

    def forget_finished_calls(self) -> None:
        """Release the calls whose gradients the loop has zeroed without a step."""
        self._calls.forget_finished()
        if not torch.is_anomaly_enabled():  # where it may follow a backward that has raised
            self.tapes.forget_closed()

    def stop_tracing(self) -> None:
        """End the tape and the live trace, so that the guard's and the optimizer's ops are not in them."""
        if self.tapes.open:
            self.tapes.pause()
        if self._live.steps_left:
            self._live.stop()

    def end_step(self, clean: bool) -> None:
        """Release the step's calls. The first clean step also shows what an ordinary batch is like."""
        history = self._history
        history.steps += 1
        if self._live.steps_left:
            history.budget.spend(self._live.end_step(clean))
        if clean:
            self._streak, history.bad_in_a_row = None, 0
            if history.usual_anomalies is None and (calls := self._calls.of_this_step()):
                # One call of each function, so that the cost does not grow with the micro-batches.
                distinct = {call.watched or id(call.function): call for call in calls}
                history.learn_from(with_entries(distinct.values()))
            if self.tapes.is_enabled and not self._knows_usual_tape:
                self._knows_usual_tape = True
                with suppress(Exception):
                    for call in self.tapes.calls()[-1:]:
                        history.learn_from([*call.forwards, call])
        self.tapes.clear()
        self._evaluations.latest.clear()
        self._calls.end_step(clean)
        if self._loaders.is_following:
            self._loaders.end_step(clean)

    # When something is wrong

    def explain(
        self, report: StepReport, step: int, final: bool = False, zeroed: GuardedOptimizer | None = None
    ) -> Cause | None:
        """Explain a bad step. Every rank must call this, and all get the same cause.

        Only the ranks at fault do any work. ``final`` marks the step that ends the run, for which no
        budget holds. ``zeroed`` is the optimizer, if all of its gradients are about to be zeroed.
        """
        if not self._explains:
            return None
        self._live.stop()
        self._history.bad_in_a_row += 1
        if report.audit_failure:
            return self._explain_nonfinite_weights(report.audit_failure)
        bar = report.details.get("bar") if report.reasons == {"spike"} else None
        if report.reasons == {"spike"} and bar is None and (jump := report.details.get("jump")):
            return self._explain_jump(jump)
        parameters = report.parameters
        identity = (
            report.reasons,
            report.loss,
            frozenset(parameters),
            kinds(*parameters.values()),
            report.error,
        )
        symptom = Symptom(report.reasons, bar, is_final=final, identity=identity)
        context, first = self._context(self._live), report.first_bad_backward or 0
        with gradients_released(self._training, zeroed):
            cause = self._find_on_all_ranks(
                report.ranks, symptom, context, may_follow_up=True, may_rerun=zeroed is not None, first=first
            )
        streak = self._streak
        if cause and hints.is_known(cause):
            self._streak = _Explained(cause, step, identity)
        elif streak and (final or (cause is None and streak.identity == identity)):
            note = f"as found at step {streak.step}, earlier in this run of bad steps"
            earlier = replace(
                without_records(streak.cause), repeated=None, _is_partial=names_rows(streak.cause)
            )
            return hints.with_note(earlier, note)
        return cause

    def explain_error(self, call: Call, error: BaseException, needs_proof: bool = False) -> Cause | None:
        """Find the non-finite value without which a training call would not have raised, on this rank.

        With ``needs_proof`` only a replay counts, and no budget holds, as the run depends on the answer.
        """
        self.stop_tracing()
        with suppress(Exception):  # an error's __str__ may itself raise
            if self._explains and may_be_due_to_nan(error, needs_sign=not needs_proof):
                cause = hints.if_known(
                    find_cause([call], symptom_of_error(error, needs_proof), self._context()).cause
                )
                return cause and with_delivered_batch(cause, [call], self._loaders)
        return None

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Find a NaN in the latest forwards, after an error was raised outside a watched call."""
        self.stop_tracing()
        with suppress(Exception):  # an error's __str__ may itself raise
            if not (self._explains and may_be_due_to_nan(error)):
                return None
            if (calls := self._calls.of_this_step()) and is_about_nan(error):
                reasons = {"loss", "gradients"} if torch.is_anomaly_enabled() else {"loss"}
                symptom = Symptom(reasons, is_final=True, may_blame_batch=False)
                found = self._search(calls, self.tapes.calls(with_open=True), symptom, self._context())
                if cause := hints.if_known(found.cause):
                    return cause
            cause = self._evaluations.explain_crash(error, self._training.models, self._history.steps)
            if cause is None and not calls and is_about_nan(error):  # no forward was seen
                self._loaders.before_forward()
                return with_delivered_batch(None, calls, self._loaders)
            return cause
        return None

    def explain_passed_over(
        self, calls: Sequence[Call], losses: Sequence[TapedLoss], reason: str
    ) -> Cause | None:
        """Explain non-finite forwards that no step has followed, on this rank."""
        if not self._explains:
            return None
        self.stop_tracing()
        taped = [call for loss in losses if (call := loss.as_call())]
        return self._search(calls, taped, Symptom({reason}, identity="passed over"), self._context()).cause

    def explain_finite(self, calls: Sequence[Call], losses: Sequence[TapedLoss]) -> Cause | None:
        """Look for a reason why no step has followed forwards whose results are finite.

        It may be a NaN label, an error of anomaly mode in backward, or a loss that no tape has shown. For
        the last, tapes are made from now on.
        """
        if not self._explains or not calls:
            return None
        if torch.is_anomaly_enabled():
            symptom = Symptom({"loss", "gradients"}, identity="anomaly mode", may_blame_batch=False)
            return hints.if_known(
                self._search(calls, self.tapes.calls(with_open=True), symptom, self._context()).cause
            )
        if losses or calls[0].watched:
            return None
        if all(getattr(call.function, "training", False) for call in calls) and self._history.steps > 1:
            self.tapes.enable()
        return with_delivered_batch(None, calls, self._loaders)

    def explain_missing_loss(self, call: Call, may_replay: bool) -> Cause | None:
        """Find the non-finite value, if any, that made a watched call return nothing or exit.

        The call has left no value to look at. So it is run again only if its batch is odd, or else if its
        code tests for NaN and ``may_replay``.
        """
        if not self._explains:
            return None
        is_odd = has_suspect([call], self._loaders)
        if not (may_replay or is_odd or any(call.suspicion())):
            return None
        self.stop_tracing()
        is_odd = is_odd or bool(find_anomalies([call]).keys() - (self._history.usual_anomalies or ()))
        is_careful = False
        with suppress(Exception):  # a callable that cannot be inspected
            is_careful = tests_for_nan(call.function, (module for _, module in self._training.modules))
        if not (is_odd or (is_careful and may_replay)):
            return None
        call.function = returning_what_it_tested(call.function)
        symptom = Symptom({"loss"}, identity="no loss", trusts_batch=is_careful)
        cause = hints.if_known(find_cause([call], symptom, self._context()).cause)
        return cause and with_delivered_batch(cause, [call], self._loaders)

    def release(self, calls: Collection[Call]) -> None:
        """Release finite forwards that no backward can reach any more."""
        self._calls.forget(calls)
        self._methods.running = None

    def calls_of_step(self) -> list[Call]:
        return self._calls.of_this_step()

    def forget(self, calls: Collection[Call]) -> None:
        """Release forwards that were reported, so that they are not blamed for the step that comes next."""
        self.release(calls)
        self.tapes.forget(calls)
        self._loaders.pass_over()

    def explain_audit_failure(self, failure: AuditFailure, step: int | None = None) -> Cause | None:
        """Explain the non-finite weights, buffers or optimizer state that an audit has found.

        ``step`` is given if the audit follows that step's update at once. Every rank must then call this.
        """
        if not self._explains:
            return None
        self._live.stop()
        if trained := [each for each in failure.tensors if each.trainable]:
            name = trained[0].name
            if self._history.steps == 0 and step is None:
                what = f"{name} went non-finite before any update"
                with suppress(Exception):  # no memory is left to look for its rows
                    return hints.about_tensor(name, what, self._training)
                return hints.about_tensor(name, what)
            cause = hints.about_update(self._training, name)
            with suppress(Exception):
                growth = self._history.growth(self._training)
                return growth.as_cause(cause, keeps_hint=True) if growth.seen >= DIVERGED else cause
            return cause
        name = failure.tensors[0].name
        if step is not None and failure.reasons == {"buffers"}:
            symptom = Symptom({"buffers"}, identity=name)
            found = self._find_on_all_ranks(failure.by_rank, symptom, self._context(self._live))
            if found and found.phase:
                return found
        return hints.about_tensor(name, f"{name} went non-finite since the last audit")

    def capture(self, report: StepReport, step: int, log: Log) -> str | None:
        """Save a bad step. Every rank must call this, after ``explain``, and all get the file's path."""
        calls = self._calls.of_this_step()
        return save_capture(self._training, self._buffers, log, calls, report.ranks, step)

    def _explain_jump(self, jump: Any) -> Cause:
        """Look for an outlier in the batch, after a jump in running statistics. Every rank must call it."""
        ranks, own = self._training.ranks, None
        with suppress(Exception):
            for call in self._calls.of_this_step() if ranks.rank in jump.ranks else ():
                if own is None and call.is_intact() and (own := describe_outlier(call)):
                    call.is_guilty, own = True, with_indices(own, call, self._loaders)
        for rank, cause in ranks.gather(own).items():
            if cause:
                return replace(
                    cause, module=jump.module, _what=cause._what + f", on rank {rank}" * (ranks.size > 1)
                )
        what = f"the input of {jump.module} was far larger than in earlier steps"
        return hints.known(what, phase="forward", module=jump.module, hint=hints.OUTLIER)

    def _explain_nonfinite_weights(self, failure: AuditFailure) -> Cause | None:
        """Try the step's own forward first, which writes to weights in a data-dependent initialisation."""
        if "optimizer_state" not in failure.reasons:
            symptom = Symptom({"weights"}, why_replay_may_miss="the model holds non-finite values too")
            cause = self._find_on_all_ranks(failure.by_rank, symptom, self._context())
            if cause and cause.phase:
                return cause
        return self.explain_audit_failure(failure)

    def _context(self, live: LiveTracing | None = None) -> Context:
        self._history.budget.advance_to(self._history.steps)
        if self._loaders.has_found_record:
            self._loaders.has_found_record = False
            self._history.budget.refill()
        return Context(self._training, self._buffers, self._history, self.obstacle, live)

    def _search(
        self, calls: Sequence[Call], taped: Sequence[Call], symptom: Symptom, context: Context
    ) -> Diagnosis:
        """Search on this rank. An error in the search must not end the run, nor leave the others waiting."""
        try:
            found = self._search_in_turn(with_entries(calls), taped, symptom, context)
            if (cause := found.cause) is None or cause.phase != "input":
                return found
            if not (cause.indices or cause.ids or has_suspect(calls, self._loaders)):
                cause = about_part(cause, calls, self._training)
            return replace(found, cause=hints.with_record_advice(cause))
        except Exception as error:
            return Diagnosis(Cause(hint=describe_failure(error)))

    def _search_all_batches(
        self, calls: Sequence[Call], taped: Sequence[Call], symptom: Symptom, context: Context
    ) -> Diagnosis:
        """Search on this rank, and go on to the step's other micro-batches if rows are at fault."""
        found, every = self._search(calls, taped, symptom, context), with_entries(calls)
        guilty = next((call for call in (*every, *taped) if call.is_guilty), None)
        if guilty is None or not (cause := found.cause) or not names_rows(cause) or symptom.bar is not None:
            return found
        guilty = next((call for call in taped if call.is_guilty and guilty in call.forwards), guilty)
        is_short = self._calls.may_have_overflowed()
        if guilty.forwards:  # the tapes of a long step's first batches are dropped
            on_tapes = {forward for call in taped for forward in call.forwards}
            is_short |= any(
                call.function is guilty.forwards[0].function and call not in on_tapes for call in calls
            )

        def search(call: Call) -> Diagnosis:
            return self._search([call], [], replace(symptom, is_final=False), replace(context, live=None))

        try:
            cause = with_other_batches(
                cause, guilty, taped if guilty.forwards else every, search, self._history
            )
        except Exception:  # it costs the other records, and not the first
            is_short = True
        return replace(found, cause=replace(cause, _is_partial=cause._is_partial or is_short))

    def _search_in_turn(
        self, calls: Sequence[Call], taped: Sequence[Call], symptom: Symptom, context: Context
    ) -> Diagnosis:
        """Search in the tapes, then in the calls, and then in the loaders' batches."""
        if known := next((call for call in calls if call.cause), None):
            known.is_guilty = True
            return Diagnosis(known.cause)
        # A replay of backward would raise in anomaly mode, at a later op than the guilty one.
        with torch.autograd.set_detect_anomaly(False):
            on_tape, is_gone = None, False
            if taped and not (calls and calls[0].watched):
                # A loop that watches nothing may not have shown the guard its loss.
                has_bad_loss = symptom.bar is None and any(map(Call.has_nonfinite_loss, taped))
                with_loss = replace(symptom, reasons={*symptom.reasons, "loss"}) if has_bad_loss else symptom
                found = find_cause(taped, with_loss, replace(context, live=None))
                on_tape, is_gone = hints.if_known(found.cause), found.is_cleared and has_bad_loss
            guilty = next((call for call in taped if call.is_guilty), None)
            may_be_made = guilty and len(calls) > 1 and (guilty.is_downstream or guilty.forwards[0].caller)
            if on_tape and not (on_tape.input and may_be_made):
                if guilty and len(guilty.forwards) == 1:
                    guilty.forwards[0].is_guilty = True  # for a capture
                return Diagnosis(with_delivered_batch(on_tape, taped, self._loaders))
            found = find_cause(calls, symptom, context)  # an earlier module may have made the tape's input
        if on_tape and not hints.if_known(found.cause):
            return Diagnosis(with_delivered_batch(on_tape, taped, self._loaders))
        if is_gone and not hints.if_known(found.cause):
            found = replace(found, cause=hardware.not_repeated(self._training, was_in_loss=True))
        if symptom.bar is not None or not (symptom.may_blame_batch or hints.if_known(found.cause)):
            return found
        cause = with_delivered_batch(found.cause, calls, self._loaders)
        return found if cause is found.cause else Diagnosis(cause)

    def _begins_taping(self, calls: Sequence[Call]) -> bool:
        """Make tapes from now on if they could explain such a step, and return whether that is new."""
        can_replay = all(
            isinstance(call.function, nn.Module) and not (call.watched or call.obstacle) for call in calls
        )
        return bool(calls) and can_replay and not self.obstacle and self.tapes.enable()

    def _find_on_all_ranks(
        self,
        at_fault: Collection[int],
        symptom: Symptom,
        context: Context,
        may_follow_up: bool = False,
        may_rerun: bool = False,
        first: int = 0,
    ) -> Cause | None:
        """Search on the ranks at fault, or on all if none is known to be, and agree on the best cause.

        ``may_follow_up`` allows what a rank asks for when it finds nothing: to gather a sharded model for
        a second search, and to trace the next steps live. ``may_rerun`` allows all ranks to run the step
        again, which adds to the gradients. ``first`` is the micro-batch to begin at.
        """
        training, ranks, calls = self._training, self._training.ranks, self._calls.of_this_step()
        own, calls = Diagnosis(), _from(first, calls)
        if ranks.rank in at_fault or not at_fault:
            taped: list[Call] = []
            with suppress(Exception):
                taped = _from(first, self.tapes.calls())
            own = self._search_all_batches(calls, taped, symptom, context)
        by_rank = ranks.gather(own)  # so that all ranks report alike, and trace or gather together
        can_gather = may_follow_up and (training.fsdp1 or training.fsdp2)
        if can_gather and any(each.needs_ranks for each in by_rank.values()):
            others = other_sharded_modules(training, calls)
            if all_can_gather(training, others):
                with suppress(Exception), gathered(training, others):
                    if own.needs_ranks:
                        own = self._search_all_batches(calls, [], symptom, replace(context, is_gathered=True))
                by_rank = ranks.gather(own)  # what the second search has found
        causes = {rank: each.cause for rank, each in by_rank.items() if each.cause}
        is_open = not any(map(hints.is_known, causes.values()))
        if may_rerun and is_open and any(each.needs_ranks for each in by_rank.values()):
            causes = rerun_together(self._calls.of_this_step(), first, symptom, context, causes)
        causes = hardware.with_suspect(causes, self._history.not_repeated)
        if ranks.size > 1:
            causes = {rank: _on_rank(rank, each) for rank, each in causes.items()}
        best, cause = max(causes.items(), key=lambda each: _detail(each[1]), default=(0, None))
        if cause and names_rows(cause):
            suspects = at_fault or [rank for rank, each in causes.items() if hints.is_known(each)]
            cause = joined(cause, [causes.get(rank) for rank in suspects if rank != best])
        wants_live = may_follow_up and any(each.wants_live for each in by_rank.values())
        if may_follow_up and cause and not hints.is_known(cause) and self._begins_taping(calls):
            cause = replace(cause, hint=_LOSS_IS_RECORDED)
        elif wants_live and not (cause and cause.phase):
            self._live.arm()
        return cause


def _from(first: int, calls: list[Call]) -> list[Call]:
    """Put the calls from the one numbered ``first`` on ahead of the earlier ones."""
    return calls[first:] + calls[:first]


def _on_rank(rank: int, cause: Cause) -> Cause:
    if not (cause.phase or cause.samples):
        return cause
    more = tuple(_on_rank(rank, each) for each in cause._more)
    return replace(cause, _what=f"{cause._what}, on rank {rank}", _more=more)


def _detail(cause: Cause) -> tuple[bool, ...]:
    """Return a sort key by which the cause that says the most comes last."""
    return cause.phase is not None, bool(cause.samples), hints.is_known(cause), cause.repeated is False
