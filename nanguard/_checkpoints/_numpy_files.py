"""Opens what ``np.save`` and ``np.savez`` write."""

from __future__ import annotations

import math
import tokenize
from typing import Any

from numpy.lib import format as npy

from nanguard._checkpoints._archive import Archive
from nanguard._checkpoints._tensors import Region, numpy_array
from nanguard._checkpoints._torch_file import load_pickles


def load_npz(archive: Archive) -> dict[str, Any]:
    return {name.removesuffix(".npy"): load_npy(archive.entry(name)) for name in archive.names}


def load_npy(file: Region) -> Any:
    stream = file.open()
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"truncated or corrupt: an array's header is invalid: {error}") from None
    start = stream.tell()
    if dtype.hasobject:
        return load_pickles(file.part(start, file.size - start))
    return numpy_array(file.part(start, math.prod(shape) * dtype.itemsize), dtype, shape, fortran=fortran)
