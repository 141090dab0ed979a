"""Learns which keys each batch of a DataLoader was made of, and lets the batch be replaced.

The loader's sampler and its workers run as ever.
"""

from __future__ import annotations

import copy
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Generator, Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader, default_collate

from nanguard._torch import or_else
from nanguard._torch.frames import source_of

_NO_KEYS = "a bad sample's index in its dataset is not known"
_PATCHED = ("_get_iterator", "__reduce_ex__")
# Lightning makes the first epoch's iterator in one place, and the later ones in another.
_NO_CALL_SITES = ("lightning", "pytorch_lightning", "lightning_nanguard", "nanguard")


class LoaderInfo:
    """What is needed of a loader after its iterator was made.

    An iterator does not refer to its loader, so one that is made in a ``for`` line is freed before its first
    batch. To keep it alive would keep its persistent workers too. The loader and its iterators keep this.

    Attributes:
        dataset: The loader's, as are ``collate_fn``, ``worker_init_fn`` and ``multiprocessing_context``.
        is_batched: Whether the loader collates samples. If not, each item of the dataset is a whole batch.
        digest: What tells its dataset from others of the same size, once a bad record has asked for it.
    """

    digest: str | None = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.begin(loader)

    def begin(self, loader: DataLoader[Any]) -> None:
        """Read the loader's settings again, as a new iterator is being made."""
        self.dataset: Any = loader.dataset
        self.collate_fn, self.worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self.multiprocessing_context = loader.multiprocessing_context
        self.is_batched = loader.batch_sampler is not None


class LoaderPass:
    """One pass over a loader, such as an epoch of training or a round of scoring.

    It refers to neither the loader nor its dataset, so that a record of a batch may keep it.

    Attributes:
        call_site: A hash of the lines that were running, from the outermost call in, when it began.
        delivered: How many batches it has yielded.
        before_first_step: How many it had yielded when a step first trained on one. 0 until then.
        has_ended: Whether it has run out, or its persistent workers have begun the next pass.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)
        self.call_site = hash(
            tuple(
                (frame.f_code.co_filename, line)
                for frame, line in traceback.walk_stack(inspect.currentframe())
                if source_of(frame).partition(".")[0] not in _NO_CALL_SITES
                and source_of(frame) != dataloader.__name__  # which begins a pass in several ways
            )
        )
        self.delivered = self.before_first_step = 0
        self.has_ended = False

    def is_open(self) -> bool:
        """Return whether the loop may still ask it for a batch."""
        return not self.has_ended and self._iterator() is not None


class WithSamples(NamedTuple):
    """What a collate function may return to a followed loader, so that its samples leave a worker too."""

    batch: Any
    samples: list[Any]


class Listener(Protocol):
    """Something that is told of each batch that a loader yields."""

    def record(self, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        """Take note of a batch, as the loop will get it.

        ``samples`` is what the user's collate function got, if it ran in this process.
        """


class Replacer(Protocol):
    """Something that may exchange each batch, before the loop and the listeners see it."""

    def replace_keys(self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any) -> Any:
        """Return the keys to ask the dataset for, in place of those that the sampler gave."""

    def replace_batch(
        self, loader: LoaderInfo, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None
    ) -> Any:
        """Return the batch to yield. ``keys`` is ``None`` if the loader has no sampler."""


def collates_in_order(loader: DataLoader[Any] | LoaderInfo) -> bool:
    """Return whether the loader's rows are known to be its samples, in order."""
    return loader.collate_fn is default_collate


def copy_of_keys(keys: Any) -> Any:
    """Return a copy of a batch's keys, as a batch sampler may refill the same list."""
    if isinstance(keys, Tensor | np.ndarray):
        return keys.tolist()
    return list(keys) if isinstance(keys, list) else keys


# A DataLoader does not tell which keys a batch was made of, and only its iterator sees them. So these
# subclass torch's two private iterators. They keep torch's names, which show in profiles. To patch an
# iterator instead would make a reference cycle, and its workers would outlive a loop that is left early.
# If one is gone, this module must still import, and ``can_be_followed`` says no.
_WithoutWorkers: Any = getattr(dataloader, "_SingleProcessDataLoaderIter", object)
_WithWorkers: Any = getattr(dataloader, "_MultiProcessingDataLoaderIter", object)


