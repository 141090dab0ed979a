"""Opens what ``torch.save`` writes: a zip archive, or before torch 1.6 a run of pickles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nanguard._checkpoints._archive import Archive
from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._pruning import PruningUnpickler
from nanguard._checkpoints._tensors import Region
from nanguard._checkpoints._unpickler import InertUnpickler

Unpickler = type[InertUnpickler]
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
}


@dataclass(eq=False)
class Storage:
    dtype: str
    region: Region
    byteorder: str = "<"


def torch_folder(archive: Archive) -> str | None:
    """Entries sit under one folder, named after the file as it was first saved."""
    parts = (name.partition("/") for name in archive.names)
    return next((folder for folder, _, rest in parts if rest == "data.pkl"), None)


def load_zip(archive: Archive, unpickler: Unpickler = PruningUnpickler) -> Any:
    if (top := torch_folder(archive)) is None:
        raise ValueError("a zip archive, but not torch's, numpy's or stable-baselines3's: it has no data.pkl")
    if not archive.names & {f"{top}/version", f"{top}/.data/version"}:
        raise ValueError("corrupt: the archive has no version, without which torch refuses it")
    is_big = f"{top}/byteorder" in archive.names and archive.verified(f"{top}/byteorder").read(0, 3) == b"big"

    def load(pickled: str, folder: str) -> Any:
        stored = []
        region = archive.verified(f"{top}/{pickled}")

        def storage(identity: Any) -> Storage:
            _, kind, key, _, elements = identity
            stored.append((result := Storage(_dtype_of(kind), region, ">" if is_big else "<"), key, elements))
            return result

        root, _ = unpickler(region).unpickle(storage)
        # Afterwards, as finding an entry moves the stream that the pickle is read from.
        for item, key, elements in stored:
            size = elements * dtype_named(item.dtype).itemsize
            item.region = archive.entry(f"{top}/{folder}/{key}").part(0, size)
        return root

    root = load("data.pkl", "data")
    if f"{top}/constants.pkl" in archive.names and (
        constants := load("constants.pkl", "constants")
    ):  # TorchScript.
        return {"module": root, "constants": constants}
    return root


def load_pickles(file: Region, unpickler: Unpickler = PruningUnpickler) -> Any:
    """Reads the legacy format, or a plain pickle."""
    first, rest = unpickler(file).unpickle()
    if first != LEGACY_MAGIC:
        if rest.size:
            raise ValueError("not a checkpoint: a pickle followed by data that torch did not write")
        return first
    for _header in ("protocol version", "system information"):
        _, rest = InertUnpickler(rest).unpickle()

    sizes: dict[str, int] = {}
    lengths: dict[str, int] = {}
    stored = []

    def storage(identity: Any) -> Any:
        if identity[0] == "module":  # A class, with its source code.
            return identity[1]
        _, kind, key, _, elements, view = identity
        result = Storage(_dtype_of(kind), file)
        itemsize = dtype_named(result.dtype).itemsize
        sizes[key], lengths[key] = elements * itemsize, elements
        offset, elements = (0, elements) if view is None else view[1:]
        stored.append((result, key, offset * itemsize, elements * itemsize))
        return result

    root, rest = unpickler(rest).unpickle(storage)
    keys, rest = InertUnpickler(rest).unpickle()
    regions, position = {}, rest.start - file.start
    for key in keys:  # Each storage follows its own 8-byte length.
        regions[key] = file.part(position + 8, sizes[key])
        if int.from_bytes(file.read(position, 8), "little") != lengths[key]:
            raise ValueError("truncated or corrupt: a storage's length is not what the pickle says")
        position += 8 + sizes[key]
    for item, key, offset, size in stored:
        item.region = regions[key].part(offset, size)
    return root


def _dtype_of(storage_class: Any) -> str:
    name: str = storage_class.name.removesuffix("Storage")
    return _STORAGE_DTYPES.get(name, name.lower())
