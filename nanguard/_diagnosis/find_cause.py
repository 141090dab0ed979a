"""One rank's search for the cause of one fault.

``find_cause`` serves bad steps, errors, crashes, non-finite weights and validation alike. They differ only
in the ``Symptom`` that they give it. It talks to no other rank and needs no optimizer: whatever can be
written as a ``Call`` can be explained.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanguard._core.buffers import ModuleState
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._diagnosis import hardware, hints
from nanguard._diagnosis._internals.groups import search_deadline
from nanguard._diagnosis.batch import (
    IGNORED,
    LARGEST,
    NON_FINITE,
    BatchAnomaly,
    as_records,
    describe_anomaly,
    find_anomalies,
    inputs,
    is_largest,
    row_count,
)
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.errors import NeedsOtherRanks, ReplayAborted, describe_failure, is_out_of_memory
from nanguard._diagnosis.float16 import find_float32_modules, is_float16_overflow
from nanguard._diagnosis.guilty_rows import drawn_inputs, with_guilty_rows, with_unconfirmed_rows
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
from nanguard._diagnosis.tensors import has_nonfinite, is_additive_mask
from nanguard._diagnosis.trace.live import LiveTracer, LiveTracing
from nanguard._diagnosis.trace.provenance import OUTSIDE_TORCH, Site, Source, Sources, faults
from nanguard._incident import Cause, listed, plural, proved
from nanguard._torch.modules import is_replica, join, own_buffers, own_parameters
from nanguard._tree import rebuild_batch

_SHARDED = "the model is sharded"
_COMPILED = "the step runs compiled code, which draws and rounds differently from the eager replay"
_OUTLIER = 10  # times an input's size in the first clean step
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
        rerun: The trace of the call, if all ranks have just run it again.
        is_gathered: Whether a sharded model's weights are whole for now.
        deadline: When replays must end, by ``time.monotonic``, so that the other ranks do not time out.
    """

    training: Training
    buffers: ModuleState | None
    history: RunHistory
    obstacle: str | None = None
    live: LiveTracing | None = None
    rerun: LiveTracer | None = None
    is_gathered: bool = False
    deadline: float = field(default_factory=search_deadline)


