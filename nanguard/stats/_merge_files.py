"""Pools statistics files into one document of the same tool's format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanguard.stats._aggregate import Pooled, counts_as_weights, pool, validate_weights
from nanguard.stats._documents import Opener
from nanguard.stats._formats import Contributor, Keys, read_contributors
from nanguard.stats._table import Floats, Table, add_contributor, as_floats, locate, nonfinite_keys

_TOOLS = {
    "lerobot": "LeRobot",
    "lerobot_episodes": "LeRobot",
    "openpi": "openpi",
    "openvla": "OpenVLA",
    "gr00t": "GR00T",
    "act": "ACT",
    "rdt": "RDT",
    "flat": "a flat layout",
}


@dataclass(frozen=True)
class Merged:
    """The result of pooling files."""

    document: dict[str, Any]  # What to write as JSON.
    contributors: int  # How many episodes or datasets were pooled.
    finite: bool  # False if a dimension is still NaN.


class _Inputs:
    """Reads the files to pool, and holds their tables and what is needed to write the same layout."""

    def __init__(self, paths: Sequence[Path], open_file: Opener) -> None:
        self.paths = paths
        self.tool = ""
        self.tables: dict[str, Table] = {}
        self.labels: list[str] = []  # Each contributor's name in messages.
        self.file_of: list[int] = []  # Each contributor's index in `paths`.
        self.datasets: list[Contributor] = []  # OpenVLA's and RDT's contributors, without their features.
        self.places: dict[str, Keys] = {}
        self.others: dict[Keys, Any] = {}  # As the first contributor that has them gives them.
        for index, path in enumerate(paths):
            names: set[str | None] = set()
            for contributor in read_contributors(path, open_file):
                if contributor.name in names:
                    raise ValueError(f"{path}: {contributor.name} appears twice; remove one")
                names.add(contributor.name)
                self._add(index, path, contributor)

    def _add(self, index: int, path: Path, contributor: Contributor) -> None:
        tool = _TOOLS[contributor.format]
        if self.tool not in ("", tool):
            raise ValueError(
                f"{path} is {tool}'s but {self.paths[0]} is {self.tool}'s; merge one tool's files"
            )
        self.tool = tool
        label = contributor.label(path)
        add_contributor(self.tables, label, len(self.labels), contributor.features)
        self.labels.append(label)
        self.file_of.append(index)
        self.places |= contributor.places
        self.others = contributor.others | self.others
        if tool in ("OpenVLA", "RDT"):
            self.datasets.append(replace(contributor, features={}))


def merge_files(
    paths: Sequence[Path], weights: Sequence[float] | None, warn: Callable[[str], None], open_file: Opener
) -> Merged:
    """Pool the files of one tool. Raise ``ValueError`` for bad input, and hand warnings to ``warn``."""
    inputs = _Inputs(paths, open_file)
    if not inputs.tables:
        raise ValueError(f"{paths[0]}: no features")
    weigh = _choose_weights(inputs, weights, warn)
    pooled = {feature: pool(table, weigh(table), warn) for feature, table in inputs.tables.items()}
    finite = all(np.isfinite(values).all() for stats in pooled.values() for values in stats.values())
    kept = _descriptions_to_keep(inputs, warn)
    if inputs.tool == "OpenVLA":
        document = _as_openvla(inputs, pooled, warn)
    elif inputs.tool == "openpi":
        features = {inputs.places[feature]: _with_nulls(stats) for feature, stats in pooled.items()}
        document = {"norm_stats": _nested(features)}
    elif inputs.tool in ("ACT", "RDT"):
        joined = {
            (*inputs.places[feature][:-1], inputs.places[feature][-1] + statistic): values
            for feature, stats in pooled.items()
            for statistic, values in _as_lists(stats).items()
        }
        document = _nested(joined)
        if inputs.tool == "RDT":
            name = _pooled_name(inputs)
            document = {str(name): {"dataset_name": name} | document}
    else:
        document = _nested({inputs.places[f]: _as_lists(stats) for f, stats in pooled.items()} | kept)
    return Merged(document, len(inputs.labels), finite)


def _descriptions_to_keep(inputs: _Inputs, warn: Callable[[str], None]) -> dict[Keys, Any]:
    """Return the entries beside the statistics that the output keeps, and warn of the rest.

    Only GR00T needs any, such as each joint group's shape.
    """
    kept = {}
    for keys, value in inputs.others.items():
        name = "/".join(keys)
        is_filled = any(place[: len(keys)] == keys for place in inputs.places.values())  # By another file.
        if inputs.tool != "GR00T" or keys[-1].startswith("__") or any(nonfinite_keys(name, value)):
            warn(f"{name!r} is not a feature's statistics, so it is dropped from the pool")
        elif not is_filled:
            kept[keys] = value
    return kept


def _nested(values: dict[Keys, Any]) -> dict[str, Any]:
    """Build nested dicts from values that are keyed by their paths."""
    document: dict[str, Any] = {}
    for keys, value in values.items():
        if not keys:  # A flat file's one feature.
            return dict(value)
        parent = document
        for key in keys[:-1]:
            parent = parent.setdefault(key, {})
        parent[keys[-1]] = value
    return document


def _choose_weights(
    inputs: _Inputs, weights: Sequence[float] | None, warn: Callable[[str], None]
) -> Callable[[Table], Floats]:
    """Return a function that gives the weights of a table's rows."""
    file_of = np.array(inputs.file_of)
    has_counts = any(count is not None for table in inputs.tables.values() for count in table.counts)
    equal_shares = inputs.tool == "RDT" and not has_counts
    if equal_shares and len(inputs.labels) > 1 and len(weights or ()) != len(inputs.labels):
        warn("RDT stores no counts, so its datasets weigh the same; or give --weights one for each dataset")
    if weights is None and equal_shares:
        return lambda table: np.ones(len(table.names))
    if weights is None:
        return lambda table: counts_as_weights(table, range(len(table.names)), "pass --weights")
    if len(weights) == len(inputs.labels):
        by_contributor = validate_weights(list(weights), inputs.labels)
        return lambda table: by_contributor[table.positions]
    names = [str(path) for path in inputs.paths]
    if len(weights) != len(names):
        expected = f"{len(names)}, one for each file"
        if len(inputs.labels) != len(names):
            expected += f", or {len(inputs.labels)}, one for each contributor"
        shown = ", ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])
        raise ValueError(f"{shown}: got {len(weights)} weights; expected {expected}")
    by_file = validate_weights(list(weights), names)
    return lambda table: _shared_by_count(table, by_file, file_of[table.positions], equal_shares)


