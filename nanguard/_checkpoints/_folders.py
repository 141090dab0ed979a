"""Finds checkpoint files, and tells which of them make up one checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")

# Named for a point in training: everything below such a folder belongs to it.
_NUMBERED = re.compile(r"(checkpoint|ckpt|global_step|step|iter|iteration|epoch)[-_=]?\d+|.+\.ckpt")
# Files that are only ever one part of a checkpoint: those beside them belong to it.
_PART = re.compile(
    r"trainer_state\.json|training_args\.bin|random_states_\d+\.pkl|optimizer\.(pt|pth|bin)"
    r"|(model|adapter_model|pytorch_model)\.(safetensors|bin)|.+-\d+-of-\d+\.(safetensors|bin)"
    r"|.+_(model|optim)_states\.pt"
)


@dataclass(frozen=True)
class Found:
    path: Path
    folder: Path | None  # The checkpoint folder that it is a part of.
    error: str | None = None  # Why a folder gave no file.


def find(paths: Sequence[Path]) -> list[Found]:
    found: dict[str, Found] = {}
    for path in paths:
        for item in _walk(path) if os.path.isdir(path) else [_place(path, path.parent)]:
            found.setdefault(os.path.abspath(item.path), item)
    return list(found.values())


def files_of(folder: Path) -> set[str]:
    """Every file that must be clean for a checkpoint folder to be, as absolute paths."""
    return {os.path.abspath(item.path) for item in _walk(folder) if item.folder == folder}


def stored_step(folder: Path) -> int | None:
    step = _json_object(folder / "trainer_state.json").get("global_step")
    return step if type(step) is int else None


def _walk(root: Path) -> list[Found]:
    found: list[Found] = []

    def unlistable(error: OSError) -> None:
        path = Path(error.filename)
        found.append(Found(path, _numbered_folder(path, root), error.strerror))

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=unlistable, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # `last` is often a link to a sibling.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(
            (name for name in subfolders if not name.startswith(".")),
            key=lambda name: (os.path.islink(os.path.join(folder, name)), _natural(name)),
        )
        # .distcp cannot be read, but passing over it would call its checkpoint clean.
        wanted = {name for name in names if name.lower().endswith((*SUFFIXES, ".distcp"))}
        wanted.update(_listed_shards(Path(folder), names))
        has_parts = any(map(_PART.fullmatch, names))
        for name in sorted(wanted, key=_natural):
            if not name.startswith("._"):  # macOS leaves these beside copied files.
                found.append(_place(Path(folder, name), root, has_parts))
    return found or [
        Found(root, None, f"no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file in this folder")
    ]


def _place(path: Path, root: Path, has_parts: bool | None = None) -> Found:
    if path.suffix == ".ckpt":  # Lightning's files are whole checkpoints.
        return Found(path, None)
    if has_parts is None:
        has_parts = any(_PART.fullmatch(sibling.name) for sibling in path.parent.glob("*"))
    return Found(path, _numbered_folder(path.parent, root) or (path.parent if has_parts else None))


def _numbered_folder(folder: Path, root: Path) -> Path | None:
    """The outermost folder from ``root`` down to ``folder`` that is named for a point in training."""
    for candidate in reversed([folder, *folder.parents]):
        if len(candidate.parts) >= len(root.parts):
            named = Path(os.path.abspath(candidate))
            if _NUMBERED.fullmatch(named.name) or (
                named.name.isdecimal() and named.parent.name == "checkpoints"
            ):
                return candidate
    return None


def _listed_shards(folder: Path, names: list[str]) -> Iterator[str]:
    """The files that a shard index lists, so that a missing one is noticed."""
    for name in names:
        if name.endswith((".safetensors.index.json", ".bin.index.json")):
            shards = _json_object(folder / name).get("weight_map")
            if isinstance(shards, dict):
                yield from (os.path.basename(shard) for shard in shards.values() if isinstance(shard, str))


def _json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _natural(name: str) -> list[str | int]:
    """Sorts checkpoint-900 before checkpoint-1000."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
