"""Tensors that modules carry from step to step in plain attributes: hidden states, banks, metrics' sums."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._measure.kernels import local
from nanguard._names import is_wrapper, join
from nanguard._options import Options
from nanguard._restore.copies import (
    LARGE_BYTES,
    SPARE_BYTES,
    Copies,
    Key,
    Saved,
    Snapshot,
    is_copyable,
    kinds_in,
    refill,
)
from nanguard._setup import Setup
from nanguard._tree import leaves, rebuild, tensors_in

_MOST_LEAVES = 64  # of a longer list, only the length is kept
_CONTAINERS = (tuple, list, dict, deque)


@dataclass
class _Record:
    """The attributes at one moment: their tensors' copies, and new containers around those tensors."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    values: dict[Key, Any] = field(default_factory=dict)
    lengths: dict[Key, int] = field(default_factory=dict)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, _CONTAINERS):
        return []
    if len(value) > _MOST_LEAVES:
        return (
            [leaf for _, leaf in islice(leaves(value[-1]), _MOST_LEAVES)] if isinstance(value, list) else []
        )
    found = [
        leaf for _, leaf in islice(leaves(list(value) if type(value) is deque else value), _MOST_LEAVES + 1)
    ]
    return found if len(found) <= _MOST_LEAVES or isinstance(value, list) else []


