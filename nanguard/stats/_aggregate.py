"""Pools statistics that are held in memory: the public functions, and their arithmetic.

Non-finite values are masked in place and never removed, so a finite dimension goes through the same
operations in the same order whatever the others hold. That keeps its result bitwise the same.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nanguard.stats._findings import Finding, check, contributor_findings, pool_findings, usable
from nanguard.stats._table import (
    Floats,
    Table,
    add_contributor,
    as_floats,
    is_statistic,
    locate,
    quantile_level,
)

if TYPE_CHECKING:
    import torch


def aggregate_feature_stats(
    stats: Iterable[Mapping[str, Any]],
    weights: ArrayLike | torch.Tensor | None = None,
    names: Iterable[str] | None = None,
) -> dict[str, NDArray[Any]]:
    """Pool one feature's statistics, and leave out NaN and ±Inf one dimension at a time, with a warning.

    The mean is taken over contributors with a finite mean, and the variance about that mean over those whose
    mean and std are both finite. So a contributor with a NaN std moves the mean and adds no spread. A lower
    quantile is the lowest given and an upper one the highest, so that the band holds at least the share of
    the pooled data that it names. A median is a weighted mean.

    Args:
        stats: One dict for each contributor (a dataset or an episode), with any of ``min``, ``max``,
            ``mean``, ``std``, ``count`` and quantiles such as ``q01``. Values are arrays, tensors or lists.
        weights: One number for each contributor, used in place of the counts.
        names: One name for each contributor, used in warnings and errors.

    Returns:
        The statistics that every contributor has, as float64 arrays. A dimension with no finite value is
        NaN. ``count`` is the plain sum of the counts, with shape ``(1,)``.

    Raises:
        ValueError: If shapes differ, only some contributors have a ``mean`` or ``std``, a count is missing
            and there are no weights, or the weights are negative, non-finite, all zero or too few or many.

    Examples:
        >>> from nanguard.stats import aggregate_feature_stats
        >>> kitchen = {"mean": [0.0], "std": [1.0], "count": 100}
        >>> garage = {"mean": [4.0], "std": [1.0], "count": 300}
        >>> pooled = aggregate_feature_stats([kitchen, garage])
        >>> pooled["mean"].tolist(), pooled["std"].tolist()
        ([3.0], [2.0])
    """
    contributors, labels = _named(stats, names)
    table = _one_feature(contributors, labels)
    return _pool_all([table], _weights(weights, labels))[0]


def aggregate_stats(
    stats: Iterable[Mapping[str, Mapping[str, Any]]],
    weights: ArrayLike | torch.Tensor | None = None,
    names: Iterable[str] | None = None,
) -> dict[str, dict[str, NDArray[Any]]]:
    """Pool the statistics of every feature of several datasets, as ``aggregate_feature_stats`` does one's.

    Each feature is pooled over the datasets that have it, and each weight stays with its dataset.

    Args:
        stats: One dict for each dataset, from a feature's name to its statistics.
        weights: One number for each dataset, used in place of the counts.
        names: One name for each dataset, used in warnings and errors.

    Returns:
        A dict from each feature of any dataset to its pooled statistics.

    Raises:
        ValueError: For the same input as ``aggregate_feature_stats``. It names the dataset and the feature.

    Examples:
        >>> import warnings
        >>> from nanguard.stats import aggregate_stats
        >>> kitchen = {"action": {"mean": [0.0, 1.0], "count": 100}}
        >>> garage = {"action": {"mean": [4.0, float("nan")], "count": 300}}
        >>> with warnings.catch_warnings(record=True):  # It warns of the NaN.
        ...     pooled = aggregate_stats([kitchen, garage], names=["kitchen", "garage"])
        >>> pooled["action"]["mean"].tolist()
        [3.0, 1.0]
    """
    contributors, labels = _named(stats, names)
    tables = _every_feature(contributors, labels)
    return dict(zip(tables, _pool_all(tables.values(), _weights(weights, labels)), strict=True))


def check_stats(stats: Iterable[Mapping[str, Any]], names: Iterable[str] | None = None) -> list[Finding]:
    """List what is wrong with some statistics. It does not pool them, warn, or need counts.

    Args:
        stats: The input of ``aggregate_feature_stats`` or of ``aggregate_stats``.
        names: One name for each contributor. The default is ``dataset 0``, ``dataset 1`` and so on.

    Returns:
        A ``Finding`` for each problem, so an empty list if there is none.

    Raises:
        ValueError: If ``stats`` is empty, a statistic is not numbers, or shapes differ.

    Examples:
        >>> from nanguard.stats import check_stats
        >>> for finding in check_stats([{"action": {"mean": [0.0, float("nan")]}}], names=["garage"]):
        ...     print(finding)
        garage, feature 'action': mean is NaN or Inf at flat indices [1] of shape (2,)
    """
    contributors, labels = _named(stats, names)
    first = contributors[0]
    if isinstance(first, Mapping) and any(
        is_statistic(key) and not isinstance(value, Mapping) for key, value in first.items()
    ):
        tables = [_one_feature(contributors, labels)]
    else:
        tables = list(_every_feature(contributors, labels).values())
    return [finding for table in tables for finding in check(table)]


def _named(stats: Iterable[object], names: Iterable[str] | None) -> tuple[list[object], list[str]]:
    """Return the contributors as a list, and a name for each."""
    if isinstance(stats, Mapping):
        raise ValueError("stats must be a list with an entry for each contributor; for one, pass [stats]")
    contributors = list(stats)
    if not contributors:
        raise ValueError("stats is empty: it needs at least one contributor")
    if names is None:
        return contributors, [f"dataset {position}" for position in range(len(contributors))]
    labels = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(labels) != len(contributors):
        raise ValueError(f"expected {len(contributors)} names, one for each contributor, got {len(labels)}")
    return contributors, labels


def _one_feature(contributors: list[object], labels: list[str]) -> Table:
    table = Table(None)
    for position, (name, stats) in enumerate(zip(labels, contributors, strict=True)):
        table.add(name, position, stats)
    return table


def _every_feature(contributors: list[object], labels: list[str]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for position, (name, features) in enumerate(zip(labels, contributors, strict=True)):
        add_contributor(tables, name, position, features)
    return tables


def _weights(weights: object, labels: list[str]) -> Floats | None:
    return None if weights is None else validate_weights(weights, labels)


def _pool_all(tables: Iterable[Table], weights: Floats | None) -> list[Pooled]:
    """Pool each table. It warns only at the end, so that bad input gives an error alone."""
    messages: list[str] = []
    results = []
    for table in tables:
        if weights is None:
            by_row = counts_as_weights(table, range(len(table.names)), "give each a count, or pass weights")
        else:
            by_row = weights[table.positions]
        results.append(pool(table, by_row, messages.append))
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return results


Pooled = dict[str, NDArray[Any]]


def validate_weights(weights: object, names: list[str]) -> Floats:
    """Return the weights as an array, after checking that each name has one that is finite and >= 0."""
    values = as_floats("weights", weights)
    if values.shape != (len(names),):
        got = len(values) if values.ndim == 1 else f"shape {values.shape}"
        raise ValueError(f"expected {len(names)} weights, one for each contributor, got {got}")
    for index in np.flatnonzero(~np.isfinite(values) | (values < 0)):
        raise ValueError(f"{names[index]}: its weight is {values[index]:g}; weights must be finite and >= 0")
    return values


def counts_as_weights(table: Table, rows: NDArray[np.int64] | range, remedy: str) -> Floats:
    """Return the counts of some rows. If one has none, the error ends with ``remedy``."""
    for row in rows:
        count = table.counts[row]
        if count is None or not math.isfinite(count):
            cause = "no count" if count is None else f"count is {count}"
            raise ValueError(f"{locate(table.names[row], table.feature)}{cause}; {remedy}")
    return np.array([table.counts[row] for row in rows], dtype=np.float64)


def pool(table: Table, weights: Floats, warn: Callable[[str], None]) -> Pooled:
    """Pool a table, given a weight for each of its rows."""
    if not weights.any():
        others = " and every other contributor" if len(table.names) > 1 else ""
        raise ValueError(f"{locate(table.names[0] + others, table.feature)}the weight or count is zero")
    columns = _shared_columns(table, warn)
    # An episode's zero std is routine (its own index has one). It harms only if the pool's is zero too.
    for finding in contributor_findings(table, zero_std=False):
        left_out = finding.kind == "nonfinite"
        warn(f"{finding}; {'left out of the pool' if left_out else 'pooled as it is'}")

    weights = np.ldexp(weights, -np.frexp(weights.max())[1])[:, None]  # Exact, and their sum cannot overflow.
    pooled: Pooled = {}
    with np.errstate(all="ignore"):
        for statistic, values in columns.items():
            if statistic == "min":
                result = np.fmin.reduce(np.where(usable(values), values, np.nan))
            elif statistic == "max":
                result = np.fmax.reduce(np.where(usable(values), values, np.nan))
            elif statistic == "std":
                result = _std(columns["mean"], values, weights)
            elif statistic == "mean":
                result = _mean(values, weights)
            else:
                result = _quantile(quantile_level(statistic), values, weights)
            pooled[statistic] = result.reshape(table.shape)

    for statistic, result in pooled.items():
        for finding in pool_findings(table, statistic, "no_finite_value", ~usable(result)):
            warn(str(finding))
    if "std" in pooled:
        for finding in pool_findings(table, "std", "zero_std", pooled["std"] == 0):
            warn(f"{finding}; dividing by it needs an epsilon")
    return pooled | _total_count(table, warn)


def _shared_columns(table: Table, warn: Callable[[str], None]) -> dict[str, Floats]:
    """Return the statistics that every contributor has, and warn of the rest."""
    columns = {}
    for statistic in table.statistics:
        rows, values = table.column(statistic)
        if len(rows) == len(table.names):
            columns[statistic] = values
            continue
        lacking = np.setdiff1d(np.arange(len(table.names)), rows)
        where = locate(table.names[lacking[0]], table.feature)
        if statistic in ("mean", "std"):
            raise ValueError(f"{where}no {statistic}, though {table.names[rows[0]]} has one")
        more = f" (nor in {len(lacking) - 1} more)" if len(lacking) > 1 else ""
        warn(f"{where}no {statistic}{more}, so {statistic} is dropped from the pool")
    if "std" in columns and "mean" not in columns:
        raise ValueError(f"{locate(table.names[0], table.feature)}std cannot be pooled without mean")
    for key in table.unknown:
        warn(f"{locate(None, table.feature)}{key!r} is not a known statistic, so it is dropped from the pool")
    return columns


def _shares(weights: Floats, good: NDArray[np.bool_]) -> Floats:
    """Return weights that sum to 1 in each dimension, or NaN where no contributor is left."""
    shares = np.where(good, weights, 0.0)
    shares /= shares.sum(axis=0)
    return shares


def _mean(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of the finite values in each dimension."""
    good = usable(values) & (weights > 0)
    mean = (_shares(weights, good) * np.where(good, values, 0.0)).sum(axis=0)
    # Rounding must not move the mean of equal values, or a constant dimension would get a std of 1e-17.
    low = values.min(axis=0, where=good, initial=np.inf)
    high = values.max(axis=0, where=good, initial=-np.inf)
    return np.clip(mean, low, high)


