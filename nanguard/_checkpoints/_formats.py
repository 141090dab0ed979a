"""Tells checkpoint formats apart, and opens those that ``torch.save`` does not write.

Formats are told by content, as people use extensions loosely. safetensors is parsed here, and not by its
library, because that needs torch for bfloat16 and float8, and hands out whole tensors.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import json
import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from nanguard._checkpoints._pickles import Stub
from nanguard._checkpoints._tensors import Region, Stored, View, dtype_named, numpy_array
from nanguard._checkpoints._torch_files import (
    LEGACY_MAGIC,
    Archive,
    first_entry,
    load_pickles,
    load_zip,
    torch_folder,
)

HEAD = 512  # Bytes that tell the formats apart.
_NPY = b"\x93NUMPY"
# What a structure that no framework would write can raise while it is taken apart.
_MALFORMED = (
    *(LookupError, TypeError, AttributeError, OverflowError, RuntimeError, EOFError, StopIteration),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


@contextlib.contextmanager
def malformed_as_value_error() -> Iterator[None]:
    """Turn the errors that a damaged file causes while it is taken apart into ``ValueError``."""
    try:
        yield
    except _MALFORMED as error:
        raise ValueError(f"corrupt: {type(error).__name__}: {error}") from error


def explain_failure(error: Exception) -> str:
    """Word an error that is not the file's fault, so that it is not taken for a verdict on the file."""
    if isinstance(error, MemoryError):
        return "ran out of memory; try again where more is free"
    return f"nanguard failed unexpectedly: {type(error).__name__}: {error}"


def reject_lfs_pointer(head: bytes) -> None:
    """Raise ``ValueError`` if a file starts as the placeholder that a clone without Git LFS leaves."""
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def is_checkpoint(head: bytes) -> bool:
    """Return whether a file of any name starts as one that a framework saved."""
    if head.startswith(b"PK\x03\x04"):
        name = first_entry(head)
        inner = name.partition("/")[2]
        is_torch = inner == "data.pkl" or inner.removeprefix("data/").isdecimal()
        return is_torch or name in FIRST_ENTRIES or name.endswith(".npy")
    is_legacy = is_pickle(head) and LEGACY_MAGIC.to_bytes(10, "little") in head[:32]
    return is_legacy or looks_like_safetensors(head) or head.startswith(_NPY)


def load(file: Region) -> Any:
    """Return what a file holds, with stubs for its objects, and its tensors left in the file."""
    head = file.read(0, min(file.size, HEAD))
    if not head:
        raise ValueError("the file is empty")
    if looks_like_safetensors(head):
        return load_safetensors(file)[0]
    if head.startswith(b"PK"):
        return _load_archive(Archive(file))
    if is_pickle(head):
        return load_pickles(file)
    if head.startswith(_NPY):
        return load_npy(file)
    reject_lfs_pointer(head)
    if head[257:262] == b"ustar":
        raise ValueError("a tar archive; unpack it, and check what it holds")
    raise ValueError(f"not a torch or safetensors file, nor numpy's: it starts with {head[:12]!r}")


def _load_archive(archive: Archive) -> Any:
    if torch_folder(archive) is None:
        if archive.names & set(FIRST_ENTRIES):
            return load_agent(archive)
        if archive.names and all(name.endswith(".npy") for name in archive.names):
            return load_npz(archive)
    return load_zip(archive)


_LARGEST_HEADER = 100_000_000  # The format's own limit.
_FLOATS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# With the bits in an element.
_ALWAYS_FINITE = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | {
    f"{sign}{bits}": bits for sign in "IU" for bits in (8, 16, 32, 64)
}


def looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER


