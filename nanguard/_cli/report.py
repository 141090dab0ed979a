"""``nanguard report``: a run's incidents, grouped by cause."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nanguard._incident import listed
from nanguard._log_file import Record, UnreadableLog, find_logs, read_log

_IDENTITY = ("phase", "op", "module", "file", "line", "input")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="group a run's incidents by cause", description=__doc__)
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder with incident logs in or below it, or a log"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def _group(records: Iterable[Record]) -> list[dict[str, Any]]:
    grouped: dict[object, list[Record]] = {}
    for record in records:
        cause = record["cause"] or {}
        identity = tuple(cause.get(key) for key in _IDENTITY)
        grouped.setdefault(identity if any(identity) else " ".join(record["reasons"]), []).append(record)
    return sorted(map(_summarise, grouped.values()), key=lambda group: -group["count"])


def _summarise(records: list[Record]) -> dict[str, Any]:
    def tally(key: str) -> dict[str, int]:
        return dict(Counter(str(item) for record in records for item in record[key]).most_common())

    steps = [record["step"] for record in records]
    cause = next((record["cause"] for record in records if record["cause"]), None)
    if cause:  # without what is true of that one incident only
        what = re.split(r" at \[|, on rank ", str(cause.get("what")))[0]
        cause = {key: value for key, value in cause.items() if key != "samples"} | {"what": what}
    return {
        "cause": cause,
        "count": len(records),
        "first_step": min(steps),
        "last_step": max(steps),
        "actions": dict(Counter(record["action"] for record in records)),
        "reasons": tally("reasons"),
        "ranks": tally("ranks"),
        "parameters": tally("parameters"),
    }


def _render(group: dict[str, Any]) -> str:
    def counted(key: str) -> str:
        return listed((f"{name} ({n})" for name, n in group[key].items()), 6)

    cause = group["cause"] or {}
    first, last = group["first_step"], group["last_step"]
    rows = {
        "at": cause.get("where"),
        "module": cause.get("module"),
        "hint": cause.get("hint"),
        "steps": str(first) if first == last else f"{first} to {last}",
        "actions": counted("actions"),
        "reasons": counted("reasons"),
        "ranks": counted("ranks"),
        "params": counted("parameters"),
    }
    title = f"{group['count']} x {cause.get('what') or 'not diagnosed'}"
    return "\n".join([title, *(f"  {label:<8}{text}" for label, text in rows.items() if text)])


def run(arguments: argparse.Namespace) -> int:
    records: list[Record] = []
    damaged: list[str] = []
    try:
        for path in find_logs(arguments.log_dir):
            found, bad_lines = read_log(path)
            records += found
            damaged += (f"{path}:{number}" for number in bad_lines)
    except UnreadableLog as error:
        print(f"nanguard report: {error}", file=sys.stderr)
        return 2
    if damaged:
        print(f"nanguard report: passed over incomplete or damaged lines: {listed(damaged)}", file=sys.stderr)
    groups = _group(records)
    if arguments.json:
        print(json.dumps({"incidents": len(records), "damaged_lines": damaged, "groups": groups}, indent=2))
    else:
        title = f"{len(records)} incident{'s' * (len(records) != 1)} in {arguments.log_dir}"
        print("\n\n".join([title, *map(_render, groups)]))
    return 0