def _quantile(level: float, values: Floats, weights: Floats) -> Floats:
    """Return the lowest value of a lower quantile, the highest of an upper one, or the mean of medians.

    The pooled data's own quantile lies between the contributors' lowest and highest, so the outer end leaves
    out no more than the level says. An average can leave out most of the data.
    """
    if level == 0.5:
        return _mean(values, weights)
    outermost = np.fmin if level < 0.5 else np.fmax
    return outermost.reduce(np.where(usable(values) & (weights > 0), values, np.nan))


def _std(means: Floats, stds: Floats, weights: Floats) -> Floats:
    """Return the population std about the pooled mean, by Chan's parallel formula."""
    good = usable(means) & usable(stds) & (weights > 0)
    offsets = np.where(good, means / 2 - _mean(means, weights) / 2, 0.0)
    spreads = np.where(good, stds / 2, 0.0)
    # Halved, then scaled by a power of two: both exact, and a finite 1e200 does not square to Inf.
    _, exponent = np.frexp(np.maximum(np.abs(offsets).max(axis=0), np.abs(spreads).max(axis=0)))
    squares = np.ldexp(offsets, -exponent) ** 2 + np.ldexp(spreads, -exponent) ** 2
    return np.ldexp(np.sqrt((_shares(weights, good) * squares).sum(axis=0)), exponent + 1)


def _total_count(table: Table, warn: Callable[[str], None]) -> Pooled:
    """Return ``{"count": sum}``, or an empty dict if a contributor has no count."""
    known = [count for count in table.counts if count is not None and math.isfinite(count)]
    if len(known) < len(table.counts):
        if known:
            warn(f"{locate(None, table.feature)}not every contributor has a count, so the pool has none")
        return {}
    total = sum(known, 0.0)
    return {
        "count": np.array([total], dtype=np.int64 if total.is_integer() and total < 2**63 else np.float64)
    }
