"""Chooses how to explain a bad step, and makes sure that trying costs at most the explanation."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._diagnosis import blame, hints
from nanguard._diagnosis.budget import Budget
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.lineage import Birth, is_bad
from nanguard._diagnosis.live import Live
from nanguard._diagnosis.replay import Outcome, Replay
from nanguard._diagnosis.sandbox import Unsafe
from nanguard._incident import Cause, kinds
from nanguard._measure.audit import Damage
from nanguard._measure.evidence import Finding
from nanguard._measure.kernels import count
from nanguard._patches import Patches
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup

_MOST_CALLS = 256
_MOST_FORWARDS = 32  # unwatched ones, which may be an evaluation that forgot no_grad
Attempt = tuple[Cause | None, bool]  # and whether the next steps should be traced live


class Diagnoser:
    def __init__(self, setup: Setup, buffers: Buffers, patches: Patches) -> None:
        self._setup, self._buffers = setup, buffers
        self._budget, self._live = Budget(), Live(setup)
        self._calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._forwards: deque[Call] = deque(maxlen=_MOST_FORWARDS)
        self._device: torch.device | None = None
        self._writes_to_inputs: bool | None = None  # not known before the first step
        self._usually_bad: set[str] | None = None  # inputs that are non-finite in clean steps, like padding
        self._explained: set[Birth | None] = set()
        self.obstacle: str | None = None  # an adapter's reason why no step can be replayed
        patches.on_undo(self._live.disarm)

    def note_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watched: bool = True,
    ) -> Call | None:
        try:
            self._device = self._device or self._setup.device
            call = Call(
                function, (args, kwargs), self._device, watched, clone=self._writes_to_inputs is not False
            )
            if self._live.steps_left:
                self._live.note_inputs((args, kwargs))
        except Exception:  # a batch of a type that cannot be copied
            return None
        return call

    def keep(self, call: Call, loss: Tensor) -> None:
        call.loss = loss
        self._calls.append(call)

    def note_forward(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if call := self.note_call(function, args, kwargs, watched=False):
            self._forwards.append(call)

    def note_loss(self, loss: Tensor) -> None:
        if self._live.steps_left:
            self._live.note_loss(loss)

    def forget_finished_calls(self) -> None:
        self._calls.clear()
        while len(self._forwards) > 1:  # the latest may be the next step's, if zero_grad follows forward
            self._forwards.popleft()

    def stop_tracing(self) -> None:
        self._live.stop()

    def end_step(self, clean: bool) -> None:
        calls = self._calls or self._forwards
        if calls:
            self._writes_to_inputs = self._writes_to_inputs or any(map(Call.was_written_to, calls))
            if clean and self._usually_bad is None:
                self._usually_bad = set(blame.bad_inputs(calls[0]))
        self._calls.clear()
        self._forwards.clear()
        if self._live.steps_left:
            self._budget.spend(self._live.end_step(clean))

    def explain(self, finding: Finding, step: int, *, final: bool = False) -> Cause | None:
        """Every rank must call it, and all get the same cause. Only the ranks at fault do any work."""
        symptom = (
            finding.loss,
            frozenset(finding.parameters),
            kinds(*finding.parameters.values()),
            finding.error,
        )
        return self._together(finding.ranks, lambda: self._investigate(finding.reasons, symptom, step))

    def explain_damage(self, damage: Damage, step: int | None = None) -> Cause | None:
        """With ``step``, the audit follows that step's update at once, and every rank must call this."""
        if wounds := [wound for wound in damage.wounds if wound.trainable]:
            return blame.the_optimizer(self._setup, wounds[0].name)
        name = damage.wounds[0].name
        cause = None
        if step is not None and damage.reasons == {"buffers"}:
            cause = self._together(
                damage.by_rank, lambda: (self._investigate({"buffers"}, name, step)[0], False)
            )
        if cause and cause.phase:
            return cause
        return Cause(
            module=name.rpartition(".")[0] or None, _what=f"{name} went non-finite since the last audit"
        )

    def _together(self, at_fault: Collection[int], investigate: Callable[[], Attempt]) -> Cause | None:
        ranks = self._setup.ranks
        attempt: Attempt = None, False
        if ranks.rank in at_fault:
            try:
                attempt = investigate()
            except Exception as error:  # out of memory included
                attempt = (
                    Cause(hint=f"diagnosis failed with {type(error).__name__}: {str(error)[:200]}"),
                    False,
                )
        attempts = ranks.gather(attempt)
        causes = [(rank, cause) for rank, (cause, _) in attempts.items() if cause]
        rank, cause = max(causes, key=lambda each: _worth(each[1]), default=(0, None))
        if any(wanted for _, wanted in attempts.values()):
            self._live.arm()
        if cause and ranks.size > 1 and _worth(cause) > (False, False):
            return replace(cause, _what=f"{cause._what}, on rank {rank}")
        return cause

    def _investigate(self, reasons: Collection[str], symptom: object, step: int) -> Attempt:
        calls = list(self._calls or self._forwards)
        # With accumulation, a micro-batch whose loss is non-finite is the guilty one.
        guilty = [call for call in calls if call.loss is not None and is_bad(call.loss)]
        calls = guilty[:1] if guilty and {"loss", "exception"} & set(reasons) else calls
        if (birth := self._live.culprit()) and self._live.tracer:
            cause = hints.describe(birth, self._live.tracer.discarded_by_where)
            return _noted(blame.with_indices(cause, calls), "found by tracing the step live"), False
        unusual = {path for call in calls for path in blame.bad_inputs(call)} - (self._usually_bad or set())
        if not self._budget.allows((symptom, frozenset(reasons), frozenset(unusual)), step):
            return None, False
        obstacle = self._obstacle(calls)
        if obstacle is None:
            try:
                return self._replay(calls, reasons)
            except Unsafe as stopped:
                obstacle = str(stopped)
        note = f"not replayed, as {obstacle}"
        if len(unusual) == 1:
            path = unusual.pop()
            tensor = next(found[path] for call in calls if path in (found := blame.bad_inputs(call)))
            cause = hints.describe(Birth("input", input=path, kinds=kinds(count(tensor))))
            return _noted(blame.with_indices(cause, calls), f"judged from the batch alone; {note}"), False
        return self._wait_for_it(note)

    def _wait_for_it(self, note: str) -> Attempt:
        possible = self._live.is_possible()
        plan = "the next steps are traced live" if possible else "compiled code cannot be traced live"
        return Cause(hint=f"{note}; {plan}"), possible

    def _obstacle(self, calls: list[Call]) -> str | None:
        if self._setup.is_sharded:
            return "the model is sharded"
        if self._setup.ranks.size > 1 and any(
            isinstance(m, nn.SyncBatchNorm) for _, m in self._setup.modules
        ):
            return "the model has SyncBatchNorm"
        if not all(call.is_intact() for call in calls):
            return "the step wrote to its batch"
        if any(isinstance(argument, Iterator) for call in calls for argument in call.arguments[0]):
            return "the step fetches its own batches"
        unseen = None if calls else "no watched function or forward of the model was seen"
        return self.obstacle or next(filter(None, (call.obstacle for call in calls)), unseen)

    def _replay(self, calls: list[Call], reasons: Collection[str]) -> Attempt:
        faithful = True
        for call in calls:
            replay = Replay(self._setup, self._buffers, call, reasons)
            try:
                outcome = replay.run()
                if outcome.births is not None:
                    return self._conclude(replay, outcome, reasons), False
            finally:
                self._budget.spend(replay.runs)
            faithful &= not outcome.drew_elsewhere
        if not calls[0].watched:
            return self._wait_for_it("replaying the model's forward showed no fault")
        if not faithful:
            return self._wait_for_it("the step draws from a generator of its own, so the replay differed")
        where = f"rank {self._setup.ranks.rank}, host {socket.gethostname()}, device {calls[0].device}"
        hint = (
            f"the fault did not come back on replay ({where}): it may be the hardware, "
            "or lie outside the watched function"
        )
        if self._setup.is_compiled():
            hint += ", or in compiled code, which draws and rounds differently from the eager replay"
        return Cause(hint=hint, _what="unknown: it did not come back"), False

    def _conclude(self, replay: Replay, outcome: Outcome, reasons: Collection[str]) -> Cause:
        births = outcome.births or frozenset()
        birth = blame.choose(replay, births)
        if birth:
            cause = blame.with_indices(hints.describe(birth, outcome.discarded_by_where), [replay.call])
        else:
            cause = blame.without_a_birth(births, reasons)
        is_new = birth not in self._explained
        self._explained.add(birth)
        # An input that is always padded with NaN has non-finite rows that are innocent.
        known = len(cause.samples) == 1 or (cause.samples and cause.input not in (self._usually_bad or ()))
        if known or not (is_new or self._budget.is_ample()):
            return cause
        return blame.with_samples(cause, replay, birth)


def _worth(cause: Cause) -> tuple[bool, bool]:
    return cause.phase is not None, bool(cause.samples)


def _noted(cause: Cause, note: str) -> Cause:
    return replace(cause, hint=f"{cause.hint} ({note})" if cause.hint else note)
