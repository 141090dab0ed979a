"""Restores the tensors that modules keep in plain attributes: hidden states, memory banks, metrics' sums."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.copies import (
    HOST_BYTES,
    LARGE_BYTES,
    Copies,
    Slot,
    Snapshot,
    TensorCopy,
    is_copyable,
    kinds_in,
    refill,
)
from nanguard._core.extension import Extension
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._options import Options
from nanguard._torch.modules import is_wrapper, join
from nanguard._torch.tensors import Stamp, stamp
from nanguard._tree import rebuild

_FEW = 64  # tensors of one attribute. So many are copied at every step, and more only when they change
_MOST_FOLLOWED = 4096  # entries of one attribute that a clean step looks into
_CONTAINERS = (tuple, list, dict, deque)


class Attributes(Extension):
    """Has the modules' tensor attributes saved and restored with their buffers."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def module_state(self, training: Training) -> TensorAttributes:
        return TensorAttributes(training, self._options)


class _Contents:
    """An attribute's value, a shallow copy of each container in it, and the tensors in those.

    A container that would take the entries past ``most`` is copied but not looked into, because a list of
    outputs may grow by an entry at every step.
    """

    def __init__(self, value: Any, most: float = _MOST_FOLLOWED) -> None:
        self.value = value
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[Tensor] = []
        waiting: list[Any] = [(self.value,)]
        seen = set()
        for container in waiting:
            if id(container) in seen:
                continue
            seen.add(id(container))
            entries = container.values() if isinstance(container, dict) else container
            if _is_mutable(container):
                self.containers.append(
                    (container, (dict if isinstance(container, dict) else list)(container))
                )
            if len(entries) <= most:
                most -= len(entries)
                self.tensors += [entry for entry in entries if isinstance(entry, Tensor)]
                waiting += [entry for entry in entries if isinstance(entry, _CONTAINERS)]


