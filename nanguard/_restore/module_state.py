"""Undoes what a bad step did to the modules' buffers, and to the state that they carry in attributes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from nanguard._incident import total
from nanguard._measure.kernels import count_nonfinite, local
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._restore.attributes import TensorAttributes
from nanguard._restore.copies import (
    LARGE_BYTES,
    Copies,
    Slot,
    Snapshot,
    TensorCopy,
    are_spoiled,
    is_copyable,
    refill,
)
from nanguard._torch.modules import is_persistent, join, own_buffers
from nanguard._training import Setup, parameters_of


def put_back(buffers: Iterable[tuple[Slot, TensorCopy]]) -> None:
    buffers = list(buffers)
    for (module, name), saved in buffers:
        own_buffers(module)[name] = saved.tensor
    refill(saved for _, saved in buffers)


class ModuleState:
    """Saves the buffers after each update, and again before the step's first forward.

    The later copy keeps what the loop did between steps. The earlier one serves where no forward was
    seen, or where the batch had reached a buffer before it.
    """

    def __init__(self, setup: Setup, options: Options, optimizers: int) -> None:
        self._setup, self._options = setup, options
        self._copies, self._carried = Copies(), TensorAttributes(setup, options)
        self._after_update = [Snapshot() for _ in range(optimizers)]
        self._before_forward = Snapshot()
        self.reset()

    def reset(self) -> None:
        """The modules have been given another state."""
        self._saw_forward = [False] * len(self._after_update)  # since each optimizer's latest step
        self._last: int | None = None  # the optimizer that stepped last
        self._copies.large.clear()
        self.follow_new_modules()
        for snapshot in self._after_update:
            self._take(snapshot)

    def follow_new_modules(self) -> None:
        """Look the modules up again. Their buffers are saved from the next forward or step on."""
        self._carried.refresh()
        self._prefixes = {id(module): prefix for prefix, module in self._setup.modules}
        self._tables = [(module, own_buffers(module)) for _, module in self._setup.modules]
        self._bare_tables = [table for _, table in self._tables]  # to see at once that all are empty

    def name(self, key: Slot) -> str:
        return join(self._prefixes.get(id(key.module), ""), key.name)

    def current(self) -> dict[Slot, Tensor | None]:
        return {
            Slot(module, name): each
            for module, table in self._tables
            if table
            for name, each in table.items()
        }

    def named(self) -> dict[str, Tensor | None]:
        return {self.name(key): buffer for key, buffer in self.current().items()}

    def _take(self, snapshot: Snapshot) -> None:
        if snapshot.saved or any(self._bare_tables):
            self._copies.take(snapshot, self.current())

    def awaits_forward(self) -> bool:
        """Return whether no forward has been seen since the latest step."""
        return not self._saw_forward[self._last or 0]

    def before_forward(self) -> None:
        if self.awaits_forward():
            self._take(self._before_forward)
            self._carried.before_forward()
            self._saw_forward = [True] * len(self._saw_forward)

    def after_step(self, index: int) -> None:
        self._take(self._after_update[index])
        self._carried.after_step()
        self._saw_forward[index], self._last = False, index

    def verify(self) -> None:
        """Call it when the state is known to be sound: it looks for state that is not being copied yet."""
        self._copies.verify()
        self._carried.refresh()

    def before_step(self, index: int) -> Iterator[tuple[Slot, TensorCopy]]:
        """Each buffer as it was when the optimizer's step began."""
        own, last, now = self._after_update[index].saved, self._last or 0, self.current()
        latest = dict((self._before_forward if self._saw_forward[last] else self._after_update[last]).saved)
        owners = self._owners()
        for key, saved in latest.items():
            if owners.get(key[0]) == {index}:  # another optimizer's update did not end this buffer's step
                latest[key] = (self._before_forward.saved if self._saw_forward[index] else own).get(
                    key, saved
                )
        older = {key: own[key] for key, saved in latest.items() if own.get(key, saved) is not saved}
        spoiled = are_spoiled([(latest[key].value, saved.value) for key, saved in older.items()])
        for (key, saved), is_spoiled in zip(older.items(), spoiled, strict=True):
            # functional_call lends a module other tensors for the length of one forward.
            was_lent = now.get(key) is saved.tensor is not latest[key].tensor
            if was_lent or (is_spoiled and not self._options.exempts(self.name(key))):
                latest[key] = saved
        yield from (latest | self._copies.large).items()

    def _owners(self) -> dict[nn.Module, set[int]]:
        """With several optimizers, those that train the smallest module around each buffer."""
        if len(self._after_update) == 1:
            return {}
        trainers = {id(p): i for i, each in enumerate(self._setup.optimizers) for p in parameters_of(each)}
        owners: dict[nn.Module, set[int]] = {}
        for module, _ in self._tables:  # parents come first
            if found := {trainers[id(p)] for p in module.parameters() if id(p) in trainers}:
                owners.update(dict.fromkeys(module.modules(), found))
        return owners

    def _changes(self, index: int) -> list[tuple[Slot, TensorCopy, Tensor | None, bool]]:
        """Each buffer's saved and present tensor, and whether it has gone non-finite."""
        current, before = self.current(), dict(self.before_step(index))
        spoiled = are_spoiled([(current.get(key), saved.value) for key, saved in before.items()])
        return [
            (key, saved, current.get(key), is_spoiled and not self._options.exempts(self.name(key)))
            for (key, saved), is_spoiled in zip(before.items(), spoiled, strict=True)
        ]

    def spoiled(self) -> list[str]:
        return [self.name(key) for key, _, _, is_spoiled in self._changes(0) if is_spoiled]

    def restore(self, index: int, only_non_finite: bool) -> list[str]:
        """Put the buffers back, and return the names of those whose change could not be undone.

        The modules of other optimizers keep their finite changes, which are for those steps to undo.
        """
        self._copies.verify()
        changes, owners, wanted, lost = self._changes(index), self._owners(), [], []
        for key, saved, now, is_spoiled in changes:
            is_converted = _is_converted(now, saved)
            is_lost = is_converted or self._copies.is_lost(key, has_stepped=self._last is not None)
            is_others = index not in owners.get(key[0], {index})
            is_left = only_non_finite or is_lost or is_others or is_rebuilt_cache(key, saved)
            wanted += [(key, saved)] * (not is_converted and (is_spoiled or not is_left))
            lost += [key] * is_lost
        put_back(wanted)
        self._carried.restore()
        self._carried.refresh()
        known = {key for key, *_ in changes}
        made = [key for key in self.current() if key not in known and is_persistent(*key)]
        return [] if only_non_finite else list(map(self.name, lost + made))

    def mend_carried(self) -> None:
        self._carried.restore()


