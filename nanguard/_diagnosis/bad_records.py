"""Proves, before a validation step runs, which records of its batch would make its results non-finite.

The proof is two replays with no trace: the step on the batch as it is, and on the batch without them. It is
remembered for that place in the loader, so it does not draw on the budget for replays and holds in every
epoch.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanguard._core.extension import Arguments, BadRecords, Extension, Forward, ValidationStep
from nanguard._core.kernels import read
from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import intercepted
from nanguard._diagnosis._internals.groups import search_deadline
from nanguard._diagnosis.batch import inputs, row_count, sample_holding, with_rows
from nanguard._diagnosis.calls import fresh_copy
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.replay.containment import ContainedTracer
from nanguard._diagnosis.replay.python_state import PythonStateSaver
from nanguard._diagnosis.replay.sandbox import sandbox
from nanguard._diagnosis.tensors import has_nonfinite, has_plain_rows, is_additive_mask, is_ordinary, rows_in
from nanguard._tree import rebuild_batch, tensors_in

_IGNORE_INDEX = -100
_MOST_VAIN = 4  # attempts at a proof in one validation
_MOST_PROOFS = 4096  # a loader that shuffles has new ones in every epoch


class _Outcome(NamedTuple):
    """What a replay has shown.

    Attributes:
        results: The step's results, as far as it got.
        has_collective: Whether it talks to other ranks, which may expect a batch of the full size.
        is_idle: Whether it ran to its end with no op on a tensor that it had not made itself.
    """

    results: dict[str, Tensor]
    has_collective: bool = False
    is_idle: bool = False

    def bad(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.results.items() if has_nonfinite(value)}


def _replay(step: ValidationStep, arguments: Arguments) -> _Outcome:
    """Run a step in the sandbox. An error gives no results."""
    with suppress(Exception, ReplayAborted):
        training, function = Training(step.models, [], is_alone=True), step.replay or step.function
        if training.is_sharded and not (training.engine and training.engine.runs_alone):
            return _Outcome({})
        tracer = ContainedTracer(training, (), True, search_deadline())
        tracer.is_tracking, saver, is_idle = False, PythonStateSaver(training.device.type), True
        args, kwargs = rebuild_batch(arguments, fresh_copy)
        made: dict[int, Tensor] = {}  # while it is idle

        def run(op: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
            nonlocal is_idle
            result = tracer.run(op, operands, options)
            if is_idle:
                is_literal = op is torch.ops.aten.lift_fresh.default
                is_idle = is_literal or all(id(each) in made for each in tensors_in(operands))
                made.update({id(each): each for each in tensors_in(result)})
            return result

        with sandbox(training, (), tracer, saver, function, (*args, *kwargs.values())), torch.no_grad():
            try:
                with intercepted(run), saver.following():
                    returned = function(*args, **kwargs)
            except ReplayAborted:  # as at a write to a file. What it has logged until then still counts
                returned, is_idle = None, False
            results = {name: value.clone() for name, value in step.results_in(returned).items()}
        return _Outcome(results, tracer.collectives.were_called, is_idle)
    return _Outcome({})


def _suspects(arguments: Arguments) -> dict[str, Tensor]:
    """Return the inputs that are non-finite or have no label but -100. A clean batch costs one read."""
    found = {}
    for path, tensor in inputs(arguments):
        if is_ordinary(tensor):
            found[path] = tensor, tensor.detach().sum(dtype=torch.float32)
        elif tensor.dtype in (torch.int32, torch.int64) and has_plain_rows(tensor):
            predicted = (
                tensor[:, 1:] if tensor.ndim == 2 and tensor.shape[1] > 1 else tensor
            )  # a causal shift
            found[path] = tensor, torch.where(predicted.amax() == _IGNORE_INDEX, math.nan, 0.0)
    signs = read([sign for _, sign in found.values()])
    return {
        path: tensor
        for (path, (tensor, _)), sign in zip(found.items(), signs, strict=True)
        if not math.isfinite(sign)
        and (not tensor.is_floating_point() or (has_nonfinite(tensor) and not is_additive_mask(path, tensor)))
    }


def _rows_of(tensor: Tensor, arguments: Arguments, size: int) -> tuple[int, ...]:
    """Return the rows in which a suspect input is bad, or all if they cannot be told."""
    has_rows = tensor.is_floating_point() and tensor.shape[:1] == (size,)
    return sample_holding(arguments, tensor) or (rows_in(~tensor.isfinite()) if has_rows else (*range(size),))


def _filled(leaf: Any) -> Any:
    """Return a part of a batch with ordinary values in place of non-finite ones and of ignored labels."""
    if isinstance(leaf, np.ndarray):
        return np.nan_to_num(leaf, nan=1, posinf=1, neginf=1)
    if isinstance(leaf, Tensor) and leaf.dtype in (torch.int32, torch.int64):
        return leaf.masked_fill(leaf == _IGNORE_INDEX, 0)
    return leaf.nan_to_num(1, 1, 1) if isinstance(leaf, Tensor) and is_ordinary(leaf) else leaf


def _without(arguments: Arguments, size: int, rows: Sequence[int], keeps_size: bool) -> Arguments:
    """Return a batch without some rows. To keep its size, others are repeated, or with none it is filled."""
    if not (kept := [row for row in range(size) if row not in rows]):
        filled: Arguments = rebuild_batch(arguments, _filled)
        return filled
    places = [kept[row % len(kept)] if row in rows else row for row in range(size)]
    return with_rows(arguments, places if keeps_size else kept, size)


class _Proof(NamedTuple):
    """That without these ``rows``, the step numbered ``step`` no longer gives the results ``bad``."""

    step: int
    rows: tuple[int, ...]
    bad: dict[str, Tensor]
    has_collective: bool


class RecordProofs(Extension):
    """Finds the records that would spoil a validation step, and the steps that run nothing."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self.begin_run()

    def begin_run(self) -> None:
        self._proofs: dict[Hashable, _Proof | None] = {}
        self._meant: set[Hashable] = set()  # the inputs whose NaN the steps mask, such as padding
        self._has_missed, self._vain = False, 0

    def begin_validation(self) -> None:
        self._vain = 0

    def after_evaluation(self, forward: Forward, is_finite: bool) -> None:
        self._has_missed |= not is_finite  # so a NaN that is masked in one batch may do harm in another

    def is_idle(self, step: ValidationStep) -> bool:
        return _replay(step, step.arguments).is_idle

    def find_bad_records(
        self, steps: Sequence[ValidationStep], loader: Hashable, number: int, keeps_size: bool
    ) -> BadRecords | None:
        arguments = steps[0].arguments
        if not (suspects := _suspects(arguments)):
            return None
        size = row_count(arguments)
        records = self._loaders.records_behind(size) or {size}
        if size and size in records:
            rows = {path: _rows_of(tensor, arguments, size) for path, tensor in suspects.items()}
        else:  # its rows are nodes, time steps or halves of pairs
            size = max(*records, 1)
            rows = dict.fromkeys(suspects, (*range(size),))
        key, kind = (loader, number, size, *rows.items()), (loader, *rows)
        if key not in self._proofs:
            if self._vain >= _MOST_VAIN or (kind in self._meant and not self._has_missed):
                return None
            is_harmless, proof = _prove(steps, size, list(rows.values()))
            if not (is_harmless or proof):
                self._vain += 1
                return None
            if len(self._proofs) >= _MOST_PROOFS:
                self._proofs.clear()
            self._proofs[key] = proof
            self._meant.update([kind] * is_harmless)
        if (proof := self._proofs[key]) is None:
            return None
        sound = _without(arguments, size, proof.rows, keeps_size or proof.has_collective)
        return BadRecords(steps[proof.step], proof.bad, proof.rows, size, sound)


def _prove(
    steps: Sequence[ValidationStep], size: int, suspects: list[tuple[int, ...]]
) -> tuple[bool, _Proof | None]:
    """Return whether a batch is harmless, and else the fewest rows without which most results are finite."""
    for number, step in enumerate(steps):
        outcome, best = _replay(step, step.arguments), None
        if not (bad := outcome.bad()):
            continue
        together = tuple(sorted({row for rows in suspects for row in rows}))
        for rows in sorted({*suspects, together, (*range(size),)}, key=len):
            if best and (len(best.bad) == len(bad) or len(rows) == size):
                break
            trial = _replay(step, _without(step.arguments, size, rows, outcome.has_collective))
            finite = trial.results.keys() - trial.bad().keys()
            cured = {name: value for name, value in bad.items() if name in finite}
            if len(cured) > (len(best.bad) if best else 0):
                best = _Proof(number, rows, cured, outcome.has_collective)
        return False, best
    return bool(outcome.results), None
