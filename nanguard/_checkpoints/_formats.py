"""Tells the formats apart by content, as extensions are used loosely."""

from __future__ import annotations

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from nanguard._checkpoints._agent_zip import FIRST_ENTRIES, load_agent
from nanguard._checkpoints._archive import Archive, first_entry
from nanguard._checkpoints._numpy_files import load_npy, load_npz
from nanguard._checkpoints._safetensors import load_safetensors, looks_like_safetensors
from nanguard._checkpoints._tensors import Region
from nanguard._checkpoints._torch_file import LEGACY_MAGIC, Unpickler, load_pickles, load_zip, torch_folder

HEAD = 512  # Bytes that tell the formats apart.
_NPY = b"\x93NUMPY"
# What a structure that no framework would write can raise while it is taken apart.
_MALFORMED = (
    *(LookupError, TypeError, AttributeError, OverflowError, RuntimeError, EOFError, StopIteration),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


@contextlib.contextmanager
def malformed_as_value_error() -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise ValueError(f"corrupt: {type(error).__name__}: {error}") from error


def explain_failure(error: Exception) -> str:
    """Words an error that is not the file's fault, so that it is not taken for a verdict on the file."""
    if isinstance(error, MemoryError):
        return "ran out of memory; try again where more is free"
    return f"nanguard failed unexpectedly: {type(error).__name__}: {error}"


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def is_checkpoint(head: bytes) -> bool:
    """Whether a file of any name starts as one that a framework saved."""
    if head.startswith(b"PK\x03\x04"):
        name = first_entry(head)
        inner = name.partition("/")[2]
        is_torch = inner == "data.pkl" or inner.removeprefix("data/").isdecimal()
        return is_torch or name in FIRST_ENTRIES or name.endswith(".npy")
    is_legacy = is_pickle(head) and LEGACY_MAGIC.to_bytes(10, "little") in head[:32]
    return is_legacy or looks_like_safetensors(head) or head.startswith(_NPY)


def load(file: Region, unpickler: Unpickler) -> Any:
    """What the file holds, with stubs for its objects, and its tensors left where they are."""
    head = file.read(0, min(file.size, HEAD))
    if not head:
        raise ValueError("the file is empty")
    if looks_like_safetensors(head):
        return load_safetensors(file)[0]
    if head.startswith(b"PK"):
        return _load_archive(Archive(file), unpickler)
    if is_pickle(head):
        return load_pickles(file, unpickler)
    if head.startswith(_NPY):
        return load_npy(file, unpickler)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head[257:262] == b"ustar":
        raise ValueError("a tar archive; unpack it, and check what it holds")
    raise ValueError(f"not a torch or safetensors file, nor numpy's: it starts with {head[:12]!r}")


def _load_archive(archive: Archive, unpickler: Unpickler) -> Any:
    if torch_folder(archive) is None:
        if archive.names & set(FIRST_ENTRIES):
            return load_agent(archive)
        if archive.names and all(name.endswith(".npy") for name in archive.names):
            return load_npz(archive, unpickler)
    return load_zip(archive, unpickler)
