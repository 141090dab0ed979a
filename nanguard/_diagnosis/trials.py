"""Runs a loss function on batch after batch with no training, and finds every row that spoils one.

A replay is too slow for every batch of a dataset. So only the first call is contained as a replay is. What it
has saved is put back after each later call, and only a bad batch is traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch

from nanguard._core.kernels import count_nonfinite
from nanguard._core.replaying import replaying
from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis._internals.dispatch import intercepted
from nanguard._diagnosis.batch import Arguments, guilty_rows, inputs, row_count, sample_holding, with_rows
from nanguard._diagnosis.calls import SLOW_STREAMS, Call, fresh_copy
from nanguard._diagnosis.errors import ReplayAborted, may_be_due_to_nan
from nanguard._diagnosis.explain import explain_call, outermost
from nanguard._diagnosis.replay.containment import ContainedTracer
from nanguard._diagnosis.replay.python_state import PythonStateSaver
from nanguard._diagnosis.replay.run import Replay, Symptom, gradients_of, symptom_of_error
from nanguard._diagnosis.replay.sandbox import install_stand_ins, isolate, sandbox
from nanguard._diagnosis.tensors import has_nonfinite, has_plain_rows, rows_in
from nanguard._diagnosis.trace.provenance import Source, faults
from nanguard._incident import Cause, total, without_records
from nanguard._torch.autograd import leaves_behind
from nanguard._torch.frames import is_value_check
from nanguard._tree import loss_in, rebuild_batch

_NON_FINITE = Symptom({"loss"}, is_any_result=True)


class _RepeatedUndo(ContainedTracer):
    """A tracer that keeps its copies of the tensors that a call wrote to, to restore them again and again."""

    def undo_writes(self) -> None:
        for undo in reversed(self._undo.values()):
            undo()


class Trials:
    """Tries batches on a function, and leaves the state that the function reaches as it was."""

    def __init__(self, function: Callable[[Any], Any], stack: ExitStack) -> None:
        """Until ``stack`` closes, calls run as replays do: muted, eagerly and with no DDP collective."""
        self._function, self._training = function, Training([], [], is_alone=True)
        self._tracer, self._saver = (
            _RepeatedUndo(self._training, (), False, math.inf),
            PythonStateSaver("cpu"),
        )
        self._device, self._streams = torch.device("cpu"), set(SLOW_STREAMS)
        self._has_returned = False
        self._causes: dict[object, Cause] = {}
        install_stand_ins(stack, self._tracer, self._training)
        isolate(stack)

    def is_bad(self, batch: Any) -> bool:
        call = self._call_on(batch)
        return self._run(call, call.arguments) is not None

    def _call_on(self, batch: Any) -> Call:
        return Call(self._function, ((batch,), {}), self._device, True, clone=False, streams=self._streams)

    def causes_in(self, batch: Any) -> list[Cause]:
        """Return a cause for each guilty row of a batch, or one with no row if the rows cannot be told."""
        call = self._call_on(batch)
        if (symptom := self._run(call, call.arguments)) is None:
            return []
        replay = Replay(self._training, None, call, symptom)
        replay.state_saver = self._saver
        search = _RowSearch(replay, self._run)
        sources = search.trace(call.arguments, symptom)
        found = None
        if not any(source.stored_in for source in sources):  # which is the model's fault
            with suppress(Exception, ReplayAborted):  # the function does not take its rows in another order
                found = search.run(sources)
        if not found:
            return [self._explain(call, call.arguments, (symptom.error, *sources))]
        return [replace(self._explain(call, *each), samples=(row,)) for row, each in found.items()]

    def _explain(self, call: Call, trial: Arguments, key: object) -> Cause:
        """Diagnose each kind of fault once. An error that no non-finite value led to comes through."""
        if isinstance(key, Source) and key.input:
            return hints.describe(key)
        if key not in self._causes:
            call.random.restore()
            self._causes[key] = without_records(explain_call(self._function, trial) or Cause())
        return self._causes[key]

    def _run(self, call: Call, arguments: Arguments) -> Symptom | None:
        """Run forward and backward from the call's random state, and return what went wrong, if anything."""
        (batch,), _ = rebuild_batch(arguments, fresh_copy)
        if arguments is not call.arguments:
            call.random.restore()
        try:
            if self._has_returned:
                with replaying():
                    return _NON_FINITE if self._is_nonfinite(batch) else None
            return _NON_FINITE if self._learn_from(batch) else None
        except Exception as error:
            if not (is_value_check(error) or may_be_due_to_nan(error)):
                raise
            return symptom_of_error(error)
        finally:
            self._saver.restore()
            self._tracer.undo_writes()

    def _is_nonfinite(self, batch: Any) -> bool:
        if (loss := loss_in(result := self._function(batch))) is None:
            raise TypeError(f"the function for check_data must return a loss, not {type(result).__name__}")
        if has_nonfinite(loss):
            return True
        gradients = gradients_of([loss], leaves_behind(loss) or [loss]) if loss.requires_grad else []
        return any(total(counts) for counts, _ in count_nonfinite(gradients))

    def _learn_from(self, batch: Any) -> bool:
        """Make a call that saves all that it reaches, and learn from it what the models are."""
        saver, tracer = self._saver, self._tracer
        tracer.is_tracking = False
        contained = sandbox(self._training, (), tracer, saver, self._function, ())
        with contained as box, intercepted(tracer.run), saver.following():
            is_nonfinite = self._is_nonfinite(batch)
        self._training = training = Training(outermost(saver.modules()), [], is_alone=True)
        saver.save_roots(module for _, module in training.modules)  # a later batch may take another branch
        for buffer in (each for model in training.models for each in model.buffers()):
            tracer.before_unseen_write(buffer)
        self._device = training.device if training.parameters else self._device
        self._has_returned, self._streams = True, box.streams_drawn
        return is_nonfinite


