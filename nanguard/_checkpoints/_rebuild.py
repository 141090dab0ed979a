"""Recognises the stubs that stand for torch tensors and numpy arrays."""

from __future__ import annotations

from typing import Any

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._tensors import Region, Stored, TextArray, View
from nanguard._checkpoints._torch_file import Storage, load_pickles
from nanguard._checkpoints._unpickler import Blob, Stub

_NUMPY_DTYPES = {
    "f2": "float16",
    "f4": "float32",
    "f8": "float64",
    "c8": "complex64",
    "c16": "complex128",
    "i4": "int32",
    "i8": "int64",
}


def as_tensor(value: Any) -> Stored | None:
    """The dense tensor, array or bare storage that a value stands for, if any."""
    if (storage := _as_storage(value)) is not None:
        elements = storage.region.size // dtype_named(storage.dtype).itemsize
        return View.contiguous(storage.region, storage.dtype, (elements,), storage.byteorder)
    if not isinstance(value, Stub):
        return None
    if value.module == "torch._utils" and value.name.startswith("_rebuild_tensor"):
        data, offset, shape, strides = value.args[:4]
        if (storage := _as_storage(data)) is None:
            raise ValueError("holds a tensor whose storage is of an unknown kind")
        dtype = value.args[6].name if value.name == "_rebuild_tensor_v3" else storage.dtype
        return View(storage.region, dtype, tuple(shape), tuple(strides), offset, storage.byteorder)
    if value.module.partition(".")[0] == "numpy":
        if value.name == "_reconstruct":
            _, shape, dtype, _, data = value.state[:5]
            return _array(data, dtype, shape)
        if value.name == "_frombuffer":
            return _array(*value.args[:3])
        if value.name == "scalar":
            return _array(value.args[1], value.args[0], ())
    return None


def _as_storage(value: Any) -> Storage | None:
    if isinstance(value, Stub) and (value.module, value.name) == ("torch.storage", "_load_from_bytes"):
        # Plain pickle.dump puts a whole legacy file in place of each storage.
        region, is_text = _bytes_of(value.args[0])
        if is_text:
            raise ValueError("holds tensors written by pickle.dump with protocol 2; save it with torch.save")
        value = load_pickles(region)
    return value if isinstance(value, Storage) else None


def _array(data: Any, dtype: Any, shape: Any) -> Stored | None:
    if not (isinstance(dtype, Stub) and dtype.name == "dtype" and dtype.args[0] in _NUMPY_DTYPES):
        return None
    name, byteorder = _NUMPY_DTYPES[dtype.args[0]], ">" if dtype.state[1] == ">" else "<"
    region, is_text = _bytes_of(data)
    if is_text:
        return TextArray(region, name, tuple(shape), byteorder)
    return View.contiguous(region, name, tuple(shape), byteorder)  # The order of elements does not matter.


def _bytes_of(data: Any) -> tuple[Region, bool]:
    """The bytes, and whether they are still encoded as text."""
    while isinstance(data, Stub):  # _codecs.encode(text, "latin1"), bytearray(...) or bytes()
        data = data.args[0] if data.args else b""
    if isinstance(data, Blob):
        return data.region, data.is_text
    return Region.of(data.encode("latin-1") if isinstance(data, str) else data), False
