"""Takes every optimizer step along one path: measure, agree, decide, act, record.

Read ``Supervisor.before_update`` first. The hooks call the supervisor, and the supervisor calls the parts,
which return what they find and never call back.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from nanguard._core import preclip, wording
from nanguard._core.audit import AuditFailure, Auditor, AuditSchedule, NonFiniteTensor
from nanguard._core.buffers import BatchDropper, ModuleState, reset_comm_hooks
from nanguard._core.check import SUSPECT, quick_check
from nanguard._core.gradients import GradientTracker, PendingStep
from nanguard._core.policy import CLEAN, Decision, Update, decide
from nanguard._core.ranks import global_rank
from nanguard._core.reports import StepReport, agree
from nanguard._core.scaler import LossScales
from nanguard._core.training import Training
from nanguard._diagnosis import Diagnoser, Loaders
from nanguard._extensions import spikes
from nanguard._extensions.repair.repairer import Repairer
from nanguard._extensions.repair.state import Repairs
from nanguard._extensions.rollback.recovery import Recovery
from nanguard._incident import Cause, Incident, NonFiniteError, Refusal, listed
from nanguard._log.log import Log
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._torch import optim
from nanguard._torch.distributed import is_joining
from nanguard._torch.tensors import stamp


class Supervisor:
    """Owns the parts of one guard on one set of models and optimizers, and drives them.

    Attributes:
        training: What is being trained.
        patches: Every change that the guard has made to the user's objects.
        tracker: Follows each optimizer's gradients from backward to the step.
        preclip_check: Checks them before clipping.
        module_state: Saves and restores buffers and tensor attributes.
        dropper: Gives zero weight to a bad micro-batch, under ``policy="drop"``.
        loss_scales: Keeps a GradScaler in step with the verdicts.
        diagnoser: Keeps the step's batches, and finds causes.
        error: The error about a non-finite state, once all ranks have raised one.
    """

    def __init__(
        self, training: Training, options: Options, recorder: Log, loaders: Loaders, repairer: Repairer
    ) -> None:
        self.training, self.options, self.recorder = training, options, recorder
        self._loaders, self._repairer = loaders, repairer
        self.patches = patches = Patches()
        self.tracker = GradientTracker(training, patches)
        self.module_state = ModuleState(training, options, len(training.optimizers))
        self.diagnoser: Diagnoser | None = None
        if options.diagnose or options.capture:
            self.diagnoser = Diagnoser(training, self.module_state, patches, loaders, options)
        self.dropper = BatchDropper(training, options) if options.policy == "drop" else None
        self.loss_scales = LossScales(training, patches)
        self.preclip_check = preclip.PreClipCheck(self.tracker, options, recorder, self.loss_scales)
        self.error: NonFiniteError | None = None
        self._module_states = [self.module_state, *([self.dropper.module_state] if self.dropper else [])]
        self._auditor = Auditor(training, options)
        self._schedule = AuditSchedule(options, len(training.optimizers))
        self._recovery: Recovery | None = None
        if options.rollback_every or options.rewind:
            counters = recorder.counters
            self._recovery = Recovery(
                training, options, counters, self._module_states, self._schedule, patches
            )
        self._rewinder = self._recovery.rewinder if self._recovery else None
        # The audit of a state that is new on this rank, until the other ranks have heard of it.
        self._new_state: list[NonFiniteTensor] | None = None
        self._has_stepped = self._has_updated = False  # a step that is skipped is no update
        self._load_is_unchecked = False  # whether a load_state_dict has yet to be audited
        self._was_loaded = False  # whether one has been, and the other ranks have yet to hear of it
        patches.on_undo(self.preclip_check.close)
        repairer.attach(training.models, loaders, patches)
        recorder.finish_with(self)

    def before_update(self, index: int) -> Update:
        """Judge an optimizer's step, and return whether it may be applied.

        Every rank must call it, and all get the same answer. If the run has to stop, all raise.
        """
        recorder, step = self.recorder, self.tracker.steps[index]
        # Measure. Under Lightning, check_early may have found the step clean already.
        norm = step.clean.norm if step.clean else self._quick_check(index)
        if norm != SUSPECT and not (recorder.compares_norms or self._recovery or self.training.scaler):
            # Nearly every step ends here: nothing was found, and no part has anything to keep of it.
            recorder.counters.steps += 1
            recorder.norm, recorder.decision = norm, CLEAN
            self.tracker.renew(index)
            return "apply"

        # Agree. From here on, all ranks have the same report.
        report = self._count_and_agree(step) if norm == SUSPECT else StepReport(norm)
        if recorder.compares_norms:
            report = self._compare_with_the_past(index, report)

        # Decide. The buffers go back first, or an audit would find this step's NaN in them.
        decision = self._decide(index, report)
        if decision.buffers != "keep":
            self._restore_module_state(index, decision)
        if audited := self._with_audit(report, decision):
            report, decision = audited, self._decide(index, audited)

        # Act, and record.
        number = recorder.counters.steps
        if report.reasons or decision.action != "raised":  # a stop for the state alone is no step
            recorder.counters.steps += 1
        recorder.norm = None if report.reasons else report.norm
        headline = self._count(index, number, report, decision)
        if decision.action is None:
            self._act(index, report, decision)
            return decision.update
        # A replay needs the step's weights and batches, so it comes before a rollback or a stop.
        cause, capture = self._explain(number, report, decision, headline)
        cause, repairs = self._find_repairs(cause, report)
        self._act(index, report, decision)
        incident = self._report(index, number, report, decision, headline, cause, capture)
        self._repairer.make(repairs, incident)
        return decision.update

    def after_update(self, index: int) -> None:
        """End an optimizer's step, whether or not it was applied, and audit the state if that is due."""
        is_applied = self.recorder.decision.update == "apply"
        if self._recovery:
            self._recovery.after_update(index, is_applied)
        if is_applied:
            self.recorder.counters.in_a_row[index], self._has_updated = 0, True
        if not (is_applied and self._schedule.count_update(index)):
            self._end_step(index)
        elif failure := self._audit(together=True):
            self._act_on_failed_audit(index, failure, follows_update=True)
        else:
            self.module_state.find_new_state()
            self._end_step(index)
            is_rollback_due = self._schedule.count_pass(index)
            if self._recovery:
                self._recovery.after_passed_audit(index, is_rollback_due)

    def check_early(self, index: int) -> None:
        """Take the step's quick check now, because none of the user's code runs between here and the update.

        Every rank must call it. If the step is clean, nothing reads its gradients again: clipping cannot
        make non-finite values out of finite gradients whose norm is finite.
        """
        step = self.tracker.steps[index]
        if (norm := self._quick_check(index)) == SUSPECT:
            self.preclip_check.check_now([index])
        else:
            step.clean, step.checked = StepReport(norm), stamp(self.training.gradients(index))

    # Measure and agree

    def _quick_check(self, index: int) -> float | None:
        """Catch up with what the loop has changed, and return the gradients' norm or ``SUSPECT``.

        The norm is ``None`` if the step is clean, and the fastest read has not given one.
        """
        training, recorder = self.training, self.recorder
        if self.diagnoser:
            self.diagnoser.stop_tracing()
        if not self._has_stepped:
            self._before_first_step()
        if self._load_is_unchecked or not self._auditor.has_baseline:
            self._check_new_state()
        if (
            self._new_state is not None
            or training.has_other_parameters(index)
            or training.has_other_modules()
        ):
            self.refresh()
        if self._recovery and self._recovery.adapt_to_the_model(index):
            self._new_state = self._auditor.check(self._buffers_before_step())
        if training.ddp and any(map(is_joining, training.ddp)):
            reason = "a rank that has joined could not agree on a step. Give all equal inputs"
            raise Refusal("DDP's join()", reason)
        if recorder.decision.action == "raised":  # whatever goes on after the error is another run
            recorder.counters.in_a_row.clear()
        step = self.tracker.steps[index]
        is_suspect = bool(step.found or step.discarded) or self._new_state is not None
        flags = []
        if self.options.skip_spikes and (bar := recorder.counters.norms[index].jump_bar):
            flags = spikes.jump_flags(self.module_state.running_statistics(index), bar)
        if not self.options.repair:
            return quick_check(training, step, is_suspect, recorder.wants_norm(), flags)
        with self._repairer.counting(training.ranks):
            return quick_check(training, step, is_suspect, recorder.wants_norm(), flags)

    def _before_first_step(self) -> None:
        self._has_stepped = True
        self.training.find_ranks_again()
        self.recorder.is_main = self.training.ranks.is_main
        if warning := wording.about_eps(self.training):
            self.recorder.warn("eps", warning)

    def _count_and_agree(self, step: PendingStep) -> StepReport:
        """Count what is in each gradient of a suspect step, and exchange that with the other ranks."""
        tracker = self.tracker
        if tracker.is_zeroed(step, at_update=True):
            tracker.discard(step.index)
        own = tracker.report(tracker.steps[step.index])
        own = replace(own, new_state=self._new_state, was_loaded=self._was_loaded)
        self._new_state, self._was_loaded = None, False
        if self.options.skip_spikes and (bar := self.recorder.counters.norms[step.index].jump_bar):
            own = replace(own, jump=spikes.first_jump(self.module_state.running_statistics(step.index), bar))
        report = agree(self.training.ranks.gather(own), self.options.check_loss)
        if report.audit_failure and not (self._recovery and self._recovery.has_saved_state):
            # The state was bad when it came, so the batch is not at fault.
            return StepReport(audit_failure=report.audit_failure, is_new_state=True)
        return report

    def _compare_with_the_past(self, index: int, report: StepReport) -> StepReport:
        """Look for a spike, in a step that would otherwise be applied, and for a run that has diverged."""
        if self.options.skip_spikes and self._decide(index, report).update == "apply":
            report = self.recorder.counters.norms[index].judge(report)
        if self._rewinder:
            report = self._rewinder.examine(
                self.tracker.steps[index], report, self._decide(index, report).update
            )
        return report

    def _with_audit(self, report: StepReport, decision: Decision) -> StepReport | None:
        """Return the report with the result of an audit, if this step calls for one."""
        if decision.action and report.audit_failure is None and not decision.rewinds:
            # Non-finite weights make every step bad, and skipping would hide that until patience ran out.
            return replace(report, audit_failure=self._audit(together=True))
        if decision is CLEAN and self._recovery and self._recovery.is_save_due:
            # Bad steps have put off the saving of a new state, so the audit that it passed is out of date.
            failure = self._audit(together=True)
            return replace(report, audit_failure=failure, is_new_state=report.is_new_state or bool(failure))
        return None

    def _audit(self, together: bool) -> AuditFailure | None:
        """Audit the weights, buffers and optimizer state. With ``together``, every rank must call it."""
        self.refresh()
        self._take_baseline()
        tensors = self._auditor.check(self.module_state.named_buffers())
        if not together:
            return AuditFailure.of({global_rank(): tensors})
        ranks = self.training.ranks
        return AuditFailure.of(ranks.gather(tensors)) if ranks.total(len(tensors)) else None

    # Decide

    def _decide(self, index: int, report: StepReport) -> Decision:
        if not (report.reasons or report.audit_failure):
            return CLEAN
        counters = self.recorder.counters
        history = replace(
            self.loss_scales.history(),
            step=counters.steps,
            in_a_row=counters.in_a_row.get(index, 0),
            has_passed_audit=self._schedule.has_passed,
            fruitless_rollbacks=self._schedule.fruitless_rollbacks,
        )
        return decide(report, self.options, self._recovery.history(history) if self._recovery else history)

    # Act

    def _restore_module_state(self, index: int, decision: Decision) -> None:
        if lost := self.module_state.restore(index, only_non_finite=decision.buffers == "non-finite"):
            step = self.recorder.shown(self.recorder.counters.steps)
            self.recorder.warn(
                "buffers", f"step {step} changed buffers that could not be undone: {listed(lost)}"
            )

    def _act(self, index: int, report: StepReport, decision: Decision) -> None:
        """Carry out all of a decision but the update itself, which is for ``OptimizerHooks``."""
        training, step = self.training, self.tracker.steps[index]
        is_applied = decision.update == "apply"
        if decision.gradients != "keep":
            pairs = training.pairs(index) + step.clipped_with
            # Another optimizer or guard may hold these gradients too, and must see them before they change.
            preclip.run(preclip.due_before_changing([each for _, each in pairs], but=step))
            preclip.zero_gradients(training, pairs, report, decision)
        if report.parameters or "grad_norm" in report.reasons or report.bar or decision.rewinds:
            reset_comm_hooks(training)
        if loss_scale := self.loss_scales.current:
            loss_scale.follow(decision, training.scaler_keys[index], "spike" in report.reasons)
        if report.reasons and not is_applied:
            optim.pass_over_step(training.optimizers[index])
        if self._recovery:
            self._recovery.act(step, report, decision)
        if self.recorder.compares_norms and not decision.rewinds:
            self.recorder.counters.norms[index].note(report, is_applied)
        self.recorder.decision = decision
        self.tracker.renew(index)

    def _act_on_failed_audit(self, index: int, failure: AuditFailure, follows_update: bool) -> None:
        """Roll back or raise, for an audit that came after a step's verdict."""
        report, number = StepReport(audit_failure=failure), max(self.recorder.counters.steps - 1, 0)
        decision, cause = self._decide(index, report), None
        headline = self._count(index, number, report, decision)
        if self.diagnoser:
            cause = self.diagnoser.explain_audit_failure(failure, number if follows_update else None)
        self._act(index, report, decision)
        if decision.action != "raised":
            self._end_step(index)
        self._report(index, number, report, decision, headline, cause)

    def _end_step(self, index: int) -> None:
        """Save the modules' state for the next step, release this one's batches, and log if that is due."""
        self.module_state.after_step(index)
        if self.diagnoser and (len(self.tracker.steps) == 1 or not self._has_unstepped_backward()):
            self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)
        if self._rewinder:
            self._rewinder.after_step(index)
        self.recorder.publish_if_due()

    def _has_unstepped_backward(self) -> bool:
        """Return whether an optimizer has yet to step on the batches that diagnosis holds."""
        return any(step.backwards for step in self.tracker.steps)

    # Record

    def _count(self, index: int, number: int, report: StepReport, decision: Decision) -> str:
        """Add a step to the counters. Return the first line of its message, or "" if it is no incident."""
        counters = self.recorder.counters
        if decision is not CLEAN:
            counters.count(index, report, decision)
        if decision.action is None:
            return ""
        so_far, shown = f"{counters.bad_steps} of {counters.steps}", self.recorder.shown(number)
        return self.recorder.labelled(
            wording.headline(shown, so_far, report, decision, self.training.ranks.size > 1)
        )

    def _explain(
        self, number: int, report: StepReport, decision: Decision, headline: str
    ) -> tuple[Cause | None, str | None]:
        """Return a bad step's cause, and the path of its capture."""
        diagnoser, recorder, is_final = self.diagnoser, self.recorder, decision.action == "raised"
        if diagnoser and report.audit_failure and not report.reasons:  # a state that was bad when it came
            return diagnoser.explain_audit_failure(report.audit_failure), None
        if diagnoser is None or not report.reasons - {"rewind"}:
            return None, None
        if self.options.diagnose and not is_final:  # the search may take a while
            recorder.announce(headline)
        cause = diagnoser.explain(report, number, final=is_final)
        is_captured = recorder.captures < (self.options.capture or 0)
        return cause, diagnoser.capture(report, number, recorder) if is_captured else None

    def _find_repairs(self, cause: Cause | None, report: StepReport) -> tuple[Cause | None, Repairs]:
        """Return what would prevent the next such step, and the cause with a word on that in its hint."""
        if cause is None or self.diagnoser is None:
            return cause, Repairs()
        ranks, calls = self.training.ranks, self.diagnoser.calls_of_step()
        is_at_fault = ranks.rank in report.ranks or not report.ranks
        repairs = self._repairer.find(cause, calls, self._loaders, ranks, is_at_fault)
        return self._repairer.with_advice(cause, repairs, self._loaders), repairs

    def _report(
        self,
        index: int,
        number: int,
        report: StepReport,
        decision: Decision,
        headline: str,
        cause: Cause | None,
        capture: str | None = None,
    ) -> Incident:
        """Print and log the incident of a verdict that all ranks share, and raise if it ends the run."""
        if decision.action == "raised":
            # No rank may raise, and so have the launcher end the others, while the main one still copies.
            backups = self.training.ranks.gather(self.recorder.backup_for_error()).values()
            if backup := next(filter(None, backups), None):
                headline += f". A checkpoint from before them is {backup}"
            self._end_step(index)
        incident = wording.incident_of(
            number, self.recorder.shown(number), report, decision, cause, headline, capture
        )
        if report.reasons:
            self.recorder.counters.count_cause(wording.cause_label(incident))
        self.recorder.report(incident)
        if decision.action == "raised":
            self.error = NonFiniteError(incident) if report.audit_failure else self.error
            raise NonFiniteError(incident)
        return incident

    # Between steps

    def before_forward(self) -> None:
        """Save the modules' state, if this is the first forward of a step."""
        if is_first := self.module_state.awaits_forward:
            if self.training.has_other_modules():
                self.refresh()
            if self._load_is_unchecked:
                self._ignore_a_swap()
        if self._rewinder:
            self._rewinder.before_forward()
        if self.dropper:
            self.dropper.module_state.before_forward()
        if is_first:
            self.module_state.before_forward()
            if self._load_is_unchecked or not self._auditor.has_baseline:
                self._check_new_state()
            if self.diagnoser and len(self.tracker.steps) > 1 and self._has_unstepped_backward():
                self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)

    def discard(self, index: int) -> None:
        """Forget an optimizer's gradients, which the loop has zeroed."""
        had_backwards = bool(self.tracker.steps[index].backwards)
        self.tracker.discard(index)
        if self.diagnoser and had_backwards and not self._has_unstepped_backward():
            self.diagnoser.forget_finished_calls()

    def before_load(self) -> None:
        if self._recovery:
            self._recovery.before_load()

    def after_load(self) -> None:
        """Note that this rank has loaded a state. The other ranks hear of it at the next step."""
        if not self._has_updated:  # later, a load must not make a tensor's new NaN acceptable
            self._auditor.has_baseline = False
        self._load_is_unchecked, self.error = True, None
        if self._rewinder:
            self._rewinder.after_load()
        for state in self._module_states:
            state.reset()

    def _ignore_a_swap(self) -> None:
        """Take weights that were swapped in and out again, as to validate an average, for no new state."""
        if self._recovery and self._recovery.has_own_weights_back():
            self._load_is_unchecked = False

    def _check_new_state(self) -> None:
        """Audit the first state, or one that was loaded, and keep the result for the step's report."""
        self._ignore_a_swap()
        if self._load_is_unchecked:
            self._load_is_unchecked, self._was_loaded = False, True
            if self._auditor.has_baseline:
                self._new_state = self._auditor.check(self._buffers_before_step())
        self._take_baseline()

    def _take_baseline(self) -> None:
        if not self._auditor.has_baseline:
            self._new_state, warnings = self._auditor.take_baseline(self._buffers_before_step())
            for warning, is_of_a_shard in warnings:
                if self.recorder.is_main or is_of_a_shard:
                    self.recorder.console.once(warning, warning)

    def _buffers_before_step(self) -> dict[str, Tensor | None]:
        return {self.module_state.name(slot): saved.value for slot, saved in self.module_state.before_step(0)}

    def refresh(self) -> None:
        """Look up the modules and parameters again."""
        modules = self.training.module_ids
        self.training.refresh()
        self.tracker.refresh()
        if self.training.module_ids != modules:
            for state in self._module_states:
                state.follow_new_modules()

    # Saving, and the end of training. With ``together``, every rank must call these.

    def audit(self, together: bool = False) -> AuditFailure | None:
        """Audit the run's own state now, without recording an incident."""
        if self._rewinder:
            self._rewinder.swap_back()
        return self._audit(together)

    def refuse_to_save(self, together: bool) -> None:
        """Raise if the state is non-finite."""
        if failure := self.audit(together):
            shown = self.recorder.shown(max(self.recorder.counters.steps - 1, 0))
            self._stop(failure, f"the state after step {shown} must not be saved: {failure}", together)

    def end_training(self, together: bool) -> None:
        """Audit the final state, which may be younger than the latest audit. Roll back, or raise."""
        if (failure := self.audit(together)) is None:
            return
        if failure.reasons == {"optimizer_state"}:  # the model itself can still be used
            self.recorder.console.once("end", f"training has ended with {failure}. Do not resume from it")
        elif self._recovery and self._has_stepped and (together or self.training.ranks.size == 1):
            self._act_on_failed_audit(0, failure, follows_update=False)
        else:
            self._stop(failure, f"training has ended with {failure}. Use an earlier checkpoint", together)

    def _stop(self, failure: AuditFailure, headline: str, together: bool) -> None:
        cause = self.diagnoser.explain_audit_failure(failure) if self.diagnoser else None
        number, report = max(self.recorder.counters.steps - 1, 0), StepReport(audit_failure=failure)
        headline = self.recorder.labelled(headline)
        incident = wording.incident_of(
            number, self.recorder.shown(number), report, Decision(action="raised"), cause, headline
        )
        self.recorder.report(incident)
        if together:
            self.error = NonFiniteError(incident)
        raise NonFiniteError(incident)
