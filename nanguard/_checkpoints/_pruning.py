"""Unpickles in bounded memory, by dropping every value that can hold no NaN, Inf or tensor.

A Python object takes ten times the bytes that it has in a pickle, so a list of sample indices or a vocabulary
would need more memory than the model beside it. Values pile up in three places, and each is pruned: lists and
dicts as they are filled, the unpickler's stack, which holds a whole tuple, and its memo.
"""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from nanguard._checkpoints._pickles import Blob, InertUnpickler, Stub
from nanguard._checkpoints._tensors import PIECE, PlainFloats, Region

# Where trainers keep the step, most trusted first.
STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps"),
    *("iteration", "iter_num", "iter", "num_updates", "num_timesteps"),
)
# Where trainers keep their counters, if not at the top.
COUNTER_HOMES = (
    *("train_state", "trainer_state", "training_state", "trainer"),
    *("extra_state", "state", "meta", "app"),
)
# The keys whose values the walk reads even when they are finite. An optimizer's step is under `state/0`.
_KEYS_KEPT = frozenset({*STEP_KEYS, *COUNTER_HOMES, "epoch", "format", "param_groups", "_metadata", 0})
_PRUNED = "\0pruned"  # This key marks a dict that held more than tensors, and so is not a state dict.
_ALWAYS_FINITE = frozenset({int, bool, str, bytes, type(None), type, Blob})
_MOST_FLOATS_KEPT = 1000  # Of a list's NaN and Inf. The rest are only counted.
_LONGEST_SHAPE = 64
_LONGEST_STACK = 1 << 13  # Python fills lists and dicts 1,000 items at a time, so those never reach it.
_TOP_OF_STACK = 256  # These items may be parts of an object that is not finished.
_MEMO_ALWAYS_KEPT = 1 << 14  # A pickle with fewer objects is not searched for the entries that it uses.
_LARGEST_MEMO_INDEX = 1 << 27  # Higher entries are all kept, so that tensor data seldom passes for an index.


class PrunedList:
    """A list, set or long tuple that keeps only the items that may hold NaN, Inf or a tensor."""

    __slots__ = ("_extremes", "_nonfinite", "floats_only", "kept", "length")

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.length = 0
        self.kept: list[tuple[int, Any]] = []
        self.floats_only = True
        self._nonfinite: dict[str, int] = {}  # "nan", "inf" or "-inf" → how many there are.
        self._extremes: tuple[float, ...] = ()  # The least and the greatest finite float.
        self.extend(items)

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self.kept)

    def extend(self, items: Iterable[Any]) -> None:
        """Count the items, and keep those that may hold NaN, Inf or a tensor, with their indices."""
        finite = list(self._extremes)
        for item in items:
            if type(item) is not float:
                self.floats_only = False
                keep = type(item) not in _ALWAYS_FINITE and _may_hold_nonfinite(item)
            elif math.isfinite(item):
                finite.append(item)
                keep = False
            else:
                self._nonfinite[str(item)] = self._nonfinite.get(str(item), 0) + 1
                keep = self.has_every_nonfinite_float
            if keep or self.length < 2:  # Python 2 wrote an OrderedDict's items as [key, value].
                self.kept.append((self.length, item))
            self.length += 1
        self._extremes = (min(finite), max(finite)) if finite else ()

    @property
    def has_every_nonfinite_float(self) -> bool:
        return sum(self._nonfinite.values()) <= _MOST_FLOATS_KEPT

    def floats(self) -> PlainFloats:
        """Return the list's floats as one tensor."""
        counts = Counter(self._extremes) + Counter({float(name): n for name, n in self._nonfinite.items()})
        return PlainFloats((self.length,), tuple(counts.items()))


class _StackBottom(PrunedList):
    """Stands in for the oldest items of a stack that has grown long."""

    __slots__ = ()


