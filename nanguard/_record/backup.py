"""Keeps a copy of the last checkpoint from before a streak of bad steps.

The weights of a diverged run may be finite and useless, so no audit can refuse to save them. The saves that
a framework goes on making during the streak would then overwrite or rotate out the last good checkpoint.
"""

from __future__ import annotations

import os
from itertools import count

import fsspec

NAME = "before-bad-steps"  # no framework's rotation or automatic resume takes this for one of its own


class CheckpointBackup:
    """The latest checkpoint from outside a streak, and the copy that is made of it once a streak begins.

    A copy never replaces a file. It is removed only by the run that made it, only if no error has named it,
    and only when a newer checkpoint from outside a streak has been written.
    """

    def __init__(self) -> None:
        self.path: str | None = None  # of the copy; a checkpoint that is saved within the streak stores it
        self._original: str | None = None
        self._folder = self._suffix = ""  # of the copy that would be made of the original
        self._may_remove = False

    def note_checkpoint(self, checkpoint: str, folder: str, is_in_streak: bool) -> None:
        """Note a checkpoint that has been written or resumed from. A copy of it would go into ``folder``."""
        if is_in_streak:
            if self.path and not _exists(self.path):  # the run may have been resumed in another place
                self.path = os.path.join(folder, os.path.basename(self.path))
            return
        self._original, self._folder = checkpoint, folder
        self._suffix = ".ckpt" if checkpoint.endswith(".ckpt") else ""
        if self.path is None or not _exists(checkpoint):  # an asynchronous save may not be there yet
            return
        old, may_remove, self.path, self._may_remove = self.path, self._may_remove, None, False
        if may_remove and _exists(old) and _resolve(old) != _resolve(checkpoint):
            files, name = fsspec.url_to_fs(old)
            files.rm(name, recursive=True)

    def make(self) -> None:
        """Copy the original, unless that has been done or there is none."""
        if (self.path and _exists(self.path)) or not (self._original and _exists(self._original)):
            return
        if os.path.basename(self._original.rstrip("/")).startswith(NAME):  # the run was resumed from a copy
            self.path, self._may_remove = self._original, False
            return
        names = (f"{NAME}{f'-{n}' if n > 1 else ''}{self._suffix}" for n in count(1))
        path = next(each for name in names if not _exists(each := os.path.join(self._folder, name)))
        files, source = fsspec.url_to_fs(self._original)
        partial = _resolve(os.path.join(self._folder, f".{NAME}.{os.urandom(4).hex()}.partial"))
        try:
            files.copy(source, partial, recursive=True)
            files.mv(partial, _resolve(path), recursive=True)
        finally:
            if files.exists(partial):
                files.rm(partial, recursive=True)
        self.path, self._may_remove = path, True

    def keep_for_good(self) -> str | None:
        """Return the copy's path for an error to name, if it exists. It is never removed after that."""
        self._may_remove = False
        return self.path if self.path and _exists(self.path) else None


def _resolve(path: str) -> str:
    return str(fsspec.url_to_fs(path)[1])


def _exists(path: str) -> bool:
    files, name = fsspec.url_to_fs(path)
    return bool(files.exists(name))
