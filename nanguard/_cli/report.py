"""``nanguard report`` groups a run's incidents by cause, and lists its bad inputs, records and repairs."""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanguard._cli._terminal import Terminal, failing_with_status_2, silence
from nanguard._incident import MAY_BE_SHORT, counted, listed, without_places
from nanguard._log.incident_log import (
    CAUSE_IDENTITY,
    Record,
    UnreadableLog,
    causes_of,
    find_logs,
    read_log,
    read_steps,
    stage_of,
)

_TALLIED = ("reasons", "ranks", "parameters")
_OF_ONE_INCIDENT = (
    "samples", "indices", "ids", "dataset", "digest", "files", "columns", "others", "is_partial",
    "repeated", "host", "device",
)  # fmt: skip
_NAMES = {"indices": "index", "ids": "id"}  # the two ways in which a record is named, each with its singular
_LOST = ("skipped", "rolled_back", "raised")
_MOST_CAPTURES, _MOST_REPAIRS = 8, 20
Blamed = dict[str, Counter[Any]]  # how often each index or id was blamed, by dataset


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="group a run's incidents by cause", description=__doc__)
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder with incident logs in or below it, or a log"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--indices", action="store_true", help="print only the blamed indices, one a line")
    form.add_argument("--ids", action="store_true", help="print only the blamed records' ids, one a line")
    parser.add_argument(
        "--at-least", type=_count, default=1, metavar="N", help="list only the records blamed this often"
    )
    parser.add_argument(
        "--dataset", metavar="NAME", help="list only the records of this dataset; part of its name will do"
    )
    parser.add_argument(
        "--max-lost",
        type=_share,
        metavar="SHARE",
        help="exit with 1 if more of the steps were lost, as in 0.05",
    )
    parser.set_defaults(run=run)


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) > 1:
        raise argparse.ArgumentTypeError(f"must be a share from 0 to 1, such as 0.05, not {text!r}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


class _Group:
    """The incidents of one cause. Only totals are kept, so that a log of any length fits in memory."""

    def __init__(self, step: int, stage: str) -> None:
        self.stage = stage
        self.cause: dict[str, Any] | None = None
        self.first = self.last = step
        self.first_shown = self.last_shown = step  # the numbers in their messages, which are the framework's
        self.actions: Counter[str] = Counter()
        self.tallies: dict[str, Counter[str]] = {key: Counter() for key in _TALLIED}
        self.blamed: dict[str, Blamed] = {kind: defaultdict(Counter) for kind in _NAMES}
        self.unnamed: Counter[str] = Counter()  # the incidents that name no index, and no id
        self.partial = self.rows = 0
        self.columns: Counter[int] = Counter()
        self.captures: list[str] = []

    def add(self, record: Record, datasets: list[str]) -> None:
        """Count an incident, given the dataset of each of its causes. The first cause describes the group."""
        if not self.cause and (cause := record["cause"]):
            # The places and the rank belong to one incident. Released logs hold them only within this text.
            what = without_places(str(cause.get("what")))
            self.cause = {key: cause[key] for key in cause if key not in _OF_ONE_INCIDENT} | {"what": what}
        shown = number if type(number := record.get("shown_step")) is int else record["step"]
        self.first_shown = shown if record["step"] <= self.first else self.first_shown
        self.last_shown = shown if record["step"] >= self.last else self.last_shown
        self.first, self.last = min(self.first, record["step"]), max(self.last, record["step"])
        self.actions[record["action"]] += 1
        for key, tally in self.tallies.items():
            tally.update(map(str, record[key]))
        causes = causes_of(record)
        for kind, blamed in self.blamed.items():
            named = {
                (dataset, name if kind == "indices" else str(name))
                for dataset, cause in zip(datasets, causes, strict=True)
                for name in cause.get(kind, ())
            }
            for dataset, name in named:
                blamed[dataset][name] += 1
            self.unnamed[kind] += not named
        self.partial += any(
            cause.get("is_partial")
            or (cause.get("samples") and not (cause.get("indices") or cause.get("ids")))
            for cause in causes
        )
        for cause in (each for each in causes if each.get("input") == causes[0].get("input")):
            self.rows += len(_integers(cause.get("samples")))
            self.columns.update(_integers(cause.get("columns")))
        if isinstance(record.get("capture"), str) and len(self.captures) < _MOST_CAPTURES:
            self.captures.append(record["capture"])

    def summary(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "stage": self.stage,
            "count": self.actions.total(),
            "first_step": self.first,
            "last_step": self.last,
            "first_shown_step": self.first_shown,
            "last_shown_step": self.last_shown,
            "actions": dict(self.actions),
            **{key: dict(tally.most_common()) for key, tally in self.tallies.items()},
            **{kind: _as_json(blamed, kind) for kind, blamed in self.blamed.items()},
            "captures": self.captures,
        }


def _integers(value: Any) -> list[int]:
    return [each for each in value if type(each) is int] if isinstance(value, list) else []


def _bad_inputs(groups: list[_Group]) -> list[dict[str, Any]]:
    """Sum the guilty rows of each field of the batch, and count the incidents that name each column."""
    by_field: dict[tuple[str, str], list[_Group]] = defaultdict(list)
    for group in groups:
        if group.cause and group.cause.get("phase") == "input" and group.cause.get("input"):
            by_field[group.stage, str(group.cause["input"])].append(group)
    return [
        {
            "stage": stage,
            "input": path,
            "incidents": sum(group.actions.total() for group in same),
            "rows": sum(group.rows for group in same),
            "columns": dict(_ranked(sum((group.columns for group in same), Counter()))),
        }
        for (stage, path), same in by_field.items()
    ]


def _render_inputs(inputs: list[dict[str, Any]]) -> list[str]:
    lines = []
    for each in inputs:
        number, noun = (each["rows"], "row") if each["rows"] else (each["incidents"], "incident")
        text = f"  {each['input']}: {number} {noun}{'s' * (number != 1)}"
        text += f" in {each['stage']}" * (each["stage"] != "training")
        if len(columns := each["columns"]) == 1:
            text += f", all in column {next(iter(columns))}"
        elif columns:
            text += f", in columns {listed(f'{column} ({n})' for column, n in columns.items())}"
        lines.append(text)
    return ["", "bad inputs", *lines] if lines else []


def _render_repairs(repairs: list[dict[str, Any]]) -> list[str]:
    lines = [f"  {each['message']}" for each in repairs[:_MOST_REPAIRS]]
    if (rest := len(repairs) - _MOST_REPAIRS) > 0:
        lines.append(f"  and {rest} more, which --json lists")
    return ["", "repairs", *lines] if lines else []


def _ranked(counts: Counter[Any]) -> list[tuple[Any, int]]:
    return sorted(counts.items(), key=lambda each: (-each[1], each[0]))


def _as_json(blamed: Blamed, kind: str) -> list[dict[str, Any]]:
    return [
        {"dataset": dataset, _NAMES[kind]: name, "count": count}
        for dataset, counts in blamed.items()
        for name, count in _ranked(counts)
    ]


def _identity(record: Record) -> object:
    identity = tuple((record["cause"] or {}).get(key) for key in CAUSE_IDENTITY)
    return stage_of(record), identity if any(identity) else " ".join(record["reasons"])


def _render(group: dict[str, Any]) -> list[str]:
    """Return the lines of text for one group's summary."""

    def tally(key: str) -> str:
        return listed((f"{name} ({n})" for name, n in group[key].items()), 6)

    cause = group["cause"] or {}
    first, last = group["first_shown_step"], group["last_shown_step"]
    rows = {
        "at": cause.get("where"),
        "module": cause.get("module"),
        "hint": cause.get("hint"),
        "steps": str(first) if first == last else f"{first} to {last}",
        "actions": tally("actions"),
        "reasons": tally("reasons"),
        "ranks": tally("ranks"),
        "params": tally("parameters"),
        "indices": listed((f"{each['index']} ({each['count']})" for each in group["indices"]), 6),
        "capture": listed(group["captures"], 2),
    }
    title = f"{group['count']} x {cause.get('what') or 'not diagnosed'}"
    title += "" if group["stage"] == "training" else f", in {group['stage']}"
    return ["", title, *(f"  {label:<8}{text}" for label, text in rows.items() if text)]


@dataclass
class _Logs:
    """All that is kept of the logs.

    Attributes:
        groups: The incidents of each cause.
        repairs: The step and the message of each repair.
        damaged: The places of the lines that were passed over.
        errors: Why a log could not be read.
        lost: For each log, the steps that were lost, in order.
        seen: For each log, how many steps it shows to have been taken: those up to its last incident.
        unrepeated: How many faults did not come again on the same data, by their ranks, host and device.
        datasets: For each name of a dataset, the name to show for each checksum that came with it.
    """

    groups: dict[object, _Group] = field(default_factory=dict)
    repairs: list[Record] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    lost: dict[Path, list[int]] = field(default_factory=lambda: defaultdict(list))
    seen: dict[Path, int] = field(default_factory=dict)
    unrepeated: Counter[tuple[tuple[str, ...], str, str]] = field(default_factory=Counter)
    datasets: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, path: Path, record: Record) -> None:
        step, cause = record["step"], record["cause"] or {}
        self.seen[path] = max(self.seen.get(path, 0), step + 1)
        if record["action"] == "repaired":  # whose cause is counted with its bad step
            message = str(record.get("message")).removeprefix("nanguard: ")
            self.repairs.append({"step": step, "message": message})
            return
        if record["action"] in _LOST:
            lost = self.lost[path]
            while lost and lost[-1] >= step:  # the run was resumed from before them
                lost.pop()
            lost.append(step)
        if cause.get("repeated") is False:
            self.unrepeated[
                tuple(map(str, record["ranks"])), str(cause.get("host")), str(cause.get("device"))
            ] += 1
        if (identity := _identity(record)) not in self.groups:
            self.groups[identity] = _Group(step, stage_of(record))
        self.groups[identity].add(record, [self._dataset(path, record, each) for each in causes_of(record)])

    def _dataset(self, path: Path, record: Record, cause: Record) -> str:
        """Name a cause's dataset. A filter must not mix the indices of two that are of one kind and size."""
        name = f"{stage_of(record)} {cause.get('dataset') or 'dataset'}"
        if not cause.get("digest"):
            return name
        known = self.datasets[name]
        other = f" (number {len(known) + 1}, from step {record['step']} in {path.parent.parent})"
        return known.setdefault(str(cause["digest"]), name + other * bool(known))

    def lost_steps(self, path: Path) -> tuple[int, int]:
        """Return how many steps a log's run has lost, and taken. The stored counts may lag behind the log."""
        lost = self.lost[path]
        steps, stored_lost = read_steps(path) or (self.seen[path], 0)
        return max(len(lost), stored_lost), max(steps, lost[-1] + 1 if lost else 1)

    def suspect_device(self) -> dict[str, Any] | None:
        """Return the one device on which faults did not repeat. One such fault alone may be a race."""
        if len(self.unrepeated) != 1:
            return None
        (((ranks, host, device), count),) = self.unrepeated.items()
        suspect = {"rank": next(iter(ranks), None), "host": host, "device": device, "faults": count}
        return suspect if count > 1 and len(ranks) < 2 else None

    def blamed(self, kind: str) -> Blamed:
        blamed: Blamed = defaultdict(Counter)
        for group in self.groups.values():
            for dataset, counts in group.blamed[kind].items():
                blamed[dataset].update(counts)
        return dict(sorted(blamed.items()))