@dataclass
class _Record:
    """The followed attributes at one moment, with copies of the tensors of those that have few."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    contents: dict[Slot, _Contents] = field(default_factory=dict)


class TensorAttributes:
    """Saves the attributes that hold tensors at each step, and restores them if a bad step leaves a NaN.

    Only ``refresh`` and ``restore`` look at every attribute. One that has no copy, because it is new or too
    large, is made finite instead.

    Attributes:
        followed: The attributes that are copied at each step.
    """

    def __init__(self, training: Training, options: Options) -> None:
        self._training, self._options = training, options
        self._copies = Copies()
        self._many: dict[int, TensorCopy] = {}  # by id, the copies for attributes with many tensors
        self._many_stamp: Stamp = {}
        self._after_step, self._before_forward = _Record(), _Record()
        self.followed: list[Slot] = []
        self._unreadable: set[Slot] = set()
        self._torchs_own = frozenset(vars(nn.Module()))

    def _attributes(self) -> dict[Slot, Any]:
        return {
            Slot(module, name): value
            for prefix, module in self._training.modules
            if not is_wrapper(module)
            for name, value in vars(module).items()
            if name not in self._torchs_own
            and (value is None or isinstance(value, (Tensor, *_CONTAINERS)))
            and Slot(module, name) not in self._unreadable
            and not self._options.exempts(join(prefix, name))
        }

    def _is_state(self, tensor: Tensor) -> bool:
        """Tell state from parameters, buffers and FSDP's views of its weights."""
        if not is_copyable(tensor) or id(tensor) in self._buffer_ids or isinstance(tensor, nn.Parameter):
            return False
        is_result = not self._training.is_sharded and _has_graph(tensor)
        return (is_result or not tensor.requires_grad) and not _is_freed(tensor)

    def _is_copied(self, tensor: Tensor) -> bool:
        """Return whether a tensor is state, and no large result that is new at every step."""
        return self._is_state(tensor) and (tensor.nbytes <= LARGE_BYTES or not _has_graph(tensor))

    def _state_in(self, value: Any) -> list[Tensor]:
        return list(filter(self._is_state, _Contents(value, most=math.inf).tensors))

    def _past_unreadable(self, action: Callable[[], None]) -> None:
        """Run an action, and again without the attributes that it could not read.

        Under ``torch.compile(mode="reduce-overhead")`` an attribute may hold the output of a CUDA graph. The
        graph's next run frees that, and any use of it then raises. So it is no state, and is left alone.
        """
        try:
            action()
        except RuntimeError:
            held = {slot: _Contents(value, math.inf).tensors for slot, value in self._attributes().items()}
            for record in (self._after_step, self._before_forward):
                for slot, contents in record.contents.items():
                    held[slot] = held.get(slot, []) + contents.tensors
            if not (unreadable := {slot for slot in held if not all(map(_is_readable, held[slot]))}):
                raise
            self._unreadable |= unreadable
            self.followed = [slot for slot in self.followed if slot not in unreadable]
            action()

    def refresh(self) -> None:
        """Find the attributes to follow. Call it only when their values are known to be acceptable."""
        self._past_unreadable(self._refresh)

    def _refresh(self) -> None:
        """Follow the attributes that fit into the room for copies, and note what the others hold now."""
        self._buffer_ids = {id(buffer) for model in self._training.models for buffer in model.buffers()}
        attributes, uncopied, room = self._attributes(), {}, HOST_BYTES
        self._unset = {slot for slot, value in attributes.items() if value is None}
        self._lengths = {
            slot: len(each) for slot, each in attributes.items() if isinstance(each, list | deque)
        }
        self.followed = []
        for slot, value in attributes.items():
            if not (state := self._state_in(value)):
                continue
            size = sum(local(each).nbytes for each in _Contents(value).tensors if self._is_state(each))
            is_followed = size <= room and all(map(self._is_copied, state))
            if is_followed:
                room -= size
                self.followed.append(slot)
            if not is_followed or len(state) > _FEW:
                uncopied[slot] = state
        # The non-finite values that are meant, where no copy shows them.
        self._usual = _bad_kinds_in(uncopied)
        self._before_forward.contents = {}
        self._take(self._after_step)

    # Every step

    def before_forward(self) -> None:
        self._past_unreadable(partial(self._take, self._before_forward))

    def after_step(self) -> None:
        self._before_forward.contents = {}
        self._past_unreadable(partial(self._take, self._after_step))

    def _take(self, record: _Record) -> None:
        record.contents = {
            slot: _Contents(_detached(vars(slot.module).get(slot.name))) for slot in self.followed
        }
        few: dict[Any, Tensor | None] = {}
        many: list[Tensor] = []
        for slot, contents in record.contents.items():
            if len(contents.tensors) > _FEW:
                many += contents.tensors
            else:
                few.update(
                    ((slot, at), each) for at, each in enumerate(contents.tensors) if self._is_copied(each)
                )
        self._copies.take(record.snapshot, few)
        if many or self._many:
            self._copy_changed(many)

    def _copy_changed(self, tensors: list[Tensor]) -> None:
        before, now = self._many_stamp, stamp(tensors)
        by_id = dict(zip(map(id, tensors), tensors, strict=True))
        for key in before.keys() - now.keys():
            del self._many[key]
        for key, _ in now.items() - before.items():
            tensor = by_id[key]
            is_copied = self._is_copied(tensor) and tensor.nbytes * len(now) <= HOST_BYTES
            self._many[key] = TensorCopy(tensor, local(tensor).detach().clone() if is_copied else None)
        self._many_stamp = now

    # After a bad step

    def _saved(self, record: _Record, slot: Slot) -> list[TensorCopy]:
        tensors = record.contents[slot].tensors if slot in record.contents else []
        if len(tensors) > _FEW:
            found: Iterable[TensorCopy | None] = (self._many.get(id(each)) for each in tensors)
        else:
            few = record.snapshot.saved | self._copies.large
            found = (few.get((slot, at)) for at in range(len(tensors)))
        return [saved for saved in found if saved is not None and saved.copy is not None]

    def restore(self) -> None:
        """Where a module holds a NaN or +Inf that it did not, restore all of that module's attributes."""
        self._past_unreadable(self._restore)

    def _restore(self) -> None:
        """Put back the newest copy that has no new kind of bad value, and clean what is left without one."""
        older, newer, slots = self._after_step, self._before_forward, list(self._attributes())
        if not any((found := self._bad_kinds_now(slots)).values()):
            return
        usual, later = (
            _bad_kinds_in({slot: [saved.copy for saved in self._saved(record, slot)] for slot in slots})
            for record in (older, newer)
        )
        usual = {slot: kinds | self._usual.get(slot, set()) for slot, kinds in usual.items()}
        modules = {id(slot.module) for slot in slots if found[slot] - usual[slot]}
        record = older if not newer.contents or any(later[slot] - usual[slot] for slot in slots) else newer
        slots = [slot for slot in slots if id(slot.module) in modules]
        for slot in slots:
            if slot in record.contents:
                refill(self._saved(record, slot))
                for container, entries in record.contents[slot].containers:
                    _set_entries(container, entries)
                vars(slot.module)[slot.name] = record.contents[slot].value
        left = {slot for slot, kinds in self._bad_kinds_now(slots).items() if kinds - usual[slot]}
        for module in {id(slot.module) for slot in left}:
            self._make_finite([slot for slot in slots if id(slot.module) == module], left)

    def _bad_kinds_now(self, slots: list[Slot]) -> dict[Slot, set[str]]:
        return _bad_kinds_in({slot: self._state_in(vars(slot.module)[slot.name]) for slot in slots})

    def _make_finite(self, slots: list[Slot], bad_slots: set[Slot]) -> None:
        """Clean one module's attributes without a copy to go by.

        A list that has grown loses its bad new entries, and the module's other new lists of that length lose
        the same ones, as they may be paired. Any other bad element becomes 0.
        """
        values = {slot: vars(slot.module)[slot.name] for slot in slots}
        lists = {slot: list(values[slot]) for slot in slots if isinstance(values[slot], list | deque)}
        lists = {slot: entries for slot, entries in lists.items() if slot not in self.followed}
        new_entries = {
            (slot, at): self._state_in(lists[slot][at])
            for slot in bad_slots & lists.keys()
            for at in range(self._lengths.get(slot, 0), len(lists[slot]))
        }
        bad = {(len(lists[slot]), at) for (slot, at), kinds in _bad_kinds_in(new_entries).items() if kinds}
        for slot, entries in lists.items():
            first_new = self._lengths.get(slot, 0)
            kept = [
                each for at, each in enumerate(entries) if at < first_new or (len(entries), at) not in bad
            ]
            _set_entries(values[slot], kept)
        for slot in bad_slots & values.keys():
            if slot in self._unset:
                vars(slot.module)[slot.name] = None
            else:
                vars(slot.module)[slot.name] = self._finite(values[slot])

    def _finite(self, value: Any) -> Any:
        """Set bad elements to 0, in new tensors: an old one may also be a part of the dataset."""
        if isinstance(value, Tensor):
            is_bad = self._is_state(value) and kinds_in([value])[0] - {"-Inf"}
            return value.detach().nan_to_num(0.0, 0.0, -torch.inf) if is_bad else value
        if isinstance(value, tuple):
            return rebuild(value, self._finite, _is_mutable)
        if isinstance(value, dict):
            _set_entries(value, {key: self._finite(entry) for key, entry in value.items()})
        elif _is_mutable(value):
            _set_entries(value, list(map(self._finite, value)))
        return value


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | deque)


