"""Tells the formats of statistics files apart by content, and yields their contributors."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nanguard.stats._json import read_documents
from nanguard.stats._table import is_statistic

Format = Literal["lerobot", "lerobot_episodes", "openpi", "openvla"]

_TOTALS = ("num_transitions", "num_trajectories")


@dataclass(frozen=True)
class Contributor:
    format: Format
    name: str | None  # Within its file; None where the file is the only contributor.
    features: dict[str, Any]
    # What only OpenVLA stores:
    masks: dict[str, Any] = field(default_factory=dict)
    trajectories: Any = None

    def label(self, path: Path) -> str:
        return str(path) if self.name is None else f"{path}, {self.name}"


def read_contributors(path: Path) -> Iterator[Contributor]:
    first: Format | None = None
    for line, document in read_documents(path):
        if first == "lerobot_episodes" and not _is_episode(document):
            raise ValueError(f"{path}: line {line}: expected an episode, with episode_index and stats")
        if first not in (None, "lerobot_episodes"):
            raise ValueError(f"{path}: line {line}: more follows the end of the JSON")
        for contributor in _contributors(path, line, document):
            first = contributor.format
            if not contributor.features:
                raise ValueError(f"{contributor.label(path)}: no features")
            yield contributor


def _contributors(path: Path, line: int, document: Any) -> Iterator[Contributor]:
    if isinstance(document, list) and document and all(map(_is_episode, document)):  # From `jq -s`.
        yield from (_episode(path, line, item) for item in document)
    elif not isinstance(document, dict):
        raise _unknown(path, f"it holds {reprlib.repr(document)}, not an object")
    elif _is_episode(document):
        yield _episode(path, line, document)
    elif isinstance(document.get("norm_stats"), dict) and not _is_feature(document["norm_stats"]):
        yield Contributor("openpi", None, document["norm_stats"])
    elif any(map(_is_feature, document.values())):
        if any(total in document for total in _TOTALS):  # One dataset with no name, as Octo writes it.
            yield _openvla(None, document)
        else:
            yield Contributor("lerobot", None, document)
    elif any(
        isinstance(entry, dict) and any(map(_is_feature, entry.values())) for entry in document.values()
    ):
        for name, dataset in document.items():
            if not isinstance(dataset, dict):
                raise _unknown(path, f"{name!r} holds {reprlib.repr(dataset)}, not a dataset's features")
            yield _openvla(name, dataset)
    else:
        raise _unknown(path, f"no mean, std, min or max under the keys {reprlib.repr(list(document))}")


def _is_feature(value: Any) -> bool:
    return isinstance(value, dict) and any(
        is_statistic(key) and not isinstance(item, dict) for key, item in value.items()
    )


def _is_episode(document: Any) -> bool:
    # `episode_index` alone would not do: in a stats.json it is a feature.
    return (
        isinstance(document, dict)
        and "stats" in document
        and not _is_feature(document["stats"])
        and not isinstance(document.get("episode_index", {}), dict)
    )


def _episode(path: Path, line: int, document: dict[str, Any]) -> Contributor:
    index, features = document["episode_index"], document["stats"]
    if not isinstance(features, dict):
        raise ValueError(f"{path}: line {line}: stats holds {reprlib.repr(features)}, not features")
    if isinstance(index, float) and index.is_integer():
        index = int(index)
    return Contributor("lerobot_episodes", f"episode {index}", features)


def _openvla(name: str | None, dataset: dict[str, Any]) -> Contributor:
    features = {feature: stats for feature, stats in dataset.items() if feature not in _TOTALS}
    masks = {}
    for feature, stats in features.items():
        if isinstance(stats, dict):
            stats.setdefault("count", dataset.get("num_transitions"))
            if (mask := stats.pop("mask", None)) is not None:
                masks[feature] = mask
    return Contributor("openvla", name, features, masks, dataset.get("num_trajectories"))


def _unknown(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path}: not LeRobot, openpi or OpenVLA statistics: {cause}")
