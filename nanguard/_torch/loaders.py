"""Learns from a DataLoader which keys each batch was made of. Its sampler and its workers run as ever."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, dataloader, default_collate

_OURS = ("_get_iterator", "__reduce_ex__")


class Listener(Protocol):
    def hear(self, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        """``samples`` are what a collate function of the user's was given, if it ran in this process."""


def collates_in_order(loader: DataLoader[Any]) -> bool:
    return loader.collate_fn is default_collate


def _kept(keys: Any) -> Any:
    """A batch sampler may refill the same list."""
    if isinstance(keys, Tensor | np.ndarray):
        return keys.tolist()
    return list(keys) if isinstance(keys, list) else keys


# These keep torch's names, which show in profiles. A patched instance would be a reference cycle, and its
# workers would outlive a loop that is left early.


class _SingleProcessDataLoaderIter(dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], tap: _Tap) -> None:
        super().__init__(loader)
        self._tap, self._keys = tap, None
        self._samples: list[list[Any]] = []
        if loader.batch_sampler is not None and not collates_in_order(loader):
            given, collate = self._samples, loader.collate_fn

            def collate_and_keep(samples: Any) -> Any:
                given[:] = [list(samples) if isinstance(samples, list) else []]  # before it sorts them
                return collate(samples)

            self._dataset_fetcher.collate_fn = collate_and_keep

    def _next_index(self) -> Any:
        keys = super()._next_index()
        self._keys = _kept(keys)
        return keys

    def _next_data(self) -> Any:
        batch = super()._next_data()
        self._tap.tell(self._keys, batch, self._samples.pop() if self._samples else None)
        return batch


class _MultiProcessingDataLoaderIter(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], tap: _Tap) -> None:
        self._tap = tap
        super().__init__(loader)

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        self._keys: dict[int, Any] = {}  # by task
        super()._reset(*args, **kwargs)

    def _next_index(self) -> Any:
        keys = super()._next_index()
        self._keys[self._send_idx] = _kept(keys)
        return keys

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        finally:  # the task that has left the table, which with in_order=False need not be the oldest
            done = [self._keys.pop(task) for task in self._keys.keys() - self._task_info.keys()]
        if len(done) == 1:
            self._tap.tell(done[0], batch, None)
        return batch


class _Tap:
    """Stands in for one loader's ``_get_iterator``. It keeps neither the loader nor a listener alive."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader: Callable[[], Any] = weakref.ref(loader)
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()

    def __call__(self) -> Any:
        loader = self._loader()
        if loader.num_workers == 0:
            return _SingleProcessDataLoaderIter(loader, self)
        loader.check_worker_number_rationality()
        return _MultiProcessingDataLoaderIter(loader, self)

    def tell(self, keys: Any, batch: Any, samples: list[Any] | None) -> None:
        for listener in self.listeners:
            listener.hear(keys, batch, samples)

    def reduce(self, protocol: int) -> Any:
        """A copy of the loader is not followed."""
        loader = self._loader()
        kind: Any = type(loader)
        parts = list(kind.__reduce_ex__(loader, protocol))
        if len(parts) > 2 and isinstance(parts[2], dict):
            parts[2] = {name: value for name, value in parts[2].items() if name not in _OURS}
        return tuple(parts)


def can_be_tapped(loader: Any) -> bool:
    """A subclass with iterators of its own, such as torchdata's, is left alone."""
    return (
        getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator
        and isinstance(vars(loader).get("_get_iterator"), _Tap | None)
        and not isinstance(loader.dataset, IterableDataset)
    )


def tap(loader: DataLoader[Any], listener: Listener) -> None:
    if "_get_iterator" not in vars(loader):
        new = _Tap(loader)
        vars(loader).update(_get_iterator=new, __reduce_ex__=new.reduce)
    vars(loader)["_get_iterator"].listeners.add(listener)


def untap(loader: DataLoader[Any], listener: Listener) -> None:
    if isinstance(found := vars(loader).get("_get_iterator"), _Tap):
        found.listeners.discard(listener)
        for name in () if found.listeners else _OURS:
            del vars(loader)[name]
