"""Replaces bad rows and harmful records by good ones of the same batch, before the loop sees it.

A harmful record is replaced among the sampler's keys, so it is never read, and any collate function will do.
A non-finite row shows only in the collated batch, and is replaced there in every field, in a copy.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanguard._diagnosis import hints
from nanguard._diagnosis._internals.loaders import LoaderInfo, LoaderPass, collates_in_order, copy_of_keys
from nanguard._diagnosis.batch import Arguments, named_tensors, row_count, sample_holding, sample_lists
from nanguard._diagnosis.delivered import field_of
from nanguard._diagnosis.indices import behind_subsets, dataset_label, keys_by_row, with_records
from nanguard._diagnosis.loaded_batches import Loaders, RecentBatches
from nanguard._diagnosis.tensors import columns_in, has_plain_rows, rows_in
from nanguard._extensions.repair.passes import TrainingPasses
from nanguard._extensions.repair.records import Datasets, Suspects
from nanguard._extensions.repair.state import BadField, Repairs
from nanguard._incident import Cause
from nanguard._log.log import Log
from nanguard._tree import SCALARS, rebuild_batch

_TESTS = {"NaN": Tensor.isnan, "+Inf": Tensor.isposinf, "-Inf": Tensor.isneginf}
ENOUGH_ROWS = 200  # to speak of a share
MOST_ROWS = "more than half of the rows are non-finite, which looks like a bug"


def dataset_name(loader: LoaderInfo) -> str:
    """Return a name for a loader's dataset that is the same on every rank. Other datasets may share it."""
    root, _ = behind_subsets(loader.dataset, ())
    name = dataset_label(loader.dataset)
    return name if root is loader.dataset else f"{name} from {dataset_label(root)}"


def elements_of_kinds(tensor: Tensor, kinds: Collection[str]) -> Tensor:
    """Return where a tensor holds any of these kinds of non-finite value."""
    parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor[..., None]
    return torch.stack([_TESTS[kind](parts).any(-1) for kind in kinds]).any(0)


def is_too_many(bad: int, size: int) -> bool:
    """Return whether so much of a batch is bad that to replace it would hide a bug."""
    return 2 * bad > size


