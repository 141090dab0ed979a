"""Copies tensors that a step may write to, cheaply enough to do so at every step."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanguard._core.kernels import alike, count_nonfinite, local
from nanguard._incident import kinds
from nanguard._torch.tensors import copy_all_, version

_requires_grad = operator.attrgetter("requires_grad")
LARGE_BYTES = 1 << 18  # larger tensors are copied only when they change
HOST_BYTES = 1 << 28  # host memory for copies of those that have not changed yet


class Slot(NamedTuple):
    """Names a module's buffer or attribute.

    It hashes the module's id, as a torchmetric's hash changes with its state.
    """

    module: nn.Module
    name: str

    def __hash__(self) -> int:
        return hash((id(self.module), self.name))


@dataclass
class TensorCopy:
    """A tensor, and a copy of what it held.

    Attributes:
        tensor: The tensor itself, or ``None`` for a buffer that was ``None``.
        copy: This rank's part of its values, or ``None`` if there was no room or no way to copy it.
        version: The tensor's version when it was copied.
    """

    tensor: Tensor | None
    copy: Tensor | None = None
    version: int = 0

    def refill(self) -> None:
        refill([self])

    @property
    def value(self) -> Tensor | None:
        return self.tensor if self.copy is None else self.copy


def refill(everything: Iterable[TensorCopy]) -> None:
    """Write the copies back, through ``.data``, as a graph that is still needed may have saved the tensor."""
    targets, sources = [], []
    for saved in everything:
        if saved.tensor is None or (copy := saved.copy) is None:
            continue
        target = local(saved.tensor)
        if target.shape != copy.shape or target.layout is not torch.strided:
            target.data = copy.to(target.device, copy=True)
        # What has not changed may not be writable: a file mapped read-only, or an expanded tensor.
        elif not ((target.is_cpu or 0 in target.stride()) and is_same(target, copy)):
            targets.append(target.data)
            sources.append(copy.to(target.device))
    with torch.inference_mode():  # which may write to tensors of either kind
        for group in alike(targets):
            copy_all_(list(group.values()), [sources[index] for index in group])


def is_copyable(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and not (tensor.is_meta or hasattr(local(tensor), "__tensor_flatten__"))


def is_same(tensor: Tensor, copy: Tensor) -> bool:
    """Return whether a tensor is bitwise equal to its copy."""
    first = local(tensor).detach().to(copy.device)
    if first.shape != copy.shape or first.dtype != copy.dtype:
        return False
    dense = (each.resolve_conj().clone(memory_format=torch.contiguous_format) for each in (first, copy))
    return torch.equal(*(each.view(-1).view(torch.uint8) for each in dense))


def kinds_in(tensors: Sequence[Tensor | None]) -> list[set[str]]:
    """Return the kinds of non-finite value in each tensor."""
    found = iter(count_nonfinite([tensor for tensor in tensors if tensor is not None]))
    return [set() if tensor is None else set(kinds(next(found)[0])) for tensor in tensors]


def have_gone_non_finite(pairs: Sequence[tuple[Tensor | None, Tensor | None]]) -> list[bool]:
    """Return, for each tensor and its earlier value, whether it has gained a kind of non-finite value."""
    found = kinds_in([tensor for pair in pairs for tensor in pair])
    return [
        # With no earlier value of that shape, an Inf may be a mask that was built just now.
        bool(now and ("NaN" in now if b is None or local(b).shape != local(a).shape else now - before))
        for (a, b), now, before in zip(pairs, found[::2], found[1::2], strict=True)
    ]


class Snapshot:
    """Copies of small tensors. Taking it again reuses their memory, in one call for each dtype."""

    def __init__(self) -> None:
        self.saved: dict[Any, TensorCopy] = {}
        self._layout: list[Any] = []
        self._batches: list[tuple[list[Tensor], list[int]]] = []  # copies, and their tensors' positions
        self._sources: list[list[Any]] = []  # those tensors
        self._ids: list[int] | None = None  # of the tensors, if they are all ordinary ones or None
        self._tensors: list[Tensor] = []
        self._places: list[int] = []

    def take(self, tensors: dict[Any, Tensor | None]) -> None:
        sources = [local(tensor) if is_copyable(tensor) else None for tensor in tensors.values()]
        if (layout := _layout_of(sources)) != self._layout:
            self._layout = layout
            self._batches = [([*map(torch.empty_like, group.values())], [*group]) for group in alike(sources)]
        copies = {at: copy for batch, places in self._batches for copy, at in zip(batch, places, strict=True)}
        self.saved = {key: TensorCopy(each, copies.get(at)) for at, (key, each) in enumerate(tensors.items())}
        self._sources = [[sources[at] for at in places] for _, places in self._batches]
        are_ordinary = all(each is None or type(each) is Tensor for each in tensors.values())
        are_ordinary = are_ordinary and all(map(operator.is_, sources, tensors.values()))
        self._ids = [*map(id, sources)] if are_ordinary else None
        self._tensors = [each for each in sources if each is not None] if are_ordinary else []
        self._places = _places_of(self._tensors)
        self._copy()

    def take_again(self, tensors: Iterable[Tensor | None]) -> bool:
        """Do as ``take``, far faster, if only the tensors' values have changed. Return whether that is so."""
        if [*map(id, tensors)] != self._ids or _places_of(self._tensors) != self._places:
            return False
        if any(map(_requires_grad, self._tensors)):  # whose copy would join a graph, outside no_grad
            return False
        self._copy()
        return True

    def _copy(self) -> None:
        for (copies, _), sources in zip(self._batches, self._sources, strict=True):
            copy_all_(copies, sources)


