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
from nanguard._checkpoints._rules import is_model_weight, is_trained, is_worth_reporting, reason_tolerated
from nanguard._checkpoints._tensors import AnyTensor, Region, dtype_named, scan
from nanguard._checkpoints._walk import Contents, Progress, read_safetensors, read_tree
from nanguard._incident import Counts

Status = Literal["clean", "poisoned", "unreadable"]
STATUSES: tuple[Status, ...] = ("clean", "poisoned", "unreadable")  # The index is the exit status.
DIVERGED = 1e8  # No weight of a model that still learns is as large.
_FILL = 2.0**127  # From here to the largest float32, a value is taken for a filler such as `finfo.min`.
_CAPTURE = "a capture of a bad step, not a checkpoint; open it with nanguard.load_capture"


@dataclass(frozen=True)
class BadTensor:
    """A tensor that holds NaN or Inf."""

    name: str  # The keys that lead to it, joined by `/`.
    dtype: str  # Its name in torch, such as `bfloat16`.
    shape: tuple[int, ...]
    counts: Counts  # Its NaN and Inf.
    reason_tolerated: str | None  # None if it makes the file poisoned.


@dataclass(frozen=True)
class CheckedFile:
    """The result of checking one file."""

    path: Path
    error: str | None = None  # Why it could not be checked.
    bad_tensors: tuple[BadTensor, ...] = ()  # Whether they are tolerated or not.
    tensors: int = 0  # Those of a floating-point type.
    holds_model: bool = False  # Whether it has weights, and not only an optimizer's state or results.
    counters: Progress = Progress()  # The step and the epoch that it stores.
    modified: float = 0.0  # The file's modification time.
    is_capture: bool = False  # Whether it is nanguard's own record of a bad step.
    largest_weight: float = 0.0  # The largest magnitude among its learned tensors.

    @property
    def step(self) -> int | None:
        return self.counters.optimizer_step if self.counters.step is None else self.counters.step

    @property
    def poisoned(self) -> list[BadTensor]:
        return [bad for bad in self.bad_tensors if bad.reason_tolerated is None]

    @property
    def notes(self) -> list[BadTensor]:
        return [bad for bad in self.bad_tensors if bad.reason_tolerated is not None]

    @property
    def status(self) -> Status:
        return "unreadable" if self.error is not None else "poisoned" if self.poisoned else "clean"


def check_file(path: Path, open_file: Callable[[Path], IO[bytes]]) -> CheckedFile:
    """Check one file. If that fails for any reason, the result holds the cause, and nothing is raised."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("not a regular file")
        with open_file(path) as stream, malformed_as_value_error(), _gc_paused():
            status = os.fstat(stream.fileno())
            contents = _read(path, Region(lambda: stream, 0, status.st_size))
            return _check_tensors(path, contents, status.st_mtime)
    except OSError as error:
        return CheckedFile(path, error.strerror or str(error))
    except ValueError as error:
        return CheckedFile(path, str(error))
    except Exception as error:
        cause = explain_failure(error)
    gc.collect()  # What was read so far is in reference cycles, and the next file may need the memory.
    return CheckedFile(path, cause)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector.

    What is not freed at once lives until the file has been checked, so collecting meanwhile only costs time.
    """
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
    contents = read_tree(load(file))
    # The `step` in Accelerate's random states counts micro-batches since the last update.
    return Contents(contents.tensors, Progress()) if RANDOM_STATES.fullmatch(path.name) else contents


def _check_tensors(path: Path, contents: Contents, modified: float) -> CheckedFile:
    """Count each tensor's NaN and Inf, and ask the rules about those that have any."""
    if contents.is_capture:
        return CheckedFile(path, _CAPTURE, is_capture=True)
    tensors = [
        (place, tensor) for place, tensor in contents.tensors if dtype_named(tensor.dtype).can_be_nonfinite
    ]
    counted: dict[AnyTensor, tuple[Counts, float]] = {}  # Tied weights are read once.
    bad_tensors = []
    tensor_count, largest_weight = 0, 0.0
    for place, tensor in tensors:
        if (scanned := counted.get(tensor)) is None:
            scanned = counted[tensor] = scan(tensor)
        counts, largest = scanned
        if largest > largest_weight and not _FILL <= largest < 2 * _FILL and is_trained(place, tensor):
            largest_weight = largest
        is_poisoned = False
        if counts != Counts() and is_worth_reporting(place, counts):
            why = reason_tolerated(place, tensor, counts)
            bad_tensors.append(BadTensor(place.name, tensor.dtype, tensor.shape, counts, why))
            is_poisoned = why is None
        tensor_count += is_poisoned or not place.plain  # A plain number counts only if it is to blame.
    holds_model = any(is_model_weight(place, tensor) for place, tensor in tensors)
    return CheckedFile(
        path,
        None,
        tuple(bad_tensors),
        tensor_count,
        holds_model,
        contents.counters,
        modified,
        largest_weight=largest_weight,
    )
