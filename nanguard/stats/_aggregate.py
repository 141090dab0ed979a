"""The public functions: pooling and checking statistics held in memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, NDArray

from nanguard.stats._findings import Finding, check
from nanguard.stats._pool import Pooled, counts_as_weights, pool, validate_weights
from nanguard.stats._table import Floats, Table, add_contributor, is_statistic

if TYPE_CHECKING:
    import torch


def aggregate_feature_stats(
    stats: Iterable[Mapping[str, Any]],
    weights: ArrayLike | torch.Tensor | None = None,
    names: Iterable[str] | None = None,
) -> dict[str, NDArray[Any]]:
    """Pools one feature's statistics, leaving out NaN and ±Inf one dimension at a time, with a warning.

    The mean is taken over contributors with a finite mean, and the variance about that mean over those whose
    mean and std are both finite. So a contributor with a NaN std moves the mean and adds no spread. A lower
    quantile is the lowest given and an upper one the highest, so that the band holds at least the share of
    the pooled data that it names. A median is a weighted mean.

    Args:
        stats: A ``{"min", "max", "mean", "std", "count"}`` for each contributor: arrays, tensors or lists.
        weights: One for each contributor, used in place of the counts.
        names: One for each contributor, used in warnings and errors.

    Returns:
        The same keys as float64 arrays, and ``count``, the plain sum of the counts, with shape ``(1,)``.
    """
    contributors, labels = _named(stats, names)
    table = _one_feature(contributors, labels)
    return _pool_all([table], _weights(weights, labels))[0]


def aggregate_stats(
    stats: Iterable[Mapping[str, Mapping[str, Any]]],
    weights: ArrayLike | torch.Tensor | None = None,
    names: Iterable[str] | None = None,
) -> dict[str, dict[str, NDArray[Any]]]:
    """Pools datasets' feature → statistics, as ``aggregate_feature_stats`` does, over the union of features.

    Each feature is pooled over the datasets that have it, and each weight stays with its dataset.
    """
    contributors, labels = _named(stats, names)
    tables = _every_feature(contributors, labels)
    return dict(zip(tables, _pool_all(tables.values(), _weights(weights, labels)), strict=True))


def check_stats(stats: Iterable[Mapping[str, Any]], names: Iterable[str] | None = None) -> list[Finding]:
    """Returns what is wrong with the input of either aggregating function, and does not warn."""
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
