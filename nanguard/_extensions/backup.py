"""Keeps a copy of the last checkpoint from before a streak of bad steps, or a climb of the gradient norm.

The weights of a diverged run may be finite and useless, so no audit can refuse to save them. The saves that
a framework goes on making would then overwrite or rotate out the last good checkpoint. A run may diverge for
hundreds of steps before one is bad, and until then only its gradient norm tells.
"""

from __future__ import annotations

import glob
import os
import shutil
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import fsspec

from nanguard._atomic import PARTIAL, atomically
from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._log.log import Log

NAME = "before-bad-steps"  # no framework's rotation or automatic resume takes this for one of its own
_FOR_MEDIAN, _FOR_HIGHEST = 100, 30  # ordinary norms. The large ones of a run's start are soon forgotten
_CLIMB, _CLIMB_LASTS = 4.0, 3  # a climb is this factor over the highest, after this many high norms
_LEAP = 10.0  # or this factor at once
_LEVEL, _LEVEL_LASTS = 1.2, 100  # high norms that have grown by less than this factor are ordinary again
_EVERY = 11  # steps between the norms that are asked for: a prime, so that each optimizer has its turn
_NEAR_A_SAVE = 5  # steps before and after a save, whose norms are all asked for
_MOST_CHECKPOINTS = 100
_COPY = "copy the checkpoint from before these bad steps"


