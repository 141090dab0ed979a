"""Reads the safetensors format: an 8-byte length, a JSON header, then the data."""

from __future__ import annotations

import json
import math

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._entries import STEP_KEYS, Contents, Place
from nanguard._checkpoints._tensors import Region, Stored, View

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
_ALWAYS_FINITE = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F4", "F6_E2M3", "F6_E3M2"}


def looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER


def read_safetensors(file: Region) -> Contents:
    header_size = int.from_bytes(file.read(0, 8), "little")
    text = file.read(8, header_size)
    try:
        header = json.loads(text)
    except ValueError:
        raise ValueError("corrupt: the safetensors header is not JSON") from None
    metadata = header.pop("__metadata__", None) or {}
    tensors: list[tuple[Place, Stored]] = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        region = file.part(8 + header_size + start, end - start)
        if entry["dtype"] in _ALWAYS_FINITE:
            continue
        dtype = _FLOATS.get(entry["dtype"], entry["dtype"])
        tensor = View.contiguous(region, dtype, tuple(entry["shape"]))
        if math.prod(tensor.shape) * dtype_named(dtype).itemsize != region.size:
            raise ValueError(f"corrupt: {name!r} has {region.size:,} bytes for the shape {tensor.shape}")
        tensors.append((Place((name,), in_state_dict=True), tensor))
    steps = (str(metadata.get(key)) for key in STEP_KEYS)
    return Contents(tensors, next((int(step) for step in steps if step.isdecimal()), None))
