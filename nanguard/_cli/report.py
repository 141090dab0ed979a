"""``nanguard report`` groups a run's incidents by cause, and lists its bad inputs, records and repairs."""

from __future__ import annotations

import argparse
import re
from collections import Counter, defaultdict
from typing import Any

from nanguard._cli._terminal import Terminal
from nanguard._incident import listed
from nanguard._log.incident_log import (
    CAUSE_IDENTITY,
    Record,
    UnreadableLog,
    causes_of,
    find_logs,
    read_log,
    stage_of,
)

_TALLIED = ("reasons", "ranks", "parameters")
_OF_ONE_INCIDENT = ("samples", "indices", "dataset", "files", "columns", "ids", "others", "is_partial")
_MOST_CAPTURES, _MOST_REPAIRS = 8, 20
Blamed = dict[str, Counter[int]]  # how often each index was blamed, by dataset


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="group a run's incidents by cause", description=__doc__)
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder with incident logs in or below it, or a log"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--indices", action="store_true", help="print only the blamed indices, one a line")
    parser.add_argument(
        "--at-least", type=_count, default=1, metavar="N", help="list only the indices blamed this often"
    )
    parser.add_argument(
        "--dataset", metavar="NAME", help="list only the indices of this dataset; part of its name will do"
    )
    parser.set_defaults(run=run)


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
        self.first_shown = step  # the number that the first one's message gave, which is the framework's
        self.actions: Counter[str] = Counter()
        self.tallies: dict[str, Counter[str]] = {key: Counter() for key in _TALLIED}
        self.blamed: Blamed = defaultdict(Counter)
        self.with_indices = self.rows = 0
        self.columns: Counter[int] = Counter()
        self.captures: list[str] = []

    def add(self, record: Record) -> None:
        """Count an incident. The first that has a cause describes the group."""
        if not self.cause and (cause := record["cause"]):
            # The places and the rank belong to one incident. Released logs hold them only within this text.
            what = re.split(r" at \[|, on rank ", str(cause.get("what")))[0]
            self.cause = {key: cause[key] for key in cause if key not in _OF_ONE_INCIDENT} | {"what": what}
        if record["step"] <= self.first:
            self.first_shown = shown if type(shown := record.get("shown_step")) is int else record["step"]
        self.first, self.last = min(self.first, record["step"]), max(self.last, record["step"])
        self.actions[record["action"]] += 1
        for key, tally in self.tallies.items():
            tally.update(map(str, record[key]))
        self.with_indices += any(cause.get("indices") for cause in causes_of(record))
        for cause in (each for each in causes_of(record) if each.get("indices")):
            # Both sets may be of one kind and size, and a filter for one must not get the other's indices.
            self.blamed[f"{self.stage} {cause.get('dataset') or 'dataset'}"].update(set(cause["indices"]))
        if cause := record["cause"]:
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
            "actions": dict(self.actions),
            **{key: dict(tally.most_common()) for key, tally in self.tallies.items()},
            "indices": _as_json(self.blamed),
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


def _ranked(counts: Counter[int]) -> list[tuple[int, int]]:
    return sorted(counts.items(), key=lambda each: (-each[1], each[0]))


def _as_json(blamed: Blamed) -> list[dict[str, Any]]:
    return [
        {"dataset": dataset, "index": index, "count": count}
        for dataset, counts in blamed.items()
        for index, count in _ranked(counts)
    ]


def _identity(record: Record) -> object:
    identity = tuple((record["cause"] or {}).get(key) for key in CAUSE_IDENTITY)
    return stage_of(record), identity if any(identity) else " ".join(record["reasons"])


def _render(group: dict[str, Any]) -> list[str]:
    """Return the lines of text for one group's summary."""

    def counted(key: str) -> str:
        return listed((f"{name} ({n})" for name, n in group[key].items()), 6)

    cause = group["cause"] or {}
    first, last = group["first_step"], group["last_step"]
    rows = {
        "at": cause.get("where"),
        "module": cause.get("module"),
        "hint": cause.get("hint"),
        "steps": str(first) if first == last else f"{first} to {last}",
        "shown": (shown := group["first_shown_step"]) != first
        and f"step {first} is step {shown} in messages, which count as the framework does",
        "actions": counted("actions"),
        "reasons": counted("reasons"),
        "ranks": counted("ranks"),
        "params": counted("parameters"),
        "indices": listed((f"{each['index']} ({each['count']})" for each in group["indices"]), 6),
        "capture": listed(group["captures"], 2),
    }
    title = f"{group['count']} x {cause.get('what') or 'not diagnosed'}"
    title += "" if group["stage"] == "training" else f", in {group['stage']}"
    return ["", title, *(f"  {label:<8}{text}" for label, text in rows.items() if text)]