@dataclass(frozen=True)
class Diagnosis:
    """What one rank has found. It is sent to the other ranks, so it holds no tensor.

    Attributes:
        cause: The cause, which may be unknown with a hint on why. ``None`` if nothing was tried.
        wants_live: Whether the next steps should be traced live.
        needs_ranks: Whether it takes the other ranks to run the calls again, for their shards or collectives.
        is_cleared: Whether the calls were replayed as they ran, and showed no fault.
    """

    cause: Cause | None = None
    wants_live: bool = False
    needs_ranks: bool = False
    is_cleared: bool = False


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
        self._saw_custom_code = False
        self._needs_ranks = False  # whether that reason is a sharded model or a collective
        self._doubts: list[str] = []  # why a replay that showed no fault may have differed from the step
        self._blames_records = True  # unless the fault lies with a value that the loop drew

    def run(self) -> Diagnosis:
        """Try the three methods in turn, until one gives a known cause."""
        if traced := self._from_live_trace():
            return self._located(traced)
        if named := self._weight_named_before():
            return Diagnosis(named)

        cause, may_replay = None, self._may_replay()
        if evident := self._evident_in_batch():
            self._history.budget.spend(may_replay)  # as the records may be fetched again, to confirm them
            return self._located(evident, may_fetch=may_replay)
        if may_replay:
            cause = self._by_replay()
        else:
            self._why_not_replayed = "the budget for replays is spent"
        if cause and hints.is_known(cause):
            return self._located(hardware.with_verdict(cause, self._training.device, repeated=True))

        symptom = self._symptom
        why = (None if cause else self._why_not_replayed) or symptom.why_replay_may_miss
        if why and symptom.may_blame_batch and (in_batch := self._from_batch(why)):
            return self._located(in_batch, may_fetch=may_replay)

        if cause or self._context.live is None:
            is_cleared = not (cause or why or self._doubts or self._training.is_compiled())
            return Diagnosis(cause or Cause(hint=why), is_cleared=is_cleared)
        return self._unexplained_step() if may_replay else Diagnosis()

    def _located(self, cause: Cause, may_fetch: bool = True) -> Diagnosis:
        """Mark the guilty call, and add the dataset indices of its guilty rows."""
        if self._guilty is None or not hints.is_known(cause):
            return Diagnosis(cause)
        self._guilty.is_guilty = True
        if (tensor := dict(inputs(self._guilty.arguments)).get(cause.input or "")) is not None:
            cause = hints.with_input_details(cause, local(tensor))
        if self._blames_records:
            cause = with_indices(cause, self._guilty, self._history.loaders, may_fetch)
            cause = self._with_other_inputs(hints.with_record_advice(cause), self._guilty, may_fetch)
        if is_replica(self._guilty.function):  # its rows are a part of the batch, and numbered anew
            cause = replace(cause, samples=())
        return Diagnosis(cause)

    def _with_other_inputs(self, cause: Cause, call: Call, may_fetch: bool) -> Cause:
        """Add the batch's further rows that are non-finite in another input, such as the labels."""
        for anomaly, owner in self._anomalies.items() if cause.samples else ():
            if owner is not call or anomaly.kind != NON_FINITE or anomaly.path == cause.input:
                continue
            halvings = self._history.harmful_inputs.get(anomaly.path)
            other = self._in_records(describe_anomaly(anomaly, call), call, halvings or ())
            if not (rows := tuple(row for row in other.samples if row not in cause.samples)):
                continue
            cause = hints.with_note(cause, f"{anomaly.path} is non-finite too, in {plural('row', rows)}")
            if halvings is None:  # it is not known to do harm
                cause = replace(cause, _is_partial=True)
                continue
            other = with_indices(replace(other, samples=rows), call, self._history.loaders, may_fetch)
            cause = replace(cause, _more=(*cause._more, other)) if other.indices or other.ids else cause
        return cause

    def _weight_named_before(self) -> Cause | None:
        """Blame the weight or buffer that a replay has found behind this symptom, if it is still bad."""
        if (source := self._history.bad_weights.get(self._symptom.identity)) is None or self._anomalies:
            return None
        for prefix, module in self._training.modules:
            for name, held in (*own_parameters(module).items(), *own_buffers(module).items()):
                if join(prefix, name) == source.stored_in and held is not None and has_nonfinite(held):
                    return hints.describe(source)
        return None

    # 1. The live trace

    def _from_live_trace(self) -> Cause | None:
        """Return the cause that the trace of the real step shows, or that of its rerun."""
        live, rerun = self._context.live, self._context.rerun
        tracer = rerun or (live.tracer if live else None)
        if tracer is None or (source := tracer.guilty_source()) is None:
            return None
        cause = _cause_of(source, self._calls, tracer.discarded_by_where)
        if call := self._anomalies.get(BatchAnomaly(NON_FINITE, source.input or "")):
            self._guilty = call
        if self._calls:
            cause = self._in_records(cause, self._calls[0])
        if source.op and 0 < len(source.rows) < tracer.row_count:
            shown = self._in_records(replace(cause, samples=source.rows), self._calls[0]).samples
            cause = with_unconfirmed_rows(cause, shown, tracer.row_count)
        if hints.is_overflow(source):
            cause = self._with_growth(cause, source)
        if rerun:
            return hardware.with_verdict(cause, self._training.device, repeated=True)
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
                self._needs_ranks |= self._why_not_replayed is None
                self._not_replayed(_SHARDED)
                continue
            replay = Replay(self._training, context.buffers, call, self._symptom, context.deadline)
            try:
                result = replay.run()
                self._history.streams |= result.streams_missed
                if result.sources is not None:
                    cause, self._guilty = self._explain_replay(replay, result), call
                    return cause
                self._saw_custom_code |= result.saw_custom_code
                if doubt := _doubt(result) or (_SHARDED if context.is_gathered else None):
                    self._doubts.append(doubt)
            except ReplayAborted as aborted:
                self._needs_ranks |= self._why_not_replayed is None and isinstance(aborted, NeedsOtherRanks)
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
        for each in faults(sources) if source and not self._symptom.error else ():
            if each.input and (each == source or BatchAnomaly(NON_FINITE, each.input) in self._anomalies):
                history.harmful_inputs[each.input] = result.halvings
        if source and source.stored_in:  # no record is at fault for meeting it
            if self._symptom.identity is not None and not (source.deliberate or self._symptom.error):
                history.bad_weights[self._symptom.identity] = source
        elif not rows_are_known:
            may_search = is_new or self._symptom.is_final or history.budget.is_ample()
            cause = with_guilty_rows(cause, replay, source, result, known, may_search)
            cause = self._without_drawn_inputs(cause, replay, source, known)
        if cause.samples and any(
            each.op and set(each.rows) - set(cause.samples) for each in sources - {source}
        ):
            cause = replace(cause, _is_partial=True)  # another op has failed, in other rows
        cause = self._in_records(cause, call, result.halvings)

        if source is None or (source.op and not source.empty_operand):
            cause = self._with_growth(cause, source, replay)
        if source and is_float16_overflow(source) and hints.kind_of(cause) == "found":
            if is_new:
                known.float32 = find_float32_modules(self._training, replay, source)
            cause = known.float32.added_to(cause) if known.float32 else cause
        if source and "scaled_dot_product" in (source.op or ""):
            if is_new:
                known.plain_attention = _with_plain_attention(replay, source)
            cause = hints.with_note(cause, known.plain_attention) if known.plain_attention else cause
        if (result.streams_missed or result.drew_elsewhere) and not cause.input:
            cause = hints.with_note(cause, _doubt(result) or "")
        return cause

    def _without_drawn_inputs(
        self, cause: Cause, replay: Replay, source: Source | None, known: KnownSource
    ) -> Cause:
        """Blame no record if the guilty rows are sound with other values of what the loop drew for them."""
        if cause.input or not proved(cause).rows or not self._history.loaders.recent:
            return cause
        if known.drawn is None:
            known.drawn = drawn_inputs(cause.samples, replay, source, self._history.loaders)
        if not known.drawn:
            return cause
        self._blames_records = False
        note = f"it goes away with another row's {listed(known.drawn)}, which no loader delivered"
        return hints.with_note(hints.with_proof(cause, rows=False), note)

    # 3. The batch check

    @cached_property
    def _anomalies(self) -> dict[BatchAnomaly, Call]:
        """The anomalies in the calls' inputs that a clean step did not have too."""
        usual = self._history.usual_anomalies or ()
        return {
            anomaly: call
            for anomaly, call in find_anomalies(self._calls).items()
            if anomaly not in usual
            and not (call.caller or self._is_passed_on(call, anomaly.path))
            and not is_additive_mask(anomaly.path, dict(inputs(call.arguments))[anomaly.path])
        }

    def _is_passed_on(self, call: Call, path: str) -> bool:
        """Return whether a module's input is no batch, but was computed from an earlier module's result."""
        is_later = call.is_downstream and not call.watched and call.function is not self._calls[0].function
        return is_later and dict(inputs(call.arguments))[path].requires_grad

    def _evident_in_batch(self) -> Cause | None:
        """Blame a non-finite input, if the batch has no anomaly that a replay could say more about.

        A step may mask such values, as it does missing labels, and have failed for another reason. So unless
        the symptom trusts the batch, a replay must once have shown that they do harm in this input.
        """
        symptom, harmful = self._symptom, self._history.harmful_inputs
        if not self._anomalies or symptom.error or symptom.bar is not None:
            return None
        (anomaly, call), *others = self._anomalies.items()
        is_proved = all(each.kind == NON_FINITE and each.path in harmful for each in self._anomalies)
        if others and not is_proved:
            return None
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
        """Say why the cause is unknown, and ask for what may find it: a live trace, or the other ranks."""
        training = self._training
        if self._why_not_replayed:
            return replace(self._ask_for_live_trace(self._why_not_replayed), needs_ranks=self._needs_ranks)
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
        was_in_loss = any(map(Call.has_nonfinite_loss, self._calls))
        if "loss" in self._symptom.reasons and training.ranks.size == 1 and self._has_only_finite_losses():
            return self._ask_for_live_trace("the watched function's loss was finite, and the step's was not")
        return Diagnosis(
            self._with_growth(hardware.not_repeated(training, was_in_loss, self._saw_custom_code))
        )

    def _has_only_finite_losses(self) -> bool:
        return all(call.loss is not None and not call.has_nonfinite_loss() for call in self._calls)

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
            # An input that the weights dwarf does not speak for them.
            if size > max(_OUTLIER * max(history.usual_sizes.get(path, 0), 1), growth.most / DIVERGED)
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
        has_grown = growth.is_by_training and growth.seen >= WORTH_MENTIONING
        if is_overflow and persists and has_grown and not (cause.samples or outliers):
            note = f"{growth.description}, so the run may have diverged: try a lower learning rate"
            kind = hints.kind_of(cause)
            return replace(hints.with_note(cause, note), _kind="diverged" if kind == "found" else kind)
        return cause


