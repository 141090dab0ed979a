"""Hears of each step, explains the bad ones, and makes sure that trying costs at most the explanation."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import blame, growth, hints, oddities, shards
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.calls import Calls
from nanguard._diagnosis.capturer import capture
from nanguard._diagnosis.deliveries import Loaders
from nanguard._diagnosis.indices import with_indices
from nanguard._diagnosis.inquiry import Answer, Experience, Inquiry, failure
from nanguard._diagnosis.live import Live
from nanguard._diagnosis.replay import Symptom
from nanguard._diagnosis.unsafe import is_out_of_memory
from nanguard._incident import Cause, NonFiniteError, kinds
from nanguard._measure.audit import Damage
from nanguard._measure.evidence import Finding
from nanguard._patches import Patches
from nanguard._record.recorder import Recorder
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup
from nanguard._torch.dispatch import unobserved
from nanguard._torch.value_checks import is_value_check

_SPEAKS_OF_NAN = re.compile(r"\b(nans?|infs?|infinit\w+|(non-?)?finite)\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Explained:
    """The latest known cause of the bad steps since the last clean one."""

    cause: Cause
    step: int
    signs: Hashable


class Diagnoser:
    def __init__(
        self, setup: Setup, buffers: Buffers, patches: Patches, loaders: Loaders, explains: bool
    ) -> None:
        """Unless it ``explains``, it only keeps the calls, for captures."""
        self._setup, self._buffers, self._loaders, self._explains = setup, buffers, loaders, explains
        self._calls, self._live = Calls(setup, loaders.bytes_kept), Live(setup)
        self._experience = Experience(self._calls.streams, loaders)
        self._device: torch.device | None = None
        self._streak: _Explained | None = None
        self.obstacle: str | None = None  # an adapter's reason why no step can be replayed
        patches.on_undo(self._live.disarm)
        patches.on_undo(self._calls.clear)

    # Every step

    def note_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watched: bool = True,
    ) -> Call | None:
        """Unless it is ``watched``, its loss will not be seen. A step may have several, of any modules."""
        try:
            if self._device is None:
                self._device = self._setup.device
                with unobserved():
                    self._experience.first_norms = growth.norms(self._setup)
            if not self._live.steps_left:
                return self._calls.note(function, (args, kwargs), self._device, watched)
            self._live.note_inputs((args, kwargs))
            with unobserved():
                return self._calls.note(function, (args, kwargs), self._device, watched)
        except Exception:  # a batch of a type that cannot be copied
            return None

    def keep(self, call: Call, loss: Tensor) -> None:
        self._calls.keep(call, loss)

    def note_loss(self, loss: Tensor) -> None:
        if self._live.steps_left:
            self._live.note_loss(loss)

    def forget_finished_calls(self) -> None:
        self._calls.forget_finished()

    def stop_tracing(self) -> None:
        if self._live.steps_left:
            self._live.stop()

    def end_step(self, clean: bool) -> None:
        experience = self._experience
        experience.steps += 1
        if self._live.steps_left:
            experience.budget.spend(self._live.end_step(clean))
        if clean:
            self._streak, experience.bad_in_a_row = None, 0
            if experience.usual is None and (calls := self._calls.of_this_step()):
                experience.usual = set()
                with suppress(Exception):  # at a cost that does not grow with the micro-batches
                    calls = list({call.watched or id(call.function): call for call in calls}.values())
                    experience.usual = set(oddities.found_in(calls))
                    experience.usual_sizes = growth.input_sizes(calls)
        self._calls.end_step(clean)
        self._loaders.end_step()

    # When something is wrong

    def explain(self, finding: Finding, step: int, *, final: bool = False) -> Cause | None:
        """Every rank must call it, and all get the same cause. Only the ranks at fault do any work.

        ``final`` marks the step that ends the run, for which no budget holds.
        """
        if not self._explains:
            return None
        self._live.stop()
        self._experience.bad_in_a_row += 1
        if finding.damage:
            return self._of_poisoned_step(finding.damage)
        bar = finding.bar if finding.reasons == {"spike"} else None
        inquiry = self._inquiry(Symptom(finding.reasons, bar, is_final=final))
        parameters = finding.parameters
        signs = (
            finding.reasons,
            finding.loss,
            frozenset(parameters),
            kinds(*parameters.values()),
            finding.error,
        )
        cause = self._together(finding.ranks, inquiry, lambda it: self._investigate(it, signs, final))
        streak = self._streak
        if cause and _is_known(cause):
            self._streak = _Explained(cause, step, signs)
        elif streak and (final or (cause is None and streak.signs == signs)):
            note = f"as found at step {streak.step}, earlier in this run of bad steps"
            return hints.noted(replace(streak.cause, samples=(), indices=()), note)
        return cause

    def explain_error(self, call: Call | None, error: BaseException) -> Cause | None:
        """The non-finite value without which a watched call would not have raised. For this rank alone."""
        self.stop_tracing()
        if not self._explains:
            return None
        if call is None or not isinstance(error, Exception) or isinstance(error, NonFiniteError):
            return None
        with suppress(Exception):
            is_check = is_value_check(error)
            speaks_of_nan = is_check or bool(_SPEAKS_OF_NAN.search(str(error)))
            inquiry = self._inquiry(Symptom({"exception"} if is_check else (), error=type(error)), [call])
            if is_out_of_memory(error) or not self._experience.budget.allows(type(error).__name__):
                return None
            cause = inquiry.by_replay()
            if cause is None and speaks_of_nan and inquiry.why_not_replayed:
                cause = inquiry.from_batch(inquiry.why_not_replayed)
            return with_indices(cause, call, self._loaders) if cause and _is_known(cause) else None
        return None

    def explain_crash(self, error: BaseException) -> Cause | None:
        """An error about a NaN that no watched call has raised. Did this step's forwards make one?"""
        self.stop_tracing()
        if self._explains and not isinstance(error, NonFiniteError):
            with suppress(Exception):
                if is_value_check(error) or _SPEAKS_OF_NAN.search(str(error)):
                    inquiry = self._inquiry(Symptom({"loss"}, is_final=True))
                    cause = self._located(Answer(inquiry.by_replay()), inquiry).cause
                    return cause if cause and _is_known(cause) else None
        return None

    def explain_damage(self, damage: Damage, step: int | None = None) -> Cause | None:
        """With ``step``, the audit follows that step's update at once, and every rank must call this."""
        if not self._explains:
            return None
        self._live.stop()
        if wounds := [wound for wound in damage.wounds if wound.trainable]:
            name = wounds[0].name
            if self._experience.steps == 0 and step is None:
                return hints.about(name, f"{name} went non-finite before any update")
            cause = blame.the_optimizer(self._setup, name)
            with suppress(Exception):
                grown = growth.since(self._experience.first_norms, self._setup)
                return grown.as_cause(cause, keeps_hint=True) if grown.seen >= growth.DIVERGED else cause
            return cause
        name = damage.wounds[0].name
        if step is not None and damage.reasons == {"buffers"}:
            inquiry = self._inquiry(Symptom({"buffers"}))
            found = self._together(
                damage.by_rank, inquiry, lambda it: Answer(self._investigate(it, name).cause)
            )
            if found and found.phase:
                return found
        return hints.about(name, f"{name} went non-finite since the last audit")

    def capture(self, finding: Finding, step: int, recorder: Recorder) -> str | None:
        """Every rank must call it, after ``explain``, and all get the file's path."""
        return capture(self._setup, self._buffers, recorder, self._calls.of_this_step(), finding.ranks, step)

    def _of_poisoned_step(self, damage: Damage) -> Cause | None:
        """The step's own forward may have done it, as in a data-dependent initialisation."""

        def investigate(inquiry: Inquiry) -> Answer:
            cause = inquiry.by_replay() or inquiry.from_batch("the model is poisoned too")
            return self._located(Answer(cause), inquiry)

        if "optimizer_state" not in damage.reasons:
            cause = self._together(damage.by_rank, self._inquiry(Symptom({"weights"})), investigate)
            if cause and cause.phase:
                return cause
        return self.explain_damage(damage)

    def _inquiry(self, symptom: Symptom, calls: list[Call] | None = None) -> Inquiry:
        self._experience.budget.advance_to(self._experience.steps)
        calls = calls or self._calls.of_this_step()
        return Inquiry(self._setup, self._buffers, self._experience, calls, symptom, self.obstacle)

    def _investigate(self, inquiry: Inquiry, signs: Hashable, final: bool = False) -> Answer:
        if answer := inquiry.from_live(self._live):
            return self._located(answer, inquiry)
        if self._experience.budget.allows((signs, frozenset(inquiry.unusual))) or final:
            return self._located(inquiry.by_any_means(), inquiry)
        answer = Answer(inquiry.from_batch("the budget for replays is spent"))
        return self._located(answer, inquiry, may_fetch=False)

    def _located(self, answer: Answer, inquiry: Inquiry, may_fetch: bool = True) -> Answer:
        if answer.cause is None or inquiry.guilty is None or not _is_known(answer.cause):
            return answer
        inquiry.guilty.is_guilty = True
        return replace(answer, cause=with_indices(answer.cause, inquiry.guilty, self._loaders, may_fetch))

    def _together(
        self, at_fault: Collection[int], inquiry: Inquiry, investigate: Callable[[Inquiry], Answer]
    ) -> Cause | None:
        """If no rank is known to be at fault, all look."""
        setup, ranks = self._setup, self._setup.ranks
        is_asked = ranks.rank in at_fault or not at_fault
        answer = self._safely(lambda: investigate(inquiry)) if is_asked else Answer()
        answers = ranks.gather(answer)  # so that all ranks report alike, and trace or gather together
        wants_weights = any(each.wants_weights for each in answers.values())
        others = shards.others_of(setup, self._calls.of_this_step()) if wants_weights else []
        if wants_weights and shards.all_can_gather(setup, others):
            with suppress(Exception), shards.gathered(setup, others):
                if answer.wants_weights:
                    answer = self._safely(lambda: self._located(inquiry.by_any_means(True), inquiry))
            answers = ranks.gather(answer)
        causes = [(rank, each.cause) for rank, each in answers.items() if each.cause]
        rank, cause = max(causes, key=lambda each: (*_worth(each[1]), _is_known(each[1])), default=(0, None))
        if any(each.wants_live for each in answers.values()) and not (cause and cause.phase):
            self._live.arm()
        if cause and ranks.size > 1 and any(_worth(cause)):
            return replace(cause, _what=f"{cause._what}, on rank {rank}")
        return cause

    def _safely(self, investigate: Callable[[], Answer]) -> Answer:
        budget = self._experience.budget
        try:
            return Answer() if budget.is_resting("look") else investigate()
        except Exception as error:
            if is_out_of_memory(error):
                budget.rest("look")
            return Answer(Cause(hint=failure(error)))


def _worth(cause: Cause) -> tuple[bool, bool]:
    return cause.phase is not None, bool(cause.samples)


def _is_known(cause: Cause) -> bool:
    return not cause._what.startswith("unknown")
