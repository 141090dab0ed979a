"""Lists every bad record of a loader, in one pass and with no training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from tqdm import tqdm

from nanguard._core.kernels import count
from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis._internals import loaders
from nanguard._diagnosis._internals.loaders import LoaderPass, WithSamples
from nanguard._diagnosis.batch import NON_FINITE, BatchAnomaly, describe_anomaly, inputs, row_count
from nanguard._diagnosis.calls import Call, RandomState, fresh_copy
from nanguard._diagnosis.collation import converted
from nanguard._diagnosis.delivered import field_of
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.indices import keys_at, with_indices, with_records
from nanguard._diagnosis.loaded_batches import Loaders, RecentBatches
from nanguard._diagnosis.replay.run import is_nonfinite_outside_torch
from nanguard._diagnosis.replay.sandbox import accelerators
from nanguard._diagnosis.tensors import has_nonfinite, is_additive_mask
from nanguard._diagnosis.trace.provenance import Source
from nanguard._diagnosis.trials import Trials
from nanguard._incident import Cause, kinds, listed, named_records, printable, without_records
from nanguard._tree import batch_leaves, rebuild_batch

_MANY = 16  # tensors, which are faster to join than to read one by one
_MOST_SHOWN = 8  # causes in the table


def check_data(loader: Iterable[Any], function: Callable[[Any], Any] | None = None) -> list[Cause]:
    """Go through a loader once, with no training, and list every bad record. It prints a short table.

    Weights, buffers, ``.grad`` and the random streams are left as they were.

    Args:
        loader: A ``DataLoader``. Any other iterable of batches will do, but gives no indices.
        function: Takes a batch and returns the loss, without calling ``backward``. A record is then bad if it
            makes the loss or its gradients non-finite, and NaN that does no harm, such as padding, is left
            alone. Without a function, a record is bad if it holds a NaN or an Inf.

    Returns:
        One ``Cause`` for each kind of fault, with the ``indices`` and ``ids`` of all its records, and one for
        each bad batch whose records cannot be told. The list is empty if all is well.

    Raises:
        RuntimeError: If the function cannot be run without side effects, as when it calls ``backward``.

    Examples:
        >>> import torch, nanguard
        >>> prices = [{"id": f"sale-{n}", "price": torch.tensor([n - 1.0])} for n in range(6)]
        >>> loader = torch.utils.data.DataLoader(prices, batch_size=4, shuffle=True)
        >>> causes = nanguard.check_data(loader, lambda b: b["price"].sqrt().mean())  # doctest: +ELLIPSIS
        nanguard: checked 2 batches, and found 1 bad record
        ...
        >>> causes[0].op, causes[0].indices, causes[0].ids
        ('sqrt', (0,), ('sale-0',))
    """
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise TypeError("nanguard.check_data takes a loader: pass DataLoader(dataset, batch_size=64)")
    if not (isinstance(loader, Iterable) and (function is None or callable(function))):
        given = f"{type(loader).__name__} and {type(function).__name__}"
        raise TypeError(f"nanguard.check_data takes a loader, and then a function if any, not {given}")
    found: list[Cause] = []
    with ExitStack() as stack:
        for device in (None, *accelerators(Training([], [], is_alone=True))):
            stack.callback(RandomState(device).restore)
        reader = _Reader(loader, stack, keeps_all_samples=function is not None)
        bar = tqdm(total=length_hint(loader) or None, unit="batch", disable=None, delay=0.5, leave=False)
        stack.callback(bar.close)
        trials = None if function is None else Trials(function, stack)
        try:
            for batch in reader.loader:
                if trials is None:
                    found += reader.nonfinite_records(batch)
                else:
                    # A function that reads the dataset's attributes must not have its position put back.
                    states = [getattr(each, "__dict__", {}) for each in (loader, reader.loader.dataset)]
                    positions = list(map(dict, states))
                    found += reader.harmful_records(batch, trials)
                    for state, position in zip(states, positions, strict=True):
                        state.update(position)
                bar.update()
        except ReplayAborted as aborted:
            raise RuntimeError(f"nanguard.check_data cannot run this function, as {aborted}") from None
    found = _merged(found)
    print(*map(printable, _table(found, reader.batches)), sep="\n")
    return found


def _holds_nonfinite(values: Iterable[Any]) -> bool:
    """Return whether batches or samples hold a NaN or an Inf. A healthy pass does nothing but this."""
    tensors, level = [], list(values)
    while level:  # the usual containers are opened a level at a time, which is far faster than a walk
        tensors += [each for each in level if type(each) is Tensor]
        parents, level = [each for each in level if type(each) not in (Tensor, str, int)], []
        for each in parents:
            if type(each) in (dict, list, tuple):
                level += each.values() if type(each) is dict else each
                continue
            for _, leaf in batch_leaves(each):
                if has_nonfinite(leaf) if isinstance(leaf, Tensor) else is_nonfinite_outside_torch(leaf):
                    return True
    if len(tensors) > _MANY:
        with suppress(RuntimeError):  # sparse, or on several devices
            tensors = [torch.cat([each if each.ndim == 1 else each.flatten() for each in tensors])]
    return any(map(has_nonfinite, tensors))


def _as_tensor(leaf: Any) -> Any:
    """Return a non-finite float or array as a tensor, which diagnosis can read."""
    return torch.from_numpy(np.array(leaf)) if is_nonfinite_outside_torch(leaf) else leaf


def _bad_fields(tensors: Iterable[tuple[str, Any]]) -> list[Cause]:
    return [
        hints.describe(Source("input", input=path, kinds=kinds(count(each))))
        for path, each in tensors
        if isinstance(each, Tensor) and has_nonfinite(each) and not is_additive_mask(path, each)
    ]


def _call_on(batch: Any) -> Call:
    return Call(_holds_nonfinite, ((batch,), {}), torch.device("cpu"), False, clone=False, streams=())


def _collate_and_keep(collate: Callable[[Any], Any], keeps_all: bool, samples: Any) -> WithSamples:
    """Collate samples, and hand them on too where they may be needed.

    The samples themselves are searched for NaN, since a collate function may crop it away or spread it.
    """
    kept = list(samples) if isinstance(samples, list) else []  # before the function sorts them
    batch = collate(samples)
    if not (keeps_all or _holds_nonfinite((kept, batch))):
        return WithSamples(batch, [])
    return WithSamples(batch, converted(kept) if get_worker_info() else kept)


class _Reader:
    """Reads a copy of a loader, which no guard follows or repairs, and names the records of its latest batch.

    Attributes:
        loader: The copy.
        batches: How many batches have been read.
    """

    def __init__(self, loader: Any, stack: ExitStack, keeps_all_samples: bool) -> None:
        self.loader, self._device = loaders.private_copy(loader, stack)
        self._collate = self.loader.collate_fn
        if self.loader.batch_sampler is not None and not loaders.collates_in_order(self.loader):
            self.loader.collate_fn = partial(_collate_and_keep, self._collate, keeps_all_samples)
        self._info = loaders.add_listener(self.loader, self)
        self.batches = 0

    def record(self, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        self._pass, self._keys, self._samples = loader_pass, keys, samples
        self.batches += 1

    def _on_device(self, batch: Any) -> Any:
        """Move a batch as the framework's wrapper around the loader would have."""
        if self._device is None:
            return batch
        return rebuild_batch(batch, lambda leaf: leaf.to(self._device) if isinstance(leaf, Tensor) else leaf)

    def nonfinite_records(self, batch: Any) -> list[Cause]:
        """Return the causes for the NaN and Inf in the latest batch, or in the samples behind it."""
        if not (_holds_nonfinite([batch]) if self._samples is None else self._samples):
            return []
        in_samples = [
            replace(cause, samples=(at,))
            for at, sample in enumerate(converted(self._samples or []))
            for cause in _bad_fields(
                (f"batch{path}", _as_tensor(each)) for path, each in sample.fields.items()
            )
        ]
        call = _call_on(batch := rebuild_batch(batch, _as_tensor))
        in_rows = [
            replace(
                cause, samples=describe_anomaly(BatchAnomaly(NON_FINITE, cause.input or ""), call).samples
            )
            for cause in _bad_fields(inputs(call.arguments))
        ]
        rows, places = ({at for each in causes for at in each.samples} for causes in (in_rows, in_samples))
        are_records = row_count(call.arguments) == len(self._samples or ())
        has_added = not places or (are_records and len(rows) > len(places))  # in the collate function
        return self._named(in_samples, batch, are_samples=True) + self._named(in_rows * has_added, batch)

    def harmful_records(self, batch: Any, trials: Trials) -> list[Cause]:
        """Return the causes for the records of the latest batch that spoil the loss or its gradients."""
        found = self._named(trials.causes_in(self._on_device(batch)), batch)
        if self._samples and any(each.phase and not (each.indices or each.ids) for each in found):
            with suppress(Exception):  # the samples cannot be collated again, as a worker's cannot
                return self._named(self._by_samples(self._samples, trials), batch, are_samples=True) or found
        return found

    def _by_samples(self, samples: list[Any], trials: Trials) -> list[Cause]:
        """Try each sample alone, for a batch whose rows are time steps, nodes or packed tokens."""

        def batch_of(places: Iterable[int]) -> Any:
            return self._on_device(self._collate([rebuild_batch(samples[at], fresh_copy) for at in places]))

        # Twice in its batch, for BatchNorm. Three times over, so that an unlucky draw is not its fault.
        guilty = [at for at in range(len(samples)) if all(map(trials.is_bad, [batch_of([at, at])] * 3))]
        rest = [at for at in range(len(samples)) if at not in guilty]
        if not rest or trials.is_bad(batch_of(rest)):
            return []
        return [replace(trials.causes_in(batch_of([at, at]))[0], samples=(at,)) for at in guilty]

    def _named(self, causes: Sequence[Cause], batch: Any, are_samples: bool = False) -> list[Cause]:
        """Add their records to causes about rows of the latest batch, or about the samples behind it."""
        if not causes:
            return []
        info, keys, size = self._info, self._keys, row_count(((batch,), {}))
        is_counted = keys is None and info.is_batched and self.loader.num_workers < 2
        if is_counted:  # a stream's records go by their place in it
            start = (self.batches - 1) * (self.loader.batch_size or 0)
            keys = list(range(start, start + (len(self._samples or ()) or size)))
        known = Loaders()
        recent = known.recent[info] = RecentBatches()
        recent.record(self._pass, keys, batch, self._samples)
        found = []
        for cause in causes:
            loaded = recent.batches[-1]
            if cause.phase and (
                guilty := keys_at(info, loaded, cause.samples, None if are_samples else size)
            ):
                cause = with_records(cause, info, loaded, guilty, known)
            elif not are_samples:
                cause = with_indices(cause, _call_on(batch), known, may_fetch=False)
            if not (cause.indices or cause.ids):
                cause = hints.with_note(cause, f"in batch {self.batches - 1} of this pass")
            found.append(replace(cause, _dataset=cause._dataset + ", as read in this pass" * is_counted))
        return found


