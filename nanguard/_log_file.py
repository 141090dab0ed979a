"""The incident log: one JSON object a line, each with its format version."""

from __future__ import annotations

import codecs
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanguard._incident import Cause, Incident

VERSION = 1
_FOLDER, _NAME = "nanguard", "incidents.jsonl"
_TYPES = {
    "step": int,
    "action": str,
    "reasons": list,
    "parameters": dict,
    "ranks": list,
    "cause": dict | None,
}
Record = dict[str, Any]


class UnreadableLog(Exception):
    pass


def _to_record(incident: Incident) -> Record:
    cause = incident.cause and {f.name.lstrip("_"): getattr(incident.cause, f.name) for f in fields(Cause)}
    return {
        "version": VERSION,
        "step": incident.step,
        "action": incident.action,
        "reasons": incident.reasons,
        "parameters": {name: vars(counts) for name, counts in incident.parameters.items()},
        "ranks": incident.ranks,
        "cause": cause,
        "message": str(incident),
    }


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


def find_logs(where: str) -> list[Path]:
    """A folder with no log is a run with no incident."""
    path = Path(where)
    if not path.exists():
        raise UnreadableLog(f"{where} does not exist")
    return sorted(path.rglob(_NAME)) if path.is_dir() else [path]


def _is_whole(record: Any) -> bool:
    if not isinstance(record, dict) or record.get("version") != VERSION:
        return False
    if not all(isinstance(record.get(key, ...), kind) for key, kind in _TYPES.items()):
        return False
    return all(isinstance(reason, str) for reason in record["reasons"]) and not any(
        isinstance(value, list | dict) for key, value in (record["cause"] or {}).items() if key != "samples"
    )


def read_log(path: Path) -> tuple[list[Record], list[int]]:
    """The records, and the numbers of the lines that are cut short or damaged."""
    records: list[Record] = []
    damaged: list[int] = []
    could_be_ours = False
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                text = line.strip()
                if not text:
                    continue
                could_be_ours |= '{"version":'.startswith(text[:11])
                try:
                    record = json.loads(text)
                except (ValueError, RecursionError):
                    record = None
                version = record.get("version") if isinstance(record, dict) else None
                if isinstance(version, int) and version > VERSION:
                    raise UnreadableLog(
                        f"{path}:{number} has format version {version}, and this release reads up to "
                        f"{VERSION}. Upgrade nanguard."
                    )
                if _is_whole(record):
                    records.append(record)
                else:
                    damaged.append(number)
    except OSError as error:
        raise UnreadableLog(f"{path}: {error.strerror}") from error
    if damaged and not records and not could_be_ours:
        raise UnreadableLog(f"{path} is not an incident log: no line of it holds one whole incident")
    return records, damaged
