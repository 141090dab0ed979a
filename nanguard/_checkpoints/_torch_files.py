"""Opens what ``torch.save`` writes, and recognises the tensors and numpy arrays in its pickles.

Since torch 1.6 the file is a zip archive, with one pickle and an entry for each storage. Before, it was
several pickles followed by the storages.
"""

from __future__ import annotations

import functools
import struct
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanguard._checkpoints._pickles import Blob, InertUnpickler, Stub
from nanguard._checkpoints._tensors import Region, Stored, View, dtype_named, numpy_array

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def first_entry(head: bytes) -> str:
    """Return the name of an archive's first entry, which even a truncated file has."""
    if len(head) < _LOCAL_HEADER.size:
        return ""
    _, name_size, _ = _LOCAL_HEADER.unpack_from(head)
    return head[_LOCAL_HEADER.size :][:name_size].decode(errors="replace")


class Archive:
    """A zip archive whose entries are read in place, as regions."""

    def __init__(self, file: Region) -> None:
        self._file = file
        cut = ValueError("truncated or corrupt: the zip archive has no directory at its end")
        try:
            self._zip = zipfile.ZipFile(file.open())
        except zipfile.BadZipFile:
            raise cut from None
        # zipfile takes the last directory that it finds, which in a cut file may be an inner archive's.
        if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
            raise cut
        self.names = dict.fromkeys(self._zip.namelist()).keys()
        self._regions: dict[str, Region] = {}
        self._inflate = functools.lru_cache(maxsize=2)(self._zip.open)

    def entry(self, name: str) -> Region:
        if name not in self._regions:
            self._regions[name] = self._locate(name)
        return self._regions[name]

    def verified(self, name: str) -> Region:
        """Return an entry after checking its checksum.

        torch can be told to omit checksums, and then writes 0.
        """
        region, checksum = self.entry(name), 0
        if expected := self._zip.getinfo(name).CRC:
            for chunk in region.chunks():
                checksum = zlib.crc32(chunk, checksum)
            if checksum != expected:
                raise ValueError(f"corrupt: the archive's {name} does not match its checksum")
        return region

    def _locate(self, name: str) -> Region:
        if name not in self.names:
            raise ValueError(f"corrupt: the archive has no {name}")
        info = self._zip.getinfo(name)
        if info.compress_type != zipfile.ZIP_STORED:
            return Region(lambda: self._inflate(name), 0, info.file_size)
        # Read in place: zipfile seeks by reading, and rejects the checksums that torch can be told to omit.
        header = self._file.read(info.header_offset, _LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise ValueError(f"corrupt: the archive's {name} is not where its directory says")
        return self._file.part(info.header_offset + len(header) + name_size + extra_size, info.file_size)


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
    """A torch storage. Its region is set once the pickle that refers to it has been read."""

    dtype: str  # Its name in torch.
    region: Region
    byteorder: str = "<"  # As numpy writes it.


def torch_folder(archive: Archive) -> str | None:
    """Return the folder that holds a torch archive's entries, or ``None`` for any other archive."""
    parts = (name.partition("/") for name in archive.names)
    return next((folder for folder, _, rest in parts if rest == "data.pkl"), None)


def load_zip(archive: Archive) -> Any:
    """Read torch's zip format, and return the saved object with a ``Storage`` for each storage."""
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

        root, _ = InertUnpickler(region).unpickle(storage)
        # Afterwards, as finding an entry moves the stream that the pickle is read from.
        for item, key, elements in stored:
            size = elements * dtype_named(item.dtype).itemsize
            item.region = archive.entry(f"{top}/{folder}/{key}").part(0, size)
        return root

    root = load("data.pkl", "data")
    is_torchscript = f"{top}/constants.pkl" in archive.names
    constants = load("constants.pkl", "constants") if is_torchscript else None
    return {"module": root, "constants": constants} if constants else root


def load_pickles(file: Region) -> Any:
    """Read the legacy format, or a plain pickle."""
    first, rest = InertUnpickler(file).unpickle()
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

    root, rest = InertUnpickler(rest).unpickle(storage)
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


def rebuilt(value: Any) -> Any:
    """Return the dense tensor, array or bare storage that a stub stands for, and any other value unchanged.

    A structured array becomes a dict of its fields, and an array of objects a list.
    """
    if (storage := _as_storage(value)) is not None:
        elements = storage.region.size // dtype_named(storage.dtype).itemsize
        return View.contiguous(storage.region, storage.dtype, (elements,), storage.byteorder)
    if not isinstance(value, Stub):
        return value
    if value.module == "torch._utils" and value.name.startswith("_rebuild_tensor"):
        data, offset, shape, strides = value.args[:4]
        if (storage := _as_storage(data)) is None:
            raise ValueError("holds a tensor whose storage is of an unknown kind")
        dtype = value.args[6].name if value.name == "_rebuild_tensor_v3" else storage.dtype
        return View(storage.region, dtype, tuple(shape), tuple(strides), offset, storage.byteorder)
    if value.module.partition(".")[0] == "numpy":
        if value.name in ("_reconstruct", "_mareconstruct"):
            _, shape, dtype, fortran, data = value.state[:5]
            return data if isinstance(data, list) else _array(data, dtype, shape, fortran)
        if value.name == "_frombuffer":
            data, dtype, shape, order = value.args[:4]
            return _array(data, dtype, shape, order == "F")
        if value.name == "scalar":
            return _array(value.args[1], value.args[0], ())
    if (value.module, value.name) == ("array", "_array_reconstructor") and value.args[1] in ("f", "d"):
        region, item = _bytes_of(value.args[3])[0], np.dtype(value.args[1])
        return numpy_array(region, item, (region.size // item.itemsize,))
    return value


def as_tensor(value: Any) -> Stored | None:
    value = rebuilt(value)
    return value if isinstance(value, Stored) else None


def _as_storage(value: Any) -> Storage | None:
    if isinstance(value, Stub) and (value.module, value.name) == ("torch.storage", "_load_from_bytes"):
        # Plain pickle.dump puts a whole legacy file in place of each storage.
        region, is_text = _bytes_of(value.args[0])
        if is_text:
            raise ValueError("holds tensors written by pickle.dump with protocol 2; save it with torch.save")
        value = load_pickles(region)
    return value if isinstance(value, Storage) else None


def _array(data: Any, dtype: Any, shape: Any, fortran: bool = False) -> Any:
    """Return a pickled numpy array as ``numpy_array`` does."""
    if not (isinstance(dtype, Stub) and dtype.name == "dtype" and dtype.args[0][0] in "biufcV"):
        return None
    region, is_text = _bytes_of(data)
    return numpy_array(region, _numpy_dtype(dtype), tuple(shape), fortran=bool(fortran), is_text=is_text)


def _numpy_dtype(stub: Stub) -> np.dtype[Any]:
    """Rebuild a pickled numpy dtype, so far as it describes numbers."""
    code = stub.args[0]
    _, byteorder, subarray, names, fields, size = stub.state[:6]
    if subarray:
        return np.dtype((_numpy_dtype(subarray[0]), subarray[1]))
    if names:
        formats = [_numpy_dtype(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    return np.dtype(byteorder + code if code[0] in "biufc" else "V0")  # Only numbers are ever built.


def _bytes_of(data: Any) -> tuple[Region, bool]:
    """Return where a pickled bytes object is, and whether it is still encoded as text."""
    while isinstance(data, Stub):  # _codecs.encode(text, "latin1"), bytearray(...) or bytes()
        data = data.args[0] if data.args else b""
    if isinstance(data, Blob):
        return data.region, data.is_text
    return Region.of(data.encode("latin-1") if isinstance(data, str) else data), False
