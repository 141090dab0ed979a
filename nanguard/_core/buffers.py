"""Undoes what a bad step did to the modules' buffers, and to whatever extensions save with those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from operator import methodcaller
from typing import Any, Protocol

from torch import Tensor, nn

from nanguard._core.copies import (
    LARGE_BYTES,
    BufferCopy,
    Copies,
    Slot,
    Snapshot,
    TensorCopy,
    have_gone_non_finite,
    is_copyable,
    refill,
)
from nanguard._core.guarded_optimizer import GuardedOptimizer, parameters_of
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._options import Options
from nanguard._torch.modules import is_persistent, join, own_buffers

_values = methodcaller("values")


def put_back(buffers: Iterable[tuple[Slot, TensorCopy]]) -> None:
    """Give each module its saved buffer again, with the values that it had."""
    buffers = list(buffers)
    for (module, name), saved in buffers:
        own_buffers(module)[name] = saved.tensor
    refill(saved for _, saved in buffers)


class SavedModuleState(Protocol):
    """More of the modules' state, which an extension saves and restores with the buffers.

    Attributes:
        followed: What it saves at each step. If that is empty, a clean step does not call it.
    """

    followed: list[Any]

    def refresh(self) -> None:
        """Look for what to follow. The present values are known to be acceptable."""

    def before_forward(self) -> None: ...

    def after_step(self) -> None: ...

    def restore(self) -> None:
        """Put back whatever has gone non-finite."""


class ModuleState:
    """Saves the modules' buffers after each update, and again before the next forward.

    The later copy keeps what the loop did between steps. The earlier one serves where no forward was seen, or
    where the batch had reached a buffer before that forward. Where a method is given no optimizer, it goes by
    the first.

    Attributes:
        awaits_forward: Whether no forward has been seen since the latest step.
        more: What extensions save with the buffers.
    """

    def __init__(
        self,
        training: Training,
        options: Options,
        optimizers: Sequence[GuardedOptimizer],
        more: Sequence[SavedModuleState],
    ) -> None:
        self._training, self._options, self._optimizers, self.more = training, options, optimizers, more
        self._copies, self._before_forward = Copies(), Snapshot()
        self._after_update = [each.buffer_copy for each in optimizers] or [BufferCopy()]
        self.reset()

    def reset(self) -> None:
        """Start over, because the modules have been given another state."""
        self._last: BufferCopy | None = None  # that of the optimizer that stepped last
        self.awaits_forward = True
        self._copies.large.clear()
        self.follow_new_modules()
        for copy in self._after_update:
            self._take(copy)
            copy.saw_forward = False

    def follow_new_modules(self) -> None:
        """Look the modules up again. Their buffers are saved from the next forward or step on."""
        for each in self.more:
            each.refresh()
        self._prefixes = {id(module): prefix for prefix, module in self._training.modules}
        self._tables = [(module, own_buffers(module)) for _, module in self._training.modules]
        self._bare_tables = [table for _, table in self._tables]  # to see at once that all are empty

    def name(self, slot: Slot) -> str:
        return join(self._prefixes.get(id(slot.module), ""), slot.name)

    def current(self) -> dict[Slot, Tensor | None]:
        tables = compress(self._tables, self._bare_tables)  # those that are not empty
        return {Slot(module, name): each for module, table in tables for name, each in table.items()}

    def named_buffers(self) -> dict[str, Tensor | None]:
        return {self.name(slot): buffer for slot, buffer in self.current().items()}

    def _take(self, snapshot: Snapshot) -> None:
        buffers = chain.from_iterable(map(_values, filter(None, self._bare_tables)))
        if self._copies.large or not snapshot.take_again(buffers):
            self._copies.take(snapshot, self.current())

    def _copy_of(self, optimizer: GuardedOptimizer | None) -> BufferCopy:
        return optimizer.buffer_copy if optimizer else self._after_update[0]

    def before_forward(self) -> None:
        if self.awaits_forward:
            if self._before_forward.saved or any(self._bare_tables):
                self._take(self._before_forward)
            for each in self.more:
                if each.followed:
                    each.before_forward()
            for copy in self._after_update:
                copy.saw_forward = True
            self.awaits_forward = False

    def after_step(self, optimizer: GuardedOptimizer | None) -> None:
        copy = optimizer.buffer_copy if optimizer else self._after_update[0]
        if copy.saved or any(self._bare_tables):
            self._take(copy)
        for each in self.more:
            if each.followed:
                each.after_step()
        copy.saw_forward, self._last, self.awaits_forward = False, copy, True

    def find_new_state(self) -> None:
        """Look for state that is not being copied yet. Call it only when an audit has passed."""
        self._copies.verify()
        for each in self.more:
            each.refresh()

    def latest_copies(self, optimizer: GuardedOptimizer) -> dict[Slot, TensorCopy]:
        """Return the small buffers from before the optimizer's step, unexamined and so with no read."""
        own = optimizer.buffer_copy
        return (self._before_forward if own.saw_forward and len(self._after_update) == 1 else own).saved

    def before_step(self, optimizer: GuardedOptimizer | None = None) -> Iterator[tuple[Slot, TensorCopy]]:
        """Yield each buffer as it was when the optimizer's step began."""
        copy, last, now = self._copy_of(optimizer), self._last or self._after_update[0], self.current()
        own, latest = copy.saved, dict((self._before_forward if last.saw_forward else last).saved)
        owners = self._owners()
        for slot, saved in latest.items():
            if owners.get(slot[0]) == {copy}:  # another optimizer's update did not end this buffer's step
                latest[slot] = (self._before_forward.saved if copy.saw_forward else own).get(slot, saved)
        older = {slot: own[slot] for slot, saved in latest.items() if own.get(slot, saved) is not saved}
        are_bad = have_gone_non_finite([(latest[slot].value, saved.value) for slot, saved in older.items()])
        for (slot, saved), went_bad in zip(older.items(), are_bad, strict=True):
            # functional_call lends a module other tensors for the length of one forward.
            was_lent = now.get(slot) is saved.tensor is not latest[slot].tensor
            if was_lent or (went_bad and not self._options.exempts(self.name(slot))):
                latest[slot] = saved
        yield from (latest | self._copies.large).items()

    def _owners(self) -> dict[nn.Module, set[BufferCopy]]:
        """Find the copies of the optimizers that train the smallest module around each buffer, if several."""
        if len(self._after_update) == 1:
            return {}
        held = [(each.buffer_copy, set(map(id, parameters_of(each)))) for each in self._optimizers]
        owners: dict[nn.Module, set[BufferCopy]] = {}
        for module, _ in self._tables:  # parents come first
            if found := {copy for copy, ids in held if not ids.isdisjoint(map(id, module.parameters()))}:
                owners.update(dict.fromkeys(module.modules(), found))
        return owners

    def _changes(
        self, optimizer: GuardedOptimizer | None
    ) -> list[tuple[Slot, TensorCopy, Tensor | None, bool]]:
        """List each buffer's saved and present tensor, and whether it has gone non-finite."""
        current, before = self.current(), dict(self.before_step(optimizer))
        are_bad = have_gone_non_finite([(current.get(slot), saved.value) for slot, saved in before.items()])
        return [
            (slot, saved, current.get(slot), went_bad and not self._options.exempts(self.name(slot)))
            for (slot, saved), went_bad in zip(before.items(), are_bad, strict=True)
        ]

    def non_finite_buffers(self) -> list[str]:
        """Name the buffers that have gone non-finite since the step began."""
        return [self.name(slot) for slot, _, _, went_bad in self._changes(None) if went_bad]

    def restore(self, optimizer: GuardedOptimizer | None, only_non_finite: bool) -> list[str]:
        """Put the buffers back, and return the names of those whose change could not be undone.

        The modules of other optimizers keep their finite changes, which are for those steps to undo.
        """
        self._copies.verify()
        changes, owners, wanted, lost = self._changes(optimizer), self._owners(), [], []
        for slot, saved, now, went_bad in changes:
            is_converted = _is_converted(now, saved)
            is_lost = is_converted or self._copies.is_lost(slot, has_stepped=self._last is not None)
            is_others = slot[0] in owners and self._copy_of(optimizer) not in owners[slot[0]]
            is_left = only_non_finite or is_lost or is_others or is_rebuilt_cache(slot, saved)
            wanted += [(slot, saved)] * (not is_converted and (went_bad or not is_left))
            lost += [slot] * is_lost
        put_back(wanted)
        for each in self.more:
            each.restore()
            each.refresh()
        known = {slot for slot, *_ in changes}
        made = [slot for slot in self.current() if slot not in known and is_persistent(*slot)]
        return [] if only_non_finite else list(map(self.name, lost + made))


def is_rebuilt_cache(slot: Slot, saved: TensorCopy) -> bool:
    """Tell a cache that has grown. It must stay so, as the module remembers its size in a plain attribute."""
    if is_persistent(*slot) or (now := own_buffers(slot[0]).get(slot[1])) is None:
        return False
    return saved.value is None or local(now).shape != local(saved.value).shape


def _is_converted(now: Tensor | None, saved: TensorCopy) -> bool:
    """Return whether a buffer was materialised or moved, as by ``model.to``, since it was saved."""
    if now is None or saved.tensor is None:
        return False
    was_lazy = saved.copy is None and now is saved.tensor and is_copyable(now) and now.nbytes <= LARGE_BYTES
    return was_lazy or now.device != saved.tensor.device
