"""Finds the records behind a call's guilty rows: their indices in the dataset, and their own names.

No order is taken on trust, other than that of torch's own collate function. Rows are found by their values:
first among the batches that were loaded, and then among the samples that a batch was collated from. Where any
doubt is left, no index is given.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_convert

from nanguard._diagnosis import collation, hints, names
from nanguard._diagnosis._internals.loaders import (
    LoaderInfo,
    collates_in_order,
    is_hugging_face,
    row_in_table,
)
from nanguard._diagnosis.batch import inputs, named_tensors, row_count, sample_lists
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.collation import Places, is_one_to_one, united
from nanguard._diagnosis.loaded_batches import Fingerprint, LoadedBatch, Loaders
from nanguard._diagnosis.tensors import are_equal, has_nonfinite, has_plain_rows, is_distinctive, rows_in
from nanguard._incident import Cause, proved

# A loader and its batch, with the keys of the guilty records and their rows in that batch, where known.
Found = tuple[LoaderInfo, LoadedBatch, set[Any], set[int]]
_CONTROLS = 8  # innocent rows that must be found too, so that a match is no accident


def with_indices(cause: Cause, call: Call | None, loaders: Loaders, may_fetch: bool = True) -> Cause:
    """Return the cause with the dataset indices and the ids of its rows, if they can be known.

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
        self._loaders, self._trainer = loaders, call.trainer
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
            if batch.keys is not None or batch.samples or names.names_of_rows(batch, _rows_in(batch)):
                loaded.setdefault(loader, []).append(batch)
        is_one_sample = self._lists or (self._input and not self._rows)
        found = list(self._by_whole_tensors(loaded)) if is_one_sample else []
        found = found or list(self._by_rows(loaded))
        found = [each for each in found if each[1].is_in_step] or found  # a validation set may have a copy
        answers = {(each, each._dataset) for each in map(self._answer, found)}
        if len(answers) != 1:
            return self._cause
        for loader, batch, keys, _ in (
            found if proved(self._cause).rows and self._cause.phase != "input" else ()
        ):
            if telling <= self._places_in(batch).keys() and _are_indices(batch, keys):
                batch.guilty_records = tuple(sorted(set(behind_subsets(loader.dataset, keys)[1])))
        return answers.pop()[0]

    def _answer(self, found: Found) -> Cause:
        """Name the records by their keys. Failing that, the rows may hold names, as a stream's do."""
        loader, batch, keys, rows = found
        cause = with_records(self._cause, loader, batch, keys, self._loaders, self._trainer)
        if cause.indices or cause.ids or not (rows and (held := names.names_of_rows(batch, _rows_in(batch)))):
            return cause
        name = shown_name(behind_subsets(loader.dataset, ())[0], self._recent)
        return replace(cause, ids=tuple(held[row] for row in sorted(rows)), _dataset=name)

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
                asked = _keys_of(batch)
                keys = [{asked[at] for at in collation.holding(tensor, samples)} for tensor in guilty]
                if len(samples) == len(asked) and all(len(each) == 1 for each in keys):
                    yield loader, batch, set().union(*keys), set()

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
                telling = [places[path] for path in ([self._input] if self._input else self._tensors)]
                same_rows = _agreed(telling, rows, range(_rows_in(batch))) if _has_like_rows(batch) else set()
                yield loader, batch, self._keys(loader, batch, places, rows), same_rows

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
        are_single = loader.is_batched and all(len(_keys_of(each)) == 1 for each in batches)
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
    ) -> set[Any]:
        """Return the sampler's keys for the guilty rows of a loaded batch, or none if they are in doubt."""
        keys, is_batched = _keys_of(loaded), loader.is_batched
        if not is_batched and not isinstance(loaded.keys, list):  # the whole batch is one item of the dataset
            return set(keys)
        if not keys or not _answers_in_order(loader.dataset, "__getitems__" if is_batched else "__getitem__"):
            return set()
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
        if any(found[path] and self._tensors[path].numel() == largest for path in paths):
            return _agreed([each for each in found.values() if each], rows, keys)
        # A collate function that computes new values, as one that normalises does, still passes a NaN on.
        is_passed_on = self._input and has_nonfinite(self._tensors[self._input]) and self._size == len(keys)
        return {keys[row] for row in rows} if is_passed_on and collation.nonfinite(samples) == rows else set()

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


def _keys_of(loaded: LoadedBatch) -> list[Any]:
    """List what the dataset was asked for. A stream is asked nothing, so its samples go by their places."""
    if loaded.keys is None:
        return list(range(len(loaded.samples or ())))
    keys = loaded.keys if isinstance(loaded.keys, list) else [loaded.keys]
    return [operator.index(key) if hasattr(key, "__index__") else key for key in keys]


