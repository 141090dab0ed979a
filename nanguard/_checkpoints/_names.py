"""What the name of a file or folder says of its place in training."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

_COUNT = r"(\d+(?:[km](?![a-z]))?)"  # 1500, 20k, 1m
_NUMBER = re.compile(
    rf"(?<![a-z\d])(checkpoint|ckpt|model|weights|epoch|ep|step|iter)?{_COUNT}(?![\d]|(?!step)[a-z])"
)
# Numbers that say how well, which differ within a run, and numbers that say which run or rank.
_SCORE = re.compile(
    r"-?\d+\.\d+|(?<=\d)e-\d+|(?:loss|acc|accuracy|score|reward|fid|ppl)[-_=]{0,2}\d+(?:\.\d+)?"
)
_LABEL = re.compile(
    r"(?<![a-z])(?:seed|fold|rank|run|trial|version|shard|part|layer|worker)[-_=]?\d+(?!\d|[-_]?(?:steps|epochs))"
)
_COMPANION = re.compile(
    r"(?<![a-z])(?:opt|optim|optimi[sz]er|sched|scheduler|scaler|rng|vec_?normalize|replay_buffer)(?![a-z])[-_]?"
)


def _counters(words: str) -> tuple[re.Pattern[str], ...]:
    return (
        re.compile(rf"(?<![a-z])(?:{words})s?[-_=]?{_COUNT}"),
        re.compile(rf"(?<![\d.]){_COUNT}[-_]?(?:{words})s?(?![a-z])"),
    )


_STEP = _counters("globalstep|timestep|step|iteration|iter|update")
_EPOCH = _counters("epoch|ep")


@dataclass(frozen=True)
class Name:
    step: int | None
    epoch: int | None
    # `model_200.pt` is number (200,) of the series `model_#.pt`. The number has no known unit.
    series: str
    numbers: tuple[int, ...]


@functools.lru_cache(maxsize=1 << 16)
def read_name(name: str) -> Name:
    name = name.lower()
    plain = _LABEL.sub(lambda label: label[0] + "x", _SCORE.sub("~", name))  # A letter hides the number.
    numbers = tuple(_count(found[2]) for found in _NUMBER.finditer(plain))
    series = _NUMBER.sub(lambda found: f"{found[1] or ''}#", plain)
    # More numbers than an epoch and a step are a date, whose order is not known.
    return Name(_counter(_STEP, name), _counter(_EPOCH, name), series, numbers if len(numbers) <= 2 else ())


def is_companion(name: str) -> bool:
    """Whether a file is named for what is saved beside weights: ``optimizer_200.pt``."""
    return _COMPANION.search(name.lower()) is not None


def leaders(companion: str, names: Collection[str]) -> list[str]:
    """The files, among those of the same numbers, that a companion was saved with."""
    stem = _COMPANION.sub("", companion.lower()).rpartition(".")[0]
    return [name for name in names if name.lower().rpartition(".")[0] == stem] or list(names)


def points_in_training(names: Collection[str]) -> dict[str, list[str]]:
    """Series → the names in it, where they count steps or epochs, not ranks or networks."""
    series: dict[str, list[str]] = {}
    for name in names:
        if read_name(name).numbers:
            series.setdefault(read_name(name).series, []).append(name)
    return {key: members for key, members in series.items() if not _counts_parts(key, members, names)}


def _counts_parts(series: str, members: list[str], names: Collection[str]) -> bool:
    first = read_name(members[0])
    if first.step is not None or first.epoch is not None or series.startswith(("checkpoint", "ckpt")):
        return False
    numbers = {read_name(name).numbers[-1] for name in members}
    # `model_1` follows `model` or `model_0` as a second network, and `critic_1` needs neither.
    may_start_at_one = series.replace("_#", "") in names or not series.startswith(("model", "weights", "#"))
    return max(numbers) <= len(numbers) and (0 in numbers or may_start_at_one)


def natural(name: str) -> list[str | int]:
    """Sorts checkpoint-900 before checkpoint-1000."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _counter(patterns: tuple[re.Pattern[str], ...], name: str) -> int | None:
    return next((_count(found[-1]) for pattern in patterns if (found := pattern.findall(name))), None)


def _count(text: str) -> int:
    return int(text.replace("k", "000").replace("m", "000000"))
