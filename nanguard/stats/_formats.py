"""Tells the formats of statistics files apart by content, and yields their contributors."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nanguard.stats._documents import Opener, read_documents
from nanguard.stats._table import is_statistic

Format = Literal["lerobot", "lerobot_episodes", "openpi", "openvla", "gr00t", "flat", "act", "rdt"]
Keys = tuple[str, ...]

_TOTALS = ("num_transitions", "num_trajectories")
_JOINED = re.compile(r"(.+)[_./]([^_./]+)")  # action_mean


@dataclass
class Contributor:
    """One set of statistics in a file: an episode, a dataset, or the whole file."""

    format: Format  # Which tool wrote the file.
    name: str | None  # Within its file; None where the file is the only contributor.
    features: dict[Any, Any] = field(default_factory=dict)  # A flat file's one feature is named None.
    # Where each feature is, so that a pool can be written in the same layout.
    places: dict[Any, Keys] = field(default_factory=dict)
    others: dict[Keys, Any] = field(default_factory=dict)  # Whatever is not a feature.
    # What only OpenVLA stores:
    masks: dict[str, Any] = field(default_factory=dict)
    trajectories: Any = None  # Its `num_trajectories`.

    def label(self, path: Path) -> str:
        return str(path) if self.name is None else f"{path}, {self.name}"


def read_contributors(path: Path, open_file: Opener) -> Iterator[Contributor]:
    """Yield a file's contributors. Raise ``ValueError``, which names the file, if it is malformed."""
    first: Format | None = None
    for line, document in read_documents(path, open_file):
        if first == "lerobot_episodes" and not _is_episode(document):
            raise ValueError(f"{path}: line {line}: expected an episode, with episode_index and stats")
        if first not in (None, "lerobot_episodes"):
            raise ValueError(f"{path}: line {line}: more follows the end of the JSON")
        try:
            contributors = list(_contributors(path, line, document))
        except RecursionError:
            raise ValueError(f"{path}: nested too deeply to be statistics") from None
        for contributor in contributors:
            first = contributor.format
            # GR00T writes only its fingerprints into relative_stats.json where no action is relative.
            if not contributor.features and ("__fingerprints__",) not in contributor.others:
                raise ValueError(f"{contributor.label(path)}: no features")
            yield contributor


def _contributors(path: Path, line: int, document: Any) -> Iterator[Contributor]:
    """Yield the contributors in one JSON value. The format is told by how deep its features lie."""
    if isinstance(document, list) and document and all(map(_is_episode, document)):  # From `jq -s`.
        yield from (_episode(path, line, item) for item in document)
    elif not isinstance(document, dict):
        raise _unknown(path, f"it holds {reprlib.repr(document)}, not an object")
    elif _is_episode(document):
        yield _episode(path, line, document)
    elif isinstance(document.get("norm_stats"), dict) and _depth(document["norm_stats"]) in (None, 1):
        yield _with_others(_gather("openpi", None, document["norm_stats"]), document, "norm_stats")
    elif (depth := _depth(document)) == 0:
        yield Contributor("flat", None, {None: document}, {None: ()})
    elif depth == 1 or list(document) == ["__fingerprints__"]:
        # One dataset with no name, as Octo writes it.
        yield _openvla(None, document) if document.keys() & _TOTALS else _gather("lerobot", None, document)
    elif depth == 2 and not document.keys() & {"state", "action"}:
        names = [name for name, item in document.items() if _depth(item) or _is_blank(item)]
        datasets = [_openvla(name, document[name] or {}) for name in names]
        _with_others(datasets[0], document, *names)
        yield from datasets
    elif depth is not None:  # Embodiment, modality, joint group.
        yield _gather("gr00t", None, document)
    elif any(map(_is_rdt_dataset, document.values())):
        names = [name for name, item in document.items() if isinstance(item, dict) or item is None]
        datasets = [_rdt(name, document[name] or {}) for name in names]
        _with_others(datasets[0], document, *names)
        yield from datasets
    elif _is_rdt_dataset(document):  # One entry, taken out of the file.
        yield _rdt(str(document["dataset_name"]), document)
    elif (act := _act(document)).features:
        yield act
    else:
        raise _unknown(
            path, f"no key in or under {reprlib.repr(list(document))} ends in mean, std, min or max"
        )


