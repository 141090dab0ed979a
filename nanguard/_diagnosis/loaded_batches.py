"""Records each batch that a DataLoader has lately yielded: its keys, and enough values to recognise it.

The batches themselves may be large, hold shared memory, or be written to later. So only the latest is kept,
and only until its step ends.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanguard._diagnosis._internals import loaders
from nanguard._diagnosis._internals.loaders import LoaderInfo, LoaderPass, Replacer
from nanguard._diagnosis.batch import named_tensors
from nanguard._diagnosis.tensors import has_plain_rows
from nanguard._torch.tensors import version
from nanguard._tree import batch_leaves

_WHOLE_BYTES = 256 << 10  # a tensor up to this size is copied whole
_SAMPLED, _SAMPLED_PER_ROW = 1 << 14, 16  # elements that are copied of a larger one
_MOST_TENSORS = 256  # of a batch, which may hold several for each sample
_MOST_BYTES, _MOST_BATCHES = 32 << 20, 256  # of a loader
_MOST_SCALARS = 2048  # of a batch
LONGEST_NAME = 256  # characters. A longer string is text, and names no record
_FEWEST = 2  # batches, however large: a framework fetches one ahead
_AHEAD = 8  # batches that outlast a step, for loops that prefetch


class Fingerprint(NamedTuple):
    """A copy of enough of a tensor's elements to recognise its rows.

    Attributes:
        values: Every ``stride``-th element of each row.
        shape: The shape of the whole tensor.
        stride: 1 for a tensor that is small enough to copy whole.
        path: Where the tensor is in its batch, such as ``batch['labels']``.
        original: A weak reference to a tensor that was not copied whole, and its version then.
    """

    values: Tensor
    shape: torch.Size
    stride: int
    path: str
    original: tuple[weakref.ref[Tensor], int] | None = None

    def whole(self) -> Tensor | None:
        """Return the tensor as it was delivered, if that can still be had."""
        if self.original is None:
            return self.values
        tensor = self.original[0]()
        return tensor.detach() if tensor is not None and version(tensor) == self.original[1] else None


@dataclass(eq=False)
class LoadedBatch:
    """The record of one batch that a loader has yielded.

    Attributes:
        loader_pass: The pass over the loader that it is from.
        keys: What the sampler asked the dataset for, which is usually a list of indices. ``None`` for
            an IterableDataset.
        fingerprints: One for each tensor of the batch.
        scalars: Its integers and short strings by path, among which the records' names may be.
        samples: What a collate function of the user's was given, if it ran in this process.
        nbytes: The memory that this record keeps alive.
        bytes_so_far: The sum of ``nbytes`` over its loader's records, up to and including this one.
        age: How many steps have ended since it was delivered.
        is_in_step: Whether the step in progress is known to use it.
        may_be_bad: Whether one of the two steps after its delivery was bad. A loop may fetch one ahead.
        guilty_records: The dataset indices of its finite records that this rank has proved guilty.
    """

    loader_pass: LoaderPass
    keys: Any
    fingerprints: list[Fingerprint]
    scalars: list[tuple[str, str | int]]
    samples: list[Any] | None
    nbytes: int
    bytes_so_far: int
    age: int = 0
    is_in_step: bool = False
    may_be_bad: bool = False
    guilty_records: tuple[int, ...] = ()


class StepBatch(NamedTuple):
    """A batch that a step has used, or may have.

    Attributes:
        loader: The loader that yielded it.
        loaded: Its record.
        is_certain: Whether its values or the loop's order show that. If not, it merely came just before.
    """

    loader: LoaderInfo
    loaded: LoadedBatch
    is_certain: bool


class RecentBatches:
    """One loader's latest batches, within a memory limit. A prefetching thread may add to them.

    Attributes:
        batches: The records, oldest first.
        latest: The tensors of the latest batch, until its step ends.
        is_new: Whether a batch has come since the latest forward.
        is_for_evaluation: Whether the latest batch that was used went to an evaluation.
        is_ahead: Whether the loop has been seen to fetch a batch before it has used the one before.
        padded: The paths at which a clean step's batch was found to hold a non-finite value.
    """

    def __init__(self) -> None:
        self.batches: deque[LoadedBatch] = deque(maxlen=_MOST_BATCHES)
        self.latest: list[Tensor] = []
        self.is_new = self.is_for_evaluation = False
        self.is_ahead: bool | None = None
        self.padded: set[str] = set()

    def bytes_kept(self) -> int:
        if not self.batches:
            return 0
        oldest, newest = self.batches[0], self.batches[-1]
        return newest.bytes_so_far - oldest.bytes_so_far + oldest.nbytes

    def of_clean_steps(self) -> list[LoadedBatch]:
        """List the batches whose steps are over, and were clean."""
        settled = 2 if self.is_ahead else 1  # the age by which a batch's step is over
        return [each for each in list(self.batches) if each.age >= settled and not each.may_be_bad]

    def record(self, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        """Record a batch, and drop the oldest records that exceed the limit."""
        batches = self.batches
        fingerprints: list[Fingerprint] = []
        scalars: list[tuple[str, str | int]] = []
        try:
            size = batch_size = 0
            self.latest, self.is_new = [], True
            for path, tensor in batch_leaves(batch, "batch"):
                if isinstance(tensor, np.ndarray):
                    path, tensor = next(named_tensors(tensor, path), (path, None))
                if not isinstance(tensor, Tensor):
                    is_name = type(tensor) is int or (isinstance(tensor, str) and len(tensor) <= LONGEST_NAME)
                    scalars += [(path, tensor)] if is_name and len(scalars) < _MOST_SCALARS else []
                elif len(fingerprints) == _MOST_TENSORS:
                    break
                elif has_plain_rows(tensor) and (fingerprint := _fingerprint(tensor, path)):
                    self.latest += [tensor] if fingerprint.original else []
                    fingerprints.append(fingerprint)
                    size, batch_size = size + fingerprint.values.nbytes, batch_size + tensor.nbytes
            if samples:  # which are larger than the batch if the collate function crops them
                first = sum(
                    each.nbytes for _, each in named_tensors(samples[0], None) if has_plain_rows(each)
                )
                size += max(batch_size, first * len(samples))
            total = size + (batches[-1].bytes_so_far if batches else 0)
            batches.append(LoadedBatch(loader_pass, keys, fingerprints, scalars, samples, size, total))
            while len(batches) > _FEWEST and self.bytes_kept() > _MOST_BYTES:
                batches.popleft()
        except Exception:  # a batch that cannot be read has no indices, and is yielded all the same
            return


def _fingerprint(tensor: Tensor, path: str) -> Fingerprint | None:
    """Return a tensor's fingerprint, or ``None`` if to make it would copy a large tensor."""
    values = tensor.detach() if tensor.requires_grad else tensor
    if tensor.nbytes <= _WHOLE_BYTES:
        return Fingerprint(values.clone(), tensor.shape, 1, path)
    if not tensor.is_contiguous():  # to flatten it would copy it
        return None
    rows = values.view(len(values), -1)
    stride = rows.shape[1] // max(_SAMPLED // len(rows), _SAMPLED_PER_ROW) | 1  # odd, unlike an image's width
    return Fingerprint(
        rows[:, ::stride].clone(), tensor.shape, stride, path, (weakref.ref(tensor), version(tensor))
    )


