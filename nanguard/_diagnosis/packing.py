"""Converts a call's arguments to what ``torch.load(weights_only=True)`` accepts, and back again.

This is the released format of captures, so it cannot give way to pickle, which would run code on loading, or
to ``replay.python_state``, which saves live objects in place.

Each node is a scalar, or a tuple of a tag and its parts. A class is stored by name. It is looked up among the
modules that are imported already, and its constructor is not called.
"""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._tree import SCALARS, attributes, is_batch_object, native_base, slots_of

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor without its subclass, and without the rest of a storage that it is a view of.

    ``torch.save`` would store all of that storage, which may be a whole dataset.
    """
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    tensor = tensor.as_subclass(Tensor)
    return tensor if tensor.untyped_storage().nbytes() <= tensor.nbytes else tensor.to("cpu", copy=True)


def pack(value: Any, modules: Mapping[int, str], above: tuple[int, ...] = ()) -> Any:
    """Convert a value to nodes. Of what cannot be stored, only the name of its class is kept.

    ``modules`` has the names of the model's modules by id. ``above`` has the ids of the containers that the
    value is in, to end cycles.
    """
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"

    def each(children: Any) -> list[Any]:
        return [pack(child, modules, (*above, id(value))) for child in children]

    def pairs(children: Any) -> list[Any]:
        return list(zip(each(children.keys()), each(children.values()), strict=True))

    if kind in SCALARS:
        return ("bytes", list(value)) if kind is bytes else value
    if isinstance(value, Tensor):
        return "tensor", plain(value), value.requires_grad, value.device.type != "cpu"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubcU":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return "array", raw, value.dtype.str, list(value.shape), isinstance(value, np.generic)
    if isinstance(value, torch.dtype | torch.device | torch.Size):
        return "value", value
    if isinstance(value, Enum):
        return "enum", name, value.name, pack(value.value, modules)
    if id(value) in modules:
        return "module", modules[id(value)]
    if id(value) in above or isinstance(value, nn.Module | type):
        return "missing", name
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", name, list(value._fields), each(value)
    if kind is dict:
        return "dict", pairs(value)
    if isinstance(value, Mapping):
        return "mapping", name, pairs(value), pairs(attributes(value))
    for tag, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return tag, each(value)
    if is_dataclass(value) or kind in (SimpleNamespace, argparse.Namespace) or is_batch_object(value):
        return "object", name, pairs(attributes(value))
    return "missing", name


class Unpacker:
    """Rebuilds the values that ``pack`` converted, and collects remarks on what came back changed."""

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._modules, self._device = modules, device
        self.remarks: dict[str, None] = {}  # about what did not come back as it was

    def __call__(self, node: Any) -> Any:
        """Return the value that ``pack`` has turned into this node."""
        match node:
            case ("value", value):
                return value
            case ("bytes", values):
                return bytes(values)
            case ("tensor", tensor, requires_grad, was_on_device):
                return tensor.to(self._device if was_on_device else "cpu").requires_grad_(requires_grad)
            case ("array", raw, dtype, shape, is_scalar):
                array = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ("module", name):
                return self._modules[name]
            case ("missing", name):
                self.remarks[f"a {name} could not be stored, and is None"] = None
                return None
            case ("enum", name, member, value):
                kind = self._class(name, Enum)
                return kind[member] if kind else self(value)
            case ("namedtuple", name, fields, items):
                kind = self._class(name, tuple) or collections.namedtuple("Batch", fields)
                return tuple.__new__(kind, map(self, items))
            case ("dict", items):
                return self._dict(items)
            case ("mapping", name, items, state):
                return self._mapping(name, self._dict(items), self._dict(state))
            case ("object", name, state):
                return _made(self._class(name, object) or SimpleNamespace, self._dict(state))
            case (tag, items):
                return _SEQUENCES[tag](map(self, items))
        if type(node) not in SCALARS:
            raise ValueError(f"unknown entry {type(node).__name__}")
        return node

    def _dict(self, items: Any) -> dict[Any, Any]:
        return {self(key): self(value) for key, value in items}

    def _mapping(self, name: str, items: dict[Any, Any], state: dict[str, Any]) -> Any:
        """Rebuild a mapping as its own class, or as a dict if that cannot be done."""
        kind = self._class(name, Mapping)
        if kind is None or not (state or issubclass(kind, dict)):
            return items
        mapping = _made(kind, state)
        if isinstance(mapping, dict):  # any other keeps its items in its attributes
            base: Any = native_base(type(mapping))
            for key, value in items.items():
                base.__setitem__(mapping, key, value)
        return mapping

    def _class(self, name: str, base: type) -> Any:
        """Return the imported class of this name, or ``None``.

        One with ``__del__`` would run code, and is refused.
        """
        module, _, qualified = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and issubclass(found, base) and not hasattr(found, "__del__"):
            return found
        self.remarks[f"the class {name} is not imported, so a plain container stands in for it"] = None
        return None


def _made(kind: type, state: dict[str, Any]) -> Any:
    """Return an instance with the given attributes, without running any code of its class."""
    base: Any = next((each for each in (dict, SimpleNamespace) if issubclass(kind, each)), object)
    value = base.__new__(kind)
    for name, each in state.items():
        if name in slots_of(type(value)):
            slots_of(type(value))[name].__set__(value, each)
        else:
            object.__getattribute__(value, "__dict__")[name] = each
    return value
