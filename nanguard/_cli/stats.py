"""``nanguard stats check`` and ``nanguard stats merge``."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanguard.stats import Finding
from nanguard.stats._check_file import CheckedFile, check_file
from nanguard.stats._json import write_atomically
from nanguard.stats._merge_files import merge_files

_FILES = "LeRobot stats.json or episodes_stats.jsonl, openpi norm_stats.json, OpenVLA dataset_statistics.json"
_EXIT_STATUS = {"clean": 0, "nonfinite": 1, "unreadable": 2}


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    stats = commands.add_parser("stats", help="check or merge dataset statistics")
    actions = stats.add_subparsers(metavar="ACTION", required=True)

    check = actions.add_parser(
        "check",
        help="find NaN and Inf in statistics files",
        description="Find NaN and Inf in statistics files.",
        epilog="Exit status: 0 all finite, 1 NaN or Inf found, 2 a file is unreadable. The highest wins.",
    )
    check.add_argument("files", metavar="FILE", nargs="+", type=Path, help=_FILES)
    check.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    check.set_defaults(run=_check)

    merge = actions.add_parser(
        "merge",
        help="pool statistics files, leaving out NaN and Inf",
        description="Pool statistics files, leaving out NaN and Inf one dimension at a time.",
        epilog="Exit status: 0 written, 1 written with a dimension that is still NaN, 2 nothing written.",
    )
    merge.add_argument("files", metavar="FILE", nargs="+", type=Path, help=_FILES)
    merge.add_argument("-o", "--output", metavar="OUT", required=True, type=Path, help="the file to write")
    merge.add_argument(
        "--weights",
        metavar="W",
        nargs="+",
        type=float,
        help="in place of the counts: one for each file, or one for each episode or dataset in them",
    )
    merge.set_defaults(run=_merge)


def _check(arguments: argparse.Namespace) -> int:
    records = []
    for path in arguments.files:
        record: dict[str, Any] = {"path": str(path), "format": None, "error": None, "findings": []}
        try:
            checked = check_file(path)
        except ValueError as error:
            record.update(status="unreadable", error=str(error))
            if not arguments.json:
                print(f"nanguard: {error}", file=sys.stderr)
        else:
            nonfinite = any(finding.kind == "nonfinite" for finding in checked.findings)
            record.update(status="nonfinite" if nonfinite else "clean", format=checked.format)
            if arguments.json:
                record["findings"] = [_as_record(finding) for finding in checked.findings]
            else:
                verdict = "NaN or Inf found" if nonfinite else "all finite"
                print(f"{path}: {verdict} ({checked.format}, {_contributors(checked.contributors)})")
                for line in _lines(checked):
                    print(f"  {line.replace(f'{path}, ', '', 1)}")
        records.append(record)
    if arguments.json:
        print(json.dumps({"files": records}))
    return max(_EXIT_STATUS[record["status"]] for record in records)


def _as_record(finding: Finding) -> dict[str, Any]:
    return {field.name: getattr(finding, field.name) for field in fields(finding)}


def _lines(checked: CheckedFile) -> Iterator[str]:
    """A line for each finding, but one a feature for zero std, which every episode has in its own index."""
    zero_std: dict[str | None, list[Finding]] = {}
    for finding in checked.findings:
        if finding.kind == "zero_std":
            zero_std.setdefault(finding.feature, []).append(finding)
        else:
            yield str(finding) if finding.kind in ("nonfinite", "no_finite_value") else f"note: {finding}"
    for first, *others in zero_std.values():
        yield f"note: {first}" + (f"; zero std in {len(others)} more too" if others else "")


def _merge(arguments: argparse.Namespace) -> int:
    messages: list[str] = []
    try:
        merged = merge_files(arguments.files, arguments.weights, messages.append)
        _refuse_to_lose_contributors(arguments.files, arguments.output, merged.contributors)
        write_atomically(arguments.output, merged.document)
    except ValueError as error:
        print(f"nanguard: {error}", file=sys.stderr)
        return 2
    for message in messages:
        print(f"warning: {message}", file=sys.stderr)
    remark = "" if merged.finite else ", with dimensions that are still NaN"
    print(f"wrote {arguments.output} from {_contributors(merged.contributors)}{remark}")
    return 0 if merged.finite else 1


def _refuse_to_lose_contributors(files: list[Path], output: Path, contributors: int) -> None:
    """Updating a pooled file in place is fine. Replacing a file of episodes with their pool is a slip."""
    if contributors > len(files) and output.exists():
        for path in files:
            if output.samefile(path) and (held := check_file(path).contributors) > 1:
                raise ValueError(
                    f"{output}: writing there would replace its {held} contributors; choose another -o"
                )


def _contributors(count: int) -> str:
    return f"{count} contributor{'' if count == 1 else 's'}"