def load_safetensors(file: Region) -> tuple[dict[str, Stored], dict[str, str]]:
    """Return a safetensors file's floating-point tensors, and its metadata.

    The format is an 8-byte length, a JSON header of that length, and then the data.
    """
    header_size = int.from_bytes(file.read(0, 8), "little")
    text = file.read(8, header_size)
    try:
        header = json.loads(text)
    except ValueError:
        raise ValueError("corrupt: the safetensors header is not JSON") from None
    metadata = header.pop("__metadata__", None) or {}
    data = file.part(8 + header_size, file.size - 8 - header_size)
    tensors: dict[str, Stored] = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        region, shape = data.part(start, end - start), tuple(entry["shape"])
        if (bits := _ALWAYS_FINITE.get(entry["dtype"])) is None:
            dtype = _FLOATS.get(entry["dtype"], entry["dtype"])
            tensors[name], bits = View.contiguous(region, dtype, shape), 8 * dtype_named(dtype).itemsize
        if math.prod(shape) * bits != 8 * region.size:
            raise ValueError(f"corrupt: {name!r} has {region.size:,} bytes for the shape {shape}")
    # The library refuses such a file, and a NaN in a gap would go unseen.
    spans = sorted(entry["data_offsets"] for entry in header.values())
    edges = [0, *(edge for span in spans for edge in span), data.size]
    if edges[::2] != edges[1::2]:
        raise ValueError("corrupt: the tensors overlap, or do not fill the file")
    return tensors, metadata


_LONGEST_HEADER = 1 << 16


def load_npz(archive: Archive) -> dict[str, Any]:
    return {name.removesuffix(".npy"): load_npy(archive.entry(name)) for name in archive.names}


def load_npy(file: Region) -> Any:
    """Read what ``np.save`` writes: a header, and then the numbers or a pickle."""
    lead = file.read(0, 12)  # The magic string, the version, and the header's length in two or four bytes.
    length = lead[8:10] if lead[6] == 1 else lead[8:]
    start = 8 + len(length) + int.from_bytes(length, "little")
    shape, fortran, dtype = _header(file.read(0, min(start, _LONGEST_HEADER)))
    if dtype.hasobject:
        return load_pickles(file.part(start, file.size - start))
    return numpy_array(file.part(start, math.prod(shape) * dtype.itemsize), dtype, shape, fortran=fortran)


@functools.lru_cache(maxsize=256)  # Parsing one takes longer than searching a small array, and most repeat.
def _header(data: bytes) -> tuple[tuple[int, ...], bool, Any]:
    stream = io.BytesIO(data)
    try:
        major, _ = npy.read_magic(stream)
        return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"truncated or corrupt: an array's header is invalid: {error}") from None


FIRST_ENTRIES = ("data", "pytorch_variables.pth", "policy.pth")
_AFTER_THE_WEIGHTS = "_stable_baselines3_version"


def load_agent(archive: Archive) -> dict[str, Any]:
    """Read a stable-baselines3 model: a zip of ``torch.save`` files, and a JSON file of attributes."""
    # An exception during the save, such as Ctrl-C, still closes the archive properly.
    if _AFTER_THE_WEIGHTS not in archive.names:
        raise ValueError(f"half-saved: it has no {_AFTER_THE_WEIGHTS}, which stable-baselines3 writes last")
    root: dict[str, Any] = {}
    if "data" in archive.names:
        data = archive.verified("data")
        attributes = json.loads(data.read(0, data.size))
        root["num_timesteps"] = attributes.get("num_timesteps")
        # Under a key that the rules know for settings. A space's bounds are infinite by design.
        root["config"] = {
            key: _decoded(item) for key, item in attributes.items() if not key.endswith("_space")
        }
    for name in archive.names:
        if name.endswith(".pth"):
            file = archive.entry(name)
            is_zip = file.read(0, 2) == b"PK"
            root[name.removesuffix(".pth")] = load_zip(Archive(file)) if is_zip else load_pickles(file)
    return root


def _decoded(attribute: Any) -> Any:
    if isinstance(attribute, dict) and ":serialized:" in attribute:
        return load_pickles(Region.of(base64.b64decode(attribute[":serialized:"])))
    return attribute


