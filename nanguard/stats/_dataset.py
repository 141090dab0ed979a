"""Checks a LeRobot dataset folder: its statistics, and every frame that they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nanguard.stats._check_file import check_file
from nanguard.stats._documents import Opener, read_documents
from nanguard.stats._findings import Finding
from nanguard.stats._frames import BadFrames, FrameSearch

if TYPE_CHECKING:
    from nanguard.stats._parquet import Batch

_STATISTICS = ("meta/stats.json", "meta/relative_stats.json", "meta/episodes_stats.jsonl")
_EPISODES, _FRAMES = "meta/episodes", "data"


@dataclass
class CheckedDataset:
    episodes: int = 0
    frames: int = 0
    bad_frames: list[BadFrames] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # What could not be read. The rest still was.


def files_of_dataset(root: Path) -> list[Path]:
    return [*(root / name for name in _STATISTICS), *_parquet(root / _EPISODES), *_parquet(root / _FRAMES)]


def check_dataset(root: Path, open_file: Opener) -> CheckedDataset:
    """Raises ``ValueError`` if the folder is not a dataset."""
    if not (root / "meta/info.json").exists():
        raise ValueError(
            f"{root}: a folder, but not a LeRobot dataset: it has no meta/info.json; "
            "name the dataset's own folder, or a statistics file"
        )
    checked = CheckedDataset()
    for name in _STATISTICS:
        if (root / name).exists():
            try:
                checked.findings += check_file(root / name, open_file).findings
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
                    if stream.peek(32).startswith(b"version https://git-lfs"):
                        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
                    for batch in read_batches(stream):
                        take(path.relative_to(root), batch)
            except (ValueError, OSError) as error:
                checked.errors.append(f"{path}: {getattr(error, 'strerror', None) or error}")

    search, errors = FrameSearch(), len(checked.errors)
    read(_EPISODES, lambda _, batch: checked.findings.extend(_in_episode_statistics(batch)))
    read(_FRAMES, search.add)
    checked.episodes, checked.frames, checked.bad_frames = (
        len(search.lengths),
        search.lengths.total(),
        search.bad,
    )
    if len(checked.errors) == errors:
        checked.errors += _shortfall(root, checked.frames)
    return checked


def _parquet(folder: Path) -> list[Path]:
    # rglob does not follow a link to a folder, and chunks may be linked in from another disk.
    tops = [folder, *(path for path in folder.glob("*") if path.is_symlink() and path.is_dir())]
    return sorted({path for top in tops for path in top.rglob("*.parquet") if not path.name.startswith(".")})


def _in_episode_statistics(batch: Batch) -> Iterator[Finding]:
    """Version 3 keeps each episode's statistics in columns named ``stats/FEATURE/STATISTIC``."""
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


def _shortfall(root: Path, frames: int) -> list[str]:
    """A download that stopped part of the way leaves only sound files."""
    try:
        (_, info), *_ = read_documents(root / "meta/info.json", lambda path: path.open("rb"))
    except ValueError as error:
        return [str(error)]
    expected = info.get("total_frames") if isinstance(info, dict) else None
    if isinstance(expected, int) and frames < expected:
        return [f"{root}: data/ holds {frames:,} of the {expected:,} frames that meta/info.json counts"]
    return [] if frames or expected == 0 else [f"{root}: no parquet file under data/ holds a frame"]
