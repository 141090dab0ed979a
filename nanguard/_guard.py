"""The one place where a step is decided: scan, agree, decide, act, record."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._diagnosis import Diagnoser, is_replaying
from nanguard._health import Damage, Health
from nanguard._hooks import clipping as _clipping
from nanguard._hooks.patches import Patches
from nanguard._incident import REASONS, Action, Cause, Counts, Incident, NonFiniteError, listed, refusal
from nanguard._inspector import Inspector, Window
from nanguard._measure.evidence import Finding
from nanguard._measure.ranks import global_rank
from nanguard._record import wording as _wording
from nanguard._record.recorder import Recorder
from nanguard._restore.buffers import Buffers
from nanguard._restore.loss_scale import Scaler
from nanguard._setup import Setup


class Verdict(Enum):
    APPLY = auto()
    WITHHOLD = auto()
    LEAVE_TO_SCALER = auto()


class Core:
    """Guards one set of models and optimizers. Adapters tell it what happens, in this order:

    ``begin``, ``before_backward``, ``after_backward``, ``look`` (before clipping), ``decide``, and then
    ``updated`` or ``end_step``. Only the last two are required; ``_gate`` makes those calls.
    """

    def __init__(self, ledger: Recorder, setup: Setup, *, trips_on_clipping: bool = False) -> None:
        self.ledger, self.setup, self.options = ledger, setup, ledger.options
        self.patches = patches = Patches()
        self.scaler = Scaler(setup.scaler, patches) if setup.scaler else None
        self.inspector = Inspector(setup, self.options, self.scaler, patches)
        self.buffers = Buffers(setup)
        self.health = Health(setup, self.buffers, ledger)
        self.diagnoser = Diagnoser(setup, self.buffers, patches) if self.options.diagnose else None
        self.on_withheld: Callable[[], None] = lambda: None
        self.withheld = False  # unlike step_was_skipped, false for a routine overflow
        self.is_watching = False
        self.in_watched_call = False
        self.backwards = 0
        self.error: NonFiniteError | None = None  # of a failed audit that all ranks have raised
        self._trips_on_clipping = trips_on_clipping
        self._open = self._agreed_to_start = False
        ledger.is_main = global_rank() == 0
        ledger.open()
        self.inspector.on_refresh.append(self.buffers.refresh)
        for model in setup.models:
            patches.after_load(model, self._restart)
        for optimizer in setup.optimizers:
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
                patches.on_undo(optimizer.register_load_state_dict_post_hook(self._restart).remove)
        for fsdp in setup.fsdp1[:1] if trips_on_clipping else ():  # its method does not use torch's functions
            patches.wrap(fsdp, "clip_grad_norm_", self.look_before)
        for name in ("look", "decide", "updated", "end_step"):  # a loop may compile its whole step
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        patches.on_undo(self.health.release)
        patches.on_undo(lambda: _clipping.stop_listening(self._before_clipping))

    def follow_forwards(self) -> None:
        """Learn of each step's start, and of its inputs, from the models' own ``forward``."""
        entries = list(self.setup.models)
        while entries:
            module = entries.pop()
            if type(module) in (nn.ModuleDict, nn.ModuleList):
                entries += module.children()
            else:
                self.patches.before_forward(module, self._before_forward)

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.in_watched_call and torch.is_grad_enabled() and not is_replaying():
            self.begin()
            if self.diagnoser and torch._C._current_graph_task_id() == -1:  # not a checkpoint's recomputation
                self.diagnoser.note_forward(module, args, kwargs)

    def _restart(self, *_: Any) -> None:
        self.health.restart()
        self.buffers.reset()
        self.error, self._open = None, False

    def begin(self) -> None:
        """A forward is about to run."""
        if self._open:
            return
        self._open = True
        self.buffers.before_forward()
        if self._trips_on_clipping:
            _clipping.listen(self._before_clipping)
        if not self.health.started:
            self._start_alone()

    def _start_alone(self) -> None:
        self.inspector.refresh()
        self.ledger.is_main = self.setup.ranks.is_main
        self.health.start()
        if self.setup.ranks.size == 1:
            self._refuse_unfit()
        elif self.options.skip_errors:
            raise refusal("skip_errors on several ranks", "a rank with a stand-in loss would hang the others")

    def start(self) -> None:
        """The checks before the first step. Every rank must call it."""
        if not self.health.started:
            self._start_alone()
        if not self._agreed_to_start:
            self._agreed_to_start = True
            self._refuse_unfit()

    def _refuse_unfit(self) -> None:
        if damage := self.health.unfit_to_start(together=True):
            self.health.restart()
            self._open = self._agreed_to_start = False
            step = self.ledger.tally.steps
            self._conclude(step, "raised", damage, None, f"stopped before step {step}: {damage}")

    def before_backward(self, loss: Tensor, error: str | None = None) -> None:
        self.backwards += 1
        self.inspector.note_loss(loss, error)
        if self.diagnoser:
            self.diagnoser.note_loss(loss)

    def after_backward(self) -> None:
        self.backwards += 1
        self.inspector.backward_done()
        if self._trips_on_clipping:
            _clipping.listen(self._before_clipping)

    @contextmanager
    def backward_of(self, loss: Tensor) -> Iterator[None]:
        """For frameworks, which run backward on the user's behalf."""
        self.inspector.forget_dropped()
        self.before_backward(loss)
        yield
        self.after_backward()

    def _before_clipping(self, tensors: Sequence[Tensor]) -> None:
        ours = {id(parameter.grad) for parameter in self.setup.parameters}
        if not ours.isdisjoint(map(id, tensors)):
            self.look_once()

    def look_before(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.look_once()
        return clip(*args, **kwargs)

    def look_once(self) -> None:
        if not self.inspector.looked and self.setup.engine is None:  # DeepSpeed clips within its step
            self.look()

    def look(self, mend: bool = True) -> None:
        if self._trips_on_clipping:
            _clipping.stop_listening(self._before_clipping)
        ledger = self.ledger
        self.inspector.wants_norm |= ledger.is_due(ledger.tally.steps + 1)
        self.inspector.look()
        if mend:
            self.inspector.mend()

    def discard(self, window: Window) -> None:
        if self.diagnoser and (window.finding or window.losses) and len(self.inspector.windows) == 1:
            self.diagnoser.forget_finished_calls()
        self.inspector.discard(window)

    def decide(self, window: Window) -> Verdict:
        """One verdict for all ranks. Raises ``NonFiniteError`` on all if the run has to stop."""
        inspector, ledger, tally = self.inspector, self.ledger, self.ledger.tally
        if self.diagnoser:
            self.diagnoser.stop_tracing()
        if not (self.health.started and self._agreed_to_start):
            self.start()
        if self.options.skip_errors and not self.is_watching:
            raise refusal("skip_errors with nothing watched", "wrap the loss function: f = guard.watch(f)")
        if window.finding:
            inspector.forget_dropped()
        if inspector.needs_look(window):
            self.look()
        finding = inspector.take(window)
        self.health.before_update()
        ledger.norm = None if finding else inspector.norm
        inspector.wants_norm = self.withheld = ledger.step_was_skipped = False
        tally.steps += 1
        if finding is None:
            return Verdict.APPLY
        if finding.routine:
            tally.scaler_overflows += 1
            ledger.step_was_skipped = True
            self.buffers.restore(window.index, only_spoiled=True)
            return Verdict.LEAVE_TO_SCALER
        return self._decide_bad(window, finding)

    def _decide_bad(self, window: Window, finding: Finding) -> Verdict:
        tally, options, step = self.ledger.tally, self.options, self.ledger.tally.steps - 1
        in_a_row = tally.in_a_row.get(window.index, 0) + 1
        action: Action = "zeroed" if self.inspector.can_step_on(finding) else "skipped"
        remark = ""
        if options.policy == "raise":
            action = "raised"
        elif action == "skipped" and options.patience and in_a_row >= options.patience:
            action, remark = (
                "raised",
                f". That is {in_a_row} bad steps in a row (patience={options.patience})",
            )
        innocent = {
            other.index for other in self.inspector.windows if other is not window and not other.finding
        }
        if lost := self.buffers.restore(window.index, action == "zeroed", innocent):
            self.ledger.warn(
                "buffers", f"step {step} changed buffers that could not be undone: {listed(lost)}"
            )

        # Poisoned weights make every step bad, and skipping would hide that until patience ran out.
        damage = self.health.check(together=True)
        cause = None
        if self.diagnoser:
            cause = self.diagnoser.explain_damage(damage) if damage else self.diagnoser.explain(finding, step)
        if damage:
            if action != "raised":
                action, remark = self.health.recover()
            remark = f"; an audit then found {damage}{remark}"

        tally.bad_steps += 1
        tally.blame(finding.parameters)
        if action == "zeroed":
            tally.zeroed_steps += 1
            if self.scaler:
                self.scaler.forgive(window.optimizer)
        else:
            if action != "raised":
                tally.skipped_steps += 1
                tally.in_a_row[window.index] = in_a_row
            self._withhold(window)
        if action == "raised":
            self.end_step(window)
        headline = (
            _wording.bad_step(action, step, tally.bad_steps, finding, self.setup.ranks.size > 1) + remark
        )
        if damage:
            self._conclude(step, action, damage, cause, headline, finding.reasons)
        else:
            self._record(step, action, finding.reasons, finding.parameters, finding.ranks, cause, headline)
        return Verdict.APPLY if action == "zeroed" else Verdict.WITHHOLD

    def _withhold(self, window: Window) -> None:
        self.withheld = self.ledger.step_was_skipped = True
        if self.scaler:
            self.scaler.withhold(window.optimizer)
        self.on_withheld()

    def updated(self, window: Window) -> None:
        """The optimizer has applied an update."""
        self.ledger.tally.in_a_row[window.index] = 0
        if not self.health.count_update(window.index):
            self.end_step(window)
            return
        self.inspector.refresh()
        damage = self.health.check(together=True)
        if damage is None:
            self.buffers.verify()
            self.end_step(window)
            self.health.passed(window.index)
            return
        step = self.ledger.tally.steps - 1
        cause = self.diagnoser.explain_damage(damage, step) if self.diagnoser else None
        action, remark = self.health.recover()
        self._withhold(window)
        self.end_step(window)
        self._conclude(step, action, damage, cause, _wording.failed_audit(action, step, damage) + remark)

    def end_step(self, window: Window) -> None:
        self._open = False
        self.buffers.after_step(window.index)
        if self.diagnoser and not any(other.finding for other in self.inspector.windows):
            self.diagnoser.end_step(clean=not self.ledger.step_was_skipped)
        if self.ledger.is_due(self.ledger.tally.steps):
            self.ledger.publish()

    def audit(self, together: bool = False) -> None:
        """Raise if the state is poisoned. ``together`` is for calls that every rank is sure to make."""
        if damage := self.health.check(together):
            step = max(self.ledger.tally.steps - 1, 0)
            cause = self.diagnoser.explain_damage(damage) if self.diagnoser else None
            headline = f"the state after step {step} is poisoned and must not be saved: {damage}"
            self._conclude(step, "raised", damage, cause, headline, shared=together)

    def _conclude(
        self,
        step: int,
        action: Action,
        damage: Damage,
        cause: Cause | None,
        headline: str,
        reasons: Collection[str] = (),
        shared: bool = True,
    ) -> None:
        everything = {*damage.reasons, *reasons}
        try:
            self._record(step, action, everything, damage.parameters, tuple(damage.by_rank), cause, headline)
        except NonFiniteError as error:
            self.error = error if shared else self.error
            raise

    def _record(
        self,
        step: int,
        action: Action,
        reasons: Collection[str],
        parameters: Mapping[str, Counts],
        ranks: tuple[int, ...],
        cause: Cause | None,
        headline: str,
    ) -> None:
        ordered = tuple(reason for reason in REASONS if reason in reasons)
        incident = Incident(
            step=step, action=action, reasons=ordered, parameters=parameters, ranks=ranks, cause=cause,
            _headline=headline,
        )  # fmt: skip
        self.ledger.record(incident)
        if action == "raised":
            raise NonFiniteError(incident)