class _RowSearch:
    """Finds all the guilty rows of one bad batch. A trace suggests them, and plain calls prove them."""

    def __init__(self, replay: Replay, run: Callable[[Call, Arguments], Symptom | None]) -> None:
        self._replay, self._call, self._run = replay, replay.call, run
        self._size = row_count(self._call.arguments)

    def trace(self, trial: Arguments, symptom: Symptom) -> list[Source]:
        self._replay.symptom = symptom
        return faults(self._replay.run(None if trial is self._call.arguments else trial).sources or ())

    def run(self, sources: list[Source]) -> dict[int, tuple[Arguments, object]]:
        """Return each guilty row with a batch that it alone spoils, and what tells its fault from others.

        Suspects are taken out until the rest is clean, as a fault in forward hides one in backward. If it
        never is, the fault goes with a place in the batch or with a random draw, and no row is guilty.
        """
        suspects: dict[int, Source | None] = {}
        rest, trial = list(range(self._size)), self._call.arguments
        while found := self._suspects(rest, trial, sources):
            suspects |= found
            rest = [row for row in rest if row not in found]
            if not rest or not (symptom := self._run(self._call, trial := self._batch_of(rest))):
                break
            sources = self.trace(trial, symptom)
        else:
            return {}
        if len(suspects) == 1 and all(suspects.values()):  # the batch itself was the trial with it
            return {row: (self._call.arguments, source) for row, source in suspects.items()}
        guilty: dict[int, tuple[Arguments, object]] = {}
        for row, source in suspects.items():
            if symptom := self._run(self._call, trial := self._batch_of([row], rest)):
                guilty[row] = trial, source or next(iter(self.trace(trial, symptom)), symptom.error)
        return guilty

    def _suspects(self, rows: list[int], trial: Arguments, sources: list[Source]) -> dict[int, Source | None]:
        """Return the rows that a trace shows, each with its first source, or else search for them."""
        shown: dict[int, Source | None] = {
            row: source for source in reversed(sources) for row in _rows_of(source, trial) if row in rows
        }
        if 0 < 2 * len(shown) <= len(rows):  # more may well be padded with NaN, and innocent
            return shown
        places = self._places(rows)
        found = [places[at] for at in guilty_rows(self._size, lambda picks: self._is_bad(places, picks))]
        found = found or [row for row in rows if self._is_bad(places, [row] * self._size)]
        return dict.fromkeys(found) if shown or len(found) < len(rows) or self._size == 1 else {}

    def _places(self, rows: Collection[int], others: Sequence[int] = ()) -> list[int]:
        """Lay out a batch in which some rows keep their places, and the others or they fill the rest."""
        kept, filler = set(rows), cycle(others or rows)
        return [row if row in kept else next(filler) for row in range(self._size)]

    def _batch_of(self, rows: Collection[int], others: Sequence[int] = ()) -> Arguments:
        return with_rows(self._call.arguments, self._places(rows, others))

    def _is_bad(self, places: list[int], picks: Sequence[int]) -> bool:
        return bool(self._run(self._call, with_rows(self._call.arguments, [places[at] for at in picks])))


def _rows_of(source: Source, trial: Arguments) -> tuple[int, ...]:
    """Return the rows in which a source seems to have appeared."""
    if (tensor := dict(inputs(trial)).get(source.input or "")) is None or not has_plain_rows(tensor):
        return source.rows
    return sample_holding(trial, tensor) or rows_in(~tensor.isfinite())
