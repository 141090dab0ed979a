"""Walks an unpickled file, to list its tensors with their places, or to turn it into plain data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nanguard._checkpoints._formats import load, load_safetensors, malformed_as_value_error
from nanguard._checkpoints._pickles import Stub
from nanguard._checkpoints._rules import Place, is_bookkeeping
from nanguard._checkpoints._tensors import AnyTensor, PlainFloats, Region, Stored, whole_number
from nanguard._checkpoints._torch_files import Storage, as_tensor, rebuilt
from nanguard._incident import is_capture


@dataclass(frozen=True)
class Progress:
    """How far training had got, by the file's own account."""

    step: int | None = None  # Under a key such as `global_step`.
    optimizer_step: int | None = None  # In an optimizer's state.
    epoch: int | None = None


@dataclass(frozen=True)
class Contents:
    """The tensors and counters that one file holds."""

    tensors: list[tuple[Place, AnyTensor]]
    counters: Progress
    is_capture: bool = False  # Whether it is nanguard's own record of a bad step.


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
# Left out of names, so that a pickled module's tensors read as in its state dict.
_SILENT_KEYS = ("_modules", "_parameters", "_buffers")
_DEEPEST = 2000
_MOST_FLOATS_NAMED = 1000  # Of a list's NaN and Inf. More are counted together.
_HOLDERS = (Stub, Storage, Stored, dict, list, tuple, set, frozenset)


def read_tree(root: Any) -> Contents:
    """List every tensor in an unpickled checkpoint, and every plain float that is NaN or Inf."""
    tensors: list[tuple[Place, AnyTensor]] = []
    optimizer_step = None
    # Objects refer to each other in circles. The values are kept so that their ids are not used again.
    visited: dict[tuple[int, bool, bool], Any] = {}
    pending = [(Place(), root)]
    while pending:
        place, value = pending.pop()
        if len(place.keys) > _DEEPEST:
            raise ValueError("nested too deeply to be a checkpoint")
        if place.in_optimizer and place.keys[-1:] == ("step",) and optimizer_step is None:
            optimizer_step = _as_step(value)
        is_state = place.in_optimizer or place.in_tensor
        is_scalar = isinstance(value, Stub) and value.name == "scalar"
        value = rebuilt(value)
        if isinstance(value, Stored):
            tensors.append((replace(place, plain=True) if is_scalar and not is_state else place, value))
            continue
        floats = _as_floats(value, by_row=not is_state)
        if floats is not None and not all(math.isfinite(number) for number, _ in floats.values):
            tensors.append((replace(place, plain=not is_state), floats))
        if (mark := (id(value), place.in_optimizer, is_bookkeeping(place))) not in visited:
            visited[mark] = value
            children = [c for c in _children(place, value) if floats is None or type(c[1]) is not float]
            pending.extend(reversed(children))
    counters = Progress(_counter(root, STEP_KEYS), optimizer_step, _counter(root, ("epoch",)))
    return Contents(tensors, counters, is_capture(root))


def read_safetensors(file: Region) -> Contents:
    """List a safetensors file's tensors. Its metadata may hold the step."""
    tensors, metadata = load_safetensors(file)
    steps = (str(metadata.get(key)) for key in STEP_KEYS)
    counters = Progress(next((int(step) for step in steps if step.isdecimal()), None))
    return Contents(
        [(Place((name,), in_state_dict=True), tensor) for name, tensor in tensors.items()], counters
    )


def _counter(root: Any, keys: tuple[str, ...]) -> int | None:
    """Return the first whole number under one of the keys, at the top or in a trainer's state."""
    top = dict(pairs_of(root))
    homes = [top, *(dict(pairs_of(top[key])) for key in COUNTER_HOMES if key in top)]
    counts = (_as_step(home.get(key)) for home in homes for key in keys)
    return next((count for count in counts if count is not None), None)


def _as_floats(value: Any, by_row: bool) -> PlainFloats | None:
    """Return a float as a tensor. With ``by_row``, a list or tuple of floats is one tensor too."""
    if isinstance(value, float):
        return PlainFloats((), ((value, 1),))
    items = value.elements if isinstance(value, Stub) else value
    if not isinstance(items, list | tuple):
        return None
    floats = [item for item in items if type(item) is float]
    nonfinite = Counter(str(item) for item in floats if not math.isfinite(item))  # No NaN equals another.
    is_row = by_row and items is value and len(floats) == len(items)
    if not is_row and nonfinite.total() <= _MOST_FLOATS_NAMED:
        return None
    finite = list(filter(math.isfinite, floats))
    extremes = [(min(finite), 1), (max(finite), 1)] if finite else []  # They tell a mask.
    return PlainFloats((len(items),), (*extremes, *((float(name), n) for name, n in nonfinite.items())))


