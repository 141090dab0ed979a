"""Reads the safetensors format: an 8-byte length, a JSON header, then the data."""

from __future__ import annotations

import json
import math

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._entries import STEP_KEYS, Contents, Counters, Place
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
# With the bits in an element.
_ALWAYS_FINITE = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | {
    f"{sign}{bits}": bits for sign in "IU" for bits in (8, 16, 32, 64)
}


def looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER


def read_safetensors(file: Region) -> Contents:
    tensors, metadata = load_safetensors(file)
    steps = (str(metadata.get(key)) for key in STEP_KEYS)
    counters = Counters(next((int(step) for step in steps if step.isdecimal()), None))
    return Contents(
        [(Place((name,), in_state_dict=True), tensor) for name, tensor in tensors.items()], counters
    )


def load_safetensors(file: Region) -> tuple[dict[str, Stored], dict[str, str]]:
    """The floating-point tensors, and the metadata."""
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
    edges = [
        0,
        *(edge for span in sorted(entry["data_offsets"] for entry in header.values()) for edge in span),
        data.size,
    ]
    if edges[::2] != edges[1::2]:
        raise ValueError("corrupt: the tensors overlap, or do not fill the file")
    return tensors, metadata