METADATA = re.compile(r"(__\d+)?\.metadata")  # One for each rank, where the ranks did not talk.
UNLISTED = "its folder's .metadata does not list it, so it is left from another save"
_Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class _ShardItem:
    """One value, or one chunk of a tensor, in a shard of ``torch.distributed.checkpoint``."""

    name: str  # Its flattened name.
    keys: _Keys  # The keys that led to it before the state was flattened.
    offset: int  # In bytes, from the start of the shard.
    size: int
    transforms: Any  # The extensions, such as compression, that it was written through.


@dataclass(frozen=True)
class _ShardIndex:
    """What the ``.metadata`` of a distributed checkpoint says of its shards."""

    shards: dict[str, list[_ShardItem]]  # By file name.
    optimizers: set[_Keys]  # The keys that lead to each optimizer's state dict.


def listed_shards(folder: Path) -> list[str]:
    return list(_index(folder).shards)


def load_shard(path: Path, file: Region) -> Stub:
    """Return the part of a distributed checkpoint that one shard holds, nested as before the save.

    A shard is a run of ``torch.save`` archives, one for each value or chunk of a tensor. Their names and
    offsets are in the folder's ``.metadata``, a pickle that is written after all the shards.
    """
    index = _index(path.parent)
    if file.size and path.name not in index.shards:
        raise ValueError(UNLISTED)
    nodes: dict[_Keys, Stub] = {(): Stub()}

    def node(keys: _Keys) -> Stub:
        if keys not in nodes:
            nodes[keys] = Stub()
            node(keys[:-1])[keys[-1]] = nodes[keys]
            if keys in index.optimizers:  # An optimizer is known by these two, which another shard may hold.
                nodes[keys].pairs += [("state", None), ("param_groups", None)]
        return nodes[keys]

    if () in index.optimizers:
        nodes[()].pairs += [("state", None), ("param_groups", None)]
    packed: dict[str, Any] = {}  # In the safetensors layout, all the tensors share the end of the shard.
    for item in sorted(index.shards.get(path.name, []), key=lambda item: item.offset):
        if item.transforms:
            raise ValueError(f"written through the extension {item.transforms[0]!r}, which is not read")
        rest = file.part(item.offset, max(file.size - item.offset, 0))
        if packed or looks_like_safetensors(rest.read(0, min(rest.size, 9))):
            packed = packed or load_safetensors(rest)[0]
            value = packed.get(item.name)
        else:
            value = load_zip(Archive(file.part(item.offset, item.size)))
        node(item.keys[:-1])[item.keys[-1]] = value
    return nodes[()]


def _index(folder: Path) -> _ShardIndex:
    paths = [folder.absolute() / name for name in sorted(os.listdir(folder)) if METADATA.fullmatch(name)]
    if not paths:
        raise ValueError("half-saved: its folder has no .metadata, which is written last")
    return _read_index(tuple((path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths))


@functools.lru_cache(maxsize=1)  # Every shard of a folder asks for it.
def _read_index(versions: tuple[tuple[Path, int, int], ...]) -> _ShardIndex:
    """Read a folder's ``.metadata`` files. Their times and sizes are passed only to key the cache."""
    index = _ShardIndex({}, set())
    for path, _, _ in versions:
        try:
            metadata = load_pickles(Region.of(path.read_bytes())).state
            paths = metadata["planner_data"] or {}
            for place, stored in metadata["storage_data"].items():
                name, info = place.state["fqn"], stored.state
                keys = tuple(paths.get(name, [name]))
                item = _ShardItem(
                    name, keys, info["offset"], info["length"], info.get("transform_descriptors")
                )
                index.shards.setdefault(os.path.basename(info["relative_path"]), []).append(item)
                if "param_groups" in keys:
                    index.optimizers.add(keys[: keys.index("param_groups")])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its folder's {path.name} cannot be read: {error}") from None
    return index
