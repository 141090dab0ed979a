"""Recognises the stubs that stand for torch tensors and numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._pruning import PrunedList
from nanguard._checkpoints._tensors import Region, Stored, View, numpy_array
from nanguard._checkpoints._torch_file import Storage, load_pickles
from nanguard._checkpoints._unpickler import Blob, Stub


def rebuilt(value: Any) -> Any:
    """The dense tensor, array or bare storage that a value stands for. Any other value is returned as it is.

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
            return data if isinstance(data, list | PrunedList) else _array(data, dtype, shape, fortran)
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
    if not (isinstance(dtype, Stub) and dtype.name == "dtype" and dtype.args[0][0] in "biufcV"):
        return None
    region, is_text = _bytes_of(data)
    return numpy_array(region, _numpy_dtype(dtype), tuple(shape), fortran=bool(fortran), is_text=is_text)


def _numpy_dtype(stub: Stub) -> np.dtype[Any]:
    code = stub.args[0]
    _, byteorder, subarray, names, fields, size = stub.state[:6]
    if subarray:
        return np.dtype((_numpy_dtype(subarray[0]), subarray[1]))
    if names:
        # A long tuple of names has been pruned. `fields` has them too, and also each field's title.
        names = [name for name, field in fields.items() if name not in field[2:]]
        formats = [_numpy_dtype(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    return np.dtype(byteorder + code if code[0] in "biufc" else "V0")  # Only numbers are ever built.


def _bytes_of(data: Any) -> tuple[Region, bool]:
    """The bytes, and whether they are still encoded as text."""
    while isinstance(data, Stub):  # _codecs.encode(text, "latin1"), bytearray(...) or bytes()
        data = data.args[0] if data.args else b""
    if isinstance(data, Blob):
        return data.region, data.is_text
    return Region.of(data.encode("latin-1") if isinstance(data, str) else data), False
