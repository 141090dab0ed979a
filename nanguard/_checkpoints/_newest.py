"""Groups checked files into checkpoints, and picks the newest clean one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nanguard._checkpoints._check_file import STATUSES, CheckedFile, Status
from nanguard._checkpoints._folders import files_of, stored_step


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    files: list[CheckedFile]
    step: int | None
    whole: bool = True  # False for a folder of which only some files were named.

    @property
    def status(self) -> Status:
        return max((file.status for file in self.files), key=STATUSES.index)

    @property
    def modified(self) -> float:
        return max(file.modified for file in self.files)


def group(checked: Iterable[tuple[CheckedFile, Path | None]]) -> list[Checkpoint]:
    """Takes each file with the checkpoint folder that it is a part of."""
    checkpoints = []
    folders: dict[Path, list[CheckedFile]] = {}
    for file, folder in checked:
        if folder is None:
            checkpoints.append(Checkpoint(file.path, [file], file.step))
        else:
            folders.setdefault(folder, []).append(file)
    for folder, files in folders.items():
        step = stored_step(folder)
        if step is None:
            step = max((file.step for file in files if file.step is not None), default=None)
        whole = files_of(folder) <= {os.path.abspath(file.path) for file in files}
        if len(files) == 1 and not whole:  # One file was asked about, so answer about that file.
            checkpoints.append(Checkpoint(files[0].path, files, step))
        else:
            checkpoints.append(Checkpoint(folder, files, step, whole))
    return checkpoints


def newest_clean(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    """The highest step wins, as copying changes file times. Time decides where either has no step."""
    clean = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.status == "clean" and any(file.tensors for file in checkpoint.files)
    ]
    finalists = [checkpoint for checkpoint in clean if checkpoint.step is None]
    if with_step := [checkpoint for checkpoint in clean if checkpoint.step is not None]:
        finalists.append(
            max(reversed(with_step), key=lambda checkpoint: (checkpoint.step, checkpoint.modified))
        )
    # Reversed, so that a tie goes to the name that sorts last.
    return max(reversed(finalists), key=lambda checkpoint: checkpoint.modified, default=None)
