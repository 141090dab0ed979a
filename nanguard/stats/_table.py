"""Validates contributors' statistics, and stacks them in one table for each feature.

A contributor is one of the things pooled: a dataset, an episode or a file. There may be 100,000 of them, and
a small numpy array for each statistic of each would take several times the memory of its numbers. So a table
packs each row into a byte buffer as it arrives.
"""

from __future__ import annotations

import math
import re
import reprlib
import sys
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MOMENTS_AND_RANGE = frozenset({"min", "max", "mean", "std"})
_QUANTILE = re.compile(r"[qp]\d+|median")  # Octo spells q01 as p01.


def is_statistic(key: object) -> bool:
    return key in _MOMENTS_AND_RANGE or (isinstance(key, str) and _QUANTILE.fullmatch(key) is not None)


def quantile_level(statistic: str) -> float:
    """Return a quantile's level: 0.01 for ``q01`` and ``p1``, 1 for ``q100``, and 0.999 for ``q999``."""
    if statistic == "median":
        return 0.5
    digits = statistic[1:]
    return int(digits) / 100 if len(digits) <= 2 or digits == "100" else float(f"0.{digits}")


def locate(dataset: str | None, feature: str | None) -> str:
    """Return the start of a message, such as ``bridge, feature 'action': ``."""
    parts = [] if dataset is None else [dataset]
    if feature is not None:
        parts.append(f"feature {feature!r}")
    return ", ".join(parts) + ": " if parts else ""


class Table:
    """One feature's statistics, with a row for each contributor."""

    def __init__(self, feature: str | None) -> None:
        self.feature = feature
        self.shape: tuple[int, ...] = ()
        self.names: list[str] = []  # Each row's contributor.
        self.positions: list[int] = []  # Of each row among all contributors, some of which lack the feature.
        self.counts: list[float | None] = []
        self.unknown: dict[str, None] = {}  # Keys with no rule for pooling, in the order seen.
        self.unknown_nonfinite: list[tuple[str, UnknownKey]] = []  # Each with its contributor.
        self._rows: dict[str, array[int]] = {}  # Statistic → the rows that have it.
        self._values: dict[str, bytearray] = {}  # Statistic → its values in those rows, as float64.

    @property
    def statistics(self) -> list[str]:
        return list(self._rows)

    def column(self, statistic: str) -> tuple[NDArray[np.int64], Floats]:
        """Return the rows that have a statistic, and its flattened values in them."""
        rows = np.frombuffer(self._rows[statistic], dtype=np.int64)
        values = np.frombuffer(self._values[statistic], dtype=np.float64)
        return rows, values.reshape(len(rows), math.prod(self.shape))

    def add(self, name: str, position: int, stats: object) -> None:
        """Validate one contributor's statistics, and add them as a row."""
        try:
            if not isinstance(stats, Mapping):
                raise ValueError(f"expected a mapping such as {{'mean': ...}}, got {reprlib.repr(stats)}")
            arrays = _arrays(stats)
            count = _count(stats.get("count"))
            for statistic, values in arrays.items():
                self._match_shape(statistic, values.shape)
                self._rows.setdefault(statistic, array("q")).append(len(self.names))
                self._values.setdefault(statistic, bytearray()).extend(values.tobytes())
        except ValueError as error:
            raise ValueError(f"{locate(name, self.feature)}{error}") from None
        for key, value in stats.items():
            # `nonfinite` is FiniteStats' account of what it left out, not a statistic.
            if key not in arrays and key not in ("count", "nonfinite") and value is not None:
                self.unknown[str(key)] = None
                self.unknown_nonfinite += ((name, found) for found in nonfinite_keys(str(key), value))
        self.names.append(name)
        self.positions.append(position)
        self.counts.append(count)

    def _match_shape(self, statistic: str, shape: tuple[int, ...]) -> None:
        if shape == self.shape or not self._rows:
            self.shape = shape
        elif {shape, self.shape} == {(), (1,)}:  # torchmetrics squeezes (1,) to (); LeRobot does not.
            self.shape = (1,)
        else:
            other = f"{self.names[0]} has" if self.names else f"{next(iter(self._rows))} has"
            raise ValueError(f"{statistic} has shape {shape}, but {other} shape {self.shape}")


