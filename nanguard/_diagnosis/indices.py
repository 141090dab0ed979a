"""From the guilty rows of a call to their indices in the dataset.

No order is taken on trust, other than that of torch's own collate function. Rows are found by their values:
first among the batches that were delivered, and then among the samples that a batch was collated from.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_convert

from nanguard._diagnosis import collation, hints
from nanguard._diagnosis.batch import inputs, row_count
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.collation import Places, is_one_to_one, united
from nanguard._diagnosis.deliveries import Delivery, Loaders, Sketch, has_plain_rows
from nanguard._incident import Cause
from nanguard._torch.loaders import collates_in_order

_CONTROLS = 8  # innocent rows that must be found too, so that a likeness is no accident


def with_indices(cause: Cause, call: Call | None, loaders: Loaders, may_fetch: bool = True) -> Cause:
    """``may_fetch`` allows a worker process to be started, to read the batch's samples again."""
    if call is None or not loaders.trails or not call.is_intact():
        return cause
    try:
        return _Search(cause, call, loaders, may_fetch).run()
    except Exception:  # it costs the indices, and not the cause
        return cause


class _Search:
    def __init__(self, cause: Cause, call: Call, loaders: Loaders, may_fetch: bool) -> None:
        self._cause, self._may_fetch, self._trails = cause, may_fetch, dict(loaders.trails)
        self._size = size = row_count(call.arguments)
        found = inputs(call.arguments)
        self._tensors = {
            path: each.detach() for path, each in found if has_plain_rows(each) and len(each) == size
        }
        lacks_labels = (cause.hint or "").startswith(hints.NO_LABELS)  # which is true of each row
        self._input = None if lacks_labels else cause.input
        self._rows = list(cause.samples or (range(size) if lacks_labels else ()))
        self._probes = sorted({*self._rows, *range(0, size, max(size // _CONTROLS, 1))})

    def run(self) -> Cause:
        sources, answers = [], set()
        for loader, trail in self._trails.items():
            deliveries = list(trail.deliveries)
            if rows := self._rows or self._lone_row(loader, deliveries):
                sources += [(loader, rows, *each) for each in self._sources(deliveries)]
        for loader, rows, delivery, places in sources:
            if not any(places.keys() < other.keys() for *_, other in sources):  # or it only has like labels
                dataset, indices = _behind_subsets(loader.dataset, self._keys(loader, delivery, places, rows))
                answers.add((indices, self._name(dataset)))
        if len(answers) != 1:
            return self._cause
        indices, name = answers.pop()
        return replace(self._cause, indices=indices, _dataset=name if indices else "")

    def _lone_row(self, loader: DataLoader[Any], deliveries: list[Delivery]) -> list[int]:
        """Where every batch is one sample there is nothing to bisect. The earlier ones did no harm."""
        cause = self._cause
        is_the_data = (
            cause.op and cause.phase != "optimizer" and "diverged" not in f"{cause._what} {cause.hint}"
        )
        are_single = loader.batch_sampler is not None and all(len(each.keys) == 1 for each in deliveries)
        return [0] if is_the_data and self._size == 1 and are_single and len(deliveries) > 2 else []

    def _sources(self, deliveries: list[Delivery]) -> list[tuple[Delivery, dict[str, Places]]]:
        """The deliveries that hold the guilty input, or else every input, and all that any other holds."""
        found = [(delivery, self._places_in(delivery)) for delivery in deliveries]
        needed = {self._input} if self._input else set(self._tensors)
        needed |= {path for _, places in found for path in places}
        return [(delivery, places) for delivery, places in found if needed <= places.keys()]

    def _places_in(self, delivery: Delivery) -> dict[str, Places]:
        found = {
            path: united(self._rows_like(tensor, sketch) for sketch in delivery.sketches)
            for path, tensor in self._tensors.items()
        }
        return {path: places for path, places in found.items() if places}

    def _rows_like(self, tensor: Tensor, sketch: Sketch) -> Places:
        """A loop may have moved, cast, flattened or reordered the rows."""
        if sketch.shape[1:].numel() != tensor.shape[1:].numel():
            return {}
        theirs = sketch.values.reshape(sketch.shape[0], -1).to("cpu", tensor.dtype)
        places: Places = {}
        for probe in self._probes:
            row = tensor[probe].reshape(-1)[:: sketch.stride].cpu()
            alike = ((theirs == row) | (theirs.isnan() & row.isnan())).all(1)
            places[probe] = set(alike.nonzero().flatten().tolist())
            if not places[probe]:
                return {}
        return places if is_one_to_one(places) else {}

    def _keys(
        self, loader: DataLoader[Any], delivery: Delivery, places: dict[str, Places], rows: list[int]
    ) -> set[int]:
        keys, is_batched = delivery.keys, loader.batch_sampler is not None
        if not is_batched and not isinstance(keys, list):  # the whole batch is one item of the dataset
            return {operator.index(keys)}
        if not _answers_in_order(loader.dataset, "__getitems__" if is_batched else "__getitem__"):
            return set()
        keys = [operator.index(key) for key in keys]
        if len(keys) == 1:
            return set(keys)
        if self._size == 2 * len(keys) and is_batched:
            return self._keys_of_pairs(loader, delivery, keys, rows)
        if self._size > len(keys):  # rows are then no samples
            return set()
        witnesses = [self._input] if self._input else list(self._tensors)
        if collates_in_order(loader) if is_batched else loader.collate_fn is default_convert:
            is_whole = all(sketch.shape[0] == len(keys) for sketch in delivery.sketches)
            return _agreed([places[path] for path in witnesses], rows, keys) if is_whole else set()
        samples = collation.samples_of(loader, delivery, self._may_fetch) if is_batched else []
        if len(samples) != len(keys):
            return set()
        found = {path: collation.places(self._tensors[path], self._probes, samples) for path in witnesses}
        # Masks and lengths are the collate function's own, but the bulk of a row must be a sample's.
        largest = max(self._tensors[path].numel() for path in witnesses)
        if not any(found[path] and self._tensors[path].numel() == largest for path in witnesses):
            return set()
        return _agreed([each for each in found.values() if each], rows, keys)

    def _keys_of_pairs(
        self, loader: DataLoader[Any], delivery: Delivery, keys: list[int], rows: list[int]
    ) -> set[int]:
        """Of a batch of chosen rows and then rejected ones. Both place and values must point to a sample."""
        samples, half = collation.samples_of(loader, delivery, self._may_fetch), len(keys)
        guilty = {row % half for row in rows}
        for tensor in self._tensors.values() if len(samples) == half else ():
            if all(collation.joined_in(tensor[at::half], samples) == [at] for at in guilty):
                return {keys[at] for at in guilty}
        return set()

    def _name(self, dataset: Any) -> str:
        roots = (_behind_subsets(loader.dataset, ())[0] for loader in self._trails)
        twins = list(dict.fromkeys(id(root) for root in roots if _label(root) == _label(dataset)))
        place = twins.index(id(dataset))
        return _label(dataset) + (f" #{place + 1}" if place else "")


def _agreed(found: list[Places], rows: Sequence[int], keys: Sequence[int]) -> set[int]:
    """Empty unless all tensors point to the same samples, and no innocent one looks like a guilty one."""
    places = [set.intersection(*(each[row] for each in found)) for row in rows]
    every = set().union(*places)
    is_sure = len(every) == len(rows) or all(len({keys[at] for at in each}) == 1 for each in places)
    return {keys[at] for at in every} if all(places) and is_sure else set()


def _is_subset(dataset: Any) -> bool:
    names = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(Subset, name) for name in names)


def _answers_in_order(dataset: Any, method: str) -> bool:
    """A dataset that is asked for many samples at once may sort them, or leave some out."""
    while _is_subset(dataset):
        dataset = dataset.dataset
    function = getattr(dataset, method, None)
    is_known = getattr(function, "__module__", None) == "datasets.arrow_dataset"
    return not function or is_known or getattr(function, "__func__", None) is TensorDataset.__getitem__


def _behind_subsets(dataset: Any, keys: Iterable[int]) -> tuple[Any, tuple[int, ...]]:
    """A place in a random split says as little as a row, and moves when the dataset is filtered."""
    while _is_subset(dataset):
        dataset, keys = dataset.dataset, [operator.index(dataset.indices[key]) for key in keys]
    return dataset, tuple(sorted({key if key >= 0 else key + len(dataset) for key in keys}))


def _label(dataset: Any) -> str:
    return type(dataset).__name__ + (f" of {len(dataset)}" if hasattr(dataset, "__len__") else "")
