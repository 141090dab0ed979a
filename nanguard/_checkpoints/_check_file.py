"""Checks one checkpoint file."""

from __future__ import annotations

import os
import stat
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanguard._checkpoints._census import Census, take_census
from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._entries import Contents
from nanguard._checkpoints._rules import excuse
from nanguard._checkpoints._safetensors import looks_like_safetensors, read_safetensors
from nanguard._checkpoints._tensors import Region, Stored
from nanguard._checkpoints._torch_file import load_pickles, load_zip
from nanguard._checkpoints._tree import read_tree

Status = Literal["clean", "poisoned", "unreadable"]
STATUSES: tuple[Status, ...] = ("clean", "poisoned", "unreadable")  # The index is the exit status.

# What a structure that torch would never write can raise while it is taken apart.
_MALFORMED = (
    *(LookupError, TypeError, AttributeError, OverflowError, RuntimeError, EOFError, StopIteration),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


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
    step: int | None = None
    modified: float = 0.0

    @property
    def poisoned(self) -> list[Offender]:
        return [offender for offender in self.offenders if offender.excuse is None]

    @property
    def notes(self) -> list[Offender]:
        return [offender for offender in self.offenders if offender.excuse is not None]

    @property
    def status(self) -> Status:
        return "unreadable" if self.error is not None else "poisoned" if self.poisoned else "clean"


def check_file(path: Path) -> CheckedFile:
    """Never raises for a bad file: the result holds the cause."""
    try:
        if path.suffix == ".distcp":
            raise ValueError(
                "torch.distributed.checkpoint shards are not read; convert with dcp_to_torch_save"
            )
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("not a regular file")
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            return _judge(path, _read(Region(lambda: stream, 0, status.st_size)), status.st_mtime)
    except OSError as error:
        return CheckedFile(path, error.strerror or str(error))
    except ValueError as error:
        return CheckedFile(path, str(error))
    except _MALFORMED as error:
        return CheckedFile(path, f"corrupt: {type(error).__name__}: {error}")


def _read(file: Region) -> Contents:
    """Goes by content, as extensions are used loosely."""
    head = file.read(0, min(file.size, 512))
    if not head:
        raise ValueError("the file is empty")
    if looks_like_safetensors(head):
        return read_safetensors(file)
    if head.startswith(b"PK"):
        return read_tree(load_zip(file))
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return read_tree(load_pickles(file))
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
    raise ValueError(f"not a torch or safetensors file: it starts with {head[:12]!r}")


def _judge(path: Path, contents: Contents, modified: float) -> CheckedFile:
    tensors = [
        (place, tensor) for place, tensor in contents.tensors if dtype_named(tensor.dtype).can_be_nonfinite
    ]
    censuses: dict[Stored, Census] = {}  # Tied weights are read once.
    offenders = []
    for place, tensor in tensors:
        if tensor not in censuses:
            censuses[tensor] = take_census(tensor)
        if census := censuses[tensor]:
            offenders.append(
                Offender(place.name, tensor.dtype, tensor.shape, census, excuse(place, tensor, census))
            )
    return CheckedFile(path, None, tuple(offenders), len(tensors), contents.step, modified)
