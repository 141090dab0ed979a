"""Finds the dataset indices of a call's guilty rows.

No order is taken on trust, other than that of torch's own collate function. Rows are found by their values:
first among the batches that were loaded, and then among the samples that a batch was collated from. Where any
doubt is left, no index is given.
"""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_convert

from nanguard._diagnosis import collation, hints
from nanguard._diagnosis._internals.loaders import LoaderInfo, collates_in_order
from nanguard._diagnosis.batch import inputs, named_tensors, row_count, sample_lists
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.collation import Places, is_one_to_one, united
from nanguard._diagnosis.loaded_batches import Fingerprint, LoadedBatch, Loaders
from nanguard._diagnosis.tensors import are_equal, has_plain_rows, is_distinctive, rows_in
from nanguard._incident import Cause, proved

Found = tuple[LoaderInfo, LoadedBatch, set[int]]  # a loader, its batch, and the keys of the guilty rows
_FILE_LISTS = ("samples", "imgs", "files", "paths", "filenames", "file_names", "image_paths", "images")
_CONTROLS = 8  # innocent rows that must be found too, so that a match is no accident


def with_indices(cause: Cause, call: Call | None, loaders: Loaders, may_fetch: bool = True) -> Cause:
    """Return the cause with the dataset indices of its rows, if they can be known.

    ``may_fetch`` allows a worker process to be started, to read the batch's samples again. Finite
    records that are proved guilty are also noted on their batch, as only this rank knows whose they are.
    """
    if call is None or not loaders.recent or not call.is_intact():
        return cause
    try:
        return _Search(cause, call, loaders, may_fetch).run()
    except Exception:  # it costs the indices, and not the cause
        return cause


def holds(loaded: LoadedBatch, tensor: Tensor, path: str | None = None) -> bool:
    """Return whether a loaded batch has this whole tensor, perhaps moved or cast, at ``path`` or anywhere."""
    for each in loaded.fingerprints if has_plain_rows(tensor) else ():
        if (
            path in (None, each.path)
            and each.shape[0] == len(tensor)
            and each.shape.numel() == tensor.numel()
        ):
            ours = tensor.detach().reshape(len(tensor), -1)[:, :: each.stride].cpu()
            theirs = each.values.reshape(len(tensor), -1).to("cpu", tensor.dtype)
            if are_equal(theirs, ours).all():
                return True
    return False


