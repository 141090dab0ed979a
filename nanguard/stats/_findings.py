"""Finds what is wrong in a table of statistics, or in a whole file of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nanguard.stats._documents import Opener
from nanguard.stats._formats import Format, read_contributors
from nanguard.stats._table import Floats, Table, UnknownKey, add_contributor, locate, nonfinite_keys

Kind = Literal["nonfinite", "no_finite_value", "zero_std", "negative_std", "min_above_max"]

_PROBLEMS: dict[Kind, str] = {
    "nonfinite": "is NaN or Inf",
    "no_finite_value": "stays NaN, as no contributor has a usable value,",
    "zero_std": "is zero",
    "negative_std": "is negative",
    "min_above_max": "is above max",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """One problem with one statistic, as ``check_stats`` returns it. ``str()`` gives the message.

    Attributes:
        dataset: The contributor's name, or ``None`` for a finding about the pool as a whole.
        feature: The feature's name, or ``None`` if it has none.
        statistic: The key, such as ``"mean"``.
        kind: ``"nonfinite"``, ``"no_finite_value"`` (in any contributor), ``"zero_std"``, ``"negative_std"``
            or ``"min_above_max"``. Only ``"nonfinite"`` values are left out of pooled statistics.
        indices: The flat indices of the elements concerned.
        shape: The shape of the statistic.

    Examples:
        >>> from nanguard.stats import check_stats
        >>> (finding,) = check_stats([{"mean": [0.0, 5.0], "std": [1.0, 0.0]}])
        >>> finding.statistic, finding.kind, finding.indices
        ('std', 'zero_std', (1,))
    """

    dataset: str | None
    feature: str | None
    statistic: str
    kind: Kind
    indices: tuple[int, ...]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        statistic = f"pooled {self.statistic}" if self.dataset is None else self.statistic
        return (
            f"{locate(self.dataset, self.feature)}{statistic} "
            f"{_PROBLEMS[self.kind]} at flat indices {abridge(self.indices)} of shape {self.shape}"
        )


def usable(values: Floats) -> NDArray[np.bool_]:
    """Return which values are pooled. The findings use it too, so that the two cannot disagree."""
    return np.isfinite(values)


def contributor_findings(table: Table, *, zero_std: bool = True) -> Iterator[Finding]:
    """Yield what is wrong with each contributor's own statistics."""
    columns = {statistic: table.column(statistic) for statistic in table.statistics}
    for statistic, (rows, values) in columns.items():
        yield from _flagged(table, statistic, "nonfinite", rows, ~usable(values))
    for name, count in zip(table.names, table.counts, strict=True):
        if count is not None and not math.isfinite(count):
            yield nonfinite_finding(name, table.feature, UnknownKey("count", (0,), (1,)))
    yield from (nonfinite_finding(name, table.feature, found) for name, found in table.unknown_nonfinite)
    if "std" in columns:
        rows, std = columns["std"]
        yield from _flagged(table, "std", "negative_std", rows, usable(std) & (std < 0))
        if zero_std:
            yield from _flagged(table, "std", "zero_std", rows, std == 0)
    if "min" in columns and "max" in columns:
        rows, with_min, with_max = np.intersect1d(columns["min"][0], columns["max"][0], return_indices=True)
        low, high = columns["min"][1][with_min], columns["max"][1][with_max]
        yield from _flagged(table, "min", "min_above_max", rows, usable(low) & usable(high) & (low > high))


def nonfinite_finding(dataset: str, feature: str | None, found: UnknownKey) -> Finding:
    return Finding(
        dataset=dataset,
        feature=feature,
        statistic=found.key,
        kind="nonfinite",
        indices=found.indices,
        shape=found.shape,
    )


def pool_findings(table: Table, statistic: str, kind: Kind, flags: NDArray[np.bool_]) -> Iterator[Finding]:
    """Yield a finding about the pool as a whole, if any dimension is flagged."""
    if flags.any():
        yield _finding(table, None, statistic, kind, flags)


def check(table: Table) -> Iterator[Finding]:
    """Yield every contributor's findings, and then the dimensions that no contributor can supply."""
    yield from contributor_findings(table)
    if len(table.names) == 1:
        return  # It would only repeat what was just said.
    for statistic in table.statistics:
        rows, values = table.column(statistic)
        if len(rows) < len(table.names):
            continue
        good = usable(values)
        if statistic == "std" and "mean" in table.statistics:
            mean_rows, means = table.column("mean")
            good[mean_rows] &= usable(means)
        yield from pool_findings(table, statistic, "no_finite_value", good.sum(axis=0) == 0)


def _flagged(
    table: Table, statistic: str, kind: Kind, rows: NDArray[np.int64], flags: NDArray[np.bool_]
) -> Iterator[Finding]:
    """Yield a finding for each row that has a flagged dimension."""
    for index in np.flatnonzero(flags.any(axis=1)):
        yield _finding(table, table.names[rows[index]], statistic, kind, flags[index])


def _finding(
    table: Table, dataset: str | None, statistic: str, kind: Kind, flags: NDArray[np.bool_]
) -> Finding:
    indices = tuple(np.flatnonzero(flags).tolist())
    return Finding(
        dataset=dataset,
        feature=table.feature,
        statistic=statistic,
        kind=kind,
        indices=indices,
        shape=table.shape,
    )


def abridge(indices: tuple[int, ...]) -> str:
    """List up to 32 indices in full, and more as ranges, so that an image cannot flood the console."""
    if len(indices) <= 32:
        return str(list(indices))
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:32]]
    return f"[{', '.join(shown)}{', ...' if len(runs) > 32 else ''}] ({len(indices)} in all)"


@dataclass(frozen=True)
class CheckedStats:
    """The result of checking one statistics file."""

    format: Format  # Which tool wrote it.
    contributors: int  # How many episodes or datasets it holds.
    findings: list[Finding]  # What is wrong in it.


def check_stats_file(path: Path, open_file: Opener) -> CheckedStats:
    """Check one statistics file. Raise ``ValueError``, which names the file, if it cannot be read."""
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
        elsewhere += (
            nonfinite_finding(name, None, s)
            for key, value in others.items()
            for s in nonfinite_keys(key, value)
        )
    findings = [finding for tables in groups for table in tables.values() for finding in check(table)]
    return CheckedStats(contributor.format, position + 1, findings + elsewhere)
