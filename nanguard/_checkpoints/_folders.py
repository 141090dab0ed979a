"""Finds checkpoint files, and tells which of them make up one checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from nanguard._checkpoints._distributed import UNLISTED
from nanguard._checkpoints._layouts import (
    SUFFIXES,
    Folder,
    has_checkpoint_suffix,
    is_to_be_read,
    may_hold_weights,
)
from nanguard._checkpoints._missing import Neighbours, missing_companions, named_parts
from nanguard._checkpoints._names import natural

_NOTHING = f"no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file in this folder, nor any other checkpoint"


@dataclass(frozen=True)
class Found:
    path: Path
    folder: Path | None  # The checkpoint folder that it is a part of.
    error: str | None = None  # What is wrong, where there is no file to read.


class Search:
    """Everything in and below some paths."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.not_read: dict[Path, str] = {}  # What may hold weights and is passed over, and why.
        self.partly_named: set[Path] = set()  # Checkpoint folders of which only some files were named.
        self._neighbours = Neighbours()
        found: dict[str, Found] = {}
        beside: dict[Path, dict[Path, Found]] = {}
        for path in paths:
            if os.path.isdir(path):
                items = list(self._walk(path, None, set(), self.not_read)) or [Found(path, None, _NOTHING)]
            else:
                if path.parent not in beside:
                    beside[path.parent] = {item.path: item for item in self._same_checkpoint(path.parent)}
                known = beside[path.parent].get(path)
                items = [Found(path, known.folder if known else None)]
            for item in items:
                found.setdefault(os.path.abspath(item.path), item)
        for folder, parts in beside.items():
            others = [
                i for i in parts.values() if i.folder == folder and os.path.abspath(i.path) not in found
            ]
            if any(item.error is None and os.path.lexists(item.path) for item in others):
                self.partly_named.add(folder)
            elif any(item.folder == folder for item in found.values()):  # As in `checkpoint-6/*`.
                found.update((os.path.abspath(item.path), item) for item in others)
        self.found = list(found.values())

    def _same_checkpoint(self, path: Path) -> Iterator[Found]:
        """The files of the checkpoint that a named file's folder may be."""
        return self._walk(path, None, set(), {}, only_parts=True)

    def _walk(
        self,
        path: Path,
        owner: Folder | None,
        visited: set[str],
        not_read: dict[Path, str],
        only_parts: bool = False,
    ) -> Iterator[Found]:
        if (real := os.path.realpath(path)) in visited:
            return
        visited.add(real)
        try:
            folder = Folder.at(path)
        except OSError as error:
            yield Found(path, owner.path if owner else None, error.strerror)
            return
        if owner is None or (folder.is_numbered and not owner.is_numbered):
            owner = folder if folder.is_numbered or folder.owns_subfolders else None
        if only_parts and owner is None and not folder.has_parts:
            return
        yield from self._files(folder, owner, not_read)
        for name in folder.subfolders if owner or not only_parts else ():
            if name == "nanguard_captures":
                not_read[path / name] = "captures of bad steps, not checkpoints"
            elif not name.startswith("."):
                yield from self._walk(path / name, owner, visited, not_read, only_parts)
            elif _hides_checkpoints(path / name):
                not_read[path / name] = "a hidden folder; name it to have it searched"

    def _files(self, folder: Folder, owner: Folder | None, not_read: dict[Path, str]) -> Iterator[Found]:
        whole = owner.path if owner else folder.path if folder.has_parts else None
        names, faults = named_parts(folder)
        has_index = any(name.endswith(".distcp") for name in names)
        for name in folder.files:
            if has_index and name.endswith(".distcp") and name not in names:
                if os.path.isfile(folder.path / name) and os.path.getsize(folder.path / name):
                    not_read[folder.path / name] = UNLISTED
            elif is_to_be_read(folder.path / name):
                names.add(name)
            elif may_hold_weights(name):
                not_read[folder.path / name] = "not in a format that is read"
        for name in sorted(names, key=natural):
            # Lightning's files are whole checkpoints.
            alone = name.endswith(".ckpt") or (owner is None and name in folder.stand_alone)
            yield Found(folder.path / name, None if alone else whole)
        yield from (Found(path, whole, cause) for path, cause in faults)
        if whole is None:
            yield from (Found(path, None, cause) for path, cause in missing_companions(folder, sorted(names)))
        if whole == folder.path and (cause := self._neighbours.why_half_saved(folder)):
            yield Found(folder.path, whole, cause)


def _hides_checkpoints(folder: Path) -> bool:
    return any(has_checkpoint_suffix(path.name) for path in chain(folder.glob("*"), folder.glob("*/*")))
