"""Replaces bad rows and harmful records by good ones of the same batch, before the loop sees it.

A harmful record is replaced among the sampler's keys, so it is never read, and any collate function will do.
A non-finite row shows only in the collated batch, and is replaced there in every field, in a copy.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import Arguments, named_tensors, row_count, sample_holding, with_rows
from nanguard._diagnosis.delivered import field_of
from nanguard._diagnosis.indices import behind_subsets, dataset_label, keys_by_row, shown_name
from nanguard._diagnosis.tensors import columns_in, has_plain_rows, rows_in
from nanguard._incident import Cause
from nanguard._record.recorder import Recorder
from nanguard._repair.state import BadField
from nanguard._torch.loaders import LoaderInfo, collates_in_order, copy_of_keys

_TESTS = {"NaN": Tensor.isnan, "+Inf": Tensor.isposinf, "-Inf": Tensor.isneginf}


def dataset_name(loader: LoaderInfo) -> str:
    """Return a name for a loader's dataset that is the same on every rank, and after a resume."""
    root, _ = behind_subsets(loader.dataset, ())
    name = dataset_label(loader.dataset)
    return name if root is loader.dataset else f"{name} from {dataset_label(root)}"


def elements_of_kinds(tensor: Tensor, kinds: Collection[str]) -> Tensor:
    """Return where a tensor holds any of these kinds of non-finite value."""
    parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor[..., None]
    return torch.stack([_TESTS[kind](parts).any(-1) for kind in kinds]).any(0)


