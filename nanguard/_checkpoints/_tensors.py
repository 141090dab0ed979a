"""Describes tensors that stay in their file, and counts their NaN and Inf a piece at a time.

The counting works on bits. That needs no conversion, and covers types that numpy does not have.
"""

from __future__ import annotations

import codecs
import functools
import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from nanguard._incident import Counts


@dataclass(frozen=True)
class Dtype:
    """An element type, and how NaN and Inf look in its bits."""

    width: int  # Bytes in one real number.
    infinity: int | None = None  # The bits of +Inf in an IEEE type; greater magnitudes are NaN.
    nans: tuple[int, ...] = ()  # The bits of NaN in a type that has no Inf.
    parts: int = 1  # 2 for complex.

    @property
    def itemsize(self) -> int:
        return self.width * self.parts

    @property
    def can_be_nonfinite(self) -> bool:
        return self.infinity is not None or bool(self.nans)


def _always_finite(width: int, names: str) -> dict[str, Dtype]:
    return dict.fromkeys(names.split(), Dtype(width))


_DTYPES = {
    "float64": Dtype(8, 0x7FF << 52),
    "float32": Dtype(4, 0xFF << 23),
    "float16": Dtype(2, 0x7C00),
    "bfloat16": Dtype(2, 0x7F80),
    "complex128": Dtype(8, 0x7FF << 52, parts=2),
    "complex64": Dtype(4, 0xFF << 23, parts=2),
    "complex32": Dtype(2, 0x7C00, parts=2),
    "bcomplex32": Dtype(2, 0x7F80, parts=2),
    "float8_e5m2": Dtype(1, 0x7C),
    "float8_e4m3fn": Dtype(1, nans=(0x7F, 0xFF)),
    "float8_e5m2fnuz": Dtype(1, nans=(0x80,)),
    "float8_e4m3fnuz": Dtype(1, nans=(0x80,)),
    "float8_e5m3fnu": Dtype(1, nans=(0xFF,)),
    "float8_e8m0fnu": Dtype(1, nans=(0xFF,)),
    **_always_finite(1, "bool int8 uint8 qint8 quint8 quint4x2 quint2x4 float4_e2m1fn_x2"),
    **_always_finite(1, "bits8 bits1x8 bits2x4 bits4x2"),
    **_always_finite(1, " ".join(f"int{bits} uint{bits}" for bits in range(1, 8))),
    **_always_finite(2, "int16 uint16 bits16"),
    **_always_finite(4, "int32 uint32 qint32"),
    **_always_finite(8, "int64 uint64"),
}
_STRUCT_CODES: dict[int | None, str] = {0x7FF << 52: ">d", 0xFF << 23: ">f", 0x7C00: ">e", 0x7F80: ">f"}


def dtype_named(name: str) -> Dtype:
    if name not in _DTYPES:
        raise ValueError(
            f"holds a tensor of the type {name!r}, which this version of nanguard cannot check; "
            "the file may be fine, so upgrade nanguard, or load it and call isfinite"
        )
    return _DTYPES[name]


PIECE = 1 << 20  # Elements read at once.


@dataclass(frozen=True)
class Region:
    """A range of bytes in a file or in an archive's entry, which is read only on demand."""

    stream: Callable[[], IO[bytes]]  # Called for each read, so that a compressed entry opens only if needed.
    start: int  # In bytes, as is the size.
    size: int

    @classmethod
    def of(cls, data: bytes) -> Region:
        stream = io.BytesIO(data)
        return cls(lambda: stream, 0, len(data))

    def part(self, offset: int, size: int) -> Region:
        """Return a range within this one. Raise ``ValueError`` if it does not fit."""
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

    def chunks(self) -> Iterator[bytes]:
        return (self.read(offset, min(PIECE, self.size - offset)) for offset in range(0, self.size, PIECE))

    def open(self) -> IO[bytes]:
        """Return the region as a file of its own, for a library that wants one."""
        return cast("IO[bytes]", _Window(self))


