"""``nanguard check``."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from nanguard._checkpoints._check_file import STATUSES, CheckedFile, Offender, check_file
from nanguard._checkpoints._folders import SUFFIXES, find
from nanguard._checkpoints._newest import Checkpoint, group, newest_clean

_POISONED_SHOWN = 10
_NOTES_SHOWN = 3


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "check",
        help="find poisoned checkpoints, and the newest clean one",
        description="Find NaN and Inf in checkpoints, without running their code or loading them whole.",
        epilog="Exit status: 0 clean, 1 poisoned, 2 a file is unreadable. The highest wins.",
    )
    parser.add_argument(
        "paths",
        metavar="FILE",
        nargs="+",
        type=Path,
        help=f"a checkpoint file, or a folder to search for {', '.join(SUFFIXES)}",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object that lists every tensor found"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    checked = []
    for found in find(arguments.paths):
        file = check_file(found.path) if found.error is None else CheckedFile(found.path, found.error)
        checked.append((file, found.folder))
        if not arguments.json:
            print("\n".join(map(_printable, _describe(file))), flush=True)
    files = [file for file, _ in checked]
    checkpoints = group(checked)
    newest = newest_clean(checkpoints)
    if arguments.json:
        print(json.dumps(_as_record(files, checkpoints, newest), indent=2))
    else:
        print(_printable(_conclusion(newest)))
    return max(STATUSES.index(file.status) for file in files)


def _describe(file: CheckedFile) -> Iterator[str]:
    if file.error is not None:
        yield f"UNREADABLE  {file.path}: {file.error}"
        return
    step = "" if file.step is None else f" (step {file.step})"
    if file.poisoned:
        yield f"POISONED    {file.path}{step}: {len(file.poisoned)} of {file.tensors} tensors"
    else:
        yield f"clean       {file.path}{step}"
    for offenders, limit, prefix in (
        (file.poisoned, _POISONED_SHOWN, ""),
        (file.notes, _NOTES_SHOWN, "note: "),
    ):
        for offender in offenders[:limit]:
            yield f"    {prefix}{_offence(offender)}"
        if len(offenders) > limit:
            yield f"    {prefix}and {len(offenders) - limit} more; --json lists all"


def _offence(offender: Offender) -> str:
    census = offender.census
    counts = ((census.nan, "NaN"), (census.posinf, "+Inf"), (census.neginf, "-Inf"))
    found = ", ".join(f"{count} {kind}" for count, kind in counts if count)
    excuse = "" if offender.excuse is None else f", taken for {offender.excuse}"
    return f"{offender.name}: {found} in {offender.dtype} {list(offender.shape)}{excuse}"


def _conclusion(newest: Checkpoint | None) -> str:
    if newest is None:
        return "newest clean: none"
    if newest.step is None:
        basis = f"no stored step; modified {datetime.fromtimestamp(newest.modified):%Y-%m-%d %H:%M:%S}"
    else:
        basis = f"step {newest.step}"
    if not newest.whole:
        basis += "; only the files named were checked"
    return f"newest clean: {newest.path} ({basis})"


def _printable(line: str) -> str:
    """Names come from the file, and may hold control characters or invalid Unicode."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _as_record(
    files: list[CheckedFile], checkpoints: list[Checkpoint], newest: Checkpoint | None
) -> dict[str, Any]:
    return {
        "files": [
            {
                "path": str(file.path),
                "status": file.status,
                "error": file.error,
                "step": file.step,
                "tensors": file.tensors,
                "poisoned": [_tensor_record(offender) for offender in file.poisoned],
                "notes": [_tensor_record(offender) | {"reason": offender.excuse} for offender in file.notes],
            }
            for file in files
        ],
        "checkpoints": [
            {
                "path": str(checkpoint.path),
                "status": checkpoint.status,
                "step": checkpoint.step,
                "files": [str(file.path) for file in checkpoint.files],
            }
            for checkpoint in checkpoints
        ],
        "newest_clean": None if newest is None else str(newest.path),
    }


def _tensor_record(offender: Offender) -> dict[str, Any]:
    return {
        "name": offender.name,
        "dtype": offender.dtype,
        "shape": offender.shape,
        **asdict(offender.census),
    }
