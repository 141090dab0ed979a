"""Undoes what a bad step did to the buffers."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanguard._incident import kinds
from nanguard._measure.kernels import count, local
from nanguard._names import join
from nanguard._setup import Setup, parameters_of

_LARGE_BYTES = 1 << 18  # larger buffers are copied only when they change
_SPARE_BYTES = 1 << 28  # host memory for copies of those that have not changed yet
Key = tuple[nn.Module, str]


@dataclass
class Saved:
    """The tensor that was bound to a name, and a copy of what it held."""

    tensor: Tensor | None
    copy: Tensor | None = None
    version: int = 0

    def put_back(self, key: Key) -> None:
        module, name = key
        module._buffers[name] = self.tensor
        self.refill()

    def refill(self) -> None:
        if self.tensor is not None and self.copy is not None:
            target = local(self.tensor)
            if target.shape != self.copy.shape:
                target.data = self.copy.to(target.device, copy=True)
            else:  # through .data: a graph that another optimizer still needs may have saved this tensor
                with torch.inference_mode(target.is_inference()):
                    target.data.copy_(self.copy)

    @property
    def value(self) -> Tensor | None:
        return self.tensor if self.copy is None else self.copy


def _copyable(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_quantized


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _same(tensor: Tensor, copy: Tensor) -> bool:
    first, second = local(tensor).detach().to(copy.device), copy
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def _spoiled(now: Tensor | None, before: Tensor | None) -> bool:
    """Whether ``now`` holds a kind of non-finite value that ``before`` did not."""
    found = set() if now is None else set(kinds(count(now)))
    if not found or now is None:
        return False
    if before is None or before.shape != local(now).shape:  # a mask that was built just now
        return "NaN" in found
    return not found <= set(kinds(count(before)))


class _Snapshot:
    """Copies of the small buffers. Taking it again reuses their memory, in one call per dtype."""

    def __init__(self) -> None:
        self.saved: dict[Key, Saved] = {}
        self._tensors: list[Tensor | None] = []
        self._batches: list[tuple[list[Tensor], list[Tensor]]] = []

    def take(self, keys: list[Key], tensors: list[Tensor | None]) -> None:
        same_tensors = len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))
        if same_tensors and all([t.shape for t in a] == [t.shape for t in b] for a, b in self._batches):
            for copies, sources in self._batches:
                torch._foreach_copy_(copies, sources)
            return
        batches: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        self.saved = {key: Saved(tensor) for key, tensor in zip(keys, tensors, strict=True)}
        for saved in self.saved.values():
            if saved.tensor is not None and _copyable(saved.tensor):
                source = local(saved.tensor)
                saved.copy = source.clone()
                copies, sources = batches.setdefault((source.device, source.dtype), ([], []))
                copies.append(saved.copy)
                sources.append(source)
        self._batches = list(batches.values())
        self._tensors = [] if any(t is not None and nn.parameter.is_lazy(t) for t in tensors) else tensors


class Buffers:
    """Saves the buffers after each update, and again before the step's first forward.

    The later copy keeps what the loop did between steps. The earlier one serves where no forward was
    seen, or where the batch had reached a buffer before it. Small buffers are always copied, because
    BatchNorm writes to its statistics without bumping their version.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._restless: set[Key] = set()  # large buffers that were seen to change with no new version
        self.reset()

    def reset(self) -> None:
        self._after_update = [_Snapshot() for _ in self._setup.optimizers]
        self._before_forward = _Snapshot()
        self._large: dict[Key, Saved] = {}
        self._saw_forward = [False for _ in self._after_update]  # since each optimizer's latest step
        self._verified = True
        self._last = 0
        self.refresh()
        for index in range(len(self._after_update)):
            self._take(self._after_update[index])

    def refresh(self) -> None:
        self._registries = [module._buffers for _, module in self._setup.modules]
        self._prefixes = {module: prefix for prefix, module in self._setup.modules}
        self._bound: list[Tensor | None] | None = None

    def name(self, key: Key) -> str:
        return join(self._prefixes.get(key[0], ""), key[1])

    def current(self) -> dict[Key, Tensor | None]:
        return {(m, name): buffer for m in self._prefixes for name, buffer in m._buffers.items()}

    def _take(self, snapshot: _Snapshot) -> None:
        bound = [buffer for registry in self._registries if registry for buffer in registry.values()]
        if not bound:
            return
        with torch.no_grad():
            known = self._bound
            if known is None or len(bound) != len(known) or not all(map(operator.is_, bound, known)):
                self._bound = bound
                self._sort_by_size()
            snapshot.take(*self._small)
            for key, saved in self._large.items():
                assert saved.tensor is not None
                if _version(saved.tensor) != saved.version:
                    self._large[key] = Saved(
                        saved.tensor, local(saved.tensor).clone(), _version(saved.tensor)
                    )

    def _sort_by_size(self) -> None:
        small: dict[Key, Tensor | None] = {}
        large: dict[Key, Saved] = {}
        spare = _SPARE_BYTES
        for key, buffer in self.current().items():
            size = local(buffer).nbytes if _copyable(buffer) else 0
            if buffer is None or size <= _LARGE_BYTES or key in self._restless:
                small[key] = buffer
                continue
            spare -= size
            saved = self._large.get(key)
            if saved is None or saved.tensor is not buffer:
                device = "cpu" if saved is None else buffer.device
                copy = local(buffer).to(device, copy=True) if spare >= 0 or saved else None
                saved = Saved(buffer, copy, _version(buffer))
            large[key] = saved
        self._small, self._large = (list(small), list(small.values())), large

    def before_forward(self) -> None:
        self._take(self._before_forward)
        self._saw_forward = [True] * len(self._saw_forward)

    def after_step(self, index: int) -> None:
        self._take(self._after_update[index])
        self._saw_forward[index] = self._verified = False
        self._last = index

    def verify(self) -> None:
        """Find the large buffers that change through ``.data``, and copy them every step from now on."""
        for key, saved in self._large.items():
            assert saved.tensor is not None
            unversioned = saved.copy is not None and _version(saved.tensor) == saved.version
            if unversioned and saved.copy is not None and not _same(saved.tensor, saved.copy):
                self._restless.add(key)
                self._bound = None

    def before_step(self, index: int) -> Iterator[tuple[Key, Saved]]:
        """Each buffer as it was when the optimizer's step began."""
        own = self._after_update[index].saved
        latest = self._before_forward if self._saw_forward[self._last] else self._after_update[self._last]
        owners = self._owners()
        for key, saved in latest.saved.items():
            if owners.get(key[0]) == {index}:  # another optimizer's update did not end this buffer's step
                saved = (self._before_forward.saved if self._saw_forward[index] else own).get(key, saved)
            older = own.get(key, saved)
            yield key, older if older is not saved and _spoiled(saved.value, older.value) else saved
        yield from self._large.items()

    def _owners(self) -> dict[nn.Module, set[int]]:
        """With several optimizers, those that train the smallest module around each buffer."""
        if len(self._setup.optimizers) == 1:
            return {}
        trainers = {id(p): i for i, each in enumerate(self._setup.optimizers) for p in parameters_of(each)}
        owners: dict[nn.Module, set[int]] = {}
        for module in self._prefixes:  # parents come first
            if found := {trainers[id(p)] for p in module.parameters() if id(p) in trainers}:
                owners.update(dict.fromkeys(module.modules(), found))
        return owners

    def restore(self, index: int, only_spoiled: bool, innocent: Set[int] = frozenset()) -> Collection[str]:
        """Put the buffers back, and return the names of those whose change could not be undone.

        The modules of ``innocent`` optimizers keep their finite changes: their steps are still to come.
        """
        current, lost, owners = self.current(), [], self._owners()
        self.verify()
        for key, saved in list(self.before_step(index)):
            now = current.pop(key, None)
            inexact = key in self._large and self._is_inexact(key, saved, now)
            rebuilt_cache = key[1] in key[0]._non_persistent_buffers_set and _is_resized(now, saved)
            spared = owners.get(key[0], {index}) <= innocent
            if _is_converted(now, saved):
                inexact = True
            elif not (only_spoiled or inexact or rebuilt_cache or spared) or _spoiled(now, saved.value):
                saved.put_back(key)
            if inexact and not only_spoiled:
                lost.append(self.name(key))
        if not only_spoiled:  # what is left was registered by this very step
            lost += [self.name(key) for key in current if key[1] not in key[0]._non_persistent_buffers_set]
        return lost

    def _is_inexact(self, key: Key, saved: Saved, now: Tensor | None) -> bool:
        if saved.copy is None:
            return now is saved.tensor and now is not None and _version(now) != saved.version
        return key in self._restless and not self._verified  # the copy may be several steps old


def _is_resized(now: Tensor | None, saved: Saved) -> bool:
    """A cache that has grown must stay so: the module remembers its size in a plain attribute."""
    return now is not None and (saved.value is None or local(now).shape != local(saved.value).shape)


def _is_converted(now: Tensor | None, saved: Saved) -> bool:
    """Whether the buffer was materialised or moved, as by ``model.to``, since it was saved."""
    if now is None or saved.tensor is None:
        return False
    was_lazy = saved.copy is None and now is saved.tensor and _copyable(now) and now.nbytes <= _LARGE_BYTES
    return was_lazy or now.device != saved.tensor.device