class _Window(io.RawIOBase):
    """A read-only file object over a region."""

    def __init__(self, region: Region) -> None:
        self._region, self._position = region, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError("corrupt: an offset points before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._region.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        data = self._region.read(self._position, size) if size else b""
        self._position += size
        return data


def _span(axes: Iterable[tuple[int, int]]) -> int:
    """Return how many elements lie from a view's first to its last, given each axis's size and stride."""
    return 1 + sum((size - 1) * stride for size, stride in axes)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A torch tensor, as a strided view of its storage.

    Only its own elements count, as the rest of a storage may be uninitialised.
    """

    region: Region  # That of its storage.
    dtype: str  # Its name in torch.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements, as in torch.
    offset: int = 0  # In elements, from the start of the region.
    byteorder: str = "<"  # As numpy writes it.

    @classmethod
    def contiguous(cls, region: Region, dtype: str, shape: tuple[int, ...], byteorder: str = "<") -> View:
        return cls(region, dtype, shape, _dense_strides(shape), 0, byteorder)

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides, self.offset)
        if len(self.shape) != len(self.strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("corrupt: a tensor has an impossible shape")

    def pieces(self) -> Iterator[tuple[NDArray[Any], int]]:
        """Yield the elements' bits, a piece at a time, with how often ``expand`` repeats each piece."""
        if 0 in self.shape:
            return
        dtype = dtype_named(self.dtype)
        bits = np.dtype(f"{self.byteorder}u{dtype.width}")
        size = math.prod(self.shape)
        if size <= PIECE and self.strides == _dense_strides(self.shape):  # As most are.
            data = self.region.read(self.offset * dtype.itemsize, size * dtype.itemsize)
            yield np.frombuffer(data, bits), 1
            return
        axes = list(zip(self.shape, self.strides, strict=True))
        repeats = math.prod(size for size, stride in axes if stride == 0)
        axes = [(size, stride * dtype.parts) for size, stride in axes if stride and size > 1]
        axes = [*sorted(axes, key=lambda axis: -axis[1]), (dtype.parts, 1)]
        pending = [(self.offset * dtype.parts, axes)]
        while pending:
            offset, axes = pending.pop()
            axes = [axis for axis in axes if axis[0] > 1]
            span = _span(axes)
            # A piece that is too large is halved along the axis with the longest stride.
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

    def numbers(self) -> NDArray[Any]:
        """Read the whole tensor, which must be known to be small."""
        itemsize = dtype_named(self.dtype).itemsize
        span = 0 if 0 in self.shape else _span(zip(self.shape, self.strides, strict=True))
        data = self.region.read(self.offset * itemsize, span * itemsize)
        is_bfloat16 = self.dtype == "bfloat16"  # numpy lacks it. It is the upper half of a float32.
        dtype = np.dtype("uint16" if is_bfloat16 else self.dtype).newbyteorder(cast(Any, self.byteorder))
        array = np.ndarray(self.shape, dtype, data, strides=[stride * itemsize for stride in self.strides])
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32) if is_bfloat16 else array


