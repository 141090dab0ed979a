"""Finds NaN and Inf in values that are not a known statistic, so that none goes unseen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_SPELT_OUT = frozenset({"NaN", "Infinity", "-Infinity"})  # As strict JSON writers put them.


@dataclass(frozen=True)
class Stray:
    key: str
    indices: tuple[int, ...]
    shape: tuple[int, ...]


def strays(key: str, value: Any) -> Iterator[Stray]:
    """Takes any nesting. A ``None`` is NaN among numbers, and "not computed" anywhere else."""
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from strays(f"{key}/{inner}", item)
        return
    if hasattr(value, "tolist"):  # An array or a tensor.
        value = value.tolist()
    if isinstance(value, list | tuple):
        try:
            numbers = np.array(value, dtype=np.float64)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # Ragged, or not only numbers.
            for index, item in enumerate(value):
                yield from strays(f"{key}/{index}", item)
            return
        bad = np.flatnonzero(~np.isfinite(numbers))
        if bad.size and not all(item is None for item in value):
            yield Stray(key, tuple(bad.tolist()), numbers.shape)
    elif (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, str) and value in _SPELT_OUT
    ):
        yield Stray(key, (0,), ())