def _read(where: str, terminal: Terminal) -> _Logs:
    logs = _Logs()
    try:
        paths = find_logs(where)
    except UnreadableLog as error:
        return _Logs(errors=[str(error)])
    terminal.expect(paths)
    for path in paths:
        try:
            for number, record in read_log(path, terminal.open):
                if record is None:
                    logs.damaged.append(f"{path}:{number}")
                else:
                    logs.add(path, record)
        except UnreadableLog as error:
            logs.errors.append(str(error))
    return logs


def _choose(logs: _Logs, arguments: argparse.Namespace) -> dict[str, Blamed]:
    """Return the indices and the ids that were asked for.

    Raise ``LookupError`` if the name fits no dataset, or if the records of several would be mixed.
    """
    blamed, name = {kind: logs.blamed(kind) for kind in _NAMES}, arguments.dataset
    only = [kind for kind in _NAMES if getattr(arguments, kind)]
    datasets = sorted({dataset for kind in only or _NAMES for dataset in blamed[kind]})
    chosen = [name] if name in datasets else [each for each in datasets if (name or "") in each]
    if (datasets and not chosen) or (only and len(chosen) > 1):
        problem = f"the {only[0]} are of several datasets" if chosen else f"no dataset is named {name!r}"
        raise LookupError(f"{problem}. Give --dataset one of: {', '.join(map(repr, chosen or datasets))}")
    return {
        kind: {
            dataset: Counter({record: n for record, n in counts.items() if n >= arguments.at_least})
            for dataset, counts in blamed[kind].items()
            if dataset in chosen and max(counts.values()) >= arguments.at_least
        }
        for kind in only or _NAMES
    }


