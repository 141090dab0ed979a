"""Reads what names say: a file's place in training, and whether a folder is one checkpoint or many."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nanguard._checkpoints._formats import HEAD, METADATA, is_checkpoint, is_pickle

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
    """Return patterns for a count after one of the words (``step_500``), and before it (``500_steps``)."""
    return (
        re.compile(rf"(?<![a-z])(?:{words})s?[-_=]?{_COUNT}"),
        re.compile(rf"(?<![\d.]){_COUNT}[-_]?(?:{words})s?(?![a-z])"),
    )


_STEP = _counters("globalstep|timestep|step|iteration|iter|update")
_EPOCH = _counters("epoch|ep")


@dataclass(frozen=True)
class ParsedName:
    """What the name of a file or folder says of its place in training."""

    step: int | None  # As in `step_500`.
    epoch: int | None  # As in `epoch=3`.
    series: str  # The name without its numbers: `model_#.pt` for `model_200.pt`.
    numbers: tuple[int, ...]  # Its place in the series, here (200,), in no known unit.

    @property
    def counts_progress(self) -> bool:
        return self.step is not None or self.epoch is not None


@functools.lru_cache(maxsize=1 << 16)
def read_name(name: str) -> ParsedName:
    """Parse a name. Scores, seeds, ranks and dates do not count as numbers of a series."""
    name = name.lower()
    plain = _LABEL.sub(lambda label: label[0] + "x", _SCORE.sub("~", name))  # A letter hides the number.
    numbers = tuple(_count(found[2]) for found in _NUMBER.finditer(plain))
    series = _NUMBER.sub(lambda found: f"{found[1] or ''}#", plain)
    # More numbers than an epoch and a step are a date, whose order is not known.
    return ParsedName(
        _counter(_STEP, name), _counter(_EPOCH, name), series, numbers if len(numbers) <= 2 else ()
    )


def is_companion(name: str) -> bool:
    """Return whether a file is named for what is saved beside weights, as ``optimizer_200.pt`` is."""
    return _COMPANION.search(name.lower()) is not None


def models_saved_with(companion: str, names: Collection[str]) -> list[str]:
    """Return the files, among those of the same numbers, that a companion was saved with."""
    stem = _COMPANION.sub("", companion.lower()).rpartition(".")[0]
    return [name for name in names if name.lower().rpartition(".")[0] == stem] or list(names)


def points_in_training(names: Collection[str]) -> dict[str, list[str]]:
    """Group names by series, and keep the series that count steps or epochs."""
    series: dict[str, list[str]] = {}
    for name in names:
        if read_name(name).numbers:
            series.setdefault(read_name(name).series, []).append(name)
    return {key: members for key, members in series.items() if not _counts_parts(key, members, names)}


def _counts_parts(series: str, members: list[str], names: Collection[str]) -> bool:
    """Return whether a series numbers ranks or networks, as ``critic_0`` and ``critic_1`` do."""
    if read_name(members[0]).counts_progress or series.startswith(("checkpoint", "ckpt")):
        return False
    numbers = {read_name(name).numbers[-1] for name in members}
    # `model_1` follows `model` or `model_0` as a second network, and `critic_1` needs neither.
    may_start_at_one = series.replace("_#", "") in names or not series.startswith(("model", "weights", "#"))
    return max(numbers) <= len(numbers) and (0 in numbers or may_start_at_one)


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts checkpoint-900 before checkpoint-1000."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _counter(patterns: tuple[re.Pattern[str], ...], name: str) -> int | None:
    return next((_count(found[-1]) for pattern in patterns if (found := pattern.findall(name))), None)


def _count(text: str) -> int:
    return int(text.replace("k", "000").replace("m", "000000"))


SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_ALWAYS_READ = (*SUFFIXES, ".pth.tar", ".pt.tar", ".ckpt.tar", ".distcp", ".npz")
_PICKLES = (".pkl", ".pickle")
# A run may hold these by the hundred thousand, so they are not opened.
_NEVER_READ = (
    *(".png", ".jpg", ".jpeg", ".gif", ".mp4", ".wav"),
    *(".txt", ".log", ".json", ".yaml", ".csv", ".py"),
)
_MAY_HOLD_WEIGHTS = (
    *_PICKLES,
    *(".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".joblib", ".pt2", ".nemo"),
    *(".h5", ".hdf5", ".keras", ".msgpack", ".onnx", ".gguf", ".pdparams"),
)

# Named for a point in training.
_NUMBERED = re.compile(
    r"(tmp-)?((checkpoint|ckpt|global_step|step|iter|iteration|epoch)[-_=]?)+\d+([-_]step[-_=]?\d+)?|.+\.ckpt"
)
# Files that are only ever one part of a checkpoint: those beside them belong to it.
_PART = re.compile(
    r"trainer_state\.json|training_args\.bin|random_states_\d+\.pkl|optimizer\.(pt|pth|bin)"
    r"|(model|adapter_model|pytorch_model)\.(safetensors|bin)|.+-\d+-of-\d+\.(safetensors|bin)"
    rf"|.+_(model|optim)_states\.pt|.+\.distcp|{METADATA.pattern}"
)
_PART_FOLDER = re.compile(
    r"(model|optim|optimizer|pytorch_model_fsdp|pretrained_model|training_state)(_\d+)?"
)
RANDOM_STATES = re.compile(r"random_states_\d+\.pkl")  # Accelerate's save_state.


def has_checkpoint_suffix(name: str) -> bool:
    return name.lower().endswith((*_ALWAYS_READ, *_PICKLES))


def may_hold_weights(name: str) -> bool:
    """Return whether a file that is not read has such a name that the user should hear of it."""
    finished_name = re.sub(r"\.(tmp|part)$", "", name)
    return name.lower().endswith(_MAY_HOLD_WEIGHTS) or has_checkpoint_suffix(finished_name)


def is_to_be_read(path: Path) -> bool:
    """Return whether a search checks a file, by its name or else by its first bytes."""
    name = path.name.lower()
    if name.endswith(_ALWAYS_READ):
        return True
    if name.endswith(_NEVER_READ):
        return False
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return name.endswith(_MAY_HOLD_WEIGHTS) and not path.exists()  # A link to nothing.
        with path.open("rb") as file:
            head = file.read(HEAD)
    except OSError:
        return name.endswith(_MAY_HOLD_WEIGHTS)
    if name.endswith(_PICKLES) and (is_pickle(head) or len(head) < 2):
        return True
    if name.endswith((".zip", ".tar")) and len(head) < 64:
        return True  # Cut off before it said what it is.
    return is_checkpoint(head)


@dataclass(frozen=True)
class Folder:
    """A folder's entries, and what they say about whether it is one checkpoint."""

    path: Path
    files: list[str]  # By name.
    subfolders: list[str]  # Likewise.

    @classmethod
    def at(cls, path: Path) -> Folder:
        with os.scandir(path) as scan:
            # macOS leaves `._` files beside copied ones. Links come last: `last` is often one.
            entries = sorted(
                (e for e in scan if not e.name.startswith("._")), key=lambda e: natural_order(e.name)
            )
        folders = sorted((e for e in entries if os.path.isdir(e)), key=lambda entry: entry.is_symlink())
        return cls(path, [e.name for e in entries if not os.path.isdir(e)], [e.name for e in folders])

    @cached_property
    def is_numbered(self) -> bool:
        """Whether it is one checkpoint by its name, with all that is below it."""
        named = Path(os.path.abspath(self.path))
        if _NUMBERED.fullmatch(named.name):  # But `epoch_3/` may hold several steps.
            return len({read_name(name).step for name in self._saved} - {None}) < 2
        if not (named.name.isdecimal() and named.parent.name == "checkpoints"):
            return False
        return named.name.startswith("0") or not self._holds_a_run(int(named.name))

    @cached_property
    def owns_subfolders(self) -> bool:
        """Whether a framework's parts show that its subfolders, numbered ones apart, are parts too."""
        parts = [name for name in self.subfolders if _PART_FOLDER.fullmatch(name)]
        kinds = {read_name(name).series for name in parts}
        return any(map(RANDOM_STATES.fullmatch, self.files)) or len(kinds) == len(parts) > 1

    @cached_property
    def has_parts(self) -> bool:
        return any(map(_PART.fullmatch, self.files))

    @cached_property
    def stand_alone(self) -> set[str]:
        """File that are whole checkpoints even beside parts, as a run's are beside its final model."""
        series = points_in_training([name for name in self.files if has_checkpoint_suffix(name)]).values()
        return {name for names in series if len(names) > 1 for name in names if not _PART.fullmatch(name)}

    @property
    def _saved(self) -> list[str]:
        files = [name for name in self.files if has_checkpoint_suffix(name) or name.endswith(".zip")]
        return files + self.subfolders

    def _holds_a_run(self, number: int) -> bool:
        """Return whether a folder that is named by a bare number holds a whole run.

        Such a number is a step for LeRobot, and a job's number for a scheduler.
        """
        names = [
            name for name in self._saved if not _PART.fullmatch(name) and not name.startswith("global_step")
        ]
        return any(re.search("(?<![a-z])(last|latest|best|final)(?![a-z])", name) for name in names) or any(
            number not in read_name(name).numbers
            for series in points_in_training(names).values()
            for name in series
        )
