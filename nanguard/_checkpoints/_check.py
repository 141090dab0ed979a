"""Checks one checkpoint file."""

from __future__ import annotations

import contextlib
import gc
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from nanguard._checkpoints._formats import (
    explain_failure,
    load,
    load_shard,
    looks_like_safetensors,
    malformed_as_value_error,
)
from nanguard._checkpoints._layouts import RANDOM_STATES
from nanguard._checkpoints._pruning import PruningUnpickler
from nanguard._checkpoints._rules import excuse, is_of_a_model, is_worth_a_word
from nanguard._checkpoints._tensors import Census, PlainFloats, Region, Stored, dtype_named, take_census
from nanguard._checkpoints._walk import Contents, Counters, read_safetensors, read_tree

Status = Literal["clean", "poisoned", "unreadable"]
STATUSES: tuple[Status, ...] = ("clean", "poisoned", "unreadable")  # The index is the exit status.
_CAPTURE = "a capture of a bad step, not a checkpoint; open it with nanguard.load_capture"


@dataclass(frozen=True)
class Offender:
    name: str
    dtype: str
    shape: tuple[int, ...]
    census: Census
    excuse: str | None


@dataclass(frozen=True)
class CheckedFile:
    path: Path
    error: str | None = None
    offenders: tuple[Offender, ...] = ()
    tensors: int = 0  # Those of a floating-point type.
    holds_model: bool = False
    counters: Counters = Counters()
    modified: float = 0.0
    is_capture: bool = False

    @property
    def step(self) -> int | None:
        return self.counters.optimizer_step if self.counters.step is None else self.counters.step

    @property
    def poisoned(self) -> list[Offender]:
        return [offender for offender in self.offenders if offender.excuse is None]

    @property
    def notes(self) -> list[Offender]:
        return [offender for offender in self.offenders if offender.excuse is not None]

    @property
    def status(self) -> Status:
        return "unreadable" if self.error is not None else "poisoned" if self.poisoned else "clean"


def check_file(path: Path, open_file: Callable[[Path], IO[bytes]]) -> CheckedFile:
    """Never raises for a bad file: the result holds the cause."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("not a regular file")
        with open_file(path) as stream, malformed_as_value_error(), _without_collections():
            status = os.fstat(stream.fileno())
            return _judge(path, _read(path, Region(lambda: stream, 0, status.st_size)), status.st_mtime)
    except OSError as error:
        return CheckedFile(path, error.strerror or str(error))
    except ValueError as error:
        return CheckedFile(path, str(error))
    except Exception as error:
        return CheckedFile(path, explain_failure(error))


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly every object lives until its file is judged, so collecting meanwhile only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read(path: Path, file: Region) -> Contents:
    if path.suffix == ".distcp":
        return read_tree(load_shard(path, file))
    if looks_like_safetensors(file.read(0, min(file.size, 9))):
        return read_safetensors(file)
    contents = read_tree(load(file, PruningUnpickler))
    # The `step` in Accelerate's random states counts micro-batches since the last update.
    return Contents(contents.tensors, Counters()) if RANDOM_STATES.fullmatch(path.name) else contents


def _judge(path: Path, contents: Contents, modified: float) -> CheckedFile:
    if contents.is_capture:
        return CheckedFile(path, _CAPTURE, is_capture=True)
    tensors = [
        (place, tensor) for place, tensor in contents.tensors if dtype_named(tensor.dtype).can_be_nonfinite
    ]
    censuses: dict[Stored | PlainFloats, Census] = {}  # Tied weights are read once.
    offenders = []
    count = 0
    for place, tensor in tensors:
        if (census := censuses.get(tensor)) is None:
            census = censuses[tensor] = take_census(tensor)
        is_poison = False
        if census and is_worth_a_word(place, census):
            why = excuse(place, tensor, census)
            offenders.append(Offender(place.name, tensor.dtype, tensor.shape, census, why))
            is_poison = why is None
        count += is_poison or not place.plain
    holds_model = any(is_of_a_model(place, tensor) for place, tensor in tensors)
    return CheckedFile(path, None, tuple(offenders), count, holds_model, contents.counters, modified)