def _render_blamed(kind: str, blamed: Blamed) -> list[str]:
    lines = []
    for dataset, counts in blamed.items():
        recurring = [f"{name} ({n})" for name, n in _ranked(counts) if n > 1]
        once = [name for name, n in _ranked(counts) if n == 1]
        rows = {"recur": listed(recurring, 20), "once": listed(once, 20)}
        lines += ["", f"{kind} in the {dataset}", *(f"  {k:<8}{text}" for k, text in rows.items() if text)]
    return [*lines, "", f"--{kind} prints them all, one a line, for a filter"] if lines else []


def _render_suspect(suspect: dict[str, Any] | None) -> list[str]:
    if suspect is None:
        return []
    rank = f", rank {suspect['rank']}" * (suspect["rank"] is not None)
    why = f"{suspect['faults']} faults there did not come again on the same data, and none elsewhere"
    return ["", f"suspect the device {suspect['device']} on {suspect['host']}{rank}: {why}"]


def _print(logs: _Logs, chosen: dict[str, Blamed], arguments: argparse.Namespace, terminal: Terminal) -> None:
    """Print the form of report that was asked for."""
    groups = sorted(logs.groups.values(), key=lambda group: -group.actions.total())
    summaries, inputs = [group.summary() for group in groups], _bad_inputs(groups)
    count, partial = sum(group["count"] for group in summaries), sum(group.partial for group in groups)
    if arguments.indices or arguments.ids:
        ((kind, blamed),) = chosen.items()
        terminal.say(*(str(name) for counts in blamed.values() for name in sorted(counts)))
        if unnamed := sum(group.unnamed[kind] for group in groups):
            terminal.complain(f"nanguard report: {unnamed} of {count} incidents name no {_NAMES[kind]}")
        if unnamed or partial:
            terminal.complain(f"nanguard report: {MAY_BE_SHORT}")
    elif arguments.json:
        report = {"incidents": count, "damaged_lines": logs.damaged, "groups": summaries}
        report |= {kind: _as_json(blamed, kind) for kind, blamed in chosen.items()}
        report |= {"may_be_short": bool(partial), "suspect_device": logs.suspect_device()}
        terminal.say_json(report | {"inputs": inputs, "repairs": logs.repairs}, indent=2)
        sys.stdout.flush()
    else:
        terminal.say(
            f"{counted(count, 'incident')} in {arguments.log_dir}",
            *(line for group in summaries for line in _render(group)),
            *_render_inputs(inputs),
            *_render_repairs(logs.repairs),
            *(line for kind, blamed in chosen.items() for line in _render_blamed(kind, blamed)),
            *["", MAY_BE_SHORT] * bool(partial),
            *_render_suspect(logs.suspect_device()),
        )