def _bad_elements(tensor: Tensor, rule: BadField) -> Tensor | None:
    """Return where a field breaks a rule, or ``None`` if it is nowhere."""
    if not (has_plain_rows(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    if math.isfinite(abs(tensor.detach().sum().item())):
        return None
    elements = elements_of_kinds(tensor.detach(), rule.kinds)
    if rule.columns and elements.ndim > 1:
        elements[:, [each for each in range(elements.shape[1]) if each not in rule.columns]] = False
    return elements if elements.any() else None


def _stand_ins(size: int, bad: Collection[int], keeps_order: bool) -> list[int]:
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
    """Applies the repairs of data to the loaders that feed training.

    Attributes:
        seen: How many rows those loaders have delivered on this rank since their first repair.
        total: How many rows have been replaced in that time, on all ranks.
        replaced: How many rows were replaced on this rank, and are not in the counters yet.
        followed: All the loaders that the guard follows, among which a dataset's name must be unique.
        unlogged: For each batch that had a dataset index that is new, a cause that names it.
    """

    def __init__(self, recorder: Recorder, is_training: Callable[[], bool]) -> None:
        """``is_training`` tells whether the model is in training mode."""
        self._recorder, self._is_training = recorder, is_training
        self._training_loaders: weakref.WeakKeyDictionary[LoaderInfo, str] = weakref.WeakKeyDictionary()
        self._logged: dict[str, set[int]] = defaultdict(set)
        self.seen = self.total = self.replaced = 0
        self.followed: Iterable[LoaderInfo] = ()
        self.unlogged: deque[Cause] = deque()

    def note_training_loader(self, loader: LoaderInfo, logged: Collection[int] = ()) -> None:
        """Note a loader whose batch was in a step, and the indices that the step's incident has named."""
        self._training_loaders[loader] = name = dataset_name(loader)
        self._logged[name].update(logged)

    def _name_if_repaired(self, loader: LoaderInfo) -> str | None:
        """Return the dataset's name if the batch that is being loaded is for training.

        After a resume, or where the loop makes a loader for each epoch, the loader has not been in a step
        yet, and only a name is known. A validation set may have the same name. So a new loader counts only
        while the model is in training mode, and only if no other dataset is being trained on by that name.
        """
        repairs = self._recorder.counters.repairs
        if not (repairs.fields or repairs.records) or not torch.is_grad_enabled():
            return None
        if loader not in self._training_loaders:
            name, known = dataset_name(loader), list(self._training_loaders.items())
            is_twin = any(each == name and other.dataset is not loader.dataset for other, each in known)
            if name not in repairs.datasets() or is_twin or not self._is_training():
                return None
            self._training_loaders[loader] = name
        return self._training_loaders[loader]

    def replace_keys(self, loader: LoaderInfo, keys: Any) -> Any:
        """Return the keys of a batch that is about to be read, without those of harmful records."""
        with self._recorder.surviving("replace a harmful record"):
            if (name := self._name_if_repaired(loader)) and isinstance(given := copy_of_keys(keys), list):
                harmful = self._recorder.counters.repairs.records.get(name)
                self.seen += len(given)
                indices = behind_subsets(loader.dataset, map(operator.index, given))[1] if harmful else []
                bad = {row for row, index in enumerate(indices) if harmful and index in harmful}
                if 0 < len(bad) < len(given):
                    self.replaced += len(bad)
                    return [given[row] for row in _stand_ins(len(given), bad, keeps_order=True)]
        return keys

    def replace_batch(self, loader: LoaderInfo, keys: Any, batch: Any, samples: list[Any] | None) -> Any:
        """Return the batch without its non-finite rows. ``keys`` is changed in place to go with it."""
        with self._recorder.surviving("replace the bad rows of a batch"):
            if name := self._name_if_repaired(loader):
                return self._without_bad_rows(name, loader, keys, batch, samples)
        return batch

    def _without_bad_rows(
        self, name: str, loader: LoaderInfo, keys: Any, batch: Any, samples: list[Any] | None
    ) -> Any:
        """Return a copy in which good rows replace those that break a rule, and log their indices."""
        rules = [rule for rule in self._recorder.counters.repairs.fields if rule.dataset == name]
        arguments: Arguments = (batch,), {}
        fields = list(named_tensors(batch, "batch")) if rules else []
        if not isinstance(keys, list):
            self.seen += max((len(tensor) for _, tensor in fields if has_plain_rows(tensor)), default=0)
        found = [
            (path, tensor, elements)
            for path, tensor in fields
            for rule in rules
            if rule.path == field_of(path) and (elements := _bad_elements(tensor, rule)) is not None
        ]
        if not found:
            return batch
        size, bad, causes = row_count(arguments), set[int](), []
        for path, tensor, elements in found:
            in_a_list = sample_holding(arguments, tensor)
            if not in_a_list and len(tensor) != size:  # its rows are not the batch's samples
                return batch
            rows = in_a_list or rows_in(elements)
            bad.update(rows)
            columns = () if in_a_list else columns_in(elements)
            cause = hints.known(f"a NaN or an Inf in {path}", phase="input", input=path, samples=rows)
            causes.append((hints.with_proof(cause, columns=columns), tensor, bool(in_a_list)))
        if len(bad) == size:  # the policy deals with it
            return batch
        stand_ins = _stand_ins(size, bad, keeps_order=not collates_in_order(loader))
        (repaired,), _ = with_rows(arguments, stand_ins)
        self.replaced += len(bad)
        for cause, tensor, is_one_sample in causes:
            with suppress(Exception):  # it costs the indices, and not the repair
                row_keys = keys_by_row(loader, keys, samples, tensor, () if is_one_sample else cause.samples)
                self._log(name, loader, cause, row_keys)
        if collates_in_order(loader) and isinstance(keys, list) and len(keys) == size:
            keys[:] = [keys[row] for row in stand_ins]  # or diagnosis would blame a record that is not there
        return repaired

    def _log(self, name: str, loader: LoaderInfo, cause: Cause, keys: Sequence[int]) -> None:
        root, indices = behind_subsets(loader.dataset, keys)
        if new := tuple(sorted(set(indices) - self._logged[name])):
            self._logged[name].update(new)
            self.unlogged.append(replace(cause, indices=new, _dataset=shown_name(root, list(self.followed))))
