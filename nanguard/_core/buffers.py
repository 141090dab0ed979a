"""Undoes what a bad step did to the modules: their buffers, their tensor attributes and DDP's comm hooks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.copies import (
    LARGE_BYTES,
    Copies,
    Slot,
    Snapshot,
    TensorCopy,
    have_gone_non_finite,
    is_copyable,
    refill,
)
from nanguard._core.gradients import BackwardRecord, count_losses
from nanguard._core.kernels import count_nonfinite, local, zero_nonfinite_elements_
from nanguard._core.training import Training, parameters_of
from nanguard._extensions.attributes import TensorAttributes
from nanguard._extensions.spikes import RunningStatistics
from nanguard._incident import total
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._torch.distributed import comm_hook_states
from nanguard._torch.modules import is_a, is_persistent, join, own_buffers
from nanguard._tree import tensors_in

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def put_back(buffers: Iterable[tuple[Slot, TensorCopy]]) -> None:
    """Give each module its saved buffer again, with the values that it had."""
    buffers = list(buffers)
    for (module, name), saved in buffers:
        own_buffers(module)[name] = saved.tensor
    refill(saved for _, saved in buffers)


class ModuleState:
    """Saves the modules' buffers and tensor attributes after each update, and again before the next forward.

    The later copy keeps what the loop did between steps. The earlier one serves where no forward was seen, or
    where the batch had reached a buffer before that forward.

    Attributes:
        awaits_forward: Whether no forward has been seen since the latest step.
    """

    def __init__(self, training: Training, options: Options, optimizers: int) -> None:
        self._training, self._options = training, options
        self._copies, self.attributes = Copies(), TensorAttributes(training, options)
        self._after_update = [Snapshot() for _ in range(optimizers)]
        self._before_forward = Snapshot()
        self.reset()

    def reset(self) -> None:
        """Start over, because the modules have been given another state."""
        self._saw_forward = [False] * len(self._after_update)  # since each optimizer's latest step
        self._last: int | None = None  # the optimizer that stepped last
        self.awaits_forward = True
        self._copies.large.clear()
        self.follow_new_modules()
        for snapshot in self._after_update:
            self._take(snapshot)

    def follow_new_modules(self) -> None:
        """Look the modules up again. Their buffers are saved from the next forward or step on."""
        self.attributes.refresh()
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
        if snapshot.saved or any(self._bare_tables):
            self._copies.take(snapshot, self.current())

    def before_forward(self) -> None:
        if self.awaits_forward:
            self._take(self._before_forward)
            if self.attributes.followed:
                self.attributes.before_forward()
            self._saw_forward, self.awaits_forward = [True] * len(self._saw_forward), False

    def after_step(self, index: int) -> None:
        self._take(self._after_update[index])
        if self.attributes.followed:
            self.attributes.after_step()
        self._saw_forward[index], self._last, self.awaits_forward = False, index, True

    def find_new_state(self) -> None:
        """Look for state that is not being copied yet. Call it only when an audit has passed."""
        self._copies.verify()
        self.attributes.refresh()

    def before_step(self, index: int = 0) -> Iterator[tuple[Slot, TensorCopy]]:
        """Yield each buffer as it was when the optimizer's step began."""
        own, last, now = self._after_update[index].saved, self._last or 0, self.current()
        latest = dict((self._before_forward if self._saw_forward[last] else self._after_update[last]).saved)
        owners = self._owners()
        for slot, saved in latest.items():
            if owners.get(slot[0]) == {index}:  # another optimizer's update did not end this buffer's step
                latest[slot] = (self._before_forward.saved if self._saw_forward[index] else own).get(
                    slot, saved
                )
        older = {slot: own[slot] for slot, saved in latest.items() if own.get(slot, saved) is not saved}
        are_bad = have_gone_non_finite([(latest[slot].value, saved.value) for slot, saved in older.items()])
        for (slot, saved), went_bad in zip(older.items(), are_bad, strict=True):
            # functional_call lends a module other tensors for the length of one forward.
            was_lent = now.get(slot) is saved.tensor is not latest[slot].tensor
            if was_lent or (went_bad and not self._options.exempts(self.name(slot))):
                latest[slot] = saved
        yield from (latest | self._copies.large).items()

    def _owners(self) -> dict[nn.Module, set[int]]:
        """With several optimizers, find those that train the smallest module around each buffer."""
        if len(self._after_update) == 1:
            return {}
        trainers = {id(p): i for i, each in enumerate(self._training.optimizers) for p in parameters_of(each)}
        owners: dict[nn.Module, set[int]] = {}
        for module, _ in self._tables:  # parents come first
            if found := {trainers[id(p)] for p in module.parameters() if id(p) in trainers}:
                owners.update(dict.fromkeys(module.modules(), found))
        return owners

    def _changes(self, index: int) -> list[tuple[Slot, TensorCopy, Tensor | None, bool]]:
        """List each buffer's saved and present tensor, and whether it has gone non-finite."""
        current, before = self.current(), dict(self.before_step(index))
        are_bad = have_gone_non_finite([(current.get(slot), saved.value) for slot, saved in before.items()])
        return [
            (slot, saved, current.get(slot), went_bad and not self._options.exempts(self.name(slot)))
            for (slot, saved), went_bad in zip(before.items(), are_bad, strict=True)
        ]

    def running_statistics(self, index: int) -> list[RunningStatistics]:
        """List the running statistics of the layers that are in training mode. Nothing is read."""
        is_alone = len(self._after_update) == 1
        before = (
            self._before_forward if is_alone and self._saw_forward[0] else self._after_update[index]
        ).saved
        found = []
        for module, table in self._tables:
            if "running_var" in table and "running_mean" in table and module.training:
                copies = (before.get(Slot(module, name)) for name in _STATISTICS)
                mean, variance, batches = (saved and saved.copy for saved in copies)
                four = mean, table["running_mean"], variance, table["running_var"]
                is_exempt = self._options.exempt and self._options.exempts(
                    self.name(Slot(module, "running_var"))
                )
                if not is_exempt and _are_vectors_alike(four):
                    found.append(RunningStatistics(self._prefixes[id(module)], *four, batches))  # type: ignore
        return found

    def non_finite_buffers(self) -> list[str]:
        """Name the buffers that have gone non-finite since the step began."""
        return [self.name(slot) for slot, _, _, went_bad in self._changes(0) if went_bad]

    def restore(self, index: int, only_non_finite: bool) -> list[str]:
        """Put the buffers back, and return the names of those whose change could not be undone.

        The modules of other optimizers keep their finite changes, which are for those steps to undo.
        """
        self._copies.verify()
        changes, owners, wanted, lost = self._changes(index), self._owners(), [], []
        for slot, saved, now, went_bad in changes:
            is_converted = _is_converted(now, saved)
            is_lost = is_converted or self._copies.is_lost(slot, has_stepped=self._last is not None)
            is_others = index not in owners.get(slot[0], {index})
            is_left = only_non_finite or is_lost or is_others or is_rebuilt_cache(slot, saved)
            wanted += [(slot, saved)] * (not is_converted and (went_bad or not is_left))
            lost += [slot] * is_lost
        put_back(wanted)
        self.attributes.restore()
        self.attributes.refresh()
        known = {slot for slot, *_ in changes}
        made = [slot for slot in self.current() if slot not in known and is_persistent(*slot)]
        return [] if only_non_finite else list(map(self.name, lost + made))


