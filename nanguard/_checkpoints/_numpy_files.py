"""Opens what ``np.save`` and ``np.savez`` write."""

from __future__ import annotations

import functools
import io
import math
import tokenize
from typing import Any

from numpy.lib import format as npy

from nanguard._checkpoints._archive import Archive
from nanguard._checkpoints._tensors import Region, numpy_array
from nanguard._checkpoints._torch_file import Unpickler, load_pickles

_LONGEST_HEADER = 1 << 16


def load_npz(archive: Archive, unpickler: Unpickler) -> dict[str, Any]:
    return {name.removesuffix(".npy"): load_npy(archive.entry(name), unpickler) for name in archive.names}


def load_npy(file: Region, unpickler: Unpickler) -> Any:
    lead = file.read(0, 12)  # The magic string, the version, and the header's length in two or four bytes.
    length = lead[8:10] if lead[6] == 1 else lead[8:]
    start = 8 + len(length) + int.from_bytes(length, "little")
    shape, fortran, dtype = _header(file.read(0, min(start, _LONGEST_HEADER)))
    if dtype.hasobject:
        return load_pickles(file.part(start, file.size - start), unpickler)
    return numpy_array(file.part(start, math.prod(shape) * dtype.itemsize), dtype, shape, fortran=fortran)


@functools.lru_cache(maxsize=256)  # Parsing one takes longer than searching a small array, and most repeat.
def _header(data: bytes) -> tuple[tuple[int, ...], bool, Any]:
    stream = io.BytesIO(data)
    try:
        major, _ = npy.read_magic(stream)
        return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"truncated or corrupt: an array's header is invalid: {error}") from None
