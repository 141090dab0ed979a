"""Checks a LeRobot dataset folder: its statistics, and every frame that they came from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nanguard._checkpoints._formats import reject_lfs_pointer
from nanguard.stats._comparison import Comparison, Mismatch
from nanguard.stats._documents import Opener, read_documents
from nanguard.stats._findings import Finding, abridge, check_stats_file
from nanguard.stats._merge_files import merge_files

if TYPE_CHECKING:
    from nanguard.stats._parquet import Batch, Integers

_STATISTICS = ("meta/stats.json", "meta/relative_stats.json", "meta/episodes_stats.jsonl")
_EPISODES, _FRAMES = "meta/episodes", "data"


@dataclass
class CheckedDataset:
    """The result of checking a dataset's folder."""

    episodes: int = 0  # How many were read.
    frames: int = 0  # Likewise.
    bad_frames: list[BadFrames] = field(default_factory=list)  # The runs of frames with NaN or Inf.
    findings: list[Finding] = field(default_factory=list)  # In the statistics under meta/.
    mismatches: list[Mismatch] = field(default_factory=list)  # Between those statistics and the frames.
    errors: list[str] = field(default_factory=list)  # What could not be read. The rest still was.


def files_of_dataset(root: Path) -> list[Path]:
    return [*(root / name for name in _STATISTICS), *_parquet(root / _EPISODES), *_parquet(root / _FRAMES)]


def check_dataset(root: Path, open_file: Opener) -> CheckedDataset:
    """Check a dataset's statistics and frames. Raise ``ValueError`` if the folder is not a dataset."""
    if not (root / "meta/info.json").exists():
        raise ValueError(
            f"{root}: a folder, but not a LeRobot dataset: it has no meta/info.json; "
            "name the dataset's own folder, or a statistics file"
        )
    checked = CheckedDataset()
    for name in _STATISTICS:
        if (root / name).exists():
            try:
                checked.findings += check_stats_file(root / name, open_file).findings
            except ValueError as error:
                checked.errors.append(str(error))
    try:
        from nanguard.stats._parquet import read_batches
    except ImportError:
        checked.errors.append(f'{root}: reading its frames needs pyarrow: pip install "nanguard[pyarrow]"')
        return checked

    def read(folder: str, take: Callable[[Path, Batch], None]) -> None:
        for path in _parquet(root / folder):
            try:
                with open_file(path) as stream:
                    reject_lfs_pointer(stream.peek(32))
                    for batch in read_batches(stream):
                        take(path.relative_to(root), batch)
            except (ValueError, OSError) as error:
                checked.errors.append(f"{path}: {getattr(error, 'strerror', None) or error}")

    def add_frames(file: Path, batch: Batch) -> None:
        search.add(file, batch)
        for feature, comparison in comparisons.items():
            if (frames := batch.numbers(feature, comparison.size)) is not None:
                comparison.add(frames)

    comparisons = _comparisons(root)
    search, errors = FrameSearch(), len(checked.errors)
    read(_EPISODES, lambda _, batch: checked.findings.extend(_in_episode_statistics(batch)))
    read(_FRAMES, add_frames)
    checked.episodes, checked.frames = len(search.lengths), search.lengths.total()
    checked.bad_frames = search.bad
    if len(checked.errors) == errors:
        checked.errors += _missing_frames(root, checked.frames)
    if len(checked.errors) == errors:  # Some of the frames need not fit the statistics of all.
        checked.mismatches = [found for each in comparisons.values() for found in each.mismatches()]
    return checked


def _comparisons(root: Path) -> dict[str, Comparison]:
    """Return the statistics that normalise each feature. Version 2.1 pools those of its episodes."""
    for path in (root / "meta/stats.json", root / "meta/episodes_stats.jsonl"):
        with suppress(ValueError):  # The file is absent, has been reported, or has no counts to pool by.
            pooled = merge_files([path], [1.0], lambda _: None, lambda path: path.open("rb")).document
            features = {name: each for name, each in pooled.items() if isinstance(each, dict)}
            return {name: Comparison(name, each) for name, each in features.items() if name != "timestamp"}
    return {}


def _parquet(folder: Path) -> list[Path]:
    # rglob does not follow a link to a folder, and chunks may be linked in from another disk.
    tops = [folder, *(path for path in folder.glob("*") if path.is_symlink() and path.is_dir())]
    return sorted({path for top in tops for path in top.rglob("*.parquet") if not path.name.startswith(".")})


def _in_episode_statistics(batch: Batch) -> Iterator[Finding]:
    """Yield the findings in version 3's columns ``stats/FEATURE/STATISTIC``."""
    for column, (rows, indices) in batch.bad.items():
        feature, _, statistic = column.removeprefix("stats/").rpartition("/")
        for row in np.unique(rows):
            yield Finding(
                dataset=_EPISODES if batch.episodes is None else f"episode {batch.episodes[row]}",
                feature=feature or None,
                statistic=statistic,
                kind="nonfinite",
                indices=tuple(indices[rows == row].tolist()),
                shape=batch.shape(column, int(row)),
            )


def _missing_frames(root: Path, frames: int) -> list[str]:
    """Return an error if frames are missing, as after a download that stopped between two files."""
    try:
        (_, info), *_ = read_documents(root / "meta/info.json", lambda path: path.open("rb"))
    except ValueError as error:
        return [str(error)]
    expected = info.get("total_frames") if isinstance(info, dict) else None
    if isinstance(expected, int) and frames < expected:
        return [f"{root}: data/ holds {frames:,} of the {expected:,} frames that meta/info.json counts"]
    return [] if frames or expected == 0 else [f"{root}: no parquet file under data/ holds a frame"]


_RUNS_KEPT = 20  # For each feature of an episode. The rest are only counted, so that memory is bounded.
_INDICES_KEPT = 256


@dataclass(slots=True)
class BadFrames:
    """The frames of one episode in which one feature is not finite."""

    episode: int
    feature: str
    file: str  # The parquet file, relative to the dataset's folder.
    count: int = 0  # How many frames, including those beyond the runs kept.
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
        """Add frames, and join consecutive ones into runs."""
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
    """Counts each episode's frames, and gathers the bad ones, as batches of rows are added."""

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
    """Return each episode's number, with the rows that belong to it."""
    order = np.argsort(episodes, kind="stable")
    numbers, starts = np.unique(episodes[order], return_index=True)
    return list(zip(numbers.tolist(), np.split(order, starts)[1:], strict=True))


def _episode_in_name(file: Path) -> int:
    if not (named := re.fullmatch(r"episode_(\d+)", file.stem)):
        raise ValueError("it has no episode_index column")
    return int(named[1])
