"""Gathers the bad rows of a dataset into runs of frames."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nanguard.stats._findings import abridge

if TYPE_CHECKING:
    from nanguard.stats._parquet import Batch, Integers

_RUNS_KEPT = 20  # For each feature of an episode. The rest are only counted, so that memory is bounded.
_INDICES_KEPT = 256


@dataclass(slots=True)
class BadFrames:
    """The frames of one episode in which one feature is not finite."""

    episode: int
    feature: str
    file: str
    count: int = 0
    runs: list[list[int]] = field(default_factory=list)  # The first and last frame of each.
    indices: list[int] = field(default_factory=list)  # Flat, within a frame.

    def __str__(self) -> str:
        runs = [f"frame {a}" if a == b else f"frames {a} to {b}" for a, b in self.runs]
        more = self.count - sum(last - first + 1 for first, last in self.runs)
        return (
            f"episode {self.episode}, {', '.join(runs)}{f' and {more} more' if more else ''}, "
            f"feature {self.feature!r}: NaN or Inf at flat indices {abridge(tuple(self.indices))} "
            f"({self.file})"
        )

    def add(self, frames: Integers, indices: Integers) -> None:
        frames = np.unique(frames)
        self.count += len(frames)
        self.indices = sorted({*self.indices, *np.unique(indices)[:_INDICES_KEPT].tolist()})[:_INDICES_KEPT]
        breaks = np.flatnonzero(np.diff(frames) > 1)[: _RUNS_KEPT + 1]
        for run in np.split(frames, breaks + 1)[: _RUNS_KEPT + 1]:
            if self.runs and self.runs[-1][1] + 1 == run[0]:  # It began in the batch before.
                self.runs[-1][1] = int(run[-1])
            elif len(self.runs) < _RUNS_KEPT:
                self.runs.append([int(run[0]), int(run[-1])])


class FrameSearch:
    def __init__(self) -> None:
        self.lengths: Counter[int] = Counter()  # Episode → the frames seen.
        self._bad: dict[tuple[int, str], BadFrames] = {}

    @property
    def bad(self) -> list[BadFrames]:
        return [self._bad[key] for key in sorted(self._bad)]

    def add(self, file: Path, batch: Batch) -> None:
        episodes = (
            batch.episodes if batch.episodes is not None else np.full(batch.rows, _episode_in_name(file))
        )
        counted = np.empty(batch.rows, np.int64)  # GR00T's datasets need no frame_index.
        for episode, rows in _by_episode(episodes):
            counted[rows] = self.lengths[episode] + np.arange(len(rows))
            self.lengths[episode] += len(rows)
        frames = counted if batch.frames is None else batch.frames
        for feature, (rows, indices) in batch.bad.items():
            for episode, own in _by_episode(episodes[rows]):
                bad = self._bad.setdefault((episode, feature), BadFrames(episode, feature, file.as_posix()))
                bad.add(frames[rows[own]], indices[own])


def _by_episode(episodes: Integers) -> list[tuple[int, Integers]]:
    order = np.argsort(episodes, kind="stable")
    numbers, starts = np.unique(episodes[order], return_index=True)
    return list(zip(numbers.tolist(), np.split(order, starts)[1:], strict=True))


def _episode_in_name(file: Path) -> int:
    if not (named := re.fullmatch(r"episode_(\d+)", file.stem)):
        raise ValueError("it has no episode_index column")
    return int(named[1])
