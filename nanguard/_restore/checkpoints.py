"""Keeps a checkpoint from before a streak of bad steps, which later saves would rotate out or overwrite.

The weights may be finite and useless, so no audit can tell that such a save must not be made.
"""

from __future__ import annotations

from collections.abc import Callable

import fsspec


class Spare:
    """A copy of the latest checkpoint from outside a streak. It lasts only as long as the streak."""

    def __init__(self) -> None:
        self.original: str | None = None
        self.path: str | None = None

    def make(self, place: Callable[[str], str]) -> None:
        if self.path is None and self.original is not None:
            files, source = fsspec.url_to_fs(self.original)
            if files.exists(source):
                _remove(path := place(self.original))
                files.copy(source, fsspec.url_to_fs(path)[1], recursive=True)
                self.path = path

    def remove(self) -> None:
        path, self.path = self.path, None
        if path is not None:
            _remove(path)


def _remove(path: str) -> None:
    files, name = fsspec.url_to_fs(path)
    if files.exists(name):
        files.rm(name, recursive=True)