def _choose_source(replay: Replay, sources: Sources) -> Source | None:
    """Return the first of the sources that does the harm alone, with the others made finite."""
    suspects = faults(sources - {OUTSIDE_TORCH})
    can_be_mended = suspects and all(each.op or each.input for each in suspects)
    if OUTSIDE_TORCH in sources and can_be_mended and replay.run(make_finite=suspects).sources:
        return OUTSIDE_TORCH
    if len(suspects) < 2:
        return next(iter(suspects or sources), None)
    if unseen := [source for source in suspects if source.unseen]:  # which cannot be made finite
        return unseen[0]
    for suspect in suspects[:_MOST_SUSPECTS]:
        if suspect in (replay.run(make_finite=set(suspects) - {suspect}).sources or ()):
            return suspect
    return None


def _with_plain_attention(replay: Replay, source: Source) -> str | None:
    """Replay without torch's fused attention kernels, and say what that shows."""
    with suppress(Exception, ReplayAborted):  # the plain backend needs far more memory
        sources = replay.run(within=sdpa_kernel(SDPBackend.MATH)).sources
        if sources is None:
            return "the step is finite without this fused kernel, under  sdpa_kernel(SDPBackend.MATH)"
        if source not in sources:  # or the model chooses the kernel itself
            return "the step fails without this fused kernel too"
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


def _doubt(result: ReplayResult) -> str | None:
    """Return a reason why the replay may have differed from the real step, if there is one."""
    if result.streams_missed:
        return f"the replay drew other numbers from {listed(sorted(result.streams_missed))} than the step"
    if result.drew_elsewhere:
        return "the step draws from a generator of its own, so the replay differed"
    if result.saw_compiled_code:
        return _COMPILED
    return (
        "the step changes state of its own, so the replay may have differed" if result.changed_state else None
    )
