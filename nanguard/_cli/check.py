"""Defines ``nanguard check``, and prints its results as text or JSON."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from nanguard._checkpoints._check import DIVERGED, STATUSES, BadTensor, CheckedFile, check_file
from nanguard._checkpoints._order import Checkpoint, group, newest_clean
from nanguard._checkpoints._search import Search
from nanguard._cli._terminal import Terminal, failing_with_status_2

_POISONED_SHOWN = 10
_NOTES_SHOWN = 3
_NOT_READ_SHOWN = 10


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "check",
        help="find poisoned checkpoints, and the newest clean one",
        description="Find NaN and Inf in checkpoints, without running their code or loading them whole.",
        epilog="Exit status: 0 clean, 1 poisoned, 2 unreadable or half-saved. The highest wins.",
    )
    parser.add_argument(
        "paths",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="a checkpoint file, or a folder to search for them",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object that lists every tensor found"
    )
    parser.set_defaults(run=run)


@failing_with_status_2
def run(arguments: argparse.Namespace) -> int:
    """Check the files, print each verdict as it comes, and return the exit status."""
    search = Search(arguments.paths)
    checked: list[tuple[CheckedFile, Path | None]] = []  # Each with the checkpoint folder that it is in.
    captures: list[CheckedFile] = []
    with Terminal() as terminal:
        terminal.expect(found.path for found in search.found if found.error is None)
        for found in search.found:
            file = (
                CheckedFile(found.path, found.error) if found.error else check_file(found.path, terminal.open)
            )
            if file.is_capture:
                captures.append(file)
                continue
            checked.append((file, found.folder))
            if not arguments.json:
                terminal.say(*_describe(file))
        checkpoints = group(checked, search.partly_named)
        # Captures are passed over, unless there is nothing else: checking no checkpoint must not pass.
        files = [file for file, _ in checked] or captures
        if checked:
            search.not_read |= {file.path: str(file.error) for file in captures}
        elif not arguments.json:
            terminal.say(*(line for file in files for line in _describe(file)))
        newest = newest_clean(checkpoints)
        if arguments.json:
            terminal.say_json(_as_record(files, checkpoints, newest, search.not_read), indent=2)
        else:
            terminal.say(*_not_read(search.not_read), _conclusion(newest))
    return max(STATUSES.index(file.status) for file in files)


def _not_read(reasons: dict[Path, str]) -> Iterator[str]:
    for path, reason in list(reasons.items())[:_NOT_READ_SHOWN]:
        yield f"not read    {path}: {reason}"
    if len(reasons) > _NOT_READ_SHOWN:
        yield f"not read    and {len(reasons) - _NOT_READ_SHOWN} more; --json lists all"


def _describe(file: CheckedFile) -> Iterator[str]:
    """Yield the lines of text for one file."""
    if file.error is not None:
        yield f"UNREADABLE  {file.path}: {file.error}"
        return
    step = "" if file.step is None else f" (step {file.step})"
    if file.poisoned:
        yield f"POISONED    {file.path}{step}: {len(file.poisoned)} of {file.tensors} tensors"
    elif file.largest_weight >= DIVERGED:
        yield f"DIVERGED    {file.path}{step}: finite, but with a weight of {file.largest_weight:.2g}"
    else:
        yield f"clean       {file.path}{step}"
    for bad_tensors, limit, prefix in (
        (file.poisoned, _POISONED_SHOWN, ""),
        (file.notes, _NOTES_SHOWN, "note: "),
    ):
        for bad in bad_tensors[:limit]:
            yield f"    {prefix}{_describe_tensor(bad)}"
        if len(bad_tensors) > limit:
            yield f"    {prefix}and {len(bad_tensors) - limit} more; --json lists all"


def _describe_tensor(bad: BadTensor) -> str:
    counts = bad.counts
    kinds = {"NaN": counts.nan, "+Inf": counts.posinf, "-Inf": counts.neginf}
    found = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
    reason = "" if bad.reason_tolerated is None else f", taken for {bad.reason_tolerated}"
    return f"{bad.name}: {found} in {bad.dtype} {list(bad.shape)}{reason}"


def _conclusion(newest: Checkpoint | None) -> str:
    """Return the last line, which names the newest clean checkpoint and how it was chosen."""
    if newest is None:
        return "newest clean: none"
    if newest.step is not None:
        basis = f"step {newest.step}"
    elif newest.epoch is not None:
        basis = f"epoch {newest.epoch}"
    elif newest.name.numbers:
        basis = "no stored step; the highest number of its series"
    else:
        basis = f"no stored step; modified {datetime.fromtimestamp(newest.modified):%Y-%m-%d %H:%M:%S}"
    if not newest.whole:
        basis += "; only the files named were checked"
    return f"newest clean: {newest.path} ({basis})"


def _as_record(
    files: list[CheckedFile],
    checkpoints: list[Checkpoint],
    newest: Checkpoint | None,
    not_read: dict[Path, str],
) -> dict[str, Any]:
    """Return what ``--json`` prints."""
    return {
        "files": [
            {
                "path": str(file.path),
                "status": file.status,
                "error": file.error,
                "step": file.step,
                "tensors": file.tensors,
                "largest_weight": file.largest_weight,
                "poisoned": [_tensor_record(bad) for bad in file.poisoned],
                "notes": [_tensor_record(bad) | {"reason": bad.reason_tolerated} for bad in file.notes],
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
        "not_read": [{"path": str(path), "reason": reason} for path, reason in not_read.items()],
    }


def _tensor_record(bad: BadTensor) -> dict[str, Any]:
    return {"name": bad.name, "dtype": bad.dtype, "shape": bad.shape, **asdict(bad.counts)}
