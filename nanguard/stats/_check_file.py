"""Checks one statistics file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nanguard.stats._findings import Finding, check
from nanguard.stats._formats import Format, read_contributors
from nanguard.stats._table import Table, add_contributor


@dataclass(frozen=True)
class CheckedFile:
    format: Format
    contributors: int
    findings: list[Finding]


def check_file(path: Path) -> CheckedFile:
    """Raises ``ValueError``, which names the file, if it cannot be read."""
    groups: list[dict[str, Table]] = []
    for position, contributor in enumerate(read_contributors(path)):
        # Episodes are pooled, so they must agree in shape. OpenVLA uses each dataset alone, so they need not.
        if not groups or contributor.format == "openvla":
            groups.append({})
        try:
            add_contributor(groups[-1], contributor.name or str(path), position, contributor.features)
        except ValueError as error:
            raise ValueError(f"{path}, {error}" if contributor.name else str(error)) from None
    findings = [finding for tables in groups for table in tables.values() for finding in check(table)]
    return CheckedFile(contributor.format, position + 1, findings)