def _children(place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
    """Yield the items of a container or object that are worth visiting, each with its place."""
    if _is_wrapped_tensor(value):
        yield from _inside_tensor(replace(place, in_tensor=True), value)
        return
    pairs = pairs_of(value)
    keys = {key for key, _ in pairs if isinstance(key, str)}
    if {"state", "param_groups"} <= keys:
        place = replace(place, in_optimizer=True)
    elif _is_state_dict(value, pairs):
        place = replace(place, in_state_dict=True)
    for key, item in pairs:
        if _may_hold_nonfinite(item) or (key == "step" and place.in_optimizer):
            if place.in_tensor:  # The parts go by the name of the whole, which is what the rules know.
                yield place, item
            elif key in _SILENT_KEYS:
                yield replace(place, in_state_dict=key != "_modules"), item
            else:
                yield replace(place, keys=(*place.keys, str(key))), item


def pairs_of(value: Any) -> list[tuple[str | int, Any]]:
    """Return a container's or object's items, each with a key that can be printed."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        return list(enumerate(value))
    elif isinstance(value, Stub):
        pairs = [*value.pairs, *pairs_of(value.elements)]
        if value.name == "OrderedDict" and value.args:  # As Python 2 wrote it.
            pairs += [tuple(pair) for pair in value.args[0]]
        else:
            pairs += enumerate(value.args)
        pairs += _attributes(value.state)
    return [(key if isinstance(key, str | int) else index, item) for index, (key, item) in enumerate(pairs)]


def _attributes(state: Any) -> list[tuple[Any, Any]]:
    """Return an object's attributes, given its pickled state."""
    if isinstance(state, dict):
        return list(state.items())
    if isinstance(state, tuple) and all(part is None or isinstance(part, dict) for part in state):
        return [pair for part in state if part for pair in part.items()]  # __dict__ and __slots__.
    return [] if state is None else [("state", state)]


def _may_hold_nonfinite(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, _HOLDERS)


def _is_state_dict(value: Any, pairs: list[tuple[str | int, Any]]) -> bool:
    if isinstance(value, Stub) and isinstance(value.state, dict) and "_metadata" in value.state:
        return True
    return all(isinstance(key, str) and _is_wrapped_tensor(item) for key, item in pairs)


def _is_wrapped_tensor(value: Any) -> bool:
    return (
        isinstance(value, Stub)
        and value.module.partition(".")[0] == "torch"
        and value.name.startswith("_rebuild_")
    )


def _inside_tensor(place: Place, stub: Stub) -> Iterator[tuple[Place, Any]]:
    """Yield the parts of a Parameter, a subclass such as DTensor, or a sparse or quantised tensor."""
    if stub.name.startswith("_rebuild_parameter"):
        yield replace(place, trainable=stub.args[1] is True), stub.args[0]
    elif stub.name.startswith("_rebuild_from_type"):
        rebuild, _, args, state = stub.args
        yield place, rebuild(*args)
        yield place, state  # A subclass may keep its data in attributes.
    else:
        for arg in stub.args:
            parts = arg if isinstance(arg, tuple) else [arg]
            yield from ((place, part) for part in parts if _may_hold_nonfinite(part))


def _as_step(value: Any) -> int | None:
    if type(value) is int:
        return value
    tensor = as_tensor(value)
    return None if tensor is None else whole_number(tensor)


def read_plain(data: bytes) -> Any:
    """Read a small file whole, as dicts, lists and numpy arrays, and run none of its code.

    An object becomes the dict of its attributes. Raises ``ValueError`` with the cause.
    """
    done: dict[int, tuple[Any, Any]] = {}  # A value is kept so that its id is not used again.

    def plain(stored: Any) -> Any:
        value = rebuilt(stored)
        if isinstance(value, Stored):
            return value.numbers()
        if isinstance(value, Stub) and value.name.startswith("_rebuild_parameter"):
            return plain(value.args[0])
        if not isinstance(value, Stub | dict | list | tuple):
            return value
        if id(value) not in done:
            done[id(value)] = value, None  # What a circle of references finds.
            items = {str(key): plain(item) for key, item in pairs_of(value) if not isinstance(item, type)}
            done[id(value)] = value, list(items.values()) if isinstance(value, list | tuple) else items
        return done[id(value)][1]

    with malformed_as_value_error():
        return plain(load(Region.of(data)))