def _shared_by_count(table: Table, by_file: Floats, files: np.ndarray[Any, Any], equally: bool) -> Floats:
    """Share each file's weight among its episodes or datasets."""
    shared = np.flatnonzero(np.bincount(files)[files] > 1)
    counts = np.ones(len(files))
    if not equally:
        counts[shared] = counts_as_weights(table, shared, "pass a weight for each contributor, not each file")
    totals = np.bincount(files, weights=counts)[files]
    return by_file[files] * np.divide(counts, totals, out=np.zeros(len(files)), where=totals > 0)


def _as_lists(stats: Pooled) -> dict[str, Any]:
    return {statistic: values.tolist() for statistic, values in stats.items()}


def _with_nulls(stats: Pooled) -> dict[str, Any]:
    return _as_lists(
        {key: np.where(np.isnan(values), np.array(None), values) for key, values in stats.items()}
    )


def _as_openvla(inputs: _Inputs, pooled: dict[str, Pooled], warn: Callable[[str], None]) -> dict[str, Any]:
    """Lay out the pool as one OpenVLA dataset, with its masks and totals."""
    dataset: dict[str, Any] = {}
    transitions: dict[int, float | None] = {}
    for feature, stats in pooled.items():
        table = inputs.tables[feature]
        dataset[feature] = _as_lists({key: values for key, values in stats.items() if key != "count"})
        if any(feature in contributor.masks for contributor in inputs.datasets):
            dataset[feature]["mask"] = _common_mask(inputs, feature, warn)
        transitions.update(zip(table.positions, table.counts, strict=True))
    dataset = _nested({inputs.places[feature]: stats for feature, stats in dataset.items()})
    trajectories = [
        float(as_floats(f"{label}: num_trajectories", contributor.trajectories).sum())
        for label, contributor in zip(inputs.labels, inputs.datasets, strict=True)
    ]
    for key, counts in (("num_transitions", list(transitions.values())), ("num_trajectories", trajectories)):
        if math.isfinite(total := sum(math.nan if count is None else count for count in counts)):
            dataset[key] = round(total)
    name = _pooled_name(inputs)
    return dataset if name is None else {name: dataset}


def _pooled_name(inputs: _Inputs) -> str | None:
    names = {contributor.name for contributor in inputs.datasets}
    return names.pop() if len(names) == 1 else "merged"


def _common_mask(inputs: _Inputs, feature: str, warn: Callable[[str], None]) -> Any:
    """Return the dimensions that every dataset normalises. A dataset with no mask normalises all."""
    table = inputs.tables[feature]
    masks = []
    for name, position in zip(table.names, table.positions, strict=True):
        where = locate(name, feature)
        mask = as_floats(f"{where}mask", inputs.datasets[position].masks.get(feature, np.ones(table.shape)))
        if mask.shape != table.shape:
            raise ValueError(f"{where}mask has shape {mask.shape}, but the statistics have {table.shape}")
        masks.append(mask != 0)
    common = np.all(masks, axis=0)
    if disputed := np.flatnonzero(common != np.any(masks, axis=0)).tolist():
        warn(f"{locate(None, feature)}masks differ at flat indices {disputed}; set to false there")
    return common.tolist()
