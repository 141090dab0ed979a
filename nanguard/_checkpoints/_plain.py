"""Reads a small file whole, as dicts, lists and numpy arrays, and runs none of its code."""

from __future__ import annotations

from typing import Any

from nanguard._checkpoints._formats import load, malformed_as_value_error
from nanguard._checkpoints._rebuild import rebuilt
from nanguard._checkpoints._tensors import Region, Stored
from nanguard._checkpoints._tree import pairs_of
from nanguard._checkpoints._unpickler import InertUnpickler, Stub


def read_plain(data: bytes) -> Any:
    """An object becomes the dict of its attributes. Raises ``ValueError`` with the cause."""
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
        return plain(load(Region.of(data), InertUnpickler))
