"""Decides when to save a state and which one to return to, for ``rollback_every`` and ``rewind``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch.nn.parameter import is_lazy

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guard import GuardState
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import local, read_norms
from nanguard._core.policy import Decision, History, Rewinds, Update
from nanguard._core.reports import StepReport
from nanguard._extensions.rollback.rewind import Rewinder
from nanguard._extensions.rollback.saved_states import SavedStates
from nanguard._extensions.rollback.schedules import LoweredRate
from nanguard._extensions.spikes import Spikes


class Rollback(Extension):
    """Gives each attachment a ``Recovery``, and remembers the rewinds over a resume."""

    def __init__(self, state: GuardState, spikes: Spikes | None) -> None:
        """``spikes`` holds the norms that a rewind goes by. Without it there are only rollbacks."""
        self._gauges, self.spikes = state.counters.gauges, spikes
        self.begin_run()

    def begin_run(self) -> None:
        self.set_rewinds(Rewinds())

    def set_rewinds(self, rewinds: Rewinds) -> None:
        self.rewinds = rewinds
        if self.spikes:
            self._gauges["lr_factor"] = rewinds.lr_factor

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(Recovery(self, attachment))

    def state_dict(self) -> dict[str, Any]:
        return {"rewinds": None if self.rewinds.latest is None else asdict(self.rewinds)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rewinds = Rewinds()
        if "rewinds" in state:
            stored = state["rewinds"]
            rewinds = Rewinds(float(stored["lr_factor"]), int(stored["fruitless"]), int(stored["latest"]))
        if not 0 < rewinds.lr_factor <= 1:
            raise ValueError(f"lr_factor must be above 0 and at most 1, not {rewinds.lr_factor}")
        self.set_rewinds(rewinds)


class Recovery(Extension):
    """Keeps the saved states in step with the run.

    A state that the loop loads does not replace the saved ones until an update has been applied to it: it may
    be an average of weights that had already diverged.
    """

    def __init__(self, rollback: Rollback, attachment: Attachment) -> None:
        self._rollback, self._attachment, self._training = rollback, attachment, attachment.training
        self._every = attachment.state.options.rollback_every
        self._states = SavedStates(self._training)
        self._rewinder = Rewinder(attachment, rollback.spikes, self._states) if rollback.spikes else None
        self._rate = LoweredRate(self._training, attachment.patches)
        self._layout: list[object] = []
        self._weights_before_load: str | None = None
        self._is_save_due = False  # whether a new state waits to be saved before the next update
        self._since_saved = self._every or 0  # updates, since a state was saved for a rollback
        self._fruitless_rollbacks = 0
        self._updates = 0  # that the present weights have had
        attachment.patches.on_undo(self._forget)

    def _forget(self) -> None:
        if self._rewinder:
            self._rewinder.forget()
        self._states.all = []

    # What the loop does between steps

    def before_load(self) -> None:
        if self._states.all and self._weights_before_load is None:
            self._weights_before_load = self._fingerprint()

    def after_load(self) -> None:
        if self._rewinder:
            self._rewinder.after_load()

    def _ignore_a_swap(self) -> None:
        """Take weights that were swapped in and out again, as to validate an average, for no new state."""
        before, self._weights_before_load = self._weights_before_load, None
        if before is not None and before == self._fingerprint():
            self._attachment.audits.forget_load()

    def _fingerprint(self) -> str:
        """Return the parameters' norms as text, in which a NaN equals a NaN."""
        return repr(read_norms(self._training.parameters))

    def before_audit(self) -> None:
        if self._rewinder:
            self._rewinder.swap_back()

    # Every step

    def before_step(self) -> None:
        self._ignore_a_swap()
        if self._rewinder:
            self._rewinder.before_forward()

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        """Drop the saved states if the parameters have changed, as those states no longer fit them."""
        self._ignore_a_swap()
        training = self._training
        layout: list[object] = [[each.parameter_ids for each in training.optimizers], list(training.names)]
        if not training.is_sharded:  # whose shapes depend on what is gathered just now
            layout += [None if is_lazy(each) else local(each).shape for each in training.parameters]
        before, self._layout = self._layout, [*layout, training.module_ids]
        if before and before != self._layout:
            self._forget()
            self._attachment.audits.note_load()

    def review(self, optimizer: GuardedOptimizer, report: StepReport, update: Update) -> StepReport:
        if self._rewinder:
            report = self._rewinder.examine(optimizer, report, update)
        if self._is_save_due and not (report.reasons or report.audit_failure):
            # Bad steps have put off the saving of a new state, so the audit that it passed is out of date.
            failure = self._attachment.find_non_finite(together=True)
            return replace(report, audit_failure=failure, is_new_state=report.is_new_state or bool(failure))
        return report

    def history(self, history: History, report: StepReport) -> History:
        older = self._states.for_rewind[:1]
        return replace(
            history,
            has_saved_state=bool(self._states.all),
            fruitless_rollbacks=self._fruitless_rollbacks,
            older_step=older[0].step if older else None,
            rewinds=self._rollback.rewinds,
            at_fault=report.details.get("at_fault"),
        )

    def act(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        """It is called before the update, and again if the audit after that fails."""
        rewinder, is_applied = self._rewinder, decision.update == "apply"
        if rewinder:
            rewinder.swap_back()
        if decision.action == "raised":
            return
        self._is_save_due |= report.is_new_state
        if self._is_save_due and (is_applied or not self._states.all):
            self._forget()  # not sooner: FSDP may have had the weights gathered
            self._save(optimizer, self._attachment.state.counters.steps - 1, bool(self._every), True)
            self._is_save_due = False
        self._states.before_update()
        if decision.action == "rolled_back":
            self._go_back(optimizer, decision)
        elif rewinder and is_applied:
            rewinder.note_applied(optimizer, report.norm)
            if (factor := self._rollback.rewinds.lr_factor) != 1:
                self._rate.lower(optimizer.optimizer, factor)

    def _go_back(self, optimizer: GuardedOptimizer, decision: Decision) -> None:
        if self._rewinder and decision.rewinds:
            self._rollback.set_rewinds(decision.rewinds)
            self._attachment.state.counters.forget_recent_steps()
            self._rewinder.rewind(optimizer)
        else:
            self._states.restore(self._states.all[-1])
        kept = self._states.all[-1].updates
        self._attachment.state.counters.undone_steps += self._updates - kept
        self._is_save_due, self._since_saved, self._updates = False, 0, kept
        self._fruitless_rollbacks = 0 if decision.rewinds else self._fruitless_rollbacks + 1
        self._attachment.note_replaced_state()

    def after_update(self, optimizer: GuardedOptimizer, is_applied: bool) -> None:
        """Ask for an audit if a state is to be saved, as only one that has passed may be."""
        self._rate.put_back()
        self._states.after_update()
        if is_applied:
            self._since_saved += 1
            self._updates += 1
            is_rewind_due = self._rewinder is not None and self._rewinder.count_update(optimizer)
            if is_rewind_due or self._since_saved >= (self._every or math.inf):
                self._attachment.audits.request()

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        if self._rewinder:
            self._rewinder.after_step(optimizer)

    def after_audit(self, optimizer: GuardedOptimizer) -> None:
        if for_rollback := self._since_saved >= (self._every or math.inf):
            self._since_saved = self._fruitless_rollbacks = 0
        for_rewind = self._rewinder is not None and self._rewinder.is_due(optimizer)
        self._save(optimizer, self._attachment.state.counters.steps, for_rollback, for_rewind)

    def _save(self, optimizer: GuardedOptimizer, step: int, for_rollback: bool, for_rewind: bool) -> None:
        point = None
        if self._rewinder and for_rewind:
            if len(self._states.for_rewind) == 2:  # the run has got past the older of them
                self._rollback.set_rewinds(replace(self._rollback.rewinds, fruitless=0))
            point = self._rewinder.new_point()
        if for_rollback or point:
            log = self._attachment.state.log
            latest = max(log.counters.steps - 1, 0)
            shown = log.shown(latest) + step - latest
            self._states.save(self._attachment.buffers.before_step(optimizer), shown, self._updates, point)