def _read(where: str, terminal: Terminal) -> tuple[list[_Group], list[Record], list[str], list[str]]:
    """Return the groups, largest first, the repairs, the damaged lines, and why a log could not be read."""
    try:
        paths = find_logs(where)
    except UnreadableLog as error:
        return [], [], [], [str(error)]
    terminal.expect(paths)
    groups: dict[object, _Group] = {}
    repairs, damaged, errors = [], [], []
    for path in paths:
        try:
            for number, record in read_log(path, terminal.open):
                if record is None:
                    damaged.append(f"{path}:{number}")
                    continue
                if record["action"] == "repaired":  # whose cause is counted with its bad step
                    message = str(record.get("message")).removeprefix("nanguard: ")
                    repairs.append({"step": record["step"], "message": message})
                    continue
                if (identity := _identity(record)) not in groups:
                    groups[identity] = _Group(record["step"], stage_of(record))
                groups[identity].add(record)
        except UnreadableLog as error:
            errors.append(str(error))
    return sorted(groups.values(), key=lambda group: -group.actions.total()), repairs, damaged, errors


def _blamed(groups: list[_Group]) -> Blamed:
    blamed: Blamed = defaultdict(Counter)
    for group in groups:
        for dataset, counts in group.blamed.items():
            blamed[dataset].update(counts)
    return dict(sorted(blamed.items()))


def _choose(blamed: Blamed, name: str | None, only_one: bool) -> Blamed:
    """Raise ``LookupError`` if the name fits none, or if indices of several datasets would be mixed."""
    chosen = [name] if name in blamed else [each for each in blamed if (name or "") in each]
    if (blamed and not chosen) or (only_one and len(chosen) > 1):
        problem = (
            "the indices are of several datasets" if chosen else f"no index is of a dataset named {name!r}"
        )
        raise LookupError(f"{problem}. Give --dataset one of: {', '.join(map(repr, chosen or blamed))}")
    return {each: blamed[each] for each in chosen}


def _render_blamed(blamed: Blamed) -> list[str]:
    lines = []
    for dataset, counts in blamed.items():
        recurring = [f"{index} ({n})" for index, n in _ranked(counts) if n > 1]
        once = [index for index, n in _ranked(counts) if n == 1]
        rows = {"recur": listed(recurring, 20), "once": listed(once, 20)}
        lines += ["", f"indices in the {dataset}", *(f"  {k:<8}{text}" for k, text in rows.items() if text)]
    return [*lines, "", "--indices prints them all, one a line, for a filter"] if lines else []


def run(arguments: argparse.Namespace) -> int:
    """Read the logs, print the form of report that was asked for, and return the exit status."""
    with Terminal() as terminal:
        groups, repairs, damaged, errors = _read(arguments.log_dir, terminal)
        terminal.complain(*(f"nanguard report: {error}" for error in errors))
        if errors and not groups:
            return 2
        if damaged:
            terminal.complain(f"nanguard report: passed over incomplete or damaged lines: {listed(damaged)}")
        try:
            chosen = _choose(_blamed(groups), arguments.dataset, only_one=arguments.indices)
        except LookupError as error:
            terminal.complain(f"nanguard report: {error}")
            return 2
        blamed = {
            dataset: Counter({index: n for index, n in counts.items() if n >= arguments.at_least})
            for dataset, counts in chosen.items()
            if max(counts.values()) >= arguments.at_least
        }
        summaries = [group.summary() for group in groups]
        count = sum(group["count"] for group in summaries)
        if arguments.indices:
            terminal.say(*(str(index) for counts in blamed.values() for index in sorted(counts)))
            if unknown := count - sum(group.with_indices for group in groups):
                terminal.complain(f"nanguard report: {unknown} of {count} incidents name no index")
        elif arguments.json:
            report = {"incidents": count, "damaged_lines": damaged, "groups": summaries}
            report |= {"indices": _as_json(blamed), "inputs": _bad_inputs(groups), "repairs": repairs}
            terminal.say_json(report, indent=2)
        else:
            terminal.say(f"{count} incident{'s' * (count != 1)} in {arguments.log_dir}")
            terminal.say(*(line for group in summaries for line in _render(group)))
            terminal.say(
                *_render_inputs(_bad_inputs(groups)), *_render_repairs(repairs), *_render_blamed(blamed)
            )
    return 2 if errors else 0