def _merged(causes: Iterable[Cause]) -> list[Cause]:
    """Join the causes that differ only in their records, and put the one with the most first."""
    alike: dict[tuple[Cause, str, bool, bool], list[Cause]] = {}
    for cause in causes:
        if cause.input:  # a batch that lists its samples has another path for each
            field = field_of(cause.input)
            cause = replace(cause, input=field, _what=cause._what.replace(cause.input, field))
        key = without_records(cause), cause._what, bool(cause.indices), bool(cause.ids)
        alike.setdefault(key, []).append(cause)
    merged = []
    for (*_, has_indices, has_ids), same in alike.items():
        indices, ids = (
            tuple(each for cause in same for each in getattr(cause, name)) for name in ("indices", "ids")
        )
        if has_indices:
            names = dict(zip(indices, ids, strict=False))
            indices = tuple(sorted(set(indices)))
            ids = tuple(names[index] for index in indices if has_ids)
        rows = () if has_indices or has_ids else tuple(sorted({row for each in same for row in each.samples}))
        merged.append(hints.with_record_advice(replace(same[0], samples=rows, indices=indices, ids=ids)))
    return sorted(merged, key=lambda cause: -len(cause.indices or cause.ids))


def _table(causes: Sequence[Cause], batches: int) -> list[str]:
    records = {each for cause in causes for each in cause.indices or cause.ids}
    found = f"{len(records) or 'no'} bad record{'s' * (len(records) != 1)}"
    unnamed = [cause for cause in causes if not (cause.indices or cause.ids)]
    found += f" that could be named, and {len(unnamed)} more fault{'s' * (len(unnamed) > 1)}" * bool(unnamed)
    lines = [f"nanguard: checked {batches} batch{'es' * (batches != 1)}, and found {found}"]
    lines += ["  records  cause"] * bool(causes)
    for cause in causes[:_MOST_SHOWN]:
        rows = f"rows {listed(cause.samples)}: " * bool(cause.samples)
        details = cause._where, named_records([cause]) or f"{rows}{cause.hint}"
        lines.append(f"  {len(cause.indices or cause.ids) or '?':>7}  {cause._what}")
        lines += [f"           {each}" for each in details if each]
    return lines + [f"  and {len(causes) - _MOST_SHOWN} more, in the result"] * (len(causes) > _MOST_SHOWN)
