"""``nanguard report``: a run's incidents, grouped by cause."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from typing import Any

from nanguard._cli._terminal import Terminal
from nanguard._incident import listed
from nanguard._log_file import CAUSE_IDENTITY, Record, UnreadableLog, find_logs, read_log

_TALLIED = ("reasons", "ranks", "parameters")
_OF_ONE_INCIDENT = ("samples", "indices")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="group a run's incidents by cause", description=__doc__)
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder with incident logs in or below it, or a log"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


class _Group:
    """The incidents of one cause. Only totals are kept, so that a log of any length fits in memory."""

    def __init__(self, step: int) -> None:
        self.cause: dict[str, Any] | None = None
        self.first = self.last = step
        self.actions: Counter[str] = Counter()
        self.tallies: dict[str, Counter[str]] = {key: Counter() for key in _TALLIED}

    def add(self, record: Record) -> None:
        if not self.cause and (cause := record["cause"]):
            what = re.split(r" at \[|, on rank ", str(cause.get("what")))[0]
            self.cause = {key: cause[key] for key in cause if key not in _OF_ONE_INCIDENT} | {"what": what}
        self.first, self.last = min(self.first, record["step"]), max(self.last, record["step"])
        self.actions[record["action"]] += 1
        for key, tally in self.tallies.items():
            tally.update(map(str, record[key]))

    def summary(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "count": self.actions.total(),
            "first_step": self.first,
            "last_step": self.last,
            "actions": dict(self.actions),
            **{key: dict(tally.most_common()) for key, tally in self.tallies.items()},
        }


def _identity(record: Record) -> object:
    identity = tuple((record["cause"] or {}).get(key) for key in CAUSE_IDENTITY)
    return identity if any(identity) else " ".join(record["reasons"])


def _render(group: dict[str, Any]) -> list[str]:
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
    return ["", title, *(f"  {label:<8}{text}" for label, text in rows.items() if text)]


def _read(where: str, terminal: Terminal) -> tuple[list[dict[str, Any]], list[str], list[str]]:
    """The groups, largest first, the damaged lines, and why a log could not be read."""
    try:
        paths = find_logs(where)
    except UnreadableLog as error:
        return [], [], [str(error)]
    terminal.expect(paths)
    groups: dict[object, _Group] = {}
    damaged, errors = [], []
    for path in paths:
        try:
            for number, record in read_log(path, terminal.open):
                if record is None:
                    damaged.append(f"{path}:{number}")
                    continue
                if (identity := _identity(record)) not in groups:
                    groups[identity] = _Group(record["step"])
                groups[identity].add(record)
        except UnreadableLog as error:
            errors.append(str(error))
    return sorted((group.summary() for group in groups.values()), key=lambda g: -g["count"]), damaged, errors


def run(arguments: argparse.Namespace) -> int:
    with Terminal() as terminal:
        groups, damaged, errors = _read(arguments.log_dir, terminal)
        terminal.complain(*(f"nanguard report: {error}" for error in errors))
        if errors and not groups:
            return 2
        if damaged:
            terminal.complain(f"nanguard report: passed over incomplete or damaged lines: {listed(damaged)}")
        count = sum(group["count"] for group in groups)
        if arguments.json:
            terminal.say_json({"incidents": count, "damaged_lines": damaged, "groups": groups}, indent=2)
        else:
            terminal.say(f"{count} incident{'s' * (count != 1)} in {arguments.log_dir}")
            terminal.say(*(line for group in groups for line in _render(group)))
    return 2 if errors else 0