class Backup(Extension):
    """Tells a ``CheckpointBackup`` of each step and each save. Only the main rank touches a file."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.begin_run()

    def begin_run(self) -> None:
        self.files = CheckpointBackup()
        self.log.wants_norm = self.files.wants_norm

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(_Steps(self, attachment))

    def before_save(self) -> None:
        if self.log.is_main:
            with self.log.surviving(_COPY):
                self.files.before_save(is_in_streak=self.log.counters.consecutive > 0)

    def after_save(self, path: str, folder: str | None = None, is_part: bool = False) -> None:
        self.files.note_save()
        self.log.wants_norm = self.files.wants_norm
        if self.log.is_main:
            folder = os.path.dirname(path.rstrip("/")) if folder is None else folder
            with self.log.surviving("remove the backup of an older checkpoint"):
                self.files.note_checkpoint(path, folder, self.log.counters.consecutive > 0, is_part)

    def state_dict(self) -> dict[str, Any]:
        return {"backup": None, "backup_norm": None} | self.files.state_dict(
            self.log.counters.consecutive > 0
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.files.load_state_dict(state)


class _Steps(Extension):
    """Passes on the norms of one run, and names the copy in the error that ends it."""

    def __init__(self, backup: Backup, attachment: Attachment) -> None:
        self._backup, self._log, self._training = backup, backup.log, attachment.training

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        files = self._backup.files
        files.note_step(self._log.norm, optimizer.number)
        self._log.wants_norm = files.wants_norm

    def before_stop(self) -> str | None:
        files, path = self._backup.files, None
        if self._log.is_main:
            with self._log.surviving(_COPY):
                if self._log.counters.consecutive or files.is_climbing:
                    files.make()
                path = files.keep_for_good()
        # No rank may raise, and so have the launcher end the others, while the main one still copies.
        path = next(filter(None, self._training.ranks.gather(path).values()), None)
        return path and f"A checkpoint from before them is {path}"


class NormTrend:
    """Tells whether one optimizer's gradient norm is climbing.

    A high norm becomes ordinary only once a later one is back at the median, or the norms have levelled off.
    So noise raises the bar, and a climb does not, even a slow one.
    """

    def __init__(self, first: float) -> None:
        self._ordinary, self._median = deque([first], _FOR_MEDIAN), first
        self._high: list[float] = []  # the norms since the latest that was at or below the median
        self._floor = max(first, 1.0)  # a run that has converged may meet a hard batch again

    def note(self, norm: float) -> None:
        high, half = self._high, _LEVEL_LASTS // 2
        high.append(norm)
        is_back = norm <= self._median
        if is_back or (len(high) == _LEVEL_LASTS and median(high[half:]) < _LEVEL * median(high[:half])):
            self._ordinary.extend(high)
            self._median = median(self._ordinary)
            high.clear()
        elif len(high) == _LEVEL_LASTS:
            del high[:half]

    @property
    def highest_ordinary(self) -> float:
        return max(list(self._ordinary)[-_FOR_HIGHEST:])

    def exceeds(self, factor: float) -> bool:
        """Return whether the latest norm is more than ``factor`` times the highest ordinary one."""
        return bool(self._high) and self._high[-1] > factor * self.highest_ordinary

    @property
    def is_climbing(self) -> bool:
        factor = _CLIMB if len(self._high) >= _CLIMB_LASTS else _LEAP
        return self.exceeds(factor) and self._high[-1] > self._floor


@dataclass
class _Checkpoint:
    """What was saved after one step."""

    paths: list[str]
    folder: str  # that would take its copy
    step: int
    inodes: list[int]  # of the files that a script has saved by itself; empty for a framework's checkpoint

    def is_there(self) -> bool:
        """Return whether it still exists. A script may have saved under one name, and then renamed."""
        for at, inode in enumerate(self.inodes):
            if not os.path.exists(path := self.paths[at]) and os.path.isdir(folder := os.path.dirname(path)):
                self.paths[at] = next((e.path for e in list(os.scandir(folder)) if e.inode() == inode), path)
        return all(map(_exists, self.paths))


class CheckpointBackup:
    """The latest checkpoints from before any trouble, and the copy that is made of one once trouble begins.

    Trouble is a streak of bad steps, of which the caller knows, or a climbing gradient norm. Call
    ``note_step`` after each step, and ``before_save`` and ``note_checkpoint`` around each save.

    A copy never replaces a file. It is removed only by the run that made it, only if no error has named it,
    and only when a newer checkpoint has been written after the trouble.

    Attributes:
        path: That of the copy. A checkpoint that is saved during the trouble stores it.
        wants_norm: Whether the next step's norm is worth a slower read. A save costs far more than that.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self.wants_norm = True
        self._may_remove = self._has_framework = False
        self._checkpoints: list[_Checkpoint] = []  # from the latest that an ordinary norm has followed on
        self._trends: dict[Hashable, NormTrend] = {}
        self._norm_before: float | None = None  # the ordinary one, if the run was resumed within a climb
        self._steps = 0
        self._last_save = self._next_save = -_NEAR_A_SAVE  # the next is expected after the same interval
        self._swept: set[str] = set()

    def note_step(self, norm: float | None, optimizer: Hashable = 0) -> None:
        """Note a step's gradient norm, which is ``None`` if the step was bad or the norm was not read."""
        self._steps = steps = self._steps + 1
        self.wants_norm = (
            steps % _EVERY == 0
            or steps - self._last_save < _NEAR_A_SAVE
            or abs(steps - self._next_save) <= _NEAR_A_SAVE < steps
        )
        if norm:
            if optimizer not in self._trends:
                self._trends[optimizer] = NormTrend(self._norm_before or norm)
            self._trends[optimizer].note(norm)
            if len(self._checkpoints) > 1 and not any(each.exceeds(1) for each in self._trends.values()):
                del self._checkpoints[:-1]

    @property
    def is_climbing(self) -> bool:
        if not self._trends:
            return self._norm_before is not None
        return any(trend.is_climbing for trend in self._trends.values())

    def note_save(self) -> None:
        """Ask for the norms around this save and the next. A norm is known only if every rank reads it."""
        if self._steps != self._last_save:
            self._next_save = 2 * self._steps - max(self._last_save, 0)
            self._last_save, self.wants_norm = self._steps, True

    def note_checkpoint(self, path: str, folder: str, is_in_streak: bool, is_part: bool = False) -> None:
        """Note a checkpoint that has been written or resumed from. A copy of it would go into ``folder``.

        ``is_part`` is for a script's own file, which belongs with any other that it saves after this step.
        """
        if is_part and self._has_framework:  # whose own files come this way too, under the launcher
            return
        if not (is_part or self._has_framework):
            self._has_framework, self._checkpoints = True, []
        self._remove_partial_copies(folder)
        if is_in_streak or (self.path and self.is_climbing):
            if self.path and not _exists(self.path):  # the run may have been resumed in another place
                self.path = os.path.join(folder, os.path.basename(self.path))
            return
        new = _Checkpoint([path], folder, self._steps, [os.stat(path).st_ino] if is_part else [])
        older = [each for each in self._checkpoints[-_MOST_CHECKPOINTS:] if path not in each.paths]
        if is_part and older and older[-1].inodes and older[-1].step == new.step:
            new.paths, new.inodes = older[-1].paths + new.paths, older.pop().inodes + new.inodes
        self._checkpoints = [*older, new]
        if self.path is None or not _exists(path):  # an asynchronous save may not be there yet
            return
        old, may_remove, self.path, self._may_remove = self.path, self._may_remove, None, False
        if may_remove and _exists(old) and _resolve(old) != _resolve(path):
            _remove(old)

    def _remove_partial_copies(self, folder: str) -> None:
        """Remove what a run has left that was killed while it copied."""
        if folder not in self._swept:
            self._swept.add(folder)
            files, name = fsspec.url_to_fs(folder or os.curdir)
            for partial in files.glob(f"{glob.escape(name)}/.{NAME}*{PARTIAL}"):
                files.rm(partial, recursive=True)

    def before_save(self, is_in_streak: bool) -> None:
        """In trouble, make the copy. The save that follows must still fit on the disk."""
        if is_in_streak or self.is_climbing:
            self.make(spare_room=1)

    def make(self, spare_room: int = 0) -> None:
        """Copy the best checkpoint, unless that has been done. Leave room for ``spare_room`` more of them."""
        if self.path and _exists(self.path):
            return
        best_first = self._checkpoints if self.is_climbing else reversed(self._checkpoints)
        if (original := next(filter(_Checkpoint.is_there, best_first), None)) is None:
            return
        source = original.paths[0]
        if os.path.basename(source.rstrip("/")).startswith(NAME):  # the run was resumed from a copy
            self.path, self._may_remove = source, False
            return
        suffix = ".ckpt" if source.endswith(".ckpt") and not original.inodes else ""
        names = (f"{NAME}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        path = next(each for name in names if not _exists(each := os.path.join(original.folder, name)))
        with atomically(path) as partial:
            _copy(original, partial, spare_room)
        self.path, self._may_remove = path, True

    def keep_for_good(self) -> str | None:
        """Return the copy's path for an error to name, if it exists. It is never removed after that."""
        self._may_remove = False
        return self.path if self.path and _exists(self.path) else None

    def state_dict(self, is_in_streak: bool) -> dict[str, Any]:
        """Return the keys of the guard's state with which a run that is resumed in trouble finds the copy."""
        if self.path and self.is_climbing:
            norms = [trend.highest_ordinary for trend in self._trends.values() if trend.is_climbing]
            return {"backup": self.path, "backup_norm": max(norms, default=self._norm_before)}
        return {"backup": self.path} if self.path and is_in_streak else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a guard's state. The norms so far were those of other weights."""
        self._trends.clear()
        self._norm_before = norm if isinstance(norm := state.get("backup_norm"), float) else None
        if isinstance(path := state.get("backup"), str) and path != self.path:
            self.path, self._may_remove, self._checkpoints = path, False, []


def _copy(checkpoint: _Checkpoint, target: str, spare_room: int) -> None:
    """Copy a checkpoint with its permissions. A script's own files go into a folder, under their names."""
    files, source = fsspec.url_to_fs(checkpoint.paths[0])
    if "://" in target:
        files.copy(source, _resolve(target), recursive=True)
        return
    needed = (1 + spare_room) * sum(files.du(path) for path in checkpoint.paths)
    if (free := shutil.disk_usage(os.path.dirname(target)).free) < needed:
        raise OSError(f"it needs {needed:,} bytes, and the disk has {free:,} free")
    if checkpoint.inodes:
        common = os.path.commonpath([os.path.dirname(path) for path in checkpoint.paths])
        for path in checkpoint.paths:
            copy = Path(target, os.path.relpath(path, common))
            copy.parent.mkdir(os.stat(os.path.dirname(path)).st_mode, parents=True, exist_ok=True)
            shutil.copy2(path, copy)
    elif os.path.isdir(source):
        shutil.copytree(source, target)
    else:
        shutil.copy2(source, target)


def _resolve(path: str) -> str:
    return str(fsspec.url_to_fs(path)[1])


def _exists(path: str) -> bool:
    files, name = fsspec.url_to_fs(path)
    return bool(files.exists(name))


def _remove(path: str) -> None:
    files, name = fsspec.url_to_fs(path)
    files.rm(name, recursive=True)
