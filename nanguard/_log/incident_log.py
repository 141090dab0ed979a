"""The incident log: one JSON object a line, each with its format version."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanguard._atomic import atomically
from nanguard._incident import Cause, Incident, is_file_name, proved

VERSION = 1
_FOLDER, _NAME, _STEPS = "nanguard", "incidents.jsonl", "steps.json"
_TYPES = {
    "step": int,
    "action": str,
    "reasons": list,
    "parameters": dict,
    "ranks": list,
    "cause": dict | None,
}
# What tells one cause from another.
CAUSE_IDENTITY = ("phase", "op", "module", "file", "line", "input")
_LONGEST_LINE = 64 << 20
_MOST_DAMAGED_AT_THE_START = 1000
Record = dict[str, Any]


class UnreadableLog(Exception):
    """The error for a path that is missing, is no incident log, or was written by a newer release."""


def _cause_as_record(cause: Cause) -> Record:
    stored = {each.name.lstrip("_"): getattr(cause, each.name) for each in fields(Cause)}
    others = stored.pop("more")
    return stored | {
        "others": [_cause_as_record(each) for each in others],
        "files": list(filter(is_file_name, cause.ids)),
        "columns": proved(cause).columns,
    }


def _to_record(incident: Incident) -> Record:
    """Return an incident in the stored format, which may gain fields and never loses one."""
    return {
        "version": VERSION,
        "step": incident.step,
        "action": incident.action,
        "reasons": incident.reasons,
        "parameters": {name: vars(counts) for name, counts in incident.parameters.items()},
        "ranks": incident.ranks,
        "cause": incident.cause and _cause_as_record(incident.cause),
        "capture": incident.capture,
        "time": incident.time,
        "epoch": incident.epoch,
        "host": incident.host,
        "stage": vars(incident)["_stage"],
        "shown_step": vars(incident)["_shown_step"],
        "message": str(incident),
    }


def stage_of(record: Record) -> str:
    """Return "training", "validation" or "inference". Older logs have no stage, and noted only validation."""
    if record.get("stage") in ("training", "inference"):
        return str(record["stage"])
    return "validation" if record["action"] == "noted" else "training"


def append(folder: str, incident: Incident) -> None:
    path, line = os.path.join(folder, _FOLDER, _NAME), json.dumps(_to_record(incident)).encode() + b"\n"
    if "://" in path:
        import fsspec  # torch depends on it

        with fsspec.open(path, "ab") as remote:
            remote.write(line)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        if file.tell():  # a run that was killed may have left half a line
            file.seek(-1, os.SEEK_END)
            line = line if file.read(1) == b"\n" else b"\n" + line
        file.write(line)


def write_steps(folder: str, steps: int, lost: int) -> None:
    """Note beside a local log how many steps its run has taken and lost, which its incidents cannot tell."""
    if Path(folder, _FOLDER, _NAME).is_file():
        with atomically(os.path.join(folder, _FOLDER, _STEPS)) as path:
            Path(path).write_text(json.dumps({"version": VERSION, "steps": steps, "lost": lost}))


def read_steps(log: Path) -> tuple[int, int] | None:
    """Return what ``write_steps`` has noted beside a log. An earlier release noted nothing."""
    path = log.with_name(_STEPS)
    try:
        stored = json.loads(path.read_bytes())
        return int(stored["steps"]), int(stored["lost"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise UnreadableLog(f"{path} cannot be read: {error!r}") from error


def find_logs(where: str) -> list[Path]:
    """Return the logs in and below a path. A folder with none is a run with no incident."""
    path = Path(where)
    if not path.exists():
        raise UnreadableLog(f"{where} does not exist")
    return sorted(path.rglob(_NAME)) if path.is_dir() else [path]


def _is_whole(record: Any) -> bool:
    if not isinstance(record, dict) or record.get("version") != VERSION:
        return False
    if not all(isinstance(record.get(key, ...), kind) for key, kind in _TYPES.items()):
        return False
    return (
        all(isinstance(reason, str) for reason in record["reasons"])
        and isinstance((record["cause"] or {}).get("others", []), list)
        and all(map(_is_whole_cause, causes_of(record)))
    )


def _is_whole_cause(cause: Any) -> bool:
    if not isinstance(cause, dict):
        return False
    # These go into a filter, so nothing else may pass for one.
    indices, ids = cause.get("indices", []), cause.get("ids", [])
    return (
        not any(isinstance(cause.get(key), list | dict) for key in (*CAUSE_IDENTITY, "dataset"))
        and isinstance(indices, list)
        and all(type(index) is int and index >= 0 for index in indices)
        and isinstance(ids, list)
        and all(type(name) in (str, int) for name in ids)
    )


def causes_of(record: Record) -> list[Record]:
    """Return an incident's cause, followed by those in its step's other micro-batches and ranks."""
    return [cause, *cause.get("others", [])] if (cause := record["cause"]) else []


def read_log(
    path: Path, open_file: Callable[[Path], io.BufferedReader]
) -> Iterator[tuple[int, Record | None]]:
    """Yield each line's number and record, or ``None`` for a line that is cut short or damaged."""
    whole = damaged = 0
    for number, line in _lines(path, open_file):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        version = record.get("version") if isinstance(record, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UnreadableLog(
                f"{path}:{number} has format version {version}, and this release reads up to "
                f"{VERSION}. Upgrade nanguard."
            )
        if _is_whole(record):
            whole += 1
            yield number, record
            continue
        damaged += 1
        if not whole and damaged > _MOST_DAMAGED_AT_THE_START:
            break
        yield number, None
    if damaged and not whole:
        raise UnreadableLog(
            f"{path} is damaged, or is not an incident log: none of its first {number} lines is whole"
        )


def _lines(path: Path, open_file: Callable[[Path], io.BufferedReader]) -> Iterator[tuple[int, str]]:
    try:
        with open_file(path) as raw:
            is_utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="replace") as text:
                for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE + 1), ""), 1):
                    if len(line) > _LONGEST_LINE:
                        raise UnreadableLog(
                            f"{path} is not an incident log: line {number} is longer than the limit of "
                            f"{_LONGEST_LINE >> 20} MiB"
                        )
                    if line := line.strip():
                        yield number, line
    except OSError as error:
        raise UnreadableLog(f"{path}: {error.strerror}") from error