def _are_vectors_alike(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    is_vector = type(first) is Tensor and first.ndim == 1 and len(first) > 0
    return is_vector and all(
        type(each) is Tensor and each.shape == first.shape and each.device == first.device for each in tensors
    )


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


class BatchDropper:
    """Gives zero weight to a backward whose loss is non-finite, for ``policy="drop"``.

    The backward still runs, as the other ranks wait for its reductions. Only what it adds is zero.
    """

    def __init__(self, training: Training, options: Options) -> None:
        self._training = training
        self.module_state = ModuleState(training, options, optimizers=1)  # whose steps are micro-batches
        self._hooks = Patches()

    def drops(self, backward: BackwardRecord) -> bool:
        """Return whether a backward is dropped. Call it before that reaches a parameter."""
        if not total(count_losses([backward])[0]):
            return False
        stepped = (each for optimizer in self._training.optimizers for each in parameters_of(optimizer))
        # The optimizer may have been given a parameter since the training was last looked up.
        for leaf in {id(each): each for each in (*self._training.leaves(), *stepped)}.values():
            if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                self._hooks.on_undo(leaf.register_hook(torch.zeros_like).remove)
        return True

    def after_backward(self, was_dropped: bool) -> None:
        self._hooks.undo()
        if was_dropped:
            self.module_state.restore(0, only_non_finite=False)
        self.module_state.after_step(0)


def reset_comm_hooks(training: Training) -> None:
    """Clear the error term that a compressing DDP hook carries on, in which a bad gradient would stay.

    Every rank must call it, as PowerSGD's ranks have to start again from the same random matrices.
    """
    for state in (state for ddp in training.ddp for state in comm_hook_states(ddp)):
        if is_a(state, "PowerSGDState"):
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()
            continue
        held = tensors_in(
            [state, getattr(state, "__dict__", None), *map(state.__getattribute__, _slots(state))]
        )
        tensors = [tensor for tensor in held if id(tensor) not in training.names]
        zero_nonfinite_elements_(
            [
                tensor
                for tensor, (counts, _) in zip(tensors, count_nonfinite(tensors), strict=True)
                if total(counts)
            ]
        )


def _slots(state: object) -> list[str]:
    return [name for name in getattr(state, "__slots__", ()) if hasattr(state, name)]