class _SingleProcessDataLoaderIter(_WithoutWorkers):
    """Torch's iterator without workers, which also reports each batch with its keys and samples."""

    def __init__(self, loader: DataLoader[Any], factory: _IteratorFactory) -> None:
        super().__init__(loader)
        self._factory, self._pass, self._keys = factory, LoaderPass(self), None
        self._samples: list[list[Any]] = []
        is_custom = loader.batch_sampler is not None and not collates_in_order(loader)
        if is_custom and hasattr(self, "_dataset_fetcher"):  # without it, only indices are lost
            given, collate = self._samples, loader.collate_fn

            def collate_and_keep(samples: Any) -> Any:
                given[:] = [list(samples) if isinstance(samples, list) else []]  # before it sorts them
                return collate(samples)

            self._dataset_fetcher.collate_fn = collate_and_keep

    def _next_index(self) -> Any:
        keys = self._factory.choose(self._pass, super()._next_index())
        self._keys = copy_of_keys(keys)
        return keys

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        except StopIteration:
            self._pass.has_ended = True
            raise
        samples = self._samples.pop() if self._samples else None
        return self._factory.deliver(self._pass, self._keys, batch, samples)


class _MultiProcessingDataLoaderIter(_WithWorkers):
    """Torch's iterator with workers, which also reports each batch with its keys."""

    def __init__(self, loader: DataLoader[Any], factory: _IteratorFactory) -> None:
        self._factory, self._pass = factory, LoaderPass(self)
        super().__init__(loader)

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        self._keys: dict[int, Any] = {}  # by task
        self._pass.has_ended = True  # persistent workers begin each epoch here
        self._pass = LoaderPass(self)
        super()._reset(*args, **kwargs)

    def _next_index(self) -> Any:
        keys = self._factory.choose(self._pass, super()._next_index())
        self._note_task(keys)
        return keys

    @or_else(lambda *_: None, _NO_KEYS)
    def _note_task(self, keys: Any) -> None:
        self._keys[self._send_idx] = copy_of_keys(keys)

    @or_else(lambda self: self._keys.clear(), _NO_KEYS)
    def _pop_finished_task(self) -> Any:
        """Return the keys of the task that has left the table. With in_order=False it is not the oldest."""
        done = [self._keys.pop(task) for task in self._keys.keys() - self._task_info.keys()]
        return done[0] if len(done) == 1 else None

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        except StopIteration:
            self._pass.has_ended = True
            raise
        finally:
            keys = self._pop_finished_task()
        return self._factory.deliver(self._pass, keys, batch, None)


class _IteratorFactory:
    """Replaces one loader's ``_get_iterator``. It keeps neither the loader nor a listener alive."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader: Callable[[], Any] = weakref.ref(loader)
        self.info = LoaderInfo(loader)
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.replacers: weakref.WeakSet[Replacer] = weakref.WeakSet()

    def __call__(self) -> Any:
        loader = self._loader()
        self.info.begin(loader)
        if loader.num_workers == 0:
            return _SingleProcessDataLoaderIter(loader, self)
        loader.check_worker_number_rationality()
        return _MultiProcessingDataLoaderIter(loader, self)

    def choose(self, loader_pass: LoaderPass, keys: Any) -> Any:
        """Pass the sampler's keys through the replacers."""
        for replacer in () if isinstance(self.info.dataset, IterableDataset) else self.replacers:
            keys = replacer.replace_keys(self.info, loader_pass, keys)
        return keys

    def deliver(self, loader_pass: LoaderPass, keys: Any, batch: Any, samples: list[Any] | None) -> Any:
        """Pass a batch through the replacers, show it to the listeners, and return it."""
        if type(batch) is WithSamples:
            batch, samples = batch
        if isinstance(self.info.dataset, IterableDataset):
            keys = None
        for replacer in self.replacers or ():
            batch = replacer.replace_batch(self.info, loader_pass, keys, batch, samples)
        loader_pass.delivered += 1
        for listener in self.listeners:
            listener.record(loader_pass, keys, batch, samples)
        return batch

    def reduce(self, protocol: int) -> Any:
        """Replace the loader's ``__reduce_ex__``, so that a copy or a pickle of it is an ordinary loader."""
        loader = self._loader()
        kind: Any = type(loader)
        parts = list(kind.__reduce_ex__(loader, protocol))
        if len(parts) > 2 and isinstance(parts[2], dict):
            parts[2] = {name: value for name, value in parts[2].items() if name not in _PATCHED}
        return tuple(parts)


