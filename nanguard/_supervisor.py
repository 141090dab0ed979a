"""One guard's life. Every step takes the path of ``before_update``: measure, agree, decide, act, record."""

from __future__ import annotations

from dataclasses import replace

from nanguard import _lookout
from nanguard._diagnosis import Diagnoser, Loaders
from nanguard._engines import opacus
from nanguard._incident import Cause, NonFiniteError, Refusal, listed
from nanguard._measure.audit import Auditor, Damage, Wound
from nanguard._measure.evidence import Finding, agree
from nanguard._measure.inspector import Inspector
from nanguard._measure.ranks import global_rank
from nanguard._measure.screen import SUSPECT, screen
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._policy import CLEAN, Decision, Update, decide
from nanguard._record import wording
from nanguard._record.recorder import Recorder
from nanguard._recovery import Recovery
from nanguard._restore.buffers import Buffers
from nanguard._restore.comm_hooks import mend_comm_hooks
from nanguard._restore.dropping import Dropper
from nanguard._restore.loss_scale import LossScales
from nanguard._setup import Setup
from nanguard._step import Step
from nanguard._torch.distributed import is_joining


class Supervisor:
    """The parts measure and act. They return what they find, and only ``decide`` draws conclusions."""

    def __init__(self, setup: Setup, options: Options, recorder: Recorder, loaders: Loaders) -> None:
        self.setup, self.options, self.recorder = setup, options, recorder
        self.patches = patches = Patches()
        self.inspector = Inspector(setup, patches)
        self.buffers = Buffers(setup, options, len(setup.optimizers))
        self.diagnoser: Diagnoser | None = None
        if options.diagnose or options.capture:
            self.diagnoser = Diagnoser(setup, self.buffers, patches, loaders, explains=options.diagnose)
        self.dropper = Dropper(setup, options) if options.policy == "drop" else None
        self.loss_scales = LossScales(setup, patches)
        self.lookout = _lookout.Lookout(self.inspector, options, recorder, self.loss_scales)
        self.error: NonFiniteError | None = None  # about a poisoned state that all ranks know of
        self._all_buffers = [self.buffers, *([self.dropper.buffers] if self.dropper else [])]
        self._auditor = Auditor(setup, options)
        self._recovery = Recovery(setup, options, recorder.counters, self._all_buffers, patches)
        self._schedule, self._rewinder = self._recovery.schedule, self._recovery.rewinder
        self._baseline: list[Wound] | None = None  # of a new state, until the other ranks have heard of it
        patches.on_undo(self.lookout.retire)
        recorder.finish_with(self)

    def before_update(self, index: int) -> Update:
        """One verdict for all ranks. Raises ``NonFiniteError`` on all if the run has to stop."""
        self._get_ready(index)
        recorder, step = self.recorder, self.inspector.steps[index]
        is_suspect = bool(step.held or step.discarded) or self._baseline is not None
        norm = screen(self.setup, step, is_suspect, exact=recorder.wants_norm())
        if norm != SUSPECT and not (
            recorder.compares_norms or self._recovery.keeps_states or self.setup.scaler
        ):
            # Nearly every step ends here: nothing was found, and no part has anything to keep of it.
            recorder.counters.steps += 1
            recorder.norm, recorder.decision = norm, CLEAN
            self.inspector.renew(index)
            return Update.APPLY
        finding = self._examine_and_agree(step) if norm == SUSPECT else Finding(norm)
        if recorder.compares_norms:
            finding = self._compare_with_the_past(index, finding)
        decision = self._decide(index, finding)
        if decision.buffers != "keep":
            self._restore_buffers(index, decision)
        if decision.action in ("skipped", "zeroed", "raised") and finding.damage is None:
            # Poisoned weights make every step bad, and skipping would hide that until patience ran out.
            finding = replace(finding, damage=self._audit(together=True))
            decision = self._decide(index, finding)
        number = self.recorder.counters.steps
        self.recorder.counters.steps += bool(finding.reasons or not finding.damage)
        self.recorder.norm = None if finding.reasons else finding.norm
        cause = self._explain(finding, decision, number) if decision.action else None
        capture = self._capture(finding, number) if decision.action else None
        self._act(index, finding, decision)
        self._record(index, number, finding, decision, cause, capture)
        return decision.update

    def after_update(self, index: int) -> None:
        """The optimizer's step is over, whether or not it was let through."""
        is_applied = self.recorder.decision.update is Update.APPLY
        if self._rewinder:
            self._recovery.after_update(index, is_applied)
        if not is_applied:
            self._end_step(index)
            return
        counters = self.recorder.counters
        counters.in_a_row[index] = 0
        if not self._schedule.count_update(index):
            self._end_step(index)
        elif (damage := self._audit(together=True)) is None:
            self.buffers.verify()
            self._end_step(index)
            self._recovery.after_sound_audit(index)
        else:
            finding = Finding(damage=damage)
            decision = self._decide(index, finding)
            cause = self.diagnoser.explain_damage(damage, counters.steps - 1) if self.diagnoser else None
            self._act(index, finding, decision)
            self._end_step(index)
            self._record(index, counters.steps - 1, finding, decision, cause)

    # Measure and agree

    def _get_ready(self, index: int) -> None:
        setup, recorder = self.setup, self.recorder
        if self.diagnoser:
            self.diagnoser.stop_tracing()
        self._take_baseline()
        if self._baseline is not None or setup.is_stale(index):
            self._refresh()
            recorder.is_main = setup.ranks.is_main
        if setup.ddp and any(map(is_joining, setup.ddp)):
            raise Refusal(
                "DDP's join()", "a rank that has joined could not agree on a step. Give all equal inputs"
            )
        if recorder.decision.action == "raised":  # whatever goes on after the error is another run
            recorder.counters.in_a_row.clear()

    def _examine_and_agree(self, step: Step) -> Finding:
        """Only a step that the screen has found suspect is examined, and its details exchanged."""
        inspector = self.inspector
        if inspector.is_zeroed(step, at_update=True):
            inspector.discard(step.index)
        evidence = replace(inspector.examine(inspector.steps[step.index]), baseline=self._baseline)
        self._baseline = None
        return agree(self.setup.ranks.gather(evidence), self.options.check_loss)

    def _compare_with_the_past(self, index: int, finding: Finding) -> Finding:
        """A step that would be withheld anyway is not called a spike, whatever its finite elements hold."""
        if self.options.skip_spikes and self._decide(index, finding).update is Update.APPLY:
            finding = self.recorder.counters.norms[index].judge(finding)
        if self._rewinder:
            step = self.inspector.steps[index]
            finding = self._rewinder.examine(step, finding, self._decide(index, finding).update)
        return finding

    def _audit(self, together: bool) -> Damage | None:
        self._refresh()
        self._take_baseline()
        wounds = self._auditor.check(self.buffers.named())
        if not together:
            return Damage.of({global_rank(): wounds})
        ranks = self.setup.ranks
        return Damage.of(ranks.gather(wounds)) if ranks.total(len(wounds)) else None

    # Decide

    def _decide(self, index: int, finding: Finding) -> Decision:
        if not (finding.reasons or finding.damage):
            return CLEAN
        history = self._recovery.history(self.loss_scales.history())
        counters = self.recorder.counters
        history = replace(history, step=counters.steps, in_a_row=counters.in_a_row.get(index, 0))
        return decide(finding, self.options, history)

    # Act

    def _restore_buffers(self, index: int, decision: Decision) -> None:
        if lost := self.buffers.restore(index, only_spoiled=decision.buffers == "spoiled"):
            step = self.recorder.shown(self.recorder.counters.steps)
            self.recorder.warn(
                "buffers", f"step {step} changed buffers that could not be undone: {listed(lost)}"
            )

    def _act(self, index: int, finding: Finding, decision: Decision) -> None:
        setup, optimizer = self.setup, self.setup.optimizers[index]
        if decision.gradients != "keep":
            pairs = setup.pairs(index)
            others = _lookout.due_before_changing(
                [each for _, each in pairs], but=self.inspector.steps[index]
            )
            _lookout.take(others)
            _lookout.mend(setup, pairs, finding, decision)
        if finding.parameters or "grad_norm" in finding.reasons or finding.bar or decision.rewinds:
            mend_comm_hooks(setup)
        if loss_scale := self.loss_scales.current:
            loss_scale.follow(decision, setup.scaler_keys[index], "spike" in finding.reasons)
        if finding.reasons and decision.update is not Update.APPLY and opacus.is_private(optimizer):
            opacus.pass_over(optimizer)
        if self._recovery.keeps_states:
            self._recovery.act(self.inspector.steps[index], finding, decision)
        if self.recorder.compares_norms and not decision.rewinds:
            self.recorder.counters.norms[index].note(finding, is_applied=decision.update is Update.APPLY)
        self.recorder.decision = decision
        self.inspector.renew(index)

    def _end_step(self, index: int) -> None:
        self.buffers.after_step(index)
        if self.diagnoser and (len(self.inspector.steps) == 1 or not self._is_awaited()):
            self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)
        if self._rewinder:
            self._rewinder.after_step(index)
        self.recorder.publish_if_due()

    def _is_awaited(self) -> bool:
        """Whether an optimizer has yet to step on the batches that diagnosis holds."""
        return any(step.backwards for step in self.inspector.steps)

    # Record

    def _explain(self, finding: Finding, decision: Decision, step: int) -> Cause | None:
        if self.diagnoser is None or not finding.reasons - {"rewind"}:
            return None
        return self.diagnoser.explain(finding, step, final=decision.action == "raised")

    def _capture(self, finding: Finding, step: int) -> str | None:
        is_wanted = finding.reasons - {"rewind"} and self.recorder.captures < (self.options.capture or 0)
        return self.diagnoser.capture(finding, step, self.recorder) if is_wanted and self.diagnoser else None

    def _record(
        self,
        index: int,
        step: int,
        finding: Finding,
        decision: Decision,
        cause: Cause | None,
        capture: str | None = None,
    ) -> None:
        if decision is CLEAN:
            return
        counters = self.recorder.counters
        counters.count(index, finding, decision)
        if decision.action is None:
            return
        so_far = f"{counters.bad_steps} of {counters.steps}"
        shown = self.recorder.shown(step)
        headline = wording.headline(shown, so_far, finding, decision, self.setup.ranks.size > 1)
        if decision.action == "raised":
            # No rank may raise, and so have the launcher end the others, while the main one still copies.
            backups = self.setup.ranks.gather(self.recorder.backup_for_error()).values()
            if backup := next(filter(None, backups), None):
                headline += f". A checkpoint from before them is {backup}"
            self._end_step(index)
        self._report(step, finding, decision, cause, headline, is_shared=True, capture=capture)

    def _report(
        self,
        step: int,
        finding: Finding,
        decision: Decision,
        cause: Cause | None,
        headline: str,
        is_shared: bool,
        capture: str | None = None,
    ) -> None:
        headline = f"{self.recorder.label}: {headline}" if self.recorder.label else headline
        incident = replace(wording.incident_of(step, finding, decision, cause, headline), capture=capture)
        self.recorder.record(incident)
        if self.options.on_incident:
            with self.recorder.surviving("call on_incident"):
                self.options.on_incident(incident)
        if decision.action == "raised":
            self.error = NonFiniteError(incident) if finding.damage and is_shared else self.error
            raise NonFiniteError(incident)

    # Between steps

    def before_forward(self) -> bool:
        """Returns whether it is the first since a step."""
        if self._rewinder:
            self._rewinder.before_forward()
        if self.dropper:
            self.dropper.buffers.before_forward()
        if is_first := self.buffers.before_forward():
            self._take_baseline()
            if self.diagnoser and len(self.inspector.steps) > 1 and self._is_awaited():
                self.diagnoser.end_step(clean=self.recorder.decision is CLEAN)
        return is_first

    def discard(self, index: int) -> None:
        """The loop has zeroed an optimizer's gradients."""
        had_backwards = bool(self.inspector.steps[index].backwards)
        self.inspector.discard(index)
        if self.diagnoser and had_backwards and not self._is_awaited():
            self.diagnoser.forget_finished_calls()

    def state_was_loaded(self) -> None:
        """On this rank. The others hear of it at the next step."""
        self._auditor.forget()
        self.error = None
        if self._rewinder:
            self._rewinder.state_was_loaded()
        for buffers in self._all_buffers:
            buffers.reset()

    def _refresh(self) -> None:
        self.setup.refresh()
        self.inspector.refresh()
        for buffers in self._all_buffers:
            buffers.refresh()

    def _take_baseline(self) -> None:
        if not self._auditor.has_baseline:
            buffers = {self.buffers.name(key): saved.value for key, saved in self.buffers.before_step(0)}
            self._baseline, warnings = self._auditor.take_baseline(buffers)
            for warning in warnings:
                if self.recorder.is_main or warning.endswith("shard"):
                    self.recorder.console.once(warning, warning)

    def damage(self) -> Damage | None:
        """What is poisoned on this rank now."""
        return self._audit(together=False)

    def refuse_to_save(self, together: bool) -> None:
        """Raise if the state is poisoned. ``together`` is for calls that every rank is sure to make."""
        if self._rewinder:
            self._rewinder.end_loan()
        if damage := self._audit(together):
            step = max(self.recorder.counters.steps - 1, 0)
            cause = self.diagnoser.explain_damage(damage) if self.diagnoser else None
            shown = self.recorder.shown(step)
            headline = f"the state after step {shown} is poisoned and must not be saved: {damage}"
            self._report(step, Finding(damage=damage), Decision(action="raised"), cause, headline, together)
