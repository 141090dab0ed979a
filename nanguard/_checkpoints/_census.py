"""Counts the NaN and Inf in a stored tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nanguard._checkpoints._dtypes import dtype_named
from nanguard._checkpoints._tensors import PlainFloats, Stored


@dataclass(frozen=True)
class Census:
    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    def __bool__(self) -> bool:
        return bool(self.nan or self.posinf or self.neginf)


def take_census(tensor: Stored | PlainFloats) -> Census:
    """The real and imaginary parts of a complex number are counted apart."""
    dtype = dtype_named(tensor.dtype)
    if not dtype.can_be_nonfinite:
        return Census()
    sign = 1 << (8 * dtype.width - 1)
    nan = posinf = neginf = 0
    for bits, repeats in tensor.pieces():
        as_bits = bits.dtype.type  # Older numpy would turn uint64 and a Python int into float64.
        if dtype.infinity is None:
            nan += repeats * sum(int(np.count_nonzero(bits == pattern)) for pattern in dtype.nans)
            continue
        magnitudes = bits & as_bits(sign - 1)
        if magnitudes.max() >= as_bits(dtype.infinity):
            nan += repeats * int(np.count_nonzero(magnitudes > as_bits(dtype.infinity)))
            posinf += repeats * int(np.count_nonzero(bits == as_bits(dtype.infinity)))
            neginf += repeats * int(np.count_nonzero(bits == as_bits(sign | dtype.infinity)))
    return Census(nan, posinf, neginf)


def has_one_finite_value(tensor: Stored | PlainFloats) -> bool:
    """Whether there are finite elements and all are equal, as in an additive mask. For types with an Inf."""
    dtype = dtype_named(tensor.dtype)
    sign = 1 << (8 * dtype.width - 1)
    seen: set[int] = set()
    for bits, _ in tensor.pieces():
        as_bits = bits.dtype.type
        finite = bits[(bits & as_bits(sign - 1)) < as_bits(dtype.infinity)]
        finite[finite == as_bits(sign)] = 0  # -0.0
        if finite.size:
            seen.update((int(finite.min()), int(finite.max())))
        if len(seen) > 1:
            return False
    return bool(seen)