@dataclass(frozen=True)
class Array:
    """A numpy array of numbers, or one field of a structured one."""

    region: Region
    item: np.dtype[Any]  # The type of one stored element, which may be a whole record.
    shape: tuple[int, ...]
    dtype: str  # What the numbers are read as.
    field: tuple[str, ...] = ()  # The names that lead to the field.
    fortran: bool = False  # Whether it is stored column by column.
    is_text: bool = False  # Pickle protocol 2, torch's default, stores each byte as a character.

    def pieces(self) -> Iterator[tuple[NDArray[Any], int]]:
        bits = f"u{dtype_named(self.dtype).width}"
        return ((values.view(bits), 1) for values in self._values())

    def numbers(self) -> NDArray[Any]:
        flat = np.concatenate([np.empty(0, self.dtype), *self._values()])
        return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def _values(self) -> Iterator[NDArray[Any]]:
        """Yield the numbers a piece at a time. A chunk of the file may end within an element."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        data = b""
        for chunk in self.region.chunks():
            data += decoder.decode(chunk).encode("latin-1") if self.is_text else chunk
            if whole := len(data) // self.item.itemsize:
                values = np.frombuffer(data, self.item, whole)
                for name in self.field:
                    values = values[name]
                if values.dtype.char in "gG":  # A long double may be finite beyond float64.
                    values = np.where(np.isfinite(values), 0, values)
                if values.size:
                    yield np.ascontiguousarray(values, self.dtype).reshape(-1)
                data = data[whole * self.item.itemsize :]


@dataclass(frozen=True)
class PlainFloats:
    """A Python float, or a list of them, as a tensor whose order is not kept."""

    shape: tuple[int, ...]
    values: tuple[tuple[float, int], ...]  # Each value, with how often it occurs. Finite ones may be absent.
    dtype: str = "float64"

    def pieces(self) -> Iterator[tuple[NDArray[Any], int]]:
        return ((np.array([value]).view(np.uint64), count) for value, count in self.values)


Stored = View | Array
AnyTensor = Stored | PlainFloats  # Each has a dtype, a shape, and pieces() of bits.


def numpy_array(
    region: Region,
    item: np.dtype[Any],
    shape: tuple[int, ...],
    *,
    fortran: bool = False,
    is_text: bool = False,
) -> Any:
    """Return an ``Array``, a dict of them for a structured type, or ``None`` for what is not numbers."""

    def part(dtype: np.dtype[Any], field: tuple[str, ...], shape: tuple[int, ...]) -> Any:
        dtype, shape = dtype.base, shape + dtype.shape
        if dtype.names is not None:
            return {name: part(dtype[name], (*field, name), shape) for name in dtype.names}
        if dtype.kind not in "biufc":
            return None
        name = {"g": "float64", "G": "complex128"}.get(dtype.char, dtype.name)
        return Array(region, item, shape, name, field, fortran, is_text)

    return part(item, (), shape)


def whole_number(tensor: Stored) -> int | None:
    """Return the value of a one-element tensor, if it could be a step count."""
    if math.prod(tensor.shape) != 1 or tensor.dtype not in ("float32", "float64", "int32", "int64"):
        return None
    value = float(tensor.numbers().item())
    return int(value) if value.is_integer() else None


def scan(tensor: AnyTensor) -> tuple[Counts, float]:
    """Count a tensor's NaN, +Inf and -Inf, and find its largest magnitude, in one pass.

    A complex number's two parts are counted apart. The magnitude is 0 for a type of 8 bits, and leaves out
    each piece that is not finite.
    """
    dtype = dtype_named(tensor.dtype)
    if not dtype.can_be_nonfinite:
        return Counts(), 0.0
    sign = 1 << (8 * dtype.width - 1)
    nan = posinf = neginf = largest = 0
    for bits, repeats in tensor.pieces():
        as_bits = bits.dtype.type  # Older numpy would turn uint64 and a Python int into float64.
        if dtype.infinity is None:
            nan += repeats * sum(int(np.count_nonzero(bits == pattern)) for pattern in dtype.nans)
            continue
        magnitudes = bits & as_bits(sign - 1)
        if (highest := int(magnitudes.max())) < dtype.infinity:
            largest = max(largest, highest)
            continue
        nan += repeats * int(np.count_nonzero(magnitudes > as_bits(dtype.infinity)))
        posinf += repeats * int(np.count_nonzero(bits == as_bits(dtype.infinity)))
        neginf += repeats * int(np.count_nonzero(bits == as_bits(sign | dtype.infinity)))
    code = _STRUCT_CODES.get(dtype.infinity)  # With zeros after it, a bfloat16 is a float32.
    data = largest.to_bytes(dtype.width, "big") + bytes(2)
    return Counts(nan, posinf, neginf), struct.unpack_from(code, data)[0] if code else 0.0


def has_one_finite_value(tensor: AnyTensor) -> bool:
    """Return whether a tensor has finite elements and all are equal, as in an additive mask.

    Its type must have an Inf.
    """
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
