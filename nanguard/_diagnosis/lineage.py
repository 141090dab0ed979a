"""For each storage that holds a non-finite value, the places where that value may have been born."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from nanguard._diagnosis.sites import Site
from nanguard._incident import Phase
from nanguard._measure.kernels import local, values
from nanguard._torch.replay import is_symbolic_zero, storage_id

_order = count()


@dataclass(frozen=True)
class Birth:
    """Births are equal when they are the same place, whichever run they were seen in."""

    phase: Phase | None = None
    op: str | None = None
    site: Site = field(default_factory=Site)
    input: str | None = None
    deliberate: bool = False  # an Inf that was written as a constant, such as a mask
    stored_in: str | None = None  # a buffer or parameter that held the value already
    unseen: bool = False  # written by no op, to memory that the step made
    kinds: tuple[str, ...] = field(default=(), compare=False)
    dtype: torch.dtype | None = field(default=None, compare=False)
    from_mask: bool = field(default=False, compare=False)
    over_nothing: bool = field(default=False, compare=False)  # an operand was empty
    order: int = field(default_factory=lambda: next(_order), compare=False)


Births = frozenset[Birth]


def faults(births: Iterable[Birth]) -> list[Birth]:
    return sorted((birth for birth in births if not birth.deliberate), key=lambda birth: birth.order)


def is_bad(tensor: Tensor) -> bool:
    found = None if is_symbolic_zero(tensor) else values(tensor)
    if found is None or found.element_size() < 2 or not found.untyped_storage().nbytes():  # FSDP frees it
        return False
    return not math.isfinite(found.sum()) and not bool(found.isfinite().all())


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    tensor = local(tensor)
    if tensor.layout is not torch.strided or hasattr(tensor, "__tensor_flatten__"):
        found = values(tensor)
        return None if found is None else found.untyped_storage()
    return tensor.untyped_storage()


def key_of(tensor: Tensor) -> int | None:
    storage = storage_of(tensor)
    return None if storage is None else storage_id(storage)


class Lineage:
    """Holds storages weakly: their memory is freed as usual, and their addresses are not reused."""

    def __init__(self) -> None:
        self._births: dict[int, tuple[StorageWeakRef, Births]] = {}

    def mark(self, tensor: Tensor, births: Iterable[Birth]) -> None:
        storage = storage_of(tensor)
        if storage is None:
            return
        births = frozenset(births)
        if local(tensor).layout is torch.strided and local(tensor).nbytes < storage.nbytes():
            births |= self.of(tensor)  # the rest of the storage is as it was
        self._births[storage_id(storage)] = StorageWeakRef(storage), births

    def of(self, tensor: Tensor) -> Births:
        entry = self._births.get(key_of(tensor) or 0)
        return entry[1] if entry else frozenset()