def is_rebuilt_cache(key: Slot, saved: TensorCopy) -> bool:
    """A cache that has grown must stay so: the module remembers its size in a plain attribute."""
    if is_persistent(*key) or (now := own_buffers(key[0]).get(key[1])) is None:
        return False
    return saved.value is None or local(now).shape != local(saved.value).shape


def _is_converted(now: Tensor | None, saved: TensorCopy) -> bool:
    """Whether the buffer was materialised or moved, as by ``model.to``, since it was saved."""
    if now is None or saved.tensor is None:
        return False
    was_lazy = saved.copy is None and now is saved.tensor and is_copyable(now) and now.nbytes <= LARGE_BYTES
    return was_lazy or now.device != saved.tensor.device


class BatchDropper:
    """The backward still runs, as the other ranks wait for its reductions. Only what it adds is zero."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup = setup
        self.buffers = ModuleState(setup, options, optimizers=1)  # whose steps are micro-batches
        self._hooks = Patches()

    def drops(self, loss: Tensor) -> bool:
        """Call it before the loss's backward reaches a parameter."""
        if not total(count_nonfinite([loss])[0][0]):
            return False
        for leaf in self._setup.leaves():
            if leaf.requires_grad:
                self._hooks.on_undo(leaf.register_hook(torch.zeros_like).remove)
        return True

    def after_backward(self, was_dropped: bool) -> None:
        self._hooks.undo()
        if was_dropped:
            self.buffers.restore(0, only_non_finite=False)
        self.buffers.after_step(0)