class _Search:
    """One search for the guilty rows, and a few others as controls, in the recent batches of all loaders."""

    def __init__(self, cause: Cause, call: Call, loaders: Loaders, may_fetch: bool) -> None:
        self._cause, self._may_fetch, self._recent = cause, may_fetch, dict(loaders.recent)
        self._loaders = loaders
        self._places: dict[LoadedBatch, dict[str, Places]] = {}
        self._size = size = row_count(call.arguments)
        self._is_taped, self._lists = bool(call.forwards), sample_lists(call.arguments)
        in_lists = {id(leaf) for _, leaf in named_tensors(self._lists, None)}
        self._inputs = {path: each for path, each in inputs(call.arguments) if has_plain_rows(each)}
        self._tensors = {
            path: each.detach()
            for path, each in self._inputs.items()
            if len(each) == size and id(each) not in in_lists
        }
        lacks_labels = hints.kind_of(cause) == "no labels"  # which is true of each row
        self._input = None if lacks_labels else cause.input
        self._rows = list(cause.samples or (range(size) if lacks_labels else ()))
        self._rows_to_match = sorted({*self._rows, *range(0, size, max(size // _CONTROLS, 1))})

    def run(self) -> Cause:
        """Return the cause with its indices, if all the batches that match agree on them."""
        # Whatever the loop has computed or drawn for each row, such as a timestep, may be what is guilty.
        telling = {path for path, each in self._tensors.items() if is_distinctive(each)}
        loaded: dict[LoaderInfo, list[LoadedBatch]] = {}
        for loader, batch, _ in self._loaders.batches_of_step(self._inputs_in):
            if batch.keys is not None:
                loaded.setdefault(loader, []).append(batch)
        is_one_sample = self._lists or (self._input and not self._rows)
        found = list(self._by_whole_tensors(loaded)) if is_one_sample else []
        found = found or list(self._by_rows(loaded))
        found = [each for each in found if each[1].is_in_step] or found  # a validation set may have a copy
        answers = set()
        for loader, _, keys in found:
            dataset, unsorted = behind_subsets(loader.dataset, keys)
            indices = tuple(sorted(set(unsorted)))
            answers.add((indices, shown_name(dataset, self._recent), _files(dataset, indices)))
        if len(answers) != 1:
            return self._cause
        indices, name, files = answers.pop()
        for _, batch, _ in found if proved(self._cause).rows and self._cause.phase != "input" else ():
            if telling <= self._places_in(batch).keys():
                batch.guilty_records = indices
        return replace(self._cause, indices=indices, _dataset=name if indices else "", ids=files)

    def _inputs_in(self, loaded: LoadedBatch) -> set[str]:
        """Return the inputs that a batch holds: row by row, or whole if they are no rows of the batch."""
        others = (path for path in self._inputs if path not in self._tensors)
        return {*self._places_in(loaded), *(path for path in others if holds(loaded, self._inputs[path]))}

    def _by_whole_tensors(self, loaded: dict[LoaderInfo, list[LoadedBatch]]) -> Iterator[Found]:
        """Yield the keys of the guilty samples, where a collate function has put their tensors in lists."""
        if self._input:
            guilty = [self._inputs[self._input]]
        else:  # the largest tensor of each
            held = (
                [leaf for each in self._lists for _, leaf in named_tensors(each[row], None)]
                for row in self._rows
            )
            guilty = [max(each, key=Tensor.numel) for each in held]
        for loader, batches in loaded.items():
            if not (guilty and loader.is_batched and _answers_in_order(loader.dataset, "__getitems__")):
                continue
            for batch in (each for each in batches if all(holds(each, tensor) for tensor in guilty)):
                samples = collation.samples_of(
                    loader, batch, self._may_fetch and not collates_in_order(loader)
                )
                keys = [{batch.keys[at] for at in collation.holding(tensor, samples)} for tensor in guilty]
                if len(samples) == len(batch.keys) and all(len(each) == 1 for each in keys):
                    yield loader, batch, {operator.index(each.pop()) for each in keys}

    def _by_rows(self, loaded: dict[LoaderInfo, list[LoadedBatch]]) -> Iterator[Found]:
        """Yield the keys of the guilty rows, for each batch that holds them."""
        if self._input not in (None, *self._tensors):
            if not self._lists:
                return
            self._input = None  # the other inputs' rows stand for the sample in the list
        candidates = []
        for loader, batches in loaded.items():
            if rows := self._rows or self._only_row(loader):
                candidates += [(loader, rows, *each) for each in self._batches_holding_the_inputs(batches)]
        if not candidates and self._rows and not self._input:
            candidates = self._batch_in_the_same_order(loaded)
        for loader, rows, batch, places in candidates:
            if not any(places.keys() < other.keys() for *_, other in candidates):  # or it has only the labels
                yield loader, batch, self._keys(loader, batch, places, rows)

    def _batch_in_the_same_order(self, loaded: dict[LoaderInfo, list[LoadedBatch]]) -> list[Any]:
        """Return the one batch whose rows are those of the call, though the loop has computed on some inputs.

        A loss pairs each row with its label. So labels that are in the loader's order show that the rows
        are, behind a frozen encoder too. An input from another batch or in another order leaves doubt.
        """
        found = [
            (loader, each, self._places_in(each)) for loader, batches in loaded.items() for each in batches
        ]
        found = [(loader, batch, places) for loader, batch, places in found if places]
        if len(found) != 1:
            return []
        loader, batch, places = found[0]
        is_in_order = all(holds(batch, self._tensors[path]) for path in places)
        is_telling = any(len(set(map(frozenset, each.values()))) > 1 for each in places.values())
        # Where the largest input is the loader's, it is the labels that have come from somewhere else.
        has_bulk = max(self._tensors, key=lambda path: self._tensors[path].numel()) in places
        if not (is_in_order and is_telling) or (has_bulk and not self._is_taped):
            return []
        self._tensors = {path: self._tensors[path] for path in places}
        return [(loader, self._rows, batch, {path: {row: {row} for row in self._rows} for path in places})]

    def _only_row(self, loader: LoaderInfo) -> list[int]:
        """Blame the only row, where every batch is one sample and the earlier ones did no harm."""
        cause, batches = self._cause, list(self._recent[loader].batches)
        is_the_data = cause.op and cause.phase != "optimizer" and hints.kind_of(cause) != "diverged"
        are_single = loader.is_batched and all(len(each.keys) == 1 for each in batches)
        return [0] if is_the_data and self._size == 1 and are_single and len(batches) > 2 else []

    def _batches_holding_the_inputs(
        self, batches: list[LoadedBatch]
    ) -> list[tuple[LoadedBatch, dict[str, Places]]]:
        """Return the batches that hold the guilty input, or every input if none is known to be guilty.

        A batch must also hold each input that any other batch holds.
        """
        found = [(loaded, self._places_in(loaded)) for loaded in batches]
        needed = {self._input} if self._input else set(self._tensors)
        needed |= {path for _, places in found for path in places}
        return [(loaded, places) for loaded, places in found if needed <= places.keys()]

    def _places_in(self, loaded: LoadedBatch) -> dict[str, Places]:
        """Match each input's rows to rows of a loaded batch. Inputs with no match are left out."""
        if loaded not in self._places:
            found = {
                path: united(self._rows_like(tensor, fingerprint) for fingerprint in loaded.fingerprints)
                for path, tensor in self._tensors.items()
            }
            self._places[loaded] = {path: places for path, places in found.items() if places}
        return self._places[loaded]

    def _rows_like(self, tensor: Tensor, fingerprint: Fingerprint) -> Places:
        """Match an input's rows to those of one loaded tensor.

        The loop may have moved, cast, flattened or reordered them.
        """
        if fingerprint.shape[1:].numel() != tensor.shape[1:].numel():
            return {}
        theirs = fingerprint.values.reshape(fingerprint.shape[0], -1).to("cpu", tensor.dtype)
        places: Places = {}
        for number in self._rows_to_match:
            row = tensor[number].reshape(-1)[:: fingerprint.stride].cpu()
            places[number] = set(rows_in(are_equal(theirs, row).all(1)))
            if not places[number]:
                return {}
        return places if is_one_to_one(places) else {}

    def _keys(
        self, loader: LoaderInfo, loaded: LoadedBatch, places: dict[str, Places], rows: list[int]
    ) -> set[int]:
        """Return the sampler's keys for the guilty rows of a loaded batch, or none if they are in doubt."""
        keys, is_batched = loaded.keys, loader.is_batched
        if not is_batched and not isinstance(keys, list):  # the whole batch is one item of the dataset
            return {operator.index(keys)}
        if not _answers_in_order(loader.dataset, "__getitems__" if is_batched else "__getitem__"):
            return set()
        keys = [operator.index(key) for key in keys]
        if len(keys) == 1:
            return set(keys)
        if self._size == 2 * len(keys) and is_batched:
            return self._keys_of_pairs(loader, loaded, keys, rows)
        if self._size > len(keys):  # rows are then no samples
            return set()
        paths = [self._input] if self._input else list(self._tensors)
        if collates_in_order(loader) if is_batched else loader.collate_fn is default_convert:
            is_whole = all(fingerprint.shape[0] == len(keys) for fingerprint in loaded.fingerprints)
            return _agreed([places[path] for path in paths], rows, keys) if is_whole else set()
        samples = collation.samples_of(loader, loaded, self._may_fetch) if is_batched else []
        if len(samples) != len(keys):
            return set()
        found = {path: collation.places(self._tensors[path], self._rows_to_match, samples) for path in paths}
        # Masks and lengths are the collate function's own, but the bulk of a row must be a sample's.
        largest = max(self._tensors[path].numel() for path in paths)
        if not any(found[path] and self._tensors[path].numel() == largest for path in paths):
            return set()
        return _agreed([each for each in found.values() if each], rows, keys)

    def _keys_of_pairs(
        self, loader: LoaderInfo, loaded: LoadedBatch, keys: list[int], rows: list[int]
    ) -> set[int]:
        """Return the keys for a batch of chosen rows followed by rejected ones.

        A row's place and its values must point to the same sample.
        """
        samples, half = collation.samples_of(loader, loaded, self._may_fetch), len(keys)
        guilty = {row % half for row in rows}
        for tensor in self._tensors.values() if len(samples) == half else ():
            if all(collation.joined_in(tensor[at::half], samples) == [at] for at in guilty):
                return {keys[at] for at in guilty}
        return set()


def shown_name(dataset: Any, loaders: Iterable[LoaderInfo]) -> str:
    """Return the dataset's name for messages, with a number if another has the same class and length."""
    roots = (behind_subsets(loader.dataset, ())[0] for loader in loaders)
    twins = list(dict.fromkeys(id(root) for root in roots if dataset_label(root) == dataset_label(dataset)))
    place = twins.index(id(dataset))
    return dataset_label(dataset) + (f" #{place + 1}" if place else "")


def keys_by_row(
    loader: LoaderInfo, keys: Any, samples: list[Any] | None, tensor: Tensor, rows: Sequence[int]
) -> list[int]:
    """Return the sampler's keys for some rows of a field that was just loaded, or none if they are in doubt.

    Without ``rows``, the tensor is the whole field of one sample.
    """
    if not (
        isinstance(keys, list) and loader.is_batched and _answers_in_order(loader.dataset, "__getitems__")
    ):
        return []
    keys = [operator.index(key) for key in keys]
    if collates_in_order(loader):
        return [keys[row] for row in rows] if len(tensor) == len(keys) else []
    fields = collation.fields_of(samples or [])
    if len(fields) != len(keys):
        return []
    if not rows:
        return [keys[at] for at in holders] if len(holders := collation.holding(tensor, fields)) == 1 else []
    places = collation.places(tensor, rows, fields)
    return list(_agreed([places], rows, keys)) if places else []


def _agreed(found: list[Places], rows: Sequence[int], keys: Sequence[int]) -> set[int]:
    """Return the rows' keys, if all tensors point to the same samples and no innocent one looks alike."""
    places = [set.intersection(*(each[row] for each in found)) for row in rows]
    every = set().union(*places)
    is_sure = len(every) == len(rows) or all(len({keys[at] for at in each}) == 1 for each in places)
    return {keys[at] for at in every} if all(places) and is_sure else set()


def _is_subset(dataset: Any) -> bool:
    """Return whether a dataset is indexed as torch's ``Subset`` is."""
    names = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(Subset, name) for name in names)


def _answers_in_order(dataset: Any, method: str) -> bool:
    """Return whether a dataset is known to give samples in the order of their keys.

    One that is asked for many at once may sort them, or leave some out.
    """
    while _is_subset(dataset):
        dataset = dataset.dataset
    function = getattr(dataset, method, None)
    is_known = getattr(function, "__module__", None) == "datasets.arrow_dataset"
    return not function or is_known or getattr(function, "__func__", None) is TensorDataset.__getitem__


def behind_subsets(dataset: Any, keys: Iterable[int]) -> tuple[Any, list[int]]:
    """Return the dataset behind any ``Subset``, and the keys as indices into it.

    A place in a random split would not help to find the record, and moves when the dataset is filtered.
    """
    while _is_subset(dataset):
        dataset, keys = dataset.dataset, [operator.index(dataset.indices[key]) for key in keys]
    return dataset, [key if key >= 0 else key + len(dataset) for key in keys]


def _files(dataset: Any, indices: Sequence[int]) -> tuple[str, ...]:
    """Return the records' file names, if the dataset lists one for each record, as ``ImageFolder`` does."""
    for name in _FILE_LISTS if indices and hasattr(dataset, "__len__") else ():
        listed = getattr(dataset, "__dict__", {}).get(name)
        if isinstance(listed, list | tuple) and len(listed) == len(dataset):
            entries = [listed[index] for index in indices]
            names = [each[0] if isinstance(each, tuple | list) and each else each for each in entries]
            paths = [str(each) for each in names if isinstance(each, str | os.PathLike)]
            if len(paths) == len(names) and all(re.search(r"\.\w{1,8}\Z", each) for each in paths):  # no text
                return tuple(paths)
    return ()


def dataset_label(dataset: Any) -> str:
    return type(dataset).__name__ + (f" of {len(dataset)}" if hasattr(dataset, "__len__") else "")