def _are_indices(loaded: LoadedBatch, keys: Iterable[Any]) -> bool:
    return loaded.keys is not None and all(isinstance(key, int) for key in keys)


def _rows_in(loaded: LoadedBatch) -> int:
    return loaded.fingerprints[0].shape[0] if loaded.fingerprints else 0


def _has_like_rows(loaded: LoadedBatch) -> bool:
    return len({each.shape[0] for each in loaded.fingerprints}) == 1


def keys_at(loader: LoaderInfo, loaded: LoadedBatch, places: Sequence[int], rows: int | None) -> list[Any]:
    """Return the keys at places among a batch's ``rows``, or else its samples, if that takes no search."""
    if len(keys := _keys_of(loaded)) == 1:
        return keys
    is_in_order = rows is None or (rows == len(keys) and collates_in_order(loader))
    is_known = loader.is_batched and is_in_order and _answers_in_order(loader.dataset, "__getitems__")
    return [keys[at] for at in places] if is_known else []


def with_records(
    cause: Cause,
    loader: LoaderInfo,
    loaded: LoadedBatch,
    keys: Collection[Any],
    loaders: Loaders,
    trainer: Any = None,
) -> Cause:
    """Return the cause with the indices, ids and dataset of the records behind some of a batch's keys."""
    keys, asked = sorted(set(keys)), _keys_of(loaded)
    dataset, indices = behind_subsets(loader.dataset, keys if _are_indices(loaded, keys) else ())
    ids: names.Names = [key for key in keys if isinstance(key, str)]
    with suppress(Exception):  # it costs the names, and not the indices
        held = names.names_of_samples(collation.converted(loaded.samples or []))
        if not held and (collates_in_order(loader) or len(asked) == 1):
            held = names.names_of_rows(loaded, len(asked))
        if held:
            ids = [held[asked.index(key)] for key in keys]
        elif indices:
            ids = names.stored_names(_with_all_columns(dataset, trainer), indices)
    if not (indices or ids):
        return cause
    if loader.digest is None:
        loader.digest = ""
        with suppress(Exception):
            loader.digest = names.digest_of(dataset)
    name = shown_name(dataset, list(loaders.recent))
    if _was_filtered(dataset, trainer):
        indices = [row_in_table(dataset, index) for index in indices]
        name = name.replace(dataset_label(dataset), f"{type(dataset).__name__} of {len(dataset.data)}")
    if indices and ids:
        ids = [each for _, each in sorted(dict(zip(indices, ids, strict=True)).items())]
    records = {"indices": tuple(sorted(set(indices))), "ids": tuple(ids)}
    return replace(cause, **records, _dataset=name, _digest=loader.digest)  # type: ignore[arg-type]


def _with_all_columns(dataset: Any, trainer: Any) -> Any:
    """Return the Trainer's own dataset. Its loader's copy lacks the columns that the model does not take."""
    if trainer is None or not is_hugging_face(dataset):
        return dataset
    given = trainer.train_dataset if trainer.model.training else trainer.eval_dataset
    for each in given.values() if isinstance(given, dict) else [given]:
        if is_hugging_face(each) and len(each) == len(dataset) and names.has_rows_of(each, dataset):
            return each
    return dataset


def _was_filtered(dataset: Any, trainer: Any) -> bool:
    """Return whether TRL has prepared the dataset. It ends by filtering or shuffling the user's records."""
    is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    options = vars(trainer.args) if is_trl else {}
    is_left_alone = (options.get("dataset_kwargs") or {}).get("skip_prepare_dataset")
    return is_trl and is_hugging_face(dataset) and not (options.get("packing") or is_left_alone)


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


def _agreed(found: list[Places], rows: Sequence[int], keys: Sequence[Any]) -> set[Any]:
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
    Parts of one dataset that were joined again, as folds are, lead to it too.
    """
    while _is_subset(dataset):
        dataset, keys = dataset.dataset, [operator.index(dataset.indices[key]) for key in keys]
    keys = [key if key >= 0 else key + len(dataset) for key in keys]
    if type(dataset) is not ConcatDataset or not _is_subset(dataset.datasets[0]):
        return dataset, keys
    whole, starts = behind_subsets(dataset.datasets[0], ())[0], [0, *dataset.cumulative_sizes]
    if any(behind_subsets(part, ())[0] is not whole for part in dataset.datasets):
        return dataset, keys
    parts = ((bisect_right(starts, key) - 1, key) for key in keys)
    return whole, [behind_subsets(dataset.datasets[at], [key - starts[at]])[1][0] for at, key in parts]


def dataset_label(dataset: Any) -> str:
    with suppress(TypeError, NotImplementedError):  # a stream may have no length
        return f"{type(dataset).__name__} of {len(dataset)}"
    return type(dataset).__name__