def add_contributor(tables: dict[str, Table], name: str, position: int, features: object) -> None:
    """Add one dataset's feature → statistics to the tables, opening a table for each new feature."""
    if not isinstance(features, Mapping):
        raise ValueError(f"{name}: expected a mapping of feature to statistics, got {reprlib.repr(features)}")
    for feature, stats in features.items():
        if feature not in tables:
            tables[feature] = Table(feature)
        tables[feature].add(name, position, stats)


def as_floats(what: str, value: Any) -> Floats:
    """Convert an array, tensor, nested list or number to float64, with ``None`` as NaN."""
    try:
        if type(value) is list:
            try:
                return np.array(value, dtype=np.float64)
            except (TypeError, RuntimeError):  # Tensors that numpy cannot take as they are.
                return np.array([as_floats(what, item) for item in value])
        torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
        if torch is not None and isinstance(value, torch.Tensor):
            value = value.detach().cpu()
            value = value.numpy() if value.is_complex() else value.double().numpy()
        if np.iscomplexobj(value):
            raise TypeError
        return np.ma.filled(np.ma.asarray(value, dtype=np.float64), np.nan)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{what} must be real numbers in rows of equal length, got {reprlib.repr(value)}"
        ) from None


def _arrays(stats: Mapping[Any, Any]) -> dict[str, Floats]:
    """Return a contributor's known statistics as float64 arrays."""
    given = {key: value for key, value in stats.items() if is_statistic(key)}
    if not given:
        raise ValueError(f"no min, max, mean, std or quantile among the keys {reprlib.repr(list(stats))}")
    arrays = {key: as_floats(key, value) for key, value in given.items() if value is not None}
    if len(arrays) < len(given):
        # A bare null is NaN where a bare number would do. In place of an array it is how openpi says "not
        # computed", which is no fault unless normalisation needs the array.
        shape = next((values.shape for values in arrays.values()), ())
        for key in given:
            if key not in arrays and (key in ("mean", "std") or (shape == () and not key.startswith("q"))):
                arrays[key] = np.full(shape, np.nan)
    for key, values in arrays.items():
        if values.size == 0:
            raise ValueError(f"{key} is empty")
    return arrays


def _count(value: object) -> float | None:
    if value is None:
        return None
    values = as_floats("count", value)
    if values.size != 1:
        raise ValueError(f"count must be one number, got shape {values.shape}")
    count = float(values.item())
    if -math.inf < count < 0:
        raise ValueError(f"count is negative ({count:g})")
    return count


_NONFINITE_STRINGS = frozenset({"NaN", "Infinity", "-Infinity"})  # As strict JSON writers put them.


@dataclass(frozen=True)
class UnknownKey:
    """A key that is not a known statistic, and holds NaN or Inf."""

    key: str  # Nested keys are joined by `/`.
    indices: tuple[int, ...]  # Flat indices of the NaN and Inf.
    shape: tuple[int, ...]  # That of the key's value.


def nonfinite_keys(key: str, value: Any) -> Iterator[UnknownKey]:
    """Yield the keys that hold NaN or Inf in a value of any nesting.

    A ``None`` is NaN among numbers, and means "not computed" anywhere else.
    """
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from nonfinite_keys(f"{key}/{inner}", item)
        return
    if hasattr(value, "tolist"):  # An array or a tensor.
        value = value.tolist()
    if isinstance(value, list | tuple):
        try:
            numbers = np.array(value, dtype=np.float64)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # Ragged, or not only numbers.
            for index, item in enumerate(value):
                yield from nonfinite_keys(f"{key}/{index}", item)
            return
        bad = np.flatnonzero(~np.isfinite(numbers))
        if bad.size and not all(item is None for item in value):
            yield UnknownKey(key, tuple(bad.tolist()), numbers.shape)
    elif (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, str) and value in _NONFINITE_STRINGS
    ):
        yield UnknownKey(key, (0,), ())
