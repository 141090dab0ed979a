"""Groups checked files into checkpoints, and picks the newest clean one."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanguard._checkpoints._check import DIVERGED, STATUSES, CheckedFile, Status
from nanguard._checkpoints._layouts import ParsedName, is_companion, models_saved_with, read_name
from nanguard._checkpoints._search import read_record

_STEP_RECORDS = {"trainer_state.json": "global_step", "training_state/training_step.json": "step"}


@dataclass(frozen=True)
class Checkpoint:
    """The files that were saved together at one point in training."""

    path: Path  # What to resume from: the folder, or the model's file.
    files: list[CheckedFile]
    name: ParsedName  # What the path says of its place in training.
    step: int | None  # The most trusted one that its files or its name give.
    epoch: int | None  # Likewise.
    whole: bool = True  # False for a folder of which only some files were named.

    @property
    def status(self) -> Status:
        return max((file.status for file in self.files), key=STATUSES.index)

    @property
    def modified(self) -> float:
        return max(file.modified for file in self.files)

    @property
    def largest_weight(self) -> float:
        return max(file.largest_weight for file in self.files)


def group(
    checked: Iterable[tuple[CheckedFile, Path | None]], partly_named: Collection[Path]
) -> list[Checkpoint]:
    """Group files into checkpoints. Each file comes with the checkpoint folder that it is in, if any."""
    alone: list[CheckedFile] = []
    folders: dict[Path, list[CheckedFile]] = {}
    for file, folder in checked:
        (alone if folder is None else folders.setdefault(folder, [])).append(file)
    for folder in [folder for folder, files in folders.items() if _is_a_job(folder, files)]:
        alone += folders.pop(folder)
    checkpoints = [_checkpoint(files[0].path, files) for files in _with_companions(alone)]
    for folder, files in folders.items():
        checkpoint = _checkpoint(folder, files, _recorded_step(folder))
        if folder in partly_named and len(files) == 1:  # One file was asked about, so answer about that file.
            checkpoint = replace(checkpoint, path=files[0].path)
        elif folder in partly_named:
            checkpoint = replace(checkpoint, whole=False)
        checkpoints.append(checkpoint)
    return checkpoints


def _checkpoint(path: Path, files: list[CheckedFile], recorded_step: int | None = None) -> Checkpoint:
    """Make a checkpoint of some files, with the most trusted step and epoch that they give."""
    name = _name(Path(os.path.abspath(path)))
    counters = [file.counters for file in files]
    stored_step = _highest(counter.step for counter in counters)
    optimizer_step = _highest(counter.optimizer_step for counter in counters)
    # The optimizer's step comes last, as it restarts with a new optimizer.
    steps = (recorded_step, stored_step, name.step, optimizer_step)
    epoch = _highest(counter.epoch for counter in counters)
    step = next((step for step in steps if step is not None), None)
    return Checkpoint(path, files, name, step, name.epoch if epoch is None else epoch)


def _name(path: Path) -> ParsedName:
    """Parse a path's name. Its series lies within one folder, or for ``1000/state.pt`` across folders."""
    name, above = read_name(path.name), read_name(path.parent.name)
    folder_is_numbered = path.parent.name.isdecimal() or above.counts_progress
    if name.numbers or not folder_is_numbered:
        return replace(name, series=str(path.parent / name.series))
    return replace(name, series=str(path.parent.parent / above.series / path.name), numbers=above.numbers)


def _highest(numbers: Iterable[int | None]) -> int | None:
    return max((number for number in numbers if number is not None), default=None)


def _recorded_step(folder: Path) -> int | None:
    """Return the step that the Trainer or LeRobot wrote into a folder's JSON file."""
    for name, key in _STEP_RECORDS.items():
        try:
            step = read_record(folder / name).get(key)
        except ValueError:  # The search has reported it, if it is there.
            continue
        if type(step) is int:
            return step
    return None