def _has_graph(tensor: Tensor) -> bool:
    try:
        return tensor.requires_grad and not tensor.is_leaf
    except RuntimeError:  # one of several views of a weight, as from chunk(), that an update has outdated
        return True


def _detached(value: Any) -> Any:
    """Return a value without its graph, which must not outlive the module's own reference to it."""

    def detach(leaf: Any) -> Any:
        return leaf.detach() if isinstance(leaf, Tensor) and _has_graph(leaf) else leaf

    return rebuild(value, detach, _is_mutable) if isinstance(value, Tensor | tuple) else value


def _is_freed(tensor: Tensor) -> bool:
    """FSDP leaves views of its weights in attributes, and frees their memory after each use."""
    return tensor.numel() > 0 and not local(tensor).untyped_storage().size()


def _is_readable(tensor: Tensor) -> bool:
    try:
        if is_copyable(tensor) and not _is_freed(tensor):
            local(tensor).detach().clone()
    except RuntimeError:
        return False
    return True


def _bad_kinds_in(groups: dict[Any, list[Any]]) -> dict[Any, set[str]]:
    """Find the kinds of non-finite value in each group of tensors. -Inf is taken for a mask."""
    found = iter(kinds_in([tensor for tensors in groups.values() for tensor in tensors]))
    return {
        key: {kind for _ in tensors for kind in next(found)} - {"-Inf"} for key, tensors in groups.items()
    }


def _set_entries(container: Any, entries: Any) -> None:
    """Change a container in place, as others may hold it. One that is as it should be may be read-only."""
    now, wanted = (
        [*each, *each.values()] if isinstance(each, dict) else each for each in (container, entries)
    )
    if list(map(id, now)) != list(map(id, wanted)):
        container.clear()
        if isinstance(container, dict):
            for key, entry in entries.items():  # not update, with which a Counter adds
                container[key] = entry
        else:
            container.extend(entries)