def _places_of(tensors: list[Tensor]) -> list[int]:
    """Return what changes when a tensor is resized, or given other data through ``.data``."""
    return [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]


class BufferCopy(Snapshot):
    """The modules' buffers as they were after one optimizer's latest step.

    Attributes:
        saw_forward: Whether a forward has been seen since that step.
    """

    saw_forward = False


def _layout_of(tensors: list[Tensor | None]) -> list[Any]:
    return [None if each is None else (type(each), each.shape, each.dtype, each.device) for each in tensors]


def _is_copy_of(tensor: Tensor | None, saved: TensorCopy) -> bool:
    """Return whether a large tensor is the one that was copied, and its version is still the same."""
    return tensor is not None and tensor is saved.tensor and version(tensor) == saved.version


class Copies:
    """Puts small tensors into a ``Snapshot``, and keeps one copy of each large one, made when it changes.

    Small ones are always copied, because BatchNorm writes to its statistics without bumping their version.
    """

    def __init__(self) -> None:
        self.large: dict[Any, TensorCopy] = {}
        self._unversioned: set[Hashable] = set()  # large ones that were seen to change with no new version
        self._stale: set[Hashable] = set()  # those of them whose copy is from before that

    def take(self, snapshot: Snapshot, tensors: dict[Any, Tensor | None]) -> None:
        small = (
            {key: each for key, each in tensors.items() if key not in self.large} if self.large else tensors
        )
        are_current = (_is_copy_of(tensors.get(key), saved) for key, saved in self.large.items())
        with torch.inference_mode(False), torch.no_grad():  # or the copies could not be written to later
            if self._stale or not (
                all(are_current) and [*small] == [*snapshot.saved] and snapshot.take_again(small.values())
            ):
                self._sort_and_take(snapshot, tensors)

    def _sort_and_take(self, snapshot: Snapshot, tensors: dict[Any, Tensor | None]) -> None:
        """Sort the tensors by size anew, and copy the small ones and the large ones that have changed."""
        small: dict[Any, Tensor | None] = {}
        large: dict[Any, TensorCopy] = {}
        room = HOST_BYTES
        for key, tensor in tensors.items():
            size = local(tensor).nbytes if is_copyable(tensor) else 0
            if tensor is None or size <= LARGE_BYTES or key in self._unversioned:
                small[key] = tensor
                continue
            room -= size
            if (saved := self.large.get(key)) is None:
                on_host = local(tensor).to("cpu", copy=True) if room >= 0 else None
                saved = TensorCopy(tensor, on_host, version(tensor))
            elif not _is_copy_of(tensor, saved):
                saved = TensorCopy(tensor, local(tensor).clone(), version(tensor))
            large[key] = saved
        snapshot.take(small)
        self.large, self._stale = large, set()

    def verify(self) -> None:
        """Find the large tensors that change through ``.data``, and copy them every step from now on."""
        for key, saved in self.large.items():
            assert saved.tensor is not None
            if saved.copy is not None and version(saved.tensor) == saved.version:  # noqa: SIM102
                if not is_same(saved.tensor, saved.copy):
                    self._unversioned.add(key)
                    self._stale.add(key)

    def is_lost(self, key: Hashable, has_stepped: bool) -> bool:
        """Return whether a large tensor has changed, and what it held before the step is not known."""
        if (saved := self.large.get(key)) is None or saved.tensor is None:
            return False
        return (
            version(saved.tensor) != saved.version
            if saved.copy is None
            else has_stepped and key in self._stale
        )