@failing_with_status_2
def run(arguments: argparse.Namespace) -> int:
    """Read the logs, print the report, and return the exit status."""
    with Terminal() as terminal:
        logs = _read(arguments.log_dir, terminal)
        terminal.complain(*(f"nanguard report: {error}" for error in logs.errors))
        if logs.errors and not logs.groups:
            return 2
        if logs.damaged:
            terminal.complain(
                f"nanguard report: passed over incomplete or damaged lines: {listed(logs.damaged)}"
            )
        try:
            chosen = _choose(logs, arguments)
        except LookupError as error:
            terminal.complain(f"nanguard report: {error}")
            return 2
        try:
            _print(logs, chosen, arguments, terminal)
        except BrokenPipeError:  # the exit status is still wanted
            silence(sys.stdout)
        try:
            counts = {path: logs.lost_steps(path) for path in logs.seen if arguments.max_lost is not None}
        except UnreadableLog as error:
            terminal.complain(f"nanguard report: {error}")
            return 2
        too_many = [
            f"nanguard report: {path} lost {lost} of {counted(steps, 'step')} ({lost / steps:.1%})"
            for path, (lost, steps) in counts.items()
            if lost / steps > arguments.max_lost
        ]
        terminal.complain(*too_many)
    return 2 if logs.errors else int(bool(too_many))
