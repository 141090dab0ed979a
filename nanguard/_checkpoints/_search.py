"""Finds checkpoint files, says which belong together, and notices those that are missing.

A save that was killed between two files leaves only valid files. The evidence for it is an index, the file
that a framework writes last, or the checkpoints that the same run saved before and after.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from nanguard._checkpoints._formats import METADATA, UNLISTED, listed_shards
from nanguard._checkpoints._layouts import (
    RANDOM_STATES,
    SUFFIXES,
    Folder,
    has_checkpoint_suffix,
    is_companion,
    is_to_be_read,
    may_hold_weights,
    natural_order,
    points_in_training,
    read_name,
)
from nanguard._incident import listed

_NOTHING = f"no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file in this folder, nor any other checkpoint"


@dataclass(frozen=True)
class FoundFile:
    """A file to check, or a part of a checkpoint that is missing."""

    path: Path
    folder: Path | None  # The checkpoint folder that it is a part of.
    error: str | None = None  # What is wrong, where there is no file to read.


class Search:
    """Searches files and folders for checkpoints. The results are in ``found``."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.not_read: dict[Path, str] = {}  # What may hold weights and is passed over, and why.
        self.partly_named: set[Path] = set()  # Checkpoint folders of which only some files were named.
        self._neighbours = Neighbours()
        found: dict[str, FoundFile] = {}  # By absolute path, so that a file named twice is checked once.
        beside: dict[Path, dict[Path, FoundFile]] = {}  # A named file's folder → the checkpoint files in it.
        for path in paths:
            if os.path.isdir(path):
                items = list(self._walk(path, None, set(), self.not_read)) or [
                    FoundFile(path, None, _NOTHING)
                ]
            else:
                if path.parent not in beside:
                    beside[path.parent] = {item.path: item for item in self._same_checkpoint(path.parent)}
                known = beside[path.parent].get(path)
                items = [FoundFile(path, known.folder if known else None)]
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

    def _same_checkpoint(self, path: Path) -> Iterator[FoundFile]:
        """Yield the files of a folder, if that folder is one checkpoint."""
        return self._walk(path, None, set(), {}, only_parts=True)

    def _walk(
        self,
        path: Path,
        owner: Folder | None,
        visited: set[str],
        not_read: dict[Path, str],
        only_parts: bool = False,
    ) -> Iterator[FoundFile]:
        """Yield the files in and below a folder. ``owner`` is the checkpoint folder above it, if any."""
        if (real := os.path.realpath(path)) in visited:
            return
        visited.add(real)
        try:
            folder = Folder.at(path)
        except OSError as error:
            yield FoundFile(path, owner.path if owner else None, error.strerror)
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

    def _files(self, folder: Folder, owner: Folder | None, not_read: dict[Path, str]) -> Iterator[FoundFile]:
        """Yield the checkpoint files directly in a folder, and those that should be there."""
        # The checkpoint that these files are parts of, if they are not each a checkpoint.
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
        for name in sorted(names, key=natural_order):
            # Lightning's files are whole checkpoints.
            alone = name.endswith(".ckpt") or (owner is None and name in folder.stand_alone)
            yield FoundFile(folder.path / name, None if alone else whole)
        yield from (FoundFile(path, whole, cause) for path, cause in faults)
        if whole is None:
            yield from (
                FoundFile(path, None, cause) for path, cause in missing_companions(folder, sorted(names))
            )
        if whole == folder.path and (cause := self._neighbours.why_half_saved(folder)):
            yield FoundFile(folder.path, whole, cause)


def _hides_checkpoints(folder: Path) -> bool:
    return any(has_checkpoint_suffix(path.name) for path in chain(folder.glob("*"), folder.glob("*/*")))


_INDEXES = (".safetensors.index.json", ".bin.index.json")
_RECORDS = ("trainer_state.json", "training_step.json")
_SHARD = re.compile(r"(.+-)(\d+)(-of-(\d+)\.(?:safetensors|bin))")
_SAVED = re.compile(r"checkpoint|ckpt|save|^\d+$")
_FOR_RESUMING = re.compile(r"model|weights|optim|sched|scaler|rng|state|checkpoint|meta|args|ema|distcp")
_NOT_IN_A_LIGHT_SAVE = re.compile(r"optim|sched|scaler|rng_state|global_step")

Fault = tuple[Path, str]  # A file that is missing or damaged, and what is wrong with it.


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that is part of a checkpoint. Raise ``ValueError`` with the cause."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (ValueError, RecursionError):
        raise ValueError("truncated or corrupt: not valid JSON") from None
    return document if isinstance(document, dict) else {}


def named_parts(folder: Folder) -> tuple[set[str], list[Fault]]:
    """Return the files that an index or a shard's name promises, and the records that cannot be read."""
    names: set[str] = set()
    faults = []
    for name in folder.files:
        if name.endswith(_INDEXES) or name in _RECORDS:
            try:
                shards = read_record(folder.path / name).get("weight_map")
            except ValueError as error:
                faults.append((folder.path / name, str(error)))
                continue
            if isinstance(shards, dict):
                names.update(os.path.basename(shard) for shard in shards.values() if isinstance(shard, str))
    if metadata := next(filter(METADATA.fullmatch, folder.files), None):
        try:
            names.update(listed_shards(folder.path))
        except (ValueError, OSError) as error:
            # In any other folder, the file is another tool's.
            if any(map(has_checkpoint_suffix, folder.files)) or folder.is_numbered:
                faults.append((folder.path / metadata, str(error)))
    return names | set(_shards_by_name(folder.files)), faults


