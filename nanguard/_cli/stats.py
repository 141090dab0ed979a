"""Defines ``nanguard stats check`` and ``nanguard stats merge``, and prints their results."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nanguard._checkpoints._formats import explain_failure
from nanguard._cli._terminal import Terminal, failing_with_status_2
from nanguard.stats import Finding
from nanguard.stats._comparison import Mismatch
from nanguard.stats._dataset import BadFrames, check_dataset, files_of_dataset
from nanguard.stats._documents import write_atomically
from nanguard.stats._findings import check_stats_file
from nanguard.stats._merge_files import merge_files

_FILES = "a statistics file of LeRobot, GR00T, openpi, OpenVLA, RDT or ACT, or a flat one of mean and std"
_NOT_JSON = (".pkl", ".pickle", ".npz", ".npy", ".pt", ".pth", ".safetensors")
_SHOWN_OF_A_DATASET = 50
_EXIT_STATUS = {"clean": 0, "nonfinite": 1, "mismatch": 1, "unreadable": 2}


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    stats = commands.add_parser("stats", help="check or merge dataset statistics")
    actions = stats.add_subparsers(metavar="ACTION", required=True)

    check = actions.add_parser(
        "check",
        help="find NaN and Inf in statistics files, or in a dataset's frames",
        description="Find NaN and Inf in statistics files, or in the frames of a LeRobot dataset.",
        epilog="Exit status: 0 sound, 1 NaN, Inf or statistics that do not fit the frames, 2 unreadable.",
    )
    check.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help=f"{_FILES}; or a LeRobot dataset folder"
    )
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


@dataclass
class _Result:
    """The result of checking one file or dataset that was named on the command line."""

    path: Path
    format: str | None = None
    extent: str = ""  # How much was read, such as "3 contributors".
    findings: list[Finding] = field(default_factory=list)
    frames: list[BadFrames] | None = None  # Only a dataset has them.
    errors: list[str] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)  # Only in a dataset.

    @property
    def nonfinite(self) -> bool:
        return bool(self.frames) or any(finding.kind == "nonfinite" for finding in self.findings)

    @property
    def status(self) -> str:
        if self.errors:
            return "unreadable"
        return "nonfinite" if self.nonfinite else "mismatch" if self.mismatches else "clean"


@failing_with_status_2
def _check(arguments: argparse.Namespace) -> int:
    results = []
    with Terminal() as terminal:
        terminal.expect(
            file for p in arguments.files for file in (files_of_dataset(p) if p.is_dir() else [p])
        )
        for path in arguments.files:
            results.append(result := _result(path, terminal))
            if not arguments.json:
                terminal.say(*_describe(result))
                terminal.complain(*_abridged([f"nanguard: {error}" for error in result.errors]))
        if arguments.json:
            terminal.say_json({"files": [_as_record(result) for result in results]})
    return max(_EXIT_STATUS[result.status] for result in results)


def _result(path: Path, terminal: Terminal) -> _Result:
    """Check a file or a dataset. If that fails for any reason, the result holds the cause."""
    try:
        if not path.is_dir():
            file = check_stats_file(path, terminal.open)
            return _Result(path, file.format, _counted(file.contributors, "contributor"), file.findings)
        dataset = check_dataset(path, terminal.open)
    except ValueError as error:
        return _Result(path, errors=[str(error)])
    except Exception as error:
        return _Result(path, errors=[f"{path}: {explain_failure(error)}"])
    extent = f"{_counted(dataset.episodes, 'episode')}, {_counted(dataset.frames, 'frame')}"
    return _Result(
        path,
        "lerobot_dataset",
        extent,
        dataset.findings,
        dataset.bad_frames,
        dataset.errors,
        dataset.mismatches,
    )


def _as_record(result: _Result) -> dict[str, Any]:
    of_dataset = {
        "frames": [asdict(frames) for frames in result.frames or ()],
        "mismatches": [asdict(mismatch) for mismatch in result.mismatches],
    }
    return {
        "path": str(result.path),
        "format": result.format,
        "error": "; ".join(result.errors) or None,
        "findings": [asdict(finding) for finding in result.findings],
        "status": result.status,
    } | ({} if result.frames is None else of_dataset)


def _describe(result: _Result) -> Iterator[str]:
    """Yield the lines of text for one file or dataset."""
    if result.errors and not result.nonfinite:
        return
    finite = "the statistics do not fit the frames" if result.mismatches else "all finite"
    verdict = "NaN or Inf found" if result.nonfinite else finite
    yield f"{result.path}: {verdict} ({result.format}, {result.extent})"
    lines = [line.replace(f"{result.path}, ", "", 1) for line in _lines(result.findings)]
    if result.frames is not None:
        lines += map(str, result.mismatches)
        lines.sort(key=lambda line: line.startswith("note: "))
        lines = [*_abridged([str(frames) for frames in result.frames]), *_abridged(lines)]
        if result.status != "clean" and not result.frames and not result.errors:
            lines.append("every frame is finite, so compute the statistics again")
    yield from (f"  {line}" for line in lines)


def _abridged(lines: list[str]) -> list[str]:
    more = len(lines) - _SHOWN_OF_A_DATASET
    return lines if more <= 0 else [*lines[:_SHOWN_OF_A_DATASET], f"and {more} more; --json lists all"]


def _lines(findings: list[Finding]) -> Iterator[str]:
    """Yield a line for each finding.

    Zero std gets one line a feature, as every episode has it in its own index.
    """
    zero_std: dict[str | None, list[Finding]] = {}
    for finding in findings:
        if finding.kind == "zero_std":
            zero_std.setdefault(finding.feature, []).append(finding)
        else:
            yield str(finding) if finding.kind in ("nonfinite", "no_finite_value") else f"note: {finding}"
    for first, *others in zero_std.values():
        yield f"note: {first}" + (f"; zero std in {len(others)} more too" if others else "")


@failing_with_status_2
def _merge(arguments: argparse.Namespace) -> int:
    messages: list[str] = []
    with Terminal() as terminal:
        terminal.expect(arguments.files)
        try:
            if arguments.output.suffix in _NOT_JSON:
                raise ValueError(
                    f"{arguments.output}: the pool is written as JSON; choose an -o that ends in .json"
                )
            merged = merge_files(arguments.files, arguments.weights, messages.append, terminal.open)
            _refuse_to_lose_contributors(arguments.files, arguments.output, merged.contributors, terminal)
            write_atomically(arguments.output, merged.document)
        except ValueError as error:
            terminal.complain(f"nanguard: {error}")
            return 2
        terminal.complain(*(f"warning: {message}" for message in messages))
        remark = "" if merged.finite else ", with dimensions that are still NaN"
        terminal.say(f"wrote {arguments.output} from {_counted(merged.contributors, 'contributor')}{remark}")
    return 0 if merged.finite else 1


def _refuse_to_lose_contributors(
    files: list[Path], output: Path, contributors: int, terminal: Terminal
) -> None:
    """Refuse to replace a file of episodes with their pool. A pooled file may be updated in place."""
    if contributors > len(files) and output.exists():
        for path in files:
            if output.samefile(path) and (held := check_stats_file(path, terminal.open).contributors) > 1:
                raise ValueError(
                    f"{output}: writing there would replace its {held} contributors; choose another -o"
                )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
