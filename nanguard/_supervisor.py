"""One guard's life. Every step takes the path of ``before_update``: measure, agree, decide, act, record."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from nanguard._diagnosis import Diagnoser, Loaders
from nanguard._incident import Cause, NonFiniteError, Refusal, listed
from nanguard._measure import preclip
from nanguard._measure.audit import AuditFailure, Auditor, AuditSchedule, NonFiniteTensor
from nanguard._measure.gradients import GradientTracker, PendingStep
from nanguard._measure.quick_check import SUSPECT, screen
from nanguard._measure.reports import StepReport, agree
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._policy import CLEAN, Decision, Update, decide
from nanguard._ranks import global_rank
from nanguard._record import wording
from nanguard._record.recorder import Recorder
from nanguard._restore.comm_hooks import mend_comm_hooks
from nanguard._restore.module_state import BatchDropper, ModuleState
from nanguard._restore.recovery import Recovery
from nanguard._restore.scaler import LossScales
from nanguard._torch import opacus
from nanguard._torch.distributed import is_joining
from nanguard._training import Setup


class Supervisor:
    """The parts measure and act. They return what they find, and only ``decide`` draws conclusions."""

    def __init__(self, setup: Setup, options: Options, recorder: Recorder, loaders: Loaders) -> None:
        self.setup, self.options, self.recorder = setup, options, recorder
        self.patches = patches = Patches()
        self.tracker = GradientTracker(setup, patches)
        self.module_state = ModuleState(setup, options, len(setup.optimizers))
        self.diagnoser: Diagnoser | None = None
        if options.diagnose or options.capture:
            self.diagnoser = Diagnoser(setup, self.module_state, patches, loaders, explains=options.diagnose)
        self.dropper = BatchDropper(setup, options) if options.policy == "drop" else None
        self.loss_scales = LossScales(setup, patches)
        self.preclip_check = preclip.PreClipCheck(self.tracker, options, recorder, self.loss_scales)
        self.error: NonFiniteError | None = None  # about a poisoned state that all ranks know of
        self._all_buffers = [self.module_state, *([self.dropper.buffers] if self.dropper else [])]
        self._auditor = Auditor(setup, options)
        self._schedule = AuditSchedule(options, len(setup.optimizers))
        self._recovery: Recovery | None = None
        if options.rollback_every or options.rewind:
            counters = recorder.counters
            self._recovery = Recovery(setup, options, counters, self._all_buffers, self._schedule, patches)
        self._rewinder = self._recovery.rewinder if self._recovery else None
        self._baseline: list[NonFiniteTensor] | None = (
            None  # of a new state, until the other ranks have heard of it
        )
        self._has_stepped = self._has_updated = False
        self._load_is_unchecked = self._was_loaded = False
        patches.on_undo(self.preclip_check.retire)
        recorder.finish_with(self)

    def before_update(self, index: int) -> Update:
        """One verdict for all ranks. Raises ``NonFiniteError`` on all if the run has to stop."""
        self._get_ready(index)
        recorder, step = self.recorder, self.tracker.steps[index]
        is_suspect = bool(step.held or step.discarded) or self._baseline is not None
        norm = screen(self.setup, step, is_suspect, exact=recorder.wants_norm())
        if norm != SUSPECT and not (recorder.compares_norms or self._recovery or self.setup.scaler):
            # Nearly every step ends here: nothing was found, and no part has anything to keep of it.
            recorder.counters.steps += 1
            recorder.norm, recorder.decision = norm, CLEAN
            self.tracker.renew(index)
            return Update.APPLY
        report = self._examine_and_agree(step) if norm == SUSPECT else StepReport(norm)
        if recorder.compares_norms:
            report = self._compare_with_the_past(index, report)
        decision = self._decide(index, report)
        if decision.buffers != "keep":
            self._restore_buffers(index, decision)
        if decision.action in ("skipped", "zeroed", "dropped", "raised") and report.audit_failure is None:
            # Poisoned weights make every step bad, and skipping would hide that until patience ran out.
            report = replace(report, audit_failure=self._audit(together=True))
            decision = self._decide(index, report)
        number = self.recorder.counters.steps
        self.recorder.counters.steps += bool(report.reasons or not report.audit_failure)
        self.recorder.norm = None if report.reasons else report.norm
        cause = self._explain(report, decision, number) if decision.action else None
        capture = self._capture(report, number) if decision.action else None
        self._act(index, report, decision)
        self._record(index, number, report, decision, cause, capture)
        return decision.update

    def after_update(self, index: int) -> None:
        """The optimizer's step is over, whether or not it was let through."""
        is_applied = self.recorder.decision.update is Update.APPLY
        if self._recovery:
            self._recovery.after_update(index, is_applied)
        if not is_applied:
            self._end_step(index)
            return
        counters = self.recorder.counters
        counters.in_a_row[index], self._has_updated = 0, True
        if not self._schedule.count_update(index):
            self._end_step(index)
        elif (failure := self._audit(together=True)) is None:
            self.module_state.verify()
            self._end_step(index)
            is_rollback_due = self._schedule.count_pass(index)
            if self._recovery:
                self._recovery.after_passed_audit(index, is_rollback_due)
        else:
            self._act_on_failed_audit(index, failure, follows_update=True)

    def _act_on_failed_audit(self, index: int, failure: AuditFailure, follows_update: bool) -> None:
        report, step = StepReport(audit_failure=failure), max(self.recorder.counters.steps - 1, 0)
        decision, cause = self._decide(index, report), None
        if self.diagnoser:
            cause = self.diagnoser.explain_audit_failure(failure, step if follows_update else None)
        self._act(index, report, decision)
        self._end_step(index)
        self._record(index, step, report, decision, cause)

    # Measure and agree

    def _get_ready(self, index: int) -> None:
        setup, recorder = self.setup, self.recorder
        if self.diagnoser:
            self.diagnoser.stop_tracing()
        if not self._has_stepped:
            self._has_stepped = True
            setup.find_ranks_again()
            recorder.is_main = setup.ranks.is_main
        self._check_new_state()
        if self._baseline is not None or setup.is_stale(index) or setup.has_other_modules():
            self._refresh()
        if self._recovery and self._recovery.adapt_to_the_model(index):
            self._baseline = self._auditor.check(self._buffers_before_step())
        if setup.ddp and any(map(is_joining, setup.ddp)):
            raise Refusal(
                "DDP's join()", "a rank that has joined could not agree on a step. Give all equal inputs"
            )
        if recorder.decision.action == "raised":  # whatever goes on after the error is another run
            recorder.counters.in_a_row.clear()

    def _examine_and_agree(self, step: PendingStep) -> StepReport:
        """Only a step that the screen has found suspect is examined, and its details exchanged."""
        tracker = self.tracker
        if tracker.is_zeroed(step, at_update=True):
            tracker.discard(step.index)
        evidence = tracker.examine(tracker.steps[step.index])
        evidence = replace(evidence, baseline=self._baseline, was_loaded=self._was_loaded)
        self._baseline, self._was_loaded = None, False
        return agree(self.setup.ranks.gather(evidence), self.options.check_loss)

    def _compare_with_the_past(self, index: int, report: StepReport) -> StepReport:
        """A step that would be withheld anyway is not called a spike, whatever its finite elements hold."""
        if self.options.skip_spikes and self._decide(index, report).update is Update.APPLY:
            report = self.recorder.counters.norms[index].judge(report)
        if self._rewinder:
            step = self.tracker.steps[index]
            report = self._rewinder.examine(step, report, self._decide(index, report).update)
        return report

    def _audit(self, together: bool) -> AuditFailure | None:
        self._refresh()
        self._take_baseline()
        tensors = self._auditor.check(self.module_state.named())
        if not together:
            return AuditFailure.of({global_rank(): tensors})
        ranks = self.setup.ranks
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
            fruitless_rollbacks=self._schedule.fruitless_rollbacks,
        )
        return decide(report, self.options, self._recovery.history(history) if self._recovery else history)

    # Act

    def _restore_buffers(self, index: int, decision: Decision) -> None:
        if lost := self.module_state.restore(index, only_non_finite=decision.buffers == "non-finite"):
            step = self.recorder.shown(self.recorder.counters.steps)
            self.recorder.warn(
                "buffers", f"step {step} changed buffers that could not be undone: {listed(lost)}"
            )

    def _act(self, index: int, report: StepReport, decision: Decision) -> None:
        setup, optimizer = self.setup, self.setup.optimizers[index]
        if decision.gradients != "keep":
            pairs = setup.pairs(index)
            others = preclip.due_before_changing([each for _, each in pairs], but=self.tracker.steps[index])
            preclip.take(others)
            preclip.mend(setup, pairs, report, decision)
        if report.parameters or "grad_norm" in report.reasons or report.bar or decision.rewinds:
            mend_comm_hooks(setup)
        if loss_scale := self.loss_scales.current:
            loss_scale.follow(decision, setup.scaler_keys[index], "spike" in report.reasons)
        if report.reasons and decision.update is not Update.APPLY and opacus.is_private(optimizer):
            opacus.pass_over(optimizer)
        if self._recovery:
            self._recovery.act(self.tracker.steps[index], report, decision)
        if self.recorder.compares_norms and not decision.rewinds:
            self.recorder.counters.norms[index].note(report, is_applied=decision.update is Update.APPLY)
        self.recorder.decision = decision
        self.tracker.renew(index)

    def _end_step(self, index: int) -> None:
        self.module_state.after_step(index)
        if self.diagnoser and (len(self.tracker.steps) == 1 or not self._is_awaited()):
            self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)
        if self._rewinder:
            self._rewinder.after_step(index)
        self.recorder.publish_if_due()

    def _is_awaited(self) -> bool:
        """Whether an optimizer has yet to step on the batches that diagnosis holds."""
        return any(step.backwards for step in self.tracker.steps)

    # Record

    def _explain(self, report: StepReport, decision: Decision, step: int) -> Cause | None:
        if self.diagnoser is None or not report.reasons - {"rewind"}:
            return None
        return self.diagnoser.explain(report, step, final=decision.action == "raised")

    def _capture(self, report: StepReport, step: int) -> str | None:
        is_wanted = report.reasons - {"rewind"} and self.recorder.captures < (self.options.capture or 0)
        return self.diagnoser.capture(report, step, self.recorder) if is_wanted and self.diagnoser else None

    def _record(
        self,
        index: int,
        step: int,
        report: StepReport,
        decision: Decision,
        cause: Cause | None,
        capture: str | None = None,
    ) -> None:
        if decision is CLEAN:
            return
        counters = self.recorder.counters
        counters.count(index, report, decision)
        if decision.action is None:
            return
        so_far = f"{counters.bad_steps} of {counters.steps}"
        shown = self.recorder.shown(step)
        headline = wording.headline(shown, so_far, report, decision, self.setup.ranks.size > 1)
        if decision.action == "raised":
            # No rank may raise, and so have the launcher end the others, while the main one still copies.
            backups = self.setup.ranks.gather(self.recorder.backup_for_error()).values()
            if backup := next(filter(None, backups), None):
                headline += f". A checkpoint from before them is {backup}"
            self._end_step(index)
        self._report(step, report, decision, cause, headline, is_shared=True, capture=capture)

    def _report(
        self,
        step: int,
        report: StepReport,
        decision: Decision,
        cause: Cause | None,
        headline: str,
        is_shared: bool,
        capture: str | None = None,
    ) -> None:
        headline = f"{self.recorder.label}: {headline}" if self.recorder.label else headline
        incident = replace(wording.incident_of(step, report, decision, cause, headline), capture=capture)
        self.recorder.report(incident)
        if decision.action == "raised":
            self.error = NonFiniteError(incident) if report.audit_failure and is_shared else self.error
            raise NonFiniteError(incident)

    # Between steps

    def before_forward(self) -> None:
        if is_first := self.module_state.awaits_forward():
            if self.setup.has_other_modules():
                self._refresh()
            self._resolve_load()
        if self._rewinder:
            self._rewinder.before_forward()
        if self.dropper:
            self.dropper.buffers.before_forward()
        self.module_state.before_forward()
        if is_first:
            self._check_new_state()
        if is_first and self.diagnoser and len(self.tracker.steps) > 1 and self._is_awaited():
            self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)

    def discard(self, index: int) -> None:
        """The loop has zeroed an optimizer's gradients."""
        had_backwards = bool(self.tracker.steps[index].backwards)
        self.tracker.discard(index)
        if self.diagnoser and had_backwards and not self._is_awaited():
            self.diagnoser.forget_finished_calls()

    def before_load(self) -> None:
        if self._recovery:
            self._recovery.before_load()

    def state_was_loaded(self) -> None:
        """On this rank. The others hear of it at the next step."""
        if not self._has_updated:  # later, a load must not make a tensor's new NaN acceptable
            self._auditor.forget()
        self._load_is_unchecked = True
        self.error = None
        if self._rewinder:
            self._rewinder.state_was_loaded()
        for buffers in self._all_buffers:
            buffers.reset()

    def _refresh(self) -> None:
        modules = self.setup.module_ids
        self.setup.refresh()
        self.tracker.refresh()
        if self.setup.module_ids != modules:
            for buffers in self._all_buffers:
                buffers.follow_new_modules()

    def _resolve_load(self) -> None:
        """Weights that were swapped in and out again, as for validating an average, are no new state."""
        if self._load_is_unchecked and self._recovery and self._recovery.has_own_weights_back():
            self._load_is_unchecked = False

    def _check_new_state(self) -> None:
        """Audit the first state, or one that was loaded, and hold the result for the step's report."""
        self._resolve_load()
        if self._load_is_unchecked:
            self._load_is_unchecked, self._was_loaded = False, True
            if self._auditor.has_baseline:
                self._baseline = self._auditor.check(self._buffers_before_step())
        self._take_baseline()

    def _buffers_before_step(self) -> dict[str, Tensor | None]:
        return {self.module_state.name(key): saved.value for key, saved in self.module_state.before_step(0)}

    def _take_baseline(self) -> None:
        if not self._auditor.has_baseline:
            self._baseline, warnings = self._auditor.take_baseline(self._buffers_before_step())
            for warning in warnings:
                if self.recorder.is_main or warning.endswith("shard"):
                    self.recorder.console.once(warning, warning)

    def damage(self) -> AuditFailure | None:
        """What is poisoned on this rank now."""
        return self._audit(together=False)

    def end_training(self, together: bool) -> None:
        """Audit the final state, as damage may be younger than the latest audit. Roll back, or raise."""
        if self._rewinder:
            self._rewinder.end_loan()
        if (failure := self._audit(together)) is None:
            return
        if failure.reasons == {"optimizer_state"}:  # the model itself can still be used
            self.recorder.console.once("end", f"training has ended with {failure}. Do not resume from it")
        elif self._recovery and self._has_stepped and (together or self.setup.ranks.size == 1):
            self._act_on_failed_audit(0, failure, follows_update=False)
        else:
            self._stop(failure, f"training has ended with {failure}. Use an earlier checkpoint", together)

    def refuse_to_save(self, together: bool) -> None:
        """Raise if the state is poisoned. ``together`` is for calls that every rank is sure to make."""
        if self._rewinder:
            self._rewinder.end_loan()
        if failure := self._audit(together):
            shown = self.recorder.shown(max(self.recorder.counters.steps - 1, 0))
            self._stop(
                failure,
                f"the state after step {shown} is poisoned and must not be saved: {failure}",
                together,
            )

    def _stop(self, failure: AuditFailure, headline: str, is_shared: bool) -> None:
        step = max(self.recorder.counters.steps - 1, 0)
        cause = self.diagnoser.explain_audit_failure(failure) if self.diagnoser else None
        self._report(
            step, StepReport(audit_failure=failure), Decision(action="raised"), cause, headline, is_shared
        )