class Carried:
    """Only ``refresh`` and ``restore`` walk over every attribute. A clean step sees those with tensors."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup, self._options = setup, options
        self._copies = Copies()
        self._after_step, self._before_forward = _Record(), _Record()
        self._torchs_own = frozenset(vars(nn.Module()))

    def _attributes(self) -> dict[Key, Any]:
        return {
            Key(module, name): value
            for prefix, module in self._setup.modules
            if not is_wrapper(module)
            for name, value in vars(module).items()
            if name not in self._torchs_own
            and (value is None or isinstance(value, (Tensor, *_CONTAINERS)))
            and not self._options.exempts(join(prefix, name))
        }

    def _is_state(self, leaf: Any) -> bool:
        """Not a parameter, nor what is recomputed from parameters and would be costly or unsafe to copy."""
        if not isinstance(leaf, Tensor) or not is_copyable(leaf):
            return False
        is_cheap = not self._setup.is_sharded and leaf.grad_fn is not None and leaf.nbytes <= LARGE_BYTES
        return is_cheap or not (leaf.requires_grad or isinstance(leaf, nn.Parameter))

    def refresh(self) -> None:
        self._slots: list[Key] = []
        self._untouched: set[Key] = set()
        self._unset: set[Key] = set()
        spare = SPARE_BYTES
        buffers = {id(buffer) for model in self._setup.models for buffer in model.buffers()}
        for slot, value in self._attributes().items():
            tensors = [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]
            is_state = tensors and all(self._is_state(each) and id(each) not in buffers for each in tensors)
            if is_state and (size := sum(local(each).nbytes for each in tensors)) <= spare:
                spare -= size
                self._slots.append(slot)
            elif value is None:
                self._unset.add(slot)
            elif tensors or len(value):
                self._untouched.add(slot)
        self._after_step = _Record(self._after_step.snapshot)
        self.after_step()

    def _take(self, record: _Record) -> None:
        tensors: dict[Any, Tensor | None] = {}
        record.values, record.lengths = {}, {}
        for slot in self._slots:
            value = vars(slot[0]).get(slot[1])
            if type(value) is list and len(value) > _MOST_LEAVES:
                record.lengths[slot] = len(value)
                continue
            value = list(value) if type(value) is deque else value
            record.values[slot] = value = rebuild(value, _detached)
            tensors.update(((slot, at), tensor) for at, tensor in enumerate(tensors_in(value)))
        self._copies.take(record.snapshot, tensors)

    def before_forward(self) -> None:
        if self._slots:
            self._take(self._before_forward)

    def after_step(self) -> None:
        self._before_forward.values, self._before_forward.lengths = {}, {}
        if self._slots:
            self._take(self._after_step)

    def _saved(self, record: _Record, slot: Key) -> list[Saved]:
        everything = record.snapshot.saved | self._copies.large
        places = ((slot, at) for at, _ in enumerate(tensors_in(record.values.get(slot))))
        return [everything[place] for place in places if place in everything]

    def restore(self) -> None:
        """Where a module carries a NaN or +Inf that it did not, put back all that it carries."""
        older, newer = self._after_step, self._before_forward
        now = {slot: value for slot, value in self._attributes().items() if slot not in self._untouched}
        held = {slot: _new_tensors(value, older.lengths.get(slot, 0)) for slot, value in now.items()}
        found = _poison_in(held)
        if not any(found.values()):
            return
        usual, later = (
            _poison_in({slot: [saved.value for saved in self._saved(record, slot)] for slot in now})
            for record in (older, newer)
        )
        spoiled = {slot for slot in now if found[slot] - usual[slot]}
        record = older if any(later[slot] - usual[slot] for slot in now) else newer
        for module in {id(slot.module) for slot in spoiled}:
            never_copied = {}
            for slot in (slot for slot in now if id(slot.module) == module):
                if slot in self._slots:
                    self._put_back(record if slot in record.values or slot in record.lengths else older, slot)
                else:
                    never_copied[slot] = now[slot]
            self._mend(never_copied, spoiled)

    def _put_back(self, record: _Record, slot: Key) -> None:
        if slot in record.lengths:
            _assign(slot, vars(slot[0])[slot[1]][: record.lengths[slot]])
        else:
            refill(self._saved(record, slot))
            _assign(slot, rebuild(record.values[slot], lambda leaf: leaf))

    def _mend(self, values: dict[Key, Any], spoiled: set[Key]) -> None:
        """One module's attributes. Its lists of one length lose the same entries, as they may be paired."""
        lists = {slot: list(value) for slot, value in values.items() if isinstance(value, list | deque)}
        entries = {
            (slot, at): list(tensors_in(entry))
            for slot in spoiled & lists.keys()
            for at, entry in enumerate(lists[slot])
        }
        bad = {(len(lists[slot]), at) for (slot, at), kinds in _poison_in(entries).items() if kinds}
        for slot, value in values.items():
            if slot in spoiled and slot in self._unset:
                _assign(slot, None)
            elif slot in lists:
                _assign(slot, [each for at, each in enumerate(lists[slot]) if (len(value), at) not in bad])
            elif slot in spoiled:  # It did not exist, but other code may count on it by now.
                _assign(slot, rebuild(value, lambda leaf: _finite(leaf) if self._is_state(leaf) else leaf))


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) and leaf.grad_fn is not None else leaf


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().nan_to_num(0.0, 0.0, -torch.inf) if tensor.is_floating_point() else tensor


def _new_tensors(value: Any, known: int) -> list[Any]:
    found = tensors_in(list(value)[known:]) if isinstance(value, list | deque) else _leaves(value)
    return [leaf for leaf in found if isinstance(leaf, Tensor) and is_copyable(leaf) and not _is_weight(leaf)]


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (
        tensor.numel() > 0 and not local(tensor).untyped_storage().size()
    )


def _poison_in(groups: dict[Any, list[Any]]) -> dict[Any, set[str]]:
    """-Inf is taken for a mask."""
    found = iter(kinds_in([tensor for tensors in groups.values() for tensor in tensors]))
    return {
        key: {kind for _ in tensors for kind in next(found)} - {"-Inf"} for key, tensors in groups.items()
    }


def _assign(slot: Key, value: Any) -> None:
    """Others may hold the module's list or dict, so that is changed in place."""
    module, name = slot
    present = vars(module).get(name)
    if isinstance(present, list | deque) and isinstance(value, list):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        vars(module)[name] = value
