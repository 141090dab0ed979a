"""Keeps earlier states, and returns to the latest for ``rollback_every`` or an older one for ``rewind``."""

from __future__ import annotations

import functools
from dataclasses import replace

from nanguard._measure.audit import AuditSchedule
from nanguard._measure.evidence import Finding
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._policy import Decision, History, Update
from nanguard._record.counters import Counters
from nanguard._restore.buffers import Buffers
from nanguard._restore.rate import Rate
from nanguard._restore.rollback import Saver, State
from nanguard._rewinder import Rewinder
from nanguard._setup import Setup
from nanguard._step import Step


class Recovery:
    def __init__(
        self, setup: Setup, options: Options, counters: Counters, buffers: list[Buffers], patches: Patches
    ) -> None:
        self._options, self._counters, self._buffers = options, counters, buffers
        self.schedule = AuditSchedule(options, len(setup.optimizers))
        self.keeps_states = bool(options.rollback_every or options.rewind)
        self.rewinder = Rewinder(setup, options, counters, buffers) if options.rewind else None
        self._rate = Rate(setup, patches) if options.rewind else None
        self._saver = Saver(setup)
        self._latest: State | None = None
        patches.on_undo(self._forget)

    def _forget(self) -> None:
        self._latest = None
        self._saver.forget()
        if self.rewinder:
            self.rewinder.forget()

    def history(self, history: History) -> History:
        return replace(
            history,
            fruitless_rollbacks=self.schedule.fruitless_rollbacks,
            older_step=self.rewinder.older_step if self.rewinder else None,
            rewinds=self._counters.rewinds,
        )

    def act(self, step: Step, finding: Finding, decision: Decision) -> None:
        rewinder, counters = self.rewinder, self._counters
        if rewinder:
            rewinder.end_loan()
        if decision.action == "raised":
            return
        if finding.is_new_state:  # not sooner: FSDP may have had the weights gathered
            self._forget()
            self._keep(0, counters.steps - 1, as_latest=bool(self._options.rollback_every), as_older=True)
        self._saver.save_followers()
        if decision.action == "rolled_back":
            self._go_back(step.index, decision)
        elif rewinder and self._rate and decision.update is Update.APPLY:
            rewinder.note_applied(step, finding.norm)
            if counters.rewinds.lr_factor != 1:
                self._rate.lower(step.index, counters.rewinds.lr_factor)

    def _go_back(self, index: int, decision: Decision) -> None:
        if self.rewinder and decision.rewinds:
            older = self.rewinder.rewind(index)
            self._latest = self._latest and older
        elif self._latest:
            self._latest.restore()
        self.schedule.count_rollback(is_rewind=bool(decision.rewinds))
        for buffers in self._buffers:
            buffers.reset()

    def after_update(self, index: int, is_applied: bool) -> None:
        """With ``rewind`` only."""
        assert self.rewinder is not None
        assert self._rate is not None
        self._rate.put_back()
        if is_applied and self.rewinder.count_update(index):
            self.schedule.request()

    def after_sound_audit(self, index: int) -> None:
        is_due = self.rewinder is not None and self.rewinder.is_due(index)
        self._keep(index, self._counters.steps, self.schedule.count_pass(index), is_due)

    def _keep(self, index: int, step: int, as_latest: bool, as_older: bool) -> None:
        """One copy serves both, and is made only when those that it replaces are gone."""
        save = functools.cache(lambda: self._saver.save(self._buffers[0].before_step(index)))
        if as_latest:
            self._latest = None
        if as_older and self.rewinder:
            self.rewinder.keep(save, step)
        if as_latest:
            self._latest = save()
