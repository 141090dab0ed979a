"""Opens what ``torch.save`` writes: a zip archive, or before torch 1.6 a run of pickles."""

from __future__ import annotations

import functools
import struct
import zipfile
from dataclasses import dataclass
from typing import IO, Any

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._tensors import Region
from nanguard._checkpoints._unpickler import unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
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


def load_zip(file: Region) -> Any:
    try:
        archive = zipfile.ZipFile(file.stream())
    except zipfile.BadZipFile:
        raise ValueError("truncated or corrupt: the zip archive has no directory at its end") from None
    # Entries sit under one folder, named after the file as it was first saved.
    entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("a zip archive, but not one from torch.save: it has no data.pkl")

    @functools.lru_cache(maxsize=2)
    def inflate(name: str) -> IO[bytes]:
        return archive.open(entries[name])

    @functools.cache
    def entry(name: str) -> Region:
        if name not in entries:
            raise ValueError(f"corrupt: the archive has no {name}")
        info = entries[name]
        if info.compress_type != zipfile.ZIP_STORED:
            return Region(functools.partial(inflate, name), 0, info.file_size)
        # Read in place: zipfile seeks by reading, and rejects the checksums that torch can be told to omit.
        magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(info.header_offset, 30))
        if magic != b"PK\x03\x04":
            raise ValueError(f"corrupt: the archive's {name} is not where its directory says")
        return file.part(info.header_offset + 30 + name_size + extra_size, info.file_size)

    byteorder = ">" if "byteorder" in entries and entry("byteorder").read(0, 3) == b"big" else "<"

    def load(pickled: str, folder: str) -> Any:
        stored = []

        def storage(identity: Any) -> Storage:
            _, kind, key, _, elements = identity
            stored.append((result := Storage(_dtype_of(kind), file, byteorder), key, elements))
            return result

        root, _ = unpickle(entry(pickled), storage)
        # Afterwards, as finding an entry moves the stream that the pickle is read from.
        for item, key, elements in stored:
            item.region = entry(f"{folder}/{key}").part(0, elements * dtype_named(item.dtype).itemsize)
        return root

    root = load("data.pkl", "data")
    if "constants.pkl" in entries and (constants := load("constants.pkl", "constants")):  # TorchScript.
        return {"module": root, "constants": constants}
    return root


def load_pickles(file: Region) -> Any:
    """Reads the legacy format, or a plain pickle."""
    first, rest = unpickle(file)
    if first != _LEGACY_MAGIC:
        if rest.size:
            raise ValueError("not a checkpoint: a pickle followed by data that torch did not write")
        return first
    for _header in ("protocol version", "system information"):
        _, rest = unpickle(rest)

    sizes: dict[str, int] = {}
    stored = []

    def storage(identity: Any) -> Any:
        if identity[0] == "module":  # A class, with its source code.
            return identity[1]
        _, kind, key, _, elements, view = identity
        result = Storage(_dtype_of(kind), file)
        itemsize = dtype_named(result.dtype).itemsize
        sizes[key] = elements * itemsize
        offset, elements = (0, elements) if view is None else view[1:]
        stored.append((result, key, offset * itemsize, elements * itemsize))
        return result

    root, rest = unpickle(rest, storage)
    keys, rest = unpickle(rest)
    regions, position = {}, rest.start - file.start
    for key in keys:  # Each storage follows its own 8-byte length.
        regions[key] = file.part(position + 8, sizes[key])
        position += 8 + sizes[key]
    for item, key, offset, size in stored:
        item.region = regions[key].part(offset, size)
    return root


def _dtype_of(storage_class: Any) -> str:
    name: str = storage_class.name.removesuffix("Storage")
    return _STORAGE_DTYPES.get(name, name.lower())
