"""One rank's search for the cause of one fault: by live trace, by replay, or from the batch alone."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from nanguard._diagnosis import blame, growth, hints, oddities
from nanguard._diagnosis.batch import inputs
from nanguard._diagnosis.budget import Budget
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.deliveries import Loaders
from nanguard._diagnosis.lineage import Birth, faults
from nanguard._diagnosis.live import Live
from nanguard._diagnosis.oddities import IGNORED, NON_FINITE, Oddity
from nanguard._diagnosis.replay import Outcome, Replay, Symptom
from nanguard._diagnosis.unsafe import Unsafe
from nanguard._incident import Cause, listed
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup

_SHARDED = "the model is sharded"
_COMPILED = "the step runs compiled code, which draws and rounds differently from the eager replay"
_YOUNG = 1000  # steps, after which weights may have grown in good health
_OUTLIER = 10  # times an input's size in the first clean step


@dataclass(frozen=True)
class Answer:
    """What a rank tells the others."""

    cause: Cause | None = None
    wants_live: bool = False  # the next steps should be traced
    wants_weights: bool = False  # it could replay a sharded model if that were gathered


@dataclass
class Experience:
    """What a run has taught so far."""

    streams: set[str]  # the slow random streams whose state is taken
    loaders: Loaders
    steps: int = 0
    bad_in_a_row: int = 0
    budget: Budget = field(default_factory=Budget)
    first_norms: dict[int, float] = field(default_factory=dict)
    usual: set[Oddity] | None = None  # in clean steps too, like padding
    usual_sizes: dict[str, float] = field(default_factory=dict)
    explained: set[Birth | None] = field(default_factory=set)


class Inquiry:
    def __init__(
        self,
        setup: Setup,
        buffers: Buffers,
        experience: Experience,
        calls: list[Call],
        symptom: Symptom,
        obstacle: str | None,
    ) -> None:
        self._setup, self._buffers, self._experience, self._symptom = setup, buffers, experience, symptom
        self._all_calls, self._adapters_obstacle = calls, obstacle
        # The call that the answer is about, once that is known. A cause's samples are rows of its batch.
        self.guilty = calls[0] if len(calls) == 1 else None
        self._notes: list[str] = []  # why a call was not replayed
        self._doubts: list[str] = []  # why one that showed no fault may have differed from the real one

    @cached_property
    def calls(self) -> list[Call]:
        """With accumulation, a micro-batch whose loss is non-finite is the guilty one."""
        by_loss = self._all_calls if {"loss", "exception"} & set(self._symptom.reasons) else ()
        if guilty := next((call for call in by_loss if call.has_nonfinite_loss()), None):
            self.guilty = guilty
        return [guilty] if guilty else self._all_calls

    @cached_property
    def unusual(self) -> dict[Oddity, Call]:
        found, usual = oddities.found_in(self.calls), self._experience.usual or ()
        return {
            oddity: call
            for oddity, call in found.items()
            if oddity not in usual and not self._is_passed_on(call, oddity.path)
        }

    @cached_property
    def _growth(self) -> growth.Growth:
        return growth.since(self._experience.first_norms, self._setup)

    def _is_passed_on(self, call: Call, path: str) -> bool:
        """Whether a module's input is no batch, but was computed from an earlier module's result."""
        is_later = call.is_downstream and not call.watched and call.function is not self.calls[0].function
        return is_later and dict(inputs(call.arguments))[path].requires_grad

    def from_live(self, live: Live) -> Answer | None:
        birth = live.culprit()
        if birth is None or live.tracer is None:
            return None
        cause = blame.of_birth(birth, self.calls, live.tracer.discarded_by_where)
        if call := self.unusual.get(Oddity(NON_FINITE, birth.input or "")):
            self.guilty = call
        cause = blame.in_records(cause, self.calls[0], self._experience.loaders) if self.calls else cause
        cause = self._with_growth(cause) if hints.is_overflow(birth) else cause
        return Answer(hints.noted(cause, "found by tracing the step live"))

    def from_batch(self, why: str) -> Cause | None:
        """If exactly one input is odd, of the most telling kind. ``why`` says why there is no more proof."""
        suspects = [each for each in self.unusual if each.kind == NON_FINITE]
        # A mean over no labels shows in the loss, unless the guard does not get to see that.
        is_seen = any(call.loss is not None for call in self.calls)
        may_lack_labels = "loss" in self._symptom.reasons or not is_seen
        suspects = suspects or [each for each in self.unusual if may_lack_labels or each.kind != IGNORED]
        if len(suspects) != 1:
            return None
        self.guilty = call = self.unusual[suspects[0]]
        cause = blame.in_records(oddities.describe(suspects[0], call), call, self._experience.loaders)
        return hints.noted(cause, f"judged from the batch alone; {why}")

    def by_any_means(self, is_gathered: bool = False) -> Answer:
        """``is_gathered`` says that a sharded model is whole for now."""
        if cause := self.by_replay(is_gathered):
            return Answer(cause)
        if not self.calls:
            unseen = "no watched function or forward of the model was seen"
            self._notes.append(f"not replayed, as {self._adapters_obstacle or unseen}")
        if not self._notes:
            return self._did_not_come_back()
        if cause := self.from_batch(self._notes[0]):
            return Answer(cause)
        can_gather = not is_gathered and (self._setup.fsdp1 or self._setup.fsdp2)
        return self._wait_for_it(self._notes[0], bool(can_gather) and self._notes[0].endswith(_SHARDED))

    def by_replay(self, is_gathered: bool = False) -> Cause | None:
        self._notes.clear()
        for call in self.calls:
            replay = Replay(self._setup, self._buffers, call, self._symptom)
            try:
                if reason := self._obstacle(call, is_gathered):
                    raise Unsafe(reason)
                outcome = replay.run()
                self._experience.streams |= outcome.streams_missed
                if outcome.births is not None:
                    cause, self.guilty = self._conclude(replay, outcome), call
                    return cause
                self._doubts += filter(None, [_doubt(outcome), _SHARDED * is_gathered])
            except Unsafe as stopped:
                self._notes.append(f"not replayed, as {stopped}")
            except Exception as error:
                self._notes.append(failure(error))
            finally:
                self._experience.budget.spend(replay.runs)
                if replay.ran_out_of_memory:
                    self._experience.budget.rest("replay")
        return None

    @property
    def why_not_replayed(self) -> str | None:
        return next(iter(self._notes), None)

    def _obstacle(self, call: Call, is_gathered: bool) -> str | None:
        setup = self._setup
        if reason := self._adapters_obstacle or call.obstacle:
            return reason
        if setup.ranks.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for _, module in setup.modules):
            return "the model has SyncBatchNorm"
        if not call.is_intact():
            return "the step wrote to its batch"
        if any(isinstance(argument, Iterator) for argument in call.arguments[0]):
            return "the step fetches its own batches"
        if self._experience.budget.is_resting("replay"):
            return "an earlier replay ran out of memory"
        is_whole = is_gathered or not setup.is_sharded or (setup.engine and setup.engine.runs_alone)
        return None if is_whole else _SHARDED

    def _wait_for_it(self, note: str, wants_weights: bool = False) -> Answer:
        if self._symptom.bar is not None:  # a trace follows only non-finite values
            return Answer(Cause(hint=note), False, wants_weights)
        possible = not self._setup.is_compiled()
        plan = "the next steps are traced live" if possible else "compiled code cannot be traced live"
        return Answer(self._with_growth(Cause(hint=f"{note}; {plan}")), possible, wants_weights)

    def _did_not_come_back(self) -> Answer:
        if self._symptom.bar is not None:
            return self._wait_for_it("no micro-batch of this rank brings the gradient norm so high alone")
        if not self.calls[0].watched:
            return self._wait_for_it("replaying the model's forward showed no fault")
        if self._setup.is_compiled():
            self._doubts.append(_COMPILED)
        if self._doubts:
            return self._wait_for_it(f"the fault did not come back on replay, but {self._doubts[0]}")
        where = f"rank {self._setup.ranks.rank}, host {socket.gethostname()}, device {self.calls[0].device}"
        hint = (
            f"the fault did not come back on replay ({where}): it may be the hardware, "
            "or lie outside the watched function"
        )
        return Answer(self._with_growth(Cause(hint=hint, _what="unknown: it did not come back")))

    def _conclude(self, replay: Replay, outcome: Outcome) -> Cause | None:
        births, call, experience = outcome.births or frozenset(), replay.call, self._experience
        if self._symptom.error and not blame.is_needed_for_the_error(faults(births), replay):
            return None
        for oddity, owner in self.unusual.items():
            if owner is call and blame.is_down_to(oddity, replay):
                return blame.in_records(
                    oddities.describe(oddity, call), call, experience.loaders, outcome.cuts
                )
        birth = blame.choose(replay, births)
        if birth is None:
            cause = blame.without_a_birth(births, self._symptom)
        elif birth.input and self._is_passed_on(call, birth.input):
            raise Unsafe("the value was made between two modules, where no function is watched")
        elif birth.unseen and (found := self.from_batch("a kernel cannot be seen into")):
            return found
        else:
            cause = blame.of_birth(birth, [call], outcome.discarded_by_where)
        is_new = birth not in experience.explained
        experience.explained.add(birth)
        # An input that is always padded with NaN has non-finite rows that are innocent.
        is_padded = Oddity(NON_FINITE, cause.input or "") in (experience.usual or ())
        known = len(cause.samples) == 1 or (cause.samples and not is_padded)
        if not known and (is_new or self._symptom.is_final or experience.budget.is_ample()):
            cause = blame.with_samples(cause, replay, birth, outcome)
        cause = blame.in_records(cause, call, experience.loaders, outcome.cuts)
        if birth is None or (birth.op and not birth.over_nothing):
            cause = self._with_growth(cause, replay, is_overflow=birth is None or hints.is_overflow(birth))
        if (outcome.streams_missed or outcome.drew_elsewhere) and not cause.input:
            cause = hints.noted(cause, _doubt(outcome) or "")
        return cause

    def _with_growth(self, cause: Cause, replay: Replay | None = None, is_overflow: bool = True) -> Cause:
        """Blames the weights instead of the batch, if they have grown enough to be behind the fault."""
        grown, persists = self._growth, self._symptom.is_final or self._experience.bad_in_a_row > 2
        if grown.most < (growth.WORTH_A_TRIAL if is_overflow else growth.WORTH_A_WORD):
            return cause
        sizes, usual = growth.input_sizes(self.calls), self._experience.usual_sizes
        outliers = [size for path, size in sizes.items() if size > _OUTLIER * max(usual.get(path, 0), 1)]
        if is_overflow and grown.seen >= max([growth.DIVERGED, *outliers]):
            return grown.as_cause(cause)
        if replay and not outliers and not self._setup.is_sharded and not replay.ran_out_of_memory:
            with suppress(Exception, Unsafe):
                if replay.run(shrink=grown.factors).births is None:
                    if persists or self._experience.steps < _YOUNG or grown.most >= growth.DIVERGED:
                        return grown.as_cause(cause, keeps_hint=not is_overflow)
                    return hints.noted(cause, f"{grown.words}, and with smaller weights the fault goes away")
                return cause
        if is_overflow and persists and grown.seen >= growth.WORTH_A_WORD and not (cause.samples or outliers):
            return hints.noted(
                cause, f"{grown.words}, so the run may have diverged: try a lower learning rate"
            )
        return cause


def _doubt(outcome: Outcome) -> str | None:
    """Why the replay may not have been the real step over again."""
    if outcome.streams_missed:
        return f"the replay drew other numbers from {listed(sorted(outcome.streams_missed))} than the step"
    if outcome.drew_elsewhere:
        return "the step draws from a generator of its own, so the replay differed"
    if outcome.saw_compiled_code:
        return _COMPILED
    if outcome.changed_state:
        return "the step changes state of its own, so the replay may have differed"
    return "the step runs a custom function, which may not be seen into" if outcome.saw_custom_code else None


def failure(error: Exception) -> str:
    return f"diagnosis failed with {type(error).__name__}: {str(error)[:200]}"
