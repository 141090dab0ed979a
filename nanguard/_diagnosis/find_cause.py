"""One rank's search for the cause of one fault.

``find_cause`` serves bad steps, errors, crashes, non-finite weights and validation alike. They differ only
in the ``Symptom`` that they give it. It talks to no other rank and needs no optimizer: whatever can be
written as a ``Call`` can be explained.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.buffers import ModuleState
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import (
    IGNORED,
    LARGEST,
    NON_FINITE,
    BatchAnomaly,
    as_records,
    describe_anomaly,
    find_anomalies,
    guilty_rows,
    inputs,
    is_largest,
    row_count,
    with_rows,
)
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.errors import ReplayAborted, describe_failure, is_out_of_memory
from nanguard._diagnosis.float16 import find_float32_modules, is_float16_overflow
from nanguard._diagnosis.history import (
    DIVERGED,
    EARLY_STEPS,
    WORTH_A_REPLAY,
    WORTH_MENTIONING,
    KnownSource,
    RunHistory,
    input_sizes,
)
from nanguard._diagnosis.indices import with_indices
from nanguard._diagnosis.replay.run import Replay, ReplayResult, Symptom
from nanguard._diagnosis.tensors import is_additive_mask
from nanguard._diagnosis.trace.live import LiveTracing
from nanguard._diagnosis.trace.provenance import Site, Source, Sources, faults
from nanguard._incident import Cause, listed
from nanguard._torch.modules import is_replica
from nanguard._tree import rebuild_batch

_Trial = Callable[[Sequence[int]], bool]  # is given the rows to make a batch of

_SHARDED = "the model is sharded"
_COMPILED = "the step runs compiled code, which draws and rounds differently from the eager replay"
_OUTLIER = 10  # times an input's size in the first clean step
_MOST_READ_ROWS = 8  # rows that are each confirmed by a replay of their own
_MOST_SUSPECTS = 4  # sources that are each given a replay of their own


@dataclass(frozen=True)
class Context:
    """What ``find_cause`` needs to know of the run.

    Attributes:
        training: The models, and the optimizers and ranks if there are any.
        buffers: The buffers' values from before the step, which a replay starts from, if they are kept.
        history: What earlier steps have shown, and the budget for replays.
        obstacle: An integration's reason why no call can be replayed.
        live: The tracing of real steps, if this fault may show in a trace, now or in the next steps.
        is_gathered: Whether a sharded model's weights are whole for now.
    """

    training: Training
    buffers: ModuleState | None
    history: RunHistory
    obstacle: str | None = None
    live: LiveTracing | None = None
    is_gathered: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """What one rank has found. It is sent to the other ranks, so it holds no tensor.

    Attributes:
        cause: The cause, which may be unknown with a hint on why. ``None`` if nothing was tried.
        wants_live: Whether the next steps should be traced live.
        wants_weights: Whether a replay would be possible if the sharded model were gathered.
    """

    cause: Cause | None = None
    wants_live: bool = False
    wants_weights: bool = False


def find_cause(calls: Sequence[Call], symptom: Symptom, context: Context) -> Diagnosis:
    """Find what in ``calls`` led to ``symptom``: by the live trace, else by replay, else from the batch.

    There is no replay where the batch leaves no doubt. The call that turns out to be guilty is marked, for
    captures. A failure of the search raises nothing, and becomes the hint of an unknown cause.
    """
    budget = context.history.budget
    if budget.is_cooling_down("batch check"):
        return Diagnosis()
    try:
        return _Search(calls, symptom, context).run()
    except Exception as error:
        if is_out_of_memory(error):
            budget.cool_down("batch check")
        return Diagnosis(Cause(hint=describe_failure(error)))


class _Search:
    """The state that the three methods of one ``find_cause`` share."""

    def __init__(self, calls: Sequence[Call], symptom: Symptom, context: Context) -> None:
        self._symptom, self._context = symptom, context
        self._training, self._history = context.training, context.history
        # With accumulation, the first micro-batch whose loss is non-finite is the guilty one.
        by_loss = calls if {"loss", "exception"} & set(symptom.reasons) else ()
        guilty = next((call for call in by_loss if call.has_nonfinite_loss()), None)
        self._calls = [guilty] if guilty else list(calls)
        # The call that the cause is about, once that is known. A cause's samples are rows of its batch.
        self._guilty = self._calls[0] if len(self._calls) == 1 else None
        self._why_not_replayed: str | None = None  # of the first call that was not
        self._needs_gathering = False  # whether that reason is a sharded model
        self._doubts: list[str] = []  # why a replay that showed no fault may have differed from the step

    def run(self) -> Diagnosis:
        """Try the three methods in turn, until one gives a known cause."""
        if traced := self._from_live_trace():
            return self._located(traced)

        cause, may_replay = None, self._may_replay()
        if evident := self._evident_in_batch():
            self._history.budget.spend(may_replay)  # as the records may be fetched again, to confirm them
            return self._located(evident, may_fetch=may_replay)
        if may_replay:
            cause = self._by_replay()
        else:
            self._why_not_replayed = "the budget for replays is spent"
        if cause and hints.is_known(cause):
            return self._located(cause)

        symptom = self._symptom
        why = (None if cause else self._why_not_replayed) or symptom.why_replay_may_miss
        if why and symptom.may_blame_batch and (in_batch := self._from_batch(why)):
            return self._located(in_batch, may_fetch=may_replay)

        if cause or self._context.live is None:
            return Diagnosis(cause or Cause(hint=why))
        return self._unexplained_step() if may_replay else Diagnosis()

    def _located(self, cause: Cause, may_fetch: bool = True) -> Diagnosis:
        """Mark the guilty call, and add the dataset indices of its guilty rows."""
        if self._guilty is None or not hints.is_known(cause):
            return Diagnosis(cause)
        self._guilty.is_guilty = True
        if (tensor := dict(inputs(self._guilty.arguments)).get(cause.input or "")) is not None:
            cause = hints.with_input_details(cause, local(tensor))
        cause = with_indices(cause, self._guilty, self._history.loaders, may_fetch)
        if is_replica(self._guilty.function):  # its rows are a part of the batch, and numbered anew
            cause = replace(cause, samples=())
        return Diagnosis(cause)

    # 1. The live trace

    def _from_live_trace(self) -> Cause | None:
        """Return the cause that the trace of the real step shows, if this step was traced."""
        live = self._context.live
        if live is None or live.tracer is None or (source := live.guilty_source()) is None:
            return None
        cause = _cause_of(source, self._calls, live.tracer.discarded_by_where)
        if call := self._anomalies.get(BatchAnomaly(NON_FINITE, source.input or "")):
            self._guilty = call
        if self._calls:
            cause = self._in_records(cause, self._calls[0])
        if hints.is_overflow(source):
            cause = self._with_growth(cause, source)
        return hints.with_note(cause, "found by tracing the step live")

    # 2. Replay

    def _may_replay(self) -> bool:
        """Ask the budget. A symptom counts as new if the batch has other anomalies than before."""
        symptom = self._symptom
        if symptom.identity is None or self._context.is_gathered:  # the second was asked before gathering
            return True
        return self._history.budget.allows((symptom.identity, frozenset(self._anomalies))) or symptom.is_final

    def _by_replay(self) -> Cause | None:
        """Replay each call in turn, and explain the first that brings the symptom back."""
        context, budget = self._context, self._history.budget
        if not self._calls:
            self._not_replayed(context.obstacle or "no watched function or forward of the model was seen")
        for call in self._calls:
            if obstacle := self._obstacle(call):
                self._not_replayed(obstacle)
                continue
            if not self._has_whole_weights():
                self._needs_gathering |= self._why_not_replayed is None
                self._not_replayed(_SHARDED)
                continue
            replay = Replay(self._training, context.buffers, call, self._symptom)
            try:
                result = replay.run()
                self._history.streams |= result.streams_missed
                if result.sources is not None:
                    cause, self._guilty = self._explain_replay(replay, result), call
                    return cause
                if doubt := _doubt(result) or (_SHARDED if context.is_gathered else None):
                    self._doubts.append(doubt)
            except ReplayAborted as aborted:
                self._not_replayed(str(aborted))
            except Exception as error:
                self._why_not_replayed = self._why_not_replayed or describe_failure(error)
            finally:
                budget.spend(replay.runs)
                if replay.ran_out_of_memory:
                    budget.cool_down("replay")
        return None

    def _not_replayed(self, reason: str) -> None:
        self._why_not_replayed = self._why_not_replayed or f"not replayed, as {reason}"

    def _obstacle(self, call: Call) -> str | None:
        """Return the reason, known beforehand, why a replay of this call would be harmful or wrong."""
        training = self._training
        if reason := self._context.obstacle or call.obstacle:
            return reason
        if training.ranks.size > 1 and any(
            isinstance(module, nn.SyncBatchNorm) for _, module in training.modules
        ):
            return "the model has SyncBatchNorm"
        if not call.is_intact():
            return "the step wrote to its batch"
        if any(isinstance(argument, Iterator) for argument in call.arguments[0]):
            return "the step fetches its own batches"
        if self._history.budget.is_cooling_down("replay"):
            return "an earlier replay ran out of memory"
        return None

    def _has_whole_weights(self) -> bool:
        training = self._training
        return (
            self._context.is_gathered
            or not training.is_sharded
            or bool(training.engine and training.engine.runs_alone)
        )

    def _explain_replay(self, replay: Replay, result: ReplayResult) -> Cause | None:
        """Turn a replay that showed the symptom into a cause. Further replays narrow it down.

        Returns ``None`` for an error that the non-finite values had no part in.
        """
        sources, call, history = result.sources or frozenset(), replay.call, self._history
        if self._symptom.error and not _is_needed_for_the_error(faults(sources), replay):
            return None
        for anomaly, owner in self._anomalies.items():
            if owner is call and _is_due_to_largest_floats(anomaly, replay):
                return self._in_records(describe_anomaly(anomaly, call), call, result.halvings)

        if sources not in history.chosen:
            history.chosen[sources] = _choose_source(replay, sources)
        source = next((each for each in sources if each == history.chosen[sources]), None)
        if source is None:
            cause = _cause_without_source(result, self._symptom)
        elif source.input and self._is_passed_on(call, source.input):
            raise ReplayAborted("the value was made between two modules, where no function is watched")
        elif source.unseen and (in_batch := self._from_batch("a custom kernel cannot be traced")):
            return in_batch
        else:
            cause = _cause_of(source, [call], result.discarded_by_where)

        is_new = source not in history.explained
        known = history.explained.setdefault(source, KnownSource())
        # An input that is always padded with NaN has non-finite rows that are innocent.
        is_padded = BatchAnomaly(NON_FINITE, cause.input or "") in (history.usual_anomalies or ())
        rows_are_known = len(cause.samples) == 1 or (cause.samples and not is_padded)
        if source and source.input and not self._symptom.error:
            history.harmful_inputs[source.input] = result.halvings
        if not rows_are_known:
            may_search = is_new or self._symptom.is_final or history.budget.is_ample()
            cause = _with_guilty_rows(cause, replay, source, result, known, may_search)
        cause = self._in_records(cause, call, result.halvings)

        if source is None or (source.op and not source.empty_operand):
            cause = self._with_growth(cause, source, replay)
        if source and is_float16_overflow(source) and hints.kind_of(cause) == "found":
            if is_new:
                known.float32 = find_float32_modules(self._training, replay, source)
            cause = known.float32.added_to(cause) if known.float32 else cause
        if (result.streams_missed or result.drew_elsewhere) and not cause.input:
            cause = hints.with_note(cause, _doubt(result) or "")
        return cause

    # 3. The batch check

    @cached_property
    def _anomalies(self) -> dict[BatchAnomaly, Call]:
        """The anomalies in the calls' inputs that a clean step did not have too."""
        usual = self._history.usual_anomalies or ()
        return {
            anomaly: call
            for anomaly, call in find_anomalies(self._calls).items()
            if anomaly not in usual
            and not self._is_passed_on(call, anomaly.path)
            and not is_additive_mask(anomaly.path, dict(inputs(call.arguments))[anomaly.path])
        }

    def _is_passed_on(self, call: Call, path: str) -> bool:
        """Return whether a module's input is no batch, but was computed from an earlier module's result."""
        is_later = call.is_downstream and not call.watched and call.function is not self._calls[0].function
        return is_later and dict(inputs(call.arguments))[path].requires_grad

    def _evident_in_batch(self) -> Cause | None:
        """Blame the batch's only anomaly, if that is a non-finite input and a replay could add nothing.

        A step may mask such values, as it does missing labels, and have failed for another reason. So unless
        the symptom trusts the batch, a replay must once have shown that they do harm in this input.
        """
        symptom, harmful = self._symptom, self._history.harmful_inputs
        if len(self._anomalies) != 1 or symptom.error or symptom.bar is not None:
            return None
        ((anomaly, call),) = self._anomalies.items()
        is_proved = anomaly.path in harmful
        if anomaly.kind != NON_FINITE or not (is_proved or symptom.trusts_batch) or not call.is_intact():
            return None
        cause = describe_anomaly(anomaly, call)
        if not cause.samples or (call.trainer is not None and not is_proved):  # a replay has to find the rows
            return None
        self._guilty = call
        cause = self._in_records(cause, call, harmful.get(anomaly.path, ()))
        return cause if is_proved else hints.with_note(cause, "judged from the batch alone")

    def _from_batch(self, why: str) -> Cause | None:
        """Blame an input, if it alone has the gravest kind of anomaly. ``why`` says why that is unproved."""
        suspects = [each for each in self._anomalies if each.kind == NON_FINITE]
        # A mean over no labels shows in the loss, unless the guard does not get to see that.
        is_loss_seen = any(call.loss is not None for call in self._calls)
        may_lack_labels = "loss" in self._symptom.reasons or not is_loss_seen
        suspects = suspects or [each for each in self._anomalies if may_lack_labels or each.kind != IGNORED]
        if len(suspects) != 1:
            return None
        self._guilty = call = self._anomalies[suspects[0]]
        cause = self._in_records(describe_anomaly(suspects[0], call), call)
        return hints.with_note(cause, f"judged from the batch alone; {why}")

    # When no method has found anything

    def _unexplained_step(self) -> Diagnosis:
        """Say why the cause is unknown, and ask for what may find it: a live trace, or gathered weights."""
        training = self._training
        if self._why_not_replayed:
            can_gather = self._needs_gathering and bool(training.fsdp1 or training.fsdp2)
            return replace(self._ask_for_live_trace(self._why_not_replayed), wants_weights=can_gather)
        if self._symptom.bar is not None:
            return self._ask_for_live_trace(
                "no micro-batch of this rank brings the gradient norm so high alone"
            )
        if not self._calls[0].watched:
            return self._ask_for_live_trace("replaying the model's forward showed no fault")
        if training.is_compiled():
            self._doubts.append(_COMPILED)
        if self._doubts:
            return self._ask_for_live_trace(f"the fault did not come back on replay, but {self._doubts[0]}")
        where = f"rank {training.ranks.rank}, host {socket.gethostname()}, device {self._calls[0].device}"
        hint = (
            f"the fault did not come back on replay ({where}): it may be the hardware, "
            "or lie outside the watched function"
        )
        return Diagnosis(self._with_growth(Cause(hint=hint, _what="unknown: it did not come back")))

    def _ask_for_live_trace(self, why: str) -> Diagnosis:
        if self._symptom.bar is not None:  # a trace follows only non-finite values, and a spike has none
            return Diagnosis(Cause(hint=why))
        possible = not self._training.is_compiled()
        plan = "the next steps are traced live" if possible else "compiled code cannot be traced live"
        return Diagnosis(self._with_growth(Cause(hint=f"{why}; {plan}")), wants_live=possible)

    # What the methods share

    def _in_records(self, cause: Cause, call: Call, halvings: Collection[tuple[int, bool]] = ()) -> Cause:
        """Count a cause's rows as the loader's records. A Trainer's collator may make two rows of each."""
        if (trainer := call.trainer) is None or not cause.samples:
            return cause
        records = trainer.args.train_batch_size if trainer.model.training else trainer.args.eval_batch_size
        size = row_count(call.arguments)
        loaded = self._history.loaders.records_behind(size)
        if loaded == {size}:  # one row for each record, even if a cached loss cuts the batch in two
            return cause
        records = loaded.pop() if len(loaded) == 1 else records
        return replace(cause, samples=as_records(cause.samples, size, records, halvings))

    def _with_growth(self, cause: Cause, source: Source | None = None, replay: Replay | None = None) -> Cause:
        """Blame the weights instead of the batch, if they have grown enough to be behind the fault."""
        history, is_overflow = self._history, source is None or hints.is_overflow(source)
        # Healthy weights can overflow float16 too, so a wider dtype stays on offer.
        keeps_hint = not is_overflow or (source is not None and source.dtype is torch.float16)
        growth = history.growth(self._training)
        if growth.most < (WORTH_A_REPLAY if is_overflow else WORTH_MENTIONING):
            return cause
        persists = self._symptom.is_final or history.bad_in_a_row > 2
        outliers = [
            size
            for path, size in input_sizes(self._calls).items()
            if size > _OUTLIER * max(history.usual_sizes.get(path, 0), 1)
        ]
        if is_overflow and growth.seen >= max([DIVERGED, *outliers]):
            return growth.as_cause(cause, keeps_hint)
        if replay and not outliers and not self._training.is_sharded and not replay.ran_out_of_memory:
            with suppress(Exception, ReplayAborted):
                tried, scale = history.explained[source].by_growth, round(math.log2(growth.most))
                if scale not in tried:
                    tried[scale] = replay.run(shrink=growth.factors).sources is None
                if not tried[scale]:  # smaller weights do not help
                    return cause
                if persists or history.steps < EARLY_STEPS or growth.most >= DIVERGED:
                    return growth.as_cause(cause, keeps_hint)
                return hints.with_note(
                    hints.with_proof(cause, rows=False),
                    f"{growth.description}, and with smaller weights the fault goes away",
                )
        if is_overflow and persists and growth.seen >= WORTH_MENTIONING and not (cause.samples or outliers):
            note = f"{growth.description}, so the run may have diverged: try a lower learning rate"
            kind = hints.kind_of(cause)
            return replace(hints.with_note(cause, note), _kind="diverged" if kind == "found" else kind)
        return cause


