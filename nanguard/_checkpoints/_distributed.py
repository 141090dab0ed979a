"""Opens the shards of ``torch.distributed.checkpoint``.

A shard is a run of ``torch.save`` archives, one for each value or chunk of a tensor. The folder's
``.metadata``, a pickle that is written once every shard is, has their names and places.
"""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanguard._checkpoints._archive import Archive
from nanguard._checkpoints._safetensors import load_safetensors, looks_like_safetensors
from nanguard._checkpoints._tensors import Region
from nanguard._checkpoints._torch_file import load_pickles, load_zip
from nanguard._checkpoints._unpickler import InertUnpickler, Stub

METADATA = re.compile(r"(__\d+)?\.metadata")  # One for each rank, where the ranks did not talk.
UNLISTED = "its folder's .metadata does not list it, so it is left from another save"
_Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class _Item:
    name: str
    keys: _Keys
    offset: int
    size: int
    transforms: Any


@dataclass(frozen=True)
class _Index:
    shards: dict[str, list[_Item]]
    optimizers: set[_Keys]


def listed_shards(folder: Path) -> list[str]:
    return list(_index(folder).shards)


def load_shard(path: Path, file: Region) -> Stub:
    """The part of the saved state that one shard holds, nested as it was before the save."""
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


def _index(folder: Path) -> _Index:
    paths = [folder.absolute() / name for name in sorted(os.listdir(folder)) if METADATA.fullmatch(name)]
    if not paths:
        raise ValueError("half-saved: its folder has no .metadata, which is written last")
    return _read_index(tuple((path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths))


@functools.lru_cache(maxsize=1)  # Every shard of a folder asks for it.
def _read_index(versions: tuple[tuple[Path, int, int], ...]) -> _Index:
    index = _Index({}, set())
    for path, _, _ in versions:
        try:
            metadata = load_pickles(Region.of(path.read_bytes()), InertUnpickler).state
            paths = metadata["planner_data"] or {}
            for place, stored in metadata["storage_data"].items():
                name, info = place.state["fqn"], stored.state
                keys = tuple(paths.get(name, [name]))
                item = _Item(name, keys, info["offset"], info["length"], info.get("transform_descriptors"))
                index.shards.setdefault(os.path.basename(info["relative_path"]), []).append(item)
                if "param_groups" in keys:
                    index.optimizers.add(keys[: keys.index("param_groups")])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its folder's {path.name} cannot be read: {error}") from None
    return index
