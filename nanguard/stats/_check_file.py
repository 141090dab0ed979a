"""Checks one statistics file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nanguard.stats._documents import Opener
from nanguard.stats._findings import Finding, check, of_stray
from nanguard.stats._formats import Format, read_contributors
from nanguard.stats._strays import strays
from nanguard.stats._table import Table, add_contributor


@dataclass(frozen=True)
class CheckedFile:
    format: Format
    contributors: int
    findings: list[Finding]


def check_file(path: Path, open_file: Opener) -> CheckedFile:
    """Raises ``ValueError``, which names the file, if it cannot be read."""
    groups: list[dict[str, Table]] = []
    elsewhere: list[Finding] = []
    for position, contributor in enumerate(read_contributors(path, open_file)):
        # Episodes are pooled, so they must agree in shape. Datasets are used alone, so they need not.
        if not groups or contributor.format in ("openvla", "rdt"):
            groups.append({})
        name = contributor.name or str(path)
        try:
            add_contributor(groups[-1], name, position, contributor.features)
        except ValueError as error:
            raise ValueError(f"{path}, {error}" if contributor.name else str(error)) from None
        others = {"/".join(keys): value for keys, value in contributor.others.items()}
        others |= {f"{feature}/mask": mask for feature, mask in contributor.masks.items()}
        others["num_trajectories"] = others.get("num_trajectories", contributor.trajectories)
        elsewhere += (of_stray(name, None, s) for key, value in others.items() for s in strays(key, value))
    findings = [finding for tables in groups for table in tables.values() for finding in check(table)]
    return CheckedFile(contributor.format, position + 1, findings + elsewhere)