def _shards_by_name(names: list[str]) -> Iterator[str]:
    """Yield all three names for ``model-00001-of-00003``. An interrupted save has no index yet."""
    sets = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_SHARD.fullmatch, names) if m and len(m[4]) <= 6}
    for before, width, after, count in sets:
        first = 0 if f"{before}{0:0{width}}{after}" in names else 1
        yield from (f"{before}{number:0{width}}{after}" for number in range(first, first + count))


def missing_companions(folder: Folder, names: list[str]) -> Iterator[Fault]:
    """Yield the companions that the last model of a series lacks, and those before it have.

    An example is ``optimizer_300.pt`` for ``model_300.pt``.
    """
    series = points_in_training(names)
    for members in series.values():
        if is_companion(members[0]) or len(members) < 2:
            continue
        *before, last = sorted(read_name(name).numbers for name in members)[-3:]
        for others in series.values():
            saved = {read_name(name).numbers: name for name in others}
            if is_companion(others[0]) and last not in saved and all(numbers in saved for numbers in before):
                example = saved[before[-1]]
                expected = _renumbered(example, dict(zip(before[-1], last, strict=True)))
                yield folder.path / expected, f"half-saved: this file is missing, though {example} was saved"


def _renumbered(name: str, numbers: dict[int, int]) -> str:
    return re.sub(r"\d+", lambda old: f"{numbers.get(int(old[0]), int(old[0])):0{len(old[0])}}", name)


class Neighbours:
    """Finds half-saved folders by comparing them with those beside them, even ones not asked about."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Path, str], dict[str, str | None]] = {}

    def why_half_saved(self, folder: Folder) -> str | None:
        path = Path(os.path.realpath(folder.path))  # `last` is often a link.
        if cause := _lacks_its_last_file(path, folder.files):
            return cause
        if not read_name(path.name).numbers:
            return None
        key = (path.parent, read_name(path.name).series)
        if key not in self._verdicts:
            self._verdicts[key] = _find_half_saved(*key)
        return self._verdicts[key].get(path.name)


def _lacks_its_last_file(folder: Path, files: list[str]) -> str | None:
    """Return a message if a folder lacks the file that the Trainer or Accelerate writes last."""
    if "trainer_state.json" in files:
        return None
    if "training_args.bin" in files and re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        return "half-saved: it has no trainer_state.json, which the Trainer writes last"
    if "optimizer.bin" in files and not any(map(RANDOM_STATES.fullmatch, files)):
        # Hand-written loops use the name too, so go by the rest of the run if there is any.
        others = [path.parent for path in folder.parent.glob("*/optimizer.bin") if path.parent != folder]
        is_accelerate = any((other / "random_states_0.pkl").exists() for other in others)
        if is_accelerate or (not others and "model.safetensors" in files):
            return "half-saved: it has no random_states_0.pkl, which Accelerate writes after the optimizer"
    return None


def _find_half_saved(parent: Path, series: str) -> dict[str, str | None]:
    """Return the half-saved folders of a series, each with a message.

    A folder is half-saved if it lacks what the two whole ones before it have, and the one after it too.
    """
    try:
        names = [name for name in Folder.at(parent).subfolders if read_name(name).series == series]
    except OSError:
        return {}
    # A number that is not known to count progress may count runs, which need not be alike.
    if not names or not (read_name(names[0]).counts_progress or _SAVED.search(names[0])):
        return {}
    names.sort(key=lambda name: read_name(name).numbers)
    parts = {name: _parts(parent / name) for name in names}
    whole: list[str] = []
    verdicts: dict[str, str | None] = {}
    for position, name in enumerate(names):
        neighbours = [parts[other] for other in whole[-2:] + names[position + 1 : position + 2]]
        if whole and (lacking := _missing_kinds(parts[name], neighbours)):
            examples = [
                part for part in parts[whole[-1]] if part not in parts[name] and _kind(part) in lacking
            ]
            verdicts[name] = f"half-saved: it lacks {listed(examples, 4)}, which {whole[-1]} has"
        elif parts[name]:
            whole.append(name)
    return verdicts


def _missing_kinds(own: list[str], neighbours: list[list[str]]) -> set[str]:
    """Return the kinds of file that all the neighbours have more of than this folder."""
    has, expected = _tally(own), _tally(neighbours[0])
    for neighbour in neighbours[1:]:
        expected &= _tally(neighbour)
    if has.keys() - {_kind(part) for neighbour in neighbours for part in neighbour}:
        return set()  # It is laid out in another way, not cut short.
    lacking = set(expected - has)
    if "trainer_state.json" in own and not any(map(_NOT_IN_A_LIGHT_SAVE.search, own)):  # save_only_model
        lacking = {kind for kind in lacking if not _NOT_IN_A_LIGHT_SAVE.search(kind)}
    # One neighbour may hold something that a person added later.
    return lacking if len(neighbours) > 1 else set(filter(_FOR_RESUMING.search, lacking))


def _parts(folder: Path) -> list[str]:
    return sorted(
        os.path.relpath(os.path.join(below, name), folder)
        for below, _, names in os.walk(folder)
        for name in names
        if not name.startswith(".")
        and (has_checkpoint_suffix(name) or name.endswith(_INDEXES) or name in _RECORDS[:2])
    )


def _kind(part: str) -> str:
    return re.sub(r"\d+", "#", part)


def _tally(parts: list[str]) -> Counter[str]:
    """Count the files of each kind, such as one for each rank. Shards that have an index count once."""
    tally = Counter(map(_kind, parts))
    return Counter(
        {kind: 1 if kind.endswith(".distcp") or "-of-#" in kind else n for kind, n in tally.items()}
    )
