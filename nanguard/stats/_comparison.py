"""Compares a dataset's stored statistics with its frames, in one pass and without keeping the frames.

Stored statistics are often rounded, sampled or pooled. So only a difference that spoils normalisation counts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanguard.stats._findings import abridge
from nanguard.stats._table import Floats, is_statistic, quantile_level

_MARGIN = 0.5  # Of a stored band's width. A value beyond that is normalised to more than 2.
_SHARE = 0.02  # Of the frames that may lie beyond the margin, on top of the quantile's own.
_SHIFT, _FACTOR = 0.5, 2.0  # By how many std a mean may be off, and by what factor a std.
_ROUNDING = 1e-3  # Of a dimension's magnitude. A float32 std from a sum of squares is no closer.


@dataclass(frozen=True)
class Mismatch:
    """A stored statistic that the frames contradict."""

    feature: str
    statistic: str
    indices: list[int]  # Flat, within a frame.
    stored: list[float]  # For each of the indices, as are the rest.
    frames_min: list[float]
    frames_max: list[float]
    frames_mean: list[float]
    frames_std: list[float]

    def __str__(self) -> str:
        return (
            f"feature {self.feature!r}: {self.statistic} does not fit the frames at flat indices "
            f"{abridge(tuple(self.indices))}. At {self.indices[0]} it is {self.stored[0]:.3g}, and they span "
            f"{self.frames_min[0]:.3g} to {self.frames_max[0]:.3g}, with mean {self.frames_mean[0]:.3g} and "
            f"std {self.frames_std[0]:.3g}"
        )


class Comparison:
    """One feature's stored statistics, and the sums over its finite values that can contradict them."""

    def __init__(self, feature: str, statistics: Mapping[str, Any]) -> None:
        self._feature = feature
        self._stored = stored = {
            key: np.array(value, np.float64).ravel() for key, value in statistics.items() if is_statistic(key)
        }
        self.size = size = max(map(len, stored.values()), default=0)
        self._count, self._mean, self._squares = np.zeros((3, size))
        self._min, self._max = np.full(size, np.inf), np.full(size, -np.inf)
        levels = {key: quantile_level(key) for key in stored.keys() - {"min", "max", "mean", "std"}}
        outer = sorted(levels, key=levels.__getitem__)
        # For each end of a band: its sign, its other end, and the share of the frames that may lie beyond.
        self._ends: dict[str, tuple[int, str, float]] = {}
        if {"min", "max"} <= stored.keys():
            self._ends |= {"min": (-1, "max", 0), "max": (1, "min", 0)}
        if len(outer) > 1:
            low, high = outer[0], outer[-1]
            self._ends |= {low: (-1, high, levels[low] + _SHARE), high: (1, low, 1 - levels[high] + _SHARE)}
        self._beyond = {key: np.zeros(size) for key in self._ends}

    @np.errstate(all="ignore")
    def add(self, frames: Floats) -> None:
        """Add some frames, a row for each."""
        is_finite = np.isfinite(frames)
        count = is_finite.sum(axis=0)
        mean = frames.sum(axis=0, where=is_finite) / np.maximum(count, 1)
        shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += ((frames - mean) ** 2).sum(axis=0, where=is_finite) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count
        self._min = np.minimum(self._min, frames.min(axis=0, initial=np.inf, where=is_finite))
        self._max = np.maximum(self._max, frames.max(axis=0, initial=-np.inf, where=is_finite))
        for key, (sign, other, _) in self._ends.items():
            end = self._stored[key]
            margin = _MARGIN * abs(end - self._stored[other]) + _rounding(end)
            self._beyond[key] += (is_finite & (sign * (frames - end) > margin)).sum(axis=0)

    @np.errstate(all="ignore")
    def mismatches(self) -> list[Mismatch]:
        return list(self._mismatches(np.sqrt(self._squares / self._count)))

    def _mismatches(self, std: Floats) -> Iterator[Mismatch]:
        """A dimension with no finite frame has a NaN ``std``, and so contradicts nothing."""
        stored, rounding = self._stored, _rounding(self._mean)
        # A quantile lies between two frames, so one more may be beyond it.
        flags = {
            key: self._beyond[key] > share * self._count + bool(share)
            for key, (_, _, share) in self._ends.items()
        }
        if "mean" in stored:
            flags["mean"] = abs(stored["mean"] - self._mean) > _SHIFT * std + rounding
        if "std" in stored:  # Some tools store 1 for a constant.
            too_large = (std > rounding) & (stored["std"] > _FACTOR * std + rounding)
            flags["std"] = too_large | (std > _FACTOR * stored["std"] + rounding)
        for key, flagged in flags.items():
            if (indices := np.flatnonzero(flagged & np.isfinite(stored[key]))).size:
                columns = (stored[key], self._min, self._max, self._mean, std)
                yield Mismatch(self._feature, key, indices.tolist(), *(c[indices].tolist() for c in columns))


def _rounding(values: Floats) -> Floats:
    return _ROUNDING * abs(values) + 1e-6