def _is_feature(value: Any) -> bool:
    return isinstance(value, dict) and any(
        is_statistic(key) and not isinstance(item, dict) for key, item in value.items()
    )


def _is_blank(value: Any) -> bool:
    """Return whether a feature or dataset has lost its statistics, which must be an error."""
    return value is None or (isinstance(value, dict) and not value)


def _depth(value: Any) -> int | None:
    """Return how many keys lead to the nearest feature, or ``None`` if there is none."""
    if not isinstance(value, dict):
        return None
    if any(map(_is_feature, value.values())):
        return 1
    if _is_feature(value):
        return 0
    return min((depth + 1 for depth in map(_depth, value.values()) if depth is not None), default=None)


def _gather(kind: Format, name: str | None, document: dict[str, Any]) -> Contributor:
    """Find the features at any depth, and name each by the keys that lead to it."""
    contributor = Contributor(kind, name)

    def visit(keys: Keys, value: Any) -> None:
        if keys[-1].startswith("__"):
            contributor.others[keys] = value
        elif _is_feature(value) or (_is_blank(value) and len(keys) == 1 and kind != "gr00t"):
            contributor.features["/".join(keys)], contributor.places["/".join(keys)] = value, keys
        elif _depth(value):
            for key, item in value.items():
                visit((*keys, key), item)
        else:
            contributor.others[keys] = value

    for key, value in document.items():
        visit((key,), value)
    return contributor


def _with_others(contributor: Contributor, document: dict[str, Any], *read: str) -> Contributor:
    """Give a contributor the document's keys that were not read, so that they are searched too."""
    contributor.others |= {(key,): value for key, value in document.items() if key not in read}
    return contributor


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
    episode = _gather("lerobot_episodes", f"episode {index}", features)
    return _with_others(episode, document, "episode_index", "stats")


def _openvla(name: str | None, dataset: dict[str, Any]) -> Contributor:
    """Read one of OpenVLA's or Octo's datasets, whose count is ``num_transitions``."""
    contributor = _gather("openvla", name, {key: item for key, item in dataset.items() if key not in _TOTALS})
    contributor.trajectories = dataset.get("num_trajectories")
    for feature, stats in contributor.features.items():
        if isinstance(stats, dict):
            stats.setdefault("count", dataset.get("num_transitions"))
            if (mask := stats.pop("mask", None)) is not None:
                contributor.masks[feature] = mask
    return contributor


def _act(document: dict[str, Any]) -> Contributor:
    """Read keys that join a feature and a statistic, such as ``action_mean``.

    The feature's place then ends with the start of such a key, ``action_``.
    """
    contributor = Contributor("act", None)

    def visit(keys: Keys, mapping: dict[str, Any]) -> None:
        for key, value in mapping.items():
            if isinstance(value, dict):
                visit((*keys, key), value)
            elif (joined := _JOINED.fullmatch(key)) and is_statistic(joined[2]):
                feature, stem = "/".join((*keys, joined[1])), key.removesuffix(joined[2])
                stats = contributor.features.setdefault(feature, {"count": mapping.get(f"{stem}count")})
                stats[joined[2]], contributor.places[feature] = value, (*keys, stem)
            else:
                contributor.others[(*keys, key)] = value

    visit((), document)
    for *keys, stem in contributor.places.values():
        contributor.others.pop((*keys, f"{stem}count"), None)
    return contributor


def _is_rdt_dataset(value: Any) -> bool:
    return isinstance(value, dict) and "dataset_name" in value and bool(_act(value).features)


def _rdt(name: str, dataset: dict[str, Any]) -> Contributor:
    """Read one of RDT's datasets, which has its own name beside keys such as ``state_mean``."""
    statistics = _act({key: item for key, item in dataset.items() if key != "dataset_name"})
    return replace(statistics, format="rdt", name=name)


def _unknown(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path}: not LeRobot, openpi or OpenVLA statistics, nor GR00T's, RDT's or ACT's: {cause}"
    )
