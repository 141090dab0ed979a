"""Tensors that stay in their file and are read a piece at a time."""

from __future__ import annotations

import codecs
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nanguard._checkpoints._dtypes import dtype_named

PIECE = 1 << 20  # Elements read at once.


@dataclass(frozen=True)
class Region:
    """A run of bytes. ``stream`` is called for each read, so that a compressed entry opens only if needed."""

    stream: Callable[[], IO[bytes]]
    start: int
    size: int

    @classmethod
    def of(cls, data: bytes) -> Region:
        stream = io.BytesIO(data)
        return cls(lambda: stream, 0, len(data))

    def part(self, offset: int, size: int) -> Region:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError(f"truncated: needs {offset + size:,} bytes where there are {self.size:,}")
        return Region(self.stream, self.start + offset, size)

    def read(self, offset: int, size: int) -> bytes:
        start = self.part(offset, size).start
        stream = self.stream()
        stream.seek(start)
        data = stream.read(size)
        if len(data) < size:
            raise ValueError("truncated: the file ends within a tensor")
        return data


@dataclass(frozen=True)
class View:
    """A strided view of a region. Only its own elements count: the rest of a storage may be uninitialised."""

    region: Region
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    byteorder: str = "<"

    @classmethod
    def contiguous(cls, region: Region, dtype: str, shape: tuple[int, ...], byteorder: str = "<") -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(region, dtype, shape, strides, 0, byteorder)

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides, self.offset)
        if len(self.shape) != len(self.strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("corrupt: a tensor has an impossible shape")

    def pieces(self) -> Iterator[tuple[NDArray[Any], int]]:
        """Yields the elements' bits, and how many times ``expand`` repeats each."""
        if 0 in self.shape:
            return
        dtype = dtype_named(self.dtype)
        axes = list(zip(self.shape, self.strides, strict=True))
        repeats = math.prod(size for size, stride in axes if stride == 0)
        axes = [(size, stride * dtype.parts) for size, stride in axes if stride and size > 1]
        axes = [*sorted(axes, key=lambda axis: -axis[1]), (dtype.parts, 1)]
        bits = np.dtype(f"{self.byteorder}u{dtype.width}")
        pending = [(self.offset * dtype.parts, axes)]
        while pending:
            offset, axes = pending.pop()
            axes = [axis for axis in axes if axis[0] > 1]
            span = 1 + sum((size - 1) * stride for size, stride in axes)
            if max(span, math.prod(size for size, _ in axes)) > PIECE:
                (size, stride), *rest = axes
                half = size // 2
                pending.append((offset + half * stride, [(size - half, stride), *rest]))
                pending.append((offset, [(half, stride), *rest]))
                continue
            data = self.region.read(offset * dtype.width, span * dtype.width)
            shape = [size for size, _ in axes]
            strides = [stride * dtype.width for _, stride in axes]
            yield np.ndarray(shape, bits, data, strides=strides).reshape(-1), repeats


@dataclass(frozen=True)
class TextArray:
    """A numpy array under pickle protocol 2, torch's default, which stores each byte as a character."""

    region: Region
    dtype: str
    shape: tuple[int, ...]
    byteorder: str

    def pieces(self) -> Iterator[tuple[NDArray[Any], int]]:
        width = dtype_named(self.dtype).width
        decoder = codecs.getincrementaldecoder("utf-8")()
        data = b""
        for offset in range(0, self.region.size, PIECE):
            text = decoder.decode(self.region.read(offset, min(PIECE, self.region.size - offset)))
            data += text.encode("latin-1")
            if whole := len(data) // width:
                yield np.frombuffer(data, f"{self.byteorder}u{width}", whole), 1
                data = data[whole * width :]


Stored = View | TextArray


def whole_number(tensor: Stored) -> int | None:
    """The value of a one-element tensor that could be a step."""
    if math.prod(tensor.shape) != 1 or tensor.dtype not in ("float32", "float64", "int32", "int64"):
        return None
    bits, _ = next(tensor.pieces())
    value = float(bits.view(np.dtype(tensor.dtype).newbyteorder("<" if tensor.byteorder == "<" else ">"))[0])
    return int(value) if value.is_integer() else None
