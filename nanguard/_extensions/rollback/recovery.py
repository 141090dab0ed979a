"""Decides when to save a state and which one to return to, for ``rollback_every`` and ``rewind``."""

from __future__ import annotations

from dataclasses import replace

from torch.nn.parameter import is_lazy

from nanguard._core.audit import AuditSchedule
from nanguard._core.buffers import ModuleState
from nanguard._core.gradients import PendingStep
from nanguard._core.kernels import local, read_norms
from nanguard._core.policy import Decision, History
from nanguard._core.reports import StepReport
from nanguard._core.training import Training
from nanguard._extensions.rollback.rewind import Rewinder
from nanguard._extensions.rollback.saved_states import SavedStates
from nanguard._extensions.rollback.schedules import LoweredRate
from nanguard._log.counters import Counters
from nanguard._options import Options
from nanguard._patches import Patches


class Recovery:
    """Keeps the saved states in step with the run. It exists only with ``rollback_every`` or ``rewind``.

    A state that the loop loads does not replace the saved ones until an update has been applied to it: it may
    be an average of weights that had already diverged.

    Attributes:
        is_save_due: Whether a new state waits to be saved before the next update that is applied.
    """

    def __init__(
        self,
        training: Training,
        options: Options,
        counters: Counters,
        module_states: list[ModuleState],
        schedule: AuditSchedule,
        patches: Patches,
    ) -> None:
        self._training, self._options, self._counters = training, options, counters
        self._module_states, self._schedule = module_states, schedule
        self._states = SavedStates(training)
        self.rewinder = (
            Rewinder(training, options, counters, module_states, self._states) if options.rewind else None
        )
        self._rate = LoweredRate(training, patches)
        self._layout: list[object] = []
        self._weights_before_load: str | None = None
        self.is_save_due = self._was_loaded = False
        patches.on_undo(self._forget)

    def _forget(self) -> None:
        if self.rewinder:
            self.rewinder.forget()
        self._states.all = []

    @property
    def has_saved_state(self) -> bool:
        return bool(self._states.all)

    def history(self, history: History) -> History:
        older = self._states.for_rewind[:1]
        return replace(
            history,
            has_saved_state=self.has_saved_state,
            older_step=older[0].step if older else None,
            rewinds=self._counters.rewinds,
        )

    # What the loop does between steps

    def before_load(self) -> None:
        if self._states.all and self._weights_before_load is None:
            self._weights_before_load = self._fingerprint()

    def has_own_weights_back(self) -> bool:
        """Return whether the loads since the latest step only swapped other weights in and out again."""
        before, self._weights_before_load = self._weights_before_load, None
        return before is not None and before == self._fingerprint()

    def _fingerprint(self) -> str:
        """Return the parameters' norms as text, in which a NaN equals a NaN."""
        return repr(read_norms(self._training.parameters))

    def adapt_to_the_model(self, index: int) -> bool:
        """Make the saved states fit modules and parameters that have changed. Return whether any have."""
        training = self._training
        layout: list[object] = [training.stepped_ids, training.module_ids, list(training.names)]
        if not training.is_sharded:  # whose shapes depend on what is gathered just now
            layout += [None if is_lazy(each) else local(each).shape for each in training.parameters]
        before, self._layout = self._layout, layout
        if has_changed := bool(before) and before != layout:
            for state in self._states.all:
                state.adapt(self._module_states[0].before_step(index))
        return has_changed

    # Every step

    def act(self, step: PendingStep, report: StepReport, decision: Decision) -> None:
        """Carry out a decision. It is called before the update, and again if the audit after that fails."""
        rewinder, is_applied = self.rewinder, decision.update == "apply"
        if rewinder:
            rewinder.swap_back()
        if decision.action == "raised":
            return
        self.is_save_due |= report.is_new_state
        self._was_loaded |= report.was_loaded
        if self.is_save_due and (is_applied or not self._states.all):
            self._save_new_state(step.index)  # not sooner: FSDP may have had the weights gathered
        self._states.before_update()
        if decision.action == "rolled_back":
            self._go_back(step.index, decision)
        elif rewinder and is_applied:
            rewinder.note_applied(step, report.norm)
            if self._counters.rewinds.lr_factor != 1:
                self._rate.lower(step.index, self._counters.rewinds.lr_factor)

    def _save_new_state(self, index: int) -> None:
        if starts_over := self._was_loaded or not self._states.all:
            self._forget()
        self._save(index, self._counters.steps - 1, bool(self._options.rollback_every), starts_over)
        self.is_save_due = self._was_loaded = False

    def _go_back(self, index: int, decision: Decision) -> None:
        if self.rewinder and decision.rewinds:
            self.rewinder.rewind(index)
        else:
            self._states.restore(self._states.all[-1])
        self.is_save_due = self._was_loaded = False
        self._schedule.count_rollback(is_rewind=bool(decision.rewinds))
        for state in self._module_states:
            state.reset()

    def after_update(self, index: int, is_applied: bool) -> None:
        self._rate.put_back()
        self._states.after_update()
        if is_applied and self.rewinder and self.rewinder.count_update(index):
            self._schedule.request()

    def after_passed_audit(self, index: int, is_rollback_due: bool) -> None:
        is_rewind_due = self.rewinder is not None and self.rewinder.is_due(index)
        self._save(index, self._counters.steps, is_rollback_due, is_rewind_due)

    def _save(self, index: int, step: int, for_rollback: bool, for_rewind: bool) -> None:
        point = self.rewinder.new_point() if self.rewinder and for_rewind else None
        if for_rollback or point:
            self._states.save(self._module_states[0].before_step(index), step, point)