def _choose_source(replay: Replay, sources: Sources) -> Source | None:
    """Return the first of the sources that does the harm alone, with the others made finite."""
    suspects = faults(sources)
    if len(suspects) < 2:
        return next(iter(suspects or sources), None)
    if unseen := [source for source in suspects if source.unseen]:  # which cannot be made finite
        return unseen[0]
    for suspect in suspects[:_MOST_SUSPECTS]:
        if suspect in (replay.run(make_finite=set(suspects) - {suspect}).sources or ()):
            return suspect
    return None


def _is_needed_for_the_error(suspects: Collection[Source], replay: Replay) -> bool:
    """Return whether the error is due to these non-finite values.

    One of torch's value checks shows which value it refused. Any other error must go away without them.
    """
    is_value_check = "exception" in replay.symptom.reasons
    return bool(suspects) and (is_value_check or replay.run(make_finite=suspects).sources is None)


def _is_due_to_largest_floats(anomaly: BatchAnomaly, replay: Replay) -> bool:
    """Return whether the fault goes away with 1 or -1 in place of an input's largest floats."""
    if anomaly.kind != LARGEST:
        return False
    guilty = dict(inputs(replay.call.arguments))[anomaly.path]

    def without_them(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf is not guilty:
            return leaf
        ordinary = torch.where(is_largest(leaf), leaf.detach().sign(), leaf.detach())
        return ordinary.requires_grad_(leaf.requires_grad)

    return replay.run(rebuild_batch(replay.call.arguments, without_them)).sources is None


def _cause_of(source: Source, calls: Sequence[Call], discarded_by_where: Collection[Site]) -> Cause:
    """Describe a source, with what the batch adds: the bad elements' places, or that it has no label."""
    found = find_anomalies(calls) if source.input or hints.may_lack_labels(source) else {}
    if (anomaly := BatchAnomaly(NON_FINITE, source.input or "")) in found:
        return describe_anomaly(anomaly, found[anomaly])
    cause = hints.describe(source, discarded_by_where)
    if ignored := [anomaly.path for anomaly in found if anomaly.kind == IGNORED]:
        what = f"every label is ignored in {ignored[0]}: {cause._what}"
        return replace(cause, hint=hints.NO_LABELS, _what=what, _kind="no labels")
    return cause


def _cause_without_source(result: ReplayResult, symptom: Symptom) -> Cause:
    """Describe a symptom that came back on replay with no one non-finite value behind it."""
    if result.sources:
        return Cause(hint="several non-finite values met, and none was enough alone")
    if "exception" in symptom.reasons:
        hint = "a finite value is out of range, such as a scale that underflowed to 0: clamp it"
        if result.refused_input:
            hint = hints.outside_domain("binary_cross_entropy", result.refused_input)
        return hints.known("a value check failed, with no NaN or Inf behind it", hint=hint)
    what = "overflows" if symptom.bar is None else f"exceeds {symptom.bar:.3g}"
    return hints.known(f"the gradient norm {what}, with no NaN or Inf", hint=hints.NORM_OVERFLOW)


def _with_guilty_rows(
    cause: Cause,
    replay: Replay,
    source: Source | None,
    result: ReplayResult,
    known: KnownSource,
    may_search: bool,
) -> Cause:
    """Add the rows that bring the same source back, and note in ``known`` how they were found.

    The tensor in which the source appeared mostly shows them. That is confirmed by replays once for each
    source, and trusted in a repeat. Where it shows nothing, or misleads, the batch is bisected.
    """
    arguments, size = replay.call.arguments, row_count(replay.call.arguments)
    shown = source.rows if source and source.op else ()
    is_readable = 0 < len(shown) < min(size, _MOST_READ_ROWS + 1)

    def is_faulty(rows: Sequence[int]) -> bool:
        again = replay.run(with_rows(arguments, rows), sought=source).sources
        return again is not None and (source is None or source in again)

    def is_cured(rows: Sequence[int]) -> bool:
        """Spare the trace for a trial that is expected to show no symptom at all."""
        untracked = replay.run(with_rows(arguments, rows), sought=source, is_tracking=False)
        return untracked.sources is None or not is_faulty(rows)

    def blaming(rows: tuple[int, ...]) -> Cause:
        return hints.with_proof(replace(cause, samples=rows), rows=bool(rows))

    if known.rows == "read" and is_readable:
        return blaming(shown)
    if known.rows in ("read", "whole batch") and source and source.op and not is_readable:
        return blaming(())
    has_indices = any(not tensor.is_floating_point() for _, tensor in inputs(arguments))
    if not may_search or (result.saw_custom_code and has_indices and replay.call.device.type != "cpu"):
        return cause  # what a custom kernel makes of other indices cannot be checked
    try:
        if is_readable and _are_guilty(shown, size, is_faulty, is_cured):
            known.rows = "read"
            return blaming(shown)
        is_everywhere = len(shown) > _MOST_READ_ROWS or len(shown) == size > 0
        if is_everywhere and all(is_faulty([row] * size) for row in (shown[0], shown[-1])):
            rows: tuple[int, ...] = ()
        else:
            rows = guilty_rows(size, is_faulty)
    except (Exception, ReplayAborted):  # the function does not take its rows in another order
        rows = ()
    known.rows = "bisection" if rows else "whole batch"
    return blaming(rows)


def _are_guilty(suspects: Sequence[int], size: int, is_faulty: _Trial, is_cured: _Trial) -> bool:
    """Return whether the fault goes away without these rows, and comes back with each of them.

    The other rows are repeated in their place. One suspect needs one replay, since the step itself was the
    trial with it.
    """
    others = [row for row in range(size) if row not in suspects]

    def trial(kept: int | None) -> list[int]:
        filler = cycle(others)
        return [next(filler) if row in suspects and row != kept else row for row in range(size)]

    return is_cured(trial(None)) and (len(suspects) == 1 or all(is_faulty(trial(row)) for row in suspects))


def _doubt(result: ReplayResult) -> str | None:
    """Return a reason why the replay may have differed from the real step, if there is one."""
    if result.streams_missed:
        return f"the replay drew other numbers from {listed(sorted(result.streams_missed))} than the step"
    if result.drew_elsewhere:
        return "the step draws from a generator of its own, so the replay differed"
    if result.saw_compiled_code:
        return _COMPILED
    if result.changed_state:
        return "the step changes state of its own, so the replay may have differed"
    return (
        "the step runs a custom function, whose kernels may not be traced" if result.saw_custom_code else None
    )