def _look_up_overridden_methods() -> list[Any]:
    """Raise if torch has dropped a method that the iterators above override. It would not call theirs."""
    alone, shared = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    return [alone._next_index, alone._next_data, shared._next_index, shared._next_data, shared._reset]


@or_else(lambda loader: False, _NO_KEYS)
def can_be_followed(loader: Any) -> bool:
    """Return whether a loader uses torch's own iterators. torchdata's, for one, does not."""
    _look_up_overridden_methods()
    is_torchs = getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator
    return is_torchs and isinstance(vars(loader).get("_get_iterator"), _IteratorFactory | None)


def inner_loader(loader: Any) -> Any:
    """Return the loader inside Accelerate's or Fabric's wrapper, or else the loader itself."""
    loader = getattr(loader, "__dict__", {}).get("base_dataloader", loader)
    return getattr(loader, "__dict__", {}).get("_dataloader", loader)


class Batches(IterableDataset[Any]):
    """Any iterable of batches, as a dataset."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def private_copy(loader: Any, stack: ExitStack) -> tuple[DataLoader[Any], Any]:
    """Return a loader of the same records that can be followed, and the device that a wrapper moves them to.

    It has workers of its own, and fills a last batch that would be dropped. The samplers are shared, so
    ``stack`` puts back their generators and their count of epochs.
    """
    inner = parts = inner_loader(loader)
    while isinstance(parts, Iterable) and (state := getattr(parts, "__dict__", None)):
        stack.callback(state.update, dict(state))
        if isinstance(generator := state.get("generator"), Generator):
            stack.callback(generator.set_state, generator.get_state())
        parts = next(
            (state[name] for name in ("batch_sampler", "sampler") if state.get(name) is not None), None
        )
    if not can_be_followed(inner) or type(inner).__iter__ is not DataLoader.__iter__:
        return DataLoader(Batches(loader), batch_size=None, collate_fn=lambda batch: batch), None
    twin = copy.copy(inner)
    vars(twin).update(_iterator=None, persistent_workers=False, pin_memory=False)
    if (
        type(given := twin.batch_sampler) is BatchSampler
        and given.drop_last
        and isinstance(given.sampler, Sized)
    ):
        keys = list(BatchSampler(given.sampler, given.batch_size, drop_last=False))
        vars(twin)["batch_sampler"] = [(each + keys[0])[: given.batch_size] for each in keys]
    return twin, None if inner is loader else vars(loader).get("device", vars(loader).get("_device"))


def is_hugging_face(dataset: Any) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"


def row_in_table(dataset: Any, index: int) -> int:
    """Return where a record of a Hugging Face dataset was before ``filter``, ``select`` and ``shuffle``."""
    return index if dataset._indices is None else int(dataset._indices.column(0)[index].as_py())


def _factory_of(loader: DataLoader[Any]) -> _IteratorFactory:
    if "_get_iterator" not in vars(loader):
        new = _IteratorFactory(loader)
        vars(loader).update(_get_iterator=new, __reduce_ex__=new.reduce)
    return vars(loader)["_get_iterator"]


def add_listener(loader: DataLoader[Any], listener: Listener) -> LoaderInfo:
    """Tell a listener of the loader's batches, from its next iterator on."""
    factory = _factory_of(loader)
    factory.listeners.add(listener)
    return factory.info


def add_replacer(loader: DataLoader[Any], replacer: Replacer) -> None:
    """Let a replacer exchange the loader's batches, from its next iterator on."""
    _factory_of(loader).replacers.add(replacer)


def remove(loader: DataLoader[Any], party: Any) -> None:
    """Take a listener or a replacer off. With none left, the loader is as it was."""
    if isinstance(found := vars(loader).get("_get_iterator"), _IteratorFactory):
        found.listeners.discard(party)
        found.replacers.discard(party)
        for name in () if found.listeners or found.replacers else _PATCHED:
            del vars(loader)[name]