def _is_a_job(folder: Path, files: list[CheckedFile]) -> bool:
    """Return whether a folder named by a bare number holds models of different steps."""
    if not os.path.basename(os.path.abspath(folder)).isdecimal():
        return False
    models = [file.counters for file in files if file.holds_model and file.path.parent == folder]
    return len({c.step for c in models} - {None}) > 1 or len({c.epoch for c in models} - {None}) > 1


def _with_companions(files: list[CheckedFile]) -> Iterator[list[CheckedFile]]:
    """Put ``optimizer_200.pt`` with ``model_200.pt``, and an agent's normaliser with its zip."""

    def point(file: CheckedFile) -> tuple[Path, tuple[int, ...]]:
        return file.path.parent, read_name(file.path.name).numbers

    companions = [file for file in files if is_companion(file.path.name) and not file.holds_model]
    groups = {file.path: [file] for file in files}
    models: dict[object, list[str]] = {}
    for file in files:
        if point(file)[1] and (file.holds_model or (file.error and not is_companion(file.path.name))):
            models.setdefault(point(file), []).append(file.path.name)
    for file in companions:
        for name in models_saved_with(file.path.name, models.get(point(file), [])):
            groups[file.path.parent / name].append(file)
            groups.pop(file.path, None)
    yield from groups.values()


_FAR_TOO_LARGE = 10.0  # Times the largest weight of the checkpoint where that is smallest.
_STILL_GROWING = 1.1  # Times that of the checkpoint before.
_ARRAYS = (".npz", ".npy", ".pkl", ".pickle")
# A scale, and a place on it. Only places on one scale can be compared.
_Position = tuple[object, Any] | None


def newest_clean(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the newest clean checkpoint from before the run diverged, if it did.

    The weights of such a run were far too large some saves before they were beyond doubt.
    """
    clean = [c for c in _candidates(checkpoints) if c.status == "clean"]
    left = [c for c in clean if c.largest_weight < DIVERGED]
    newest = _newest(left)
    if newest is None or _newest(clean) is newest:
        return newest
    ordinary = _FAR_TOO_LARGE * max(min(c.largest_weight for c in left), 1.0)
    while newest.largest_weight > ordinary:
        left = [c for c in left if c is not newest]
        before = _newest(left)
        if before is None or newest.largest_weight < _STILL_GROWING * before.largest_weight:
            break
        newest = before
    return newest


def _newest(left: list[Checkpoint]) -> Checkpoint | None:
    """Compare steps, epochs and the numbers in names before modification times, which copying changes."""
    # In `epoch_2_step_100` the step may count from the start of the epoch.
    by_epoch = all(c.name.step == c.step and c.name.epoch is not None for c in left if c.step is not None)
    left = _latest(left, lambda c: None if c.step is None else ("step", (by_epoch and c.name.epoch, c.step)))
    left = _latest(left, lambda c: None if c.epoch is None else ("epoch", c.epoch))
    left = _latest(left, lambda c: (c.name.series, c.name.numbers) if c.name.numbers else None)
    # Reversed, so that a tie goes to the name that sorts last.
    return max(reversed(left), key=lambda checkpoint: checkpoint.modified, default=None)


def _candidates(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints that one could resume from.

    Where a run saves models, a lone optimizer or an array of results is not one.
    """
    files = [file for checkpoint in checkpoints for file in checkpoint.files]
    # A file that cannot be read may be the run's only model.
    if any(file.holds_model or (file.error and file.path.suffix not in _ARRAYS) for file in files):
        return [c for c in checkpoints if any(file.holds_model for file in c.files)]
    return [c for c in checkpoints if any(file.tensors for file in c.files)]


def _latest(checkpoints: list[Checkpoint], position: Callable[[Checkpoint], _Position]) -> list[Checkpoint]:
    """Drop each checkpoint that another comes after on the same scale."""
    positions = [position(checkpoint) for checkpoint in checkpoints]
    last: dict[object, Any] = {}
    for scale, place in filter(None, positions):
        if scale not in last or place > last[scale]:
            last[scale] = place
    return [c for c, at in zip(checkpoints, positions, strict=True) if at is None or at[1] == last[at[0]]]