def _may_hold_nonfinite(root: Any) -> bool:
    """Return whether a value may hold a NaN, an Inf or a tensor, at any depth."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if type(value) is float:
            if not math.isfinite(value):
                return True
        elif type(value) not in _ALWAYS_FINITE and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                if "param_groups" in value:  # An optimizer with no tensors may still give the step.
                    return True
                pending += value.values()
            elif isinstance(value, tuple | list | PrunedList):
                pending += value
            elif not isinstance(value, Stub):
                return True
            elif value.module.partition(".")[0] not in ("torch", "numpy", "array"):
                pending += (value.args, value.state, value.pairs, value.elements)
            elif not _is_finite_numpy_scalar(value):
                return True
    return False


def _is_finite_numpy_scalar(stub: Stub) -> bool:
    if stub.name != "scalar":
        return False
    dtype, data = stub.args[:2]
    code = dtype.args[0]
    if code[0] not in "fc":
        return code[0] not in "OV"  # An object or a record may hold floats.
    data = data.args[0] if isinstance(data, Stub) else data  # Protocol 2 writes bytes as encode(text).
    data = data.encode("latin-1") if isinstance(data, str) else data
    return bool(np.isfinite(np.frombuffer(data, dtype.state[1] + code)).all())


def _pruned(items: list[Any]) -> PrunedList:
    """Turn the items since a mark into a ``PrunedList``, including those already pruned from the stack."""
    if not isinstance(items[0], _StackBottom):
        return PrunedList(items)
    pruned = PrunedList()
    for slot in PrunedList.__slots__:
        setattr(pruned, slot, getattr(items[0], slot))
    pruned.extend(items[1:])
    return pruned


def _memo_indices_used(region: Region) -> set[int]:
    """Return every memo index above 255 that the rest of a pickle may refer back to.

    It takes the four bytes after each byte that equals LONG_BINGET. Some are only data, which costs a few
    needless entries, and is far faster than parsing the pickle twice.
    """
    used: set[int] = set()
    for start in range(0, region.size, PIECE):
        data = np.frombuffer(region.read(start, min(PIECE + 4, region.size - start)), np.uint8)
        positions = np.flatnonzero(data[:-4] == pickle.LONG_BINGET[0])
        indices = data[positions[:, None] + np.arange(1, 5)].view("<u4")
        used.update(indices[indices < _LARGEST_MEMO_INDEX].tolist())
    return used


class PruningUnpickler(InertUnpickler):
    """An ``InertUnpickler`` whose lists are ``PrunedList``s, and whose dicts lack their finite values."""

    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.reader.on_progress = self._prune_stacks
        self._memoized = 0
        self._used: set[int] | None = None

    def _remember(self, index: int) -> None:
        """Put the top of the stack in the memo, if the pickle may refer back to it."""
        self._memoized += 1
        if _MEMO_ALWAYS_KEPT <= index < _LARGEST_MEMO_INDEX:
            if self._used is None:
                self._used = _memo_indices_used(self.reader.rest())
                self.reader.skip(0)  # The search has moved the stream.
            if index not in self._used:
                return
        self.memo[index] = self.stack[-1]

    def _prune_stacks(self) -> None:
        """Prune the oldest items of each long stack. A tuple of any length waits there until its end."""
        for stack in (*self.metastack, self.stack):
            if len(stack) > _LONGEST_STACK:
                if not isinstance(stack[0], _StackBottom):
                    stack.insert(0, _StackBottom())
                stack[0].extend(stack[1:-_TOP_OF_STACK])
                del stack[1:-_TOP_OF_STACK]

    def _load_tuple(self) -> None:
        """Keep a short tuple whole, as it may be a shape or the arguments that rebuild a tensor."""
        items = self.pop_mark()
        is_table = items and all(isinstance(item, tuple | PrunedList) for item in items)
        self.stack.append(_pruned(items) if is_table or len(items) > _LONGEST_SHAPE else tuple(items))

    def _extend(self, items: list[Any]) -> None:
        """Add items to the list, set or stub on top of the stack."""
        target = self.stack[-1]
        if isinstance(target, Stub):
            target.elements = target.elements or PrunedList()
            target = target.elements
        # TorchScript fills a list of any length at once.
        target.extend([_pruned(items)] if items and isinstance(items[0], _StackBottom) else items)

    def _set_items(self, items: list[Any]) -> None:
        """Add keys and values, which alternate, to the dict or stub on top of the stack."""
        target = self.stack[-1]
        if items and isinstance(items[0], _StackBottom):  # TorchScript again. The keys are lost.
            items = ["items", _pruned(items)]
        pairs = list(zip(items[::2], items[1::2], strict=True))
        kept = [(key, value) for key, value in pairs if key in _KEYS_KEPT or _may_hold_nonfinite(value)]
        for key, value in kept:
            target[key] = value
        if len(kept) < len(pairs):
            target[_PRUNED] = None

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **InertUnpickler.dispatch,
        pickle.EMPTY_LIST[0]: lambda self: self.append(PrunedList()),
        pickle.EMPTY_SET[0]: lambda self: self.append(PrunedList()),
        pickle.TUPLE[0]: _load_tuple,
        pickle.FROZENSET[0]: _load_tuple,
        pickle.APPEND[0]: lambda self: self._extend([self.stack.pop()]),
        pickle.APPENDS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.ADDITEMS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.SETITEM[0]: lambda self: self._set_items([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._set_items(self.pop_mark()),
        pickle.MEMOIZE[0]: lambda self: self._remember(self._memoized),
        pickle.LONG_BINPUT[0]: lambda self: self._remember(int.from_bytes(self.read(4), "little")),
    }