class Loaders:
    """The DataLoaders that are followed, each with its recent batches. It keeps no loader alive.

    Attributes:
        recent: The recent batches of each loader that is alive, is being iterated, or fed this step.
        is_following: Whether any loader has been given to ``follow``.
        replacers: Those that may change the batches of these loaders.
        has_found_record: Whether a repair has had use for the record that the latest diagnosis named.
    """

    def __init__(self) -> None:
        self.recent: weakref.WeakKeyDictionary[LoaderInfo, RecentBatches] = weakref.WeakKeyDictionary()
        self.is_following = self.has_found_record = False
        self.replacers: weakref.WeakSet[Replacer] = weakref.WeakSet()
        self._followed: weakref.WeakKeyDictionary[Any, RecentBatches] = weakref.WeakKeyDictionary()
        # What has fed this step's forwards. The step may outlast a loader and its iterator.
        self._in_step: deque[tuple[LoaderInfo, LoaderPass]] = deque(maxlen=_AHEAD)

    def follow(self, loader: Any) -> None:
        """Record a loader's batches, from its next iterator on. Anything but a DataLoader is ignored."""
        loader = loaders.inner_loader(loader)
        if loaders.can_be_followed(loader) and type(loader).__hash__ is object.__hash__:
            recent = self._followed.setdefault(loader, RecentBatches())
            self.recent[loaders.add_listener(loader, recent)] = recent
            loaders.add_replacer(loader, self)
            self.is_following = True

    def replace_keys(self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any) -> Any:
        for replacer in self.replacers or ():
            keys = replacer.replace_keys(loader, loader_pass, keys)
        return keys

    def replace_batch(
        self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None
    ) -> Any:
        for replacer in self.replacers or ():
            batch = replacer.replace_batch(loader, loader_pass, keys, batch, samples)
        return batch

    def before_forward(self) -> None:
        """Learn which batches the step uses: the latest ones, unless the loop fetches ahead."""
        for loader, recent in self.recent.items():
            if recent.is_new and recent.batches:
                latest = recent.batches[-1]
                if recent.is_ahead is None:
                    recent.is_ahead = latest.loader_pass.delivered > 1
                latest.is_in_step, recent.is_new = not recent.is_ahead, False
                recent.is_for_evaluation = False
                self._in_step.append((loader, latest.loader_pass))

    def batches_of_step(self, inputs_in: Callable[[LoadedBatch], Set[object]]) -> list[StepBatch]:
        """List the batches that a step has used, oldest first for each loader.

        ``inputs_in`` tells which of the step's inputs a batch holds. A batch is the step's if it holds some,
        unless another of its loader holds more than those, or the same and is known to be in the step. It
        also is if the loop is known not to fetch ahead. Where neither tells, a loader's latest have to do.
        """
        found = []
        for loader, recent in list(self.recent.items()):
            batches = list(recent.batches)
            held = {each: inputs for each in batches if (inputs := inputs_in(each))}
            outdone = {
                each
                for each, inputs in held.items()
                for other, more in held.items()
                if inputs < more or (inputs == more and other.is_in_step)
            }
            certain = [each for each in batches if each.is_in_step or (each in held and each not in outdone)]
            chosen = certain or [each for each in batches if each.age < 2]
            found += [StepBatch(loader, each, bool(certain)) for each in chosen]
        return found

    def after_evaluation(self) -> None:
        """Let go of the latest batches, which went to a forward without gradients and to no step."""
        for recent in self.recent.values() if self.recent else ():
            recent.is_for_evaluation |= recent.is_new
            recent.latest, recent.is_new = [], False

    def pass_over(self) -> None:
        """Take the batches so far out of the step, as the script has given up on one of them."""
        for recent in self.recent.values() if self.recent else ():
            for loaded in tuple(recent.batches):
                loaded.may_be_bad |= loaded.age == 0
                loaded.is_in_step = False

    def records_behind(self, rows: int) -> set[int]:
        """Return how many records were collated into each recent batch that has this many rows."""
        latest = (each for recent in self.recent.values() for each in list(recent.batches))
        return {
            len(each.keys)
            for each in latest
            if isinstance(each.keys, list)
            and any(fingerprint.shape[0] == rows for fingerprint in each.fingerprints)
        }

    def bytes_kept(self) -> int:
        """Return the memory that the records take. No loader counts for more than its own limit."""
        return sum(min(each.bytes_kept(), _MOST_BYTES) for each in self.recent.values()) if self.recent else 0

    def end_step(self, clean: bool) -> None:
        """Forget the step's batches, but for the last few, which the loop may have fetched ahead."""
        for recent in self.recent.values():
            recent.latest = []
            while len(recent.batches) > _AHEAD:
                recent.batches.popleft()
            for loaded in tuple(recent.batches):
                loaded.may_be_bad |= not clean and loaded.age < 2
                loaded.age, loaded.is_in_step = loaded.age + 1, False
        for _, loader_pass in self._in_step:
            if not loader_pass.before_first_step:
                self._note_trained_passes()
        self._in_step.clear()

    def _note_trained_passes(self) -> None:
        """Note which passes this step has trained on.

        A scoring pass that forgot ``no_grad`` has fed forwards since the last step too, but is over by now.
        If all are over, the loop has fetched ahead, and the last one is the step's.
        """
        fed = [loader_pass for _, loader_pass in self._in_step]
        for each in [each for each in fed if each.is_open()] or fed[-1:]:
            each.before_first_step = each.before_first_step or each.delivered

    def stop(self) -> None:
        """Stop following every loader, and leave each as it was."""
        while self._followed:
            loader, recent = self._followed.popitem()
            for party in (recent, self):
                loaders.remove(loader, party)
        self.recent.clear()
        self._in_step.clear()