def bad_places(tensor: Tensor, rule: BadField) -> tuple[list[int], tuple[int, ...]] | None:
    """Return the rows and the columns in which a field breaks a rule, or ``None`` if it does nowhere.

    A sum for each row finds the suspects at a fraction of the cost of a copy, and only those are searched.
    """
    if not (has_plain_rows(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    tensor = tensor.detach()
    sums = tensor.sum(tuple(range(1, tensor.ndim))) if tensor.ndim > 1 else tensor
    if math.isfinite(abs(sums.sum().item())) or not (suspects := list(rows_in(~sums.isfinite()))):
        return None
    elements = elements_of_kinds(tensor[suspects], rule.kinds)
    if rule.columns and elements.ndim > 1:
        elements[:, [each for each in range(elements.shape[1]) if each not in rule.columns]] = False
    rows = [suspects[at] for at in rows_in(elements)]
    return (rows, columns_in(elements)) if rows else None


def _with_stand_ins(batch: Any, rows: Sequence[int]) -> Any:
    """Return a copy of a batch with these rows. A tensor keeps its memory format, and stays pinned."""
    size, by_sample = len(rows), set(map(id, sample_lists(((batch,), {}))))
    places = [row for row in range(size) if rows[row] != row]
    sources = [rows[row] for row in places]

    def is_per_row(items: Any) -> bool:
        is_list = type(items) in (list, tuple) and len(items) == size
        return id(items) in by_sample or (is_list and set(map(type, items)) <= SCALARS)

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, list | tuple):
            return type(leaf)(leaf[row] for row in rows)
        if not isinstance(leaf, Tensor | np.ndarray) or not leaf.ndim or len(leaf) != size:
            return leaf
        if isinstance(leaf, np.ndarray):
            return leaf[list(rows)]
        values = leaf.detach()
        copy = torch.empty_like(values, pin_memory=values.is_pinned()).copy_(values)
        copy[places] = values[sources]
        return copy.requires_grad_(leaf.requires_grad)

    return rebuild_batch(batch, pick, is_per_row)


def stand_ins(size: int, bad: Collection[int], keeps_order: bool) -> list[int]:
    """Return, for each place in a batch, the row that takes it. Good rows keep their places.

    The stand-ins are spread over the good rows. A collate function may have sorted the rows, as by length,
    and with ``keeps_order`` each stand-in is the nearest good row, which leaves them sorted.
    """
    rows, good = list(range(size)), [row for row in range(size) if row not in bad]
    for number, row in enumerate(sorted(bad)):
        if keeps_order:
            rows[row] = rows[row - 1] if row > good[0] else good[0]
        else:
            rows[row] = good[number * len(good) // len(bad)]
    return rows


class RowReplacer:
    """Applies the repairs of data, where this rank has seen their proof, to the batches that are trained on.

    A field's proof holds for one loader, and a record's for one dataset object. Neither outlasts a load of
    the guard's state, and neither is acted on unless the run's repairs list it too.

    Attributes:
        repairs: The run's repairs.
        seen: How many rows the repaired loaders have delivered on this rank since their first repair.
        total: How many rows have been replaced in that time, on all ranks.
        replaced: How many rows were replaced on this rank, and are not in the counters yet.
        trainer: Returns the transformers Trainer whose batches these are, if any. It knows the records' ids.
        unlogged: For each batch that had a bad record that is new, a cause that names it.
    """

    def __init__(self, log: Log, loaders: Loaders, is_training: Callable[[], bool]) -> None:
        """``is_training`` tells whether the model is in training mode."""
        self._log, self._loaders, self._passes = log, loaders, TrainingPasses(log, is_training)
        self._fields: weakref.WeakKeyDictionary[LoaderInfo, set[BadField]] = weakref.WeakKeyDictionary()
        self._logged: weakref.WeakKeyDictionary[LoaderInfo, set[int]] = weakref.WeakKeyDictionary()
        # The keys that workers are still reading, each with how many of them are stand-ins.
        self._in_flight: weakref.WeakKeyDictionary[LoaderPass, list[tuple[list[Any], int]]]
        self._in_flight = weakref.WeakKeyDictionary()
        self._datasets = Datasets()
        self._loaded = self.repairs = Repairs()
        self.seen = self.total = self.replaced = self._bad = 0
        self.trainer: Callable[[], Any] = lambda: None
        self.unlogged: deque[Cause] = deque()

    def start_from(self, repairs: Repairs) -> None:
        """Take over stored repairs, each of which has to be proved again."""
        self._loaded = self.repairs = repairs
        self.forget_proofs()

    def forget_proofs(self) -> None:
        self._fields.clear()
        self._datasets.clear()

    def prove_field(self, loader: LoaderInfo, rule: BadField) -> None:
        """Note that a loader has shown a fault."""
        self._fields.setdefault(loader, set()).add(rule)

    def suspects_in(self, loader: LoaderInfo) -> Suspects:
        """Return what is known of the records of a loader's dataset, beginning with a checkpoint's."""
        dataset, _ = behind_subsets(loader.dataset, ())
        if (suspects := self._datasets.get(dataset)) is None:
            suspects = self._datasets.add(
                dataset, Suspects(self._loaded.records.get(dataset_name(loader), ()))
            )
        return suspects

    def _suspects_if_any(self, loader: LoaderInfo, keys: Any) -> Suspects | None:
        """Do as ``suspects_in``, but return ``None`` if there is no record to look out for."""
        is_known = self._datasets.get(behind_subsets(loader.dataset, ())[0]) is not None
        if isinstance(keys, list) and (is_known or dataset_name(loader) in self._loaded.records):
            return self.suspects_in(loader)
        return None

    def replace_keys(self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any) -> Any:
        """Return the keys of a batch that is about to be read, without those of harmful records."""
        with self._log.surviving("replace a harmful record"):
            if not (self._passes.is_trained_on(loader, loader_pass) and (listed := self.repairs.records)):
                return keys
            if suspects := self._suspects_if_any(loader, given := copy_of_keys(keys)):
                harmful, named = suspects.harmful, listed.get(dataset_name(loader), ())
                indices = _indices(loader, given)
                bad = {row for row, index in enumerate(indices) if index in harmful and index in named}
                if bad and not is_too_many(len(bad), len(given)):
                    chosen = [given[row] for row in stand_ins(len(given), bad, keeps_order=True)]
                    self._in_flight.setdefault(loader_pass, []).append((list(chosen), len(bad)))
                    return chosen
        return keys

    def replace_batch(
        self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None
    ) -> Any:
        """Return the batch without its non-finite rows. ``keys`` is changed in place to go with it."""
        with self._log.surviving("replace the bad rows of a batch"):
            by_keys, repairs = self._count_replaced_keys(loader_pass, keys), self.repairs
            if not (self._passes.is_trained_on(loader, loader_pass) and (repairs or self._datasets)):
                return batch
            rules = [rule for rule in self._fields.get(loader, ()) if rule in repairs.fields]
            suspects = self._suspects_if_any(loader, keys)
            if rules or (suspects and suspects.harmful):
                self.seen += len(keys) if isinstance(keys, list) else row_count(((batch,), {}))
            if rules:
                batch = self._without_bad_rows(rules, loader, loader_pass, keys, batch, samples, by_keys)
            if suspects:
                suspects.note_batch(keys, _indices(loader, keys), self._log.counters)
        return batch

    def _count_replaced_keys(self, loader_pass: LoaderPass, keys: Any) -> int:
        """Count a batch's stand-ins as it is delivered. Workers read batches that the loop never asks for."""
        in_flight = self._in_flight.get(loader_pass, [])
        for at, (chosen, count) in enumerate(in_flight):
            if chosen == keys:
                del in_flight[at]
                self.replaced += count
                return count
        return 0

    def _without_bad_rows(
        self,
        rules: Sequence[BadField],
        loader: LoaderInfo,
        loader_pass: LoaderPass,
        keys: Any,
        batch: Any,
        samples: list[Any] | None,
        by_keys: int,
    ) -> Any:
        """Return a copy in which good rows replace those that break a rule, and log their records.

        ``by_keys`` says how many of its rows are stand-ins for harmful records already.
        """
        arguments: Arguments = (batch,), {}
        found = [
            (path, tensor, *places)
            for path, tensor in named_tensors(batch, "batch")
            for rule in rules
            if rule.path == field_of(path) and (places := bad_places(tensor, rule))
        ]
        if not found:
            return batch
        size, bad, causes = row_count(arguments), set[int](), []
        for path, tensor, rows, columns in found:
            in_a_list = sample_holding(arguments, tensor)
            if not in_a_list and len(tensor) != size:  # its rows are not the batch's samples
                return batch
            guilty = in_a_list or tuple(rows)
            bad.update(guilty)
            cause = hints.known(f"a NaN or an Inf in {path}", phase="input", input=path, samples=guilty)
            causes.append(
                (hints.with_proof(cause, columns=() if in_a_list else columns), tensor, bool(in_a_list))
            )
        self._bad += len(bad)
        if self.seen >= ENOUGH_ROWS and is_too_many(self._bad, self.seen):
            self._log.warn("most rows", f"{MOST_ROWS}, so they are no longer replaced")
            return batch
        if is_too_many(len(bad) + by_keys, size):  # the policy deals with it
            return batch
        chosen = stand_ins(size, bad, keeps_order=not collates_in_order(loader))
        repaired = _with_stand_ins(batch, chosen)
        self.replaced += len(bad)
        for cause, tensor, is_one_sample in causes:
            with suppress(Exception):  # it costs the indices, and not the repair
                row_keys = keys_by_row(loader, keys, samples, tensor, () if is_one_sample else cause.samples)
                if new := set(row_keys) - self._logged.setdefault(loader, set()):
                    self._logged[loader] |= new
                    (recent := RecentBatches()).record(loader_pass, keys, batch, samples)
                    loaded, trainer = recent.batches[0], self.trainer()
                    self.unlogged.append(with_records(cause, loader, loaded, new, self._loaders, trainer))
        if collates_in_order(loader) and isinstance(keys, list) and len(keys) == size:
            keys[:] = [keys[row] for row in chosen]  # or diagnosis would blame a record that is not there
        return repaired


def _indices(loader: LoaderInfo, keys: Sequence[Any]) -> list[int]:
    """Return the dataset indices for a batch's keys, or none if the keys are no indices."""
    try:
        return behind_subsets(loader.dataset, map(operator.index, keys))[1]
    except TypeError:
        return []
