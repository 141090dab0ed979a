"""Element types, and how NaN and Inf look in their bits.

Working on bits needs no conversion, and covers types that the installed torch or numpy does not have.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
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


def dtype_named(name: str) -> Dtype:
    if name not in _DTYPES:
        raise ValueError(
            f"holds a tensor of the type {name!r}, which this version of nanguard cannot check; "
            "the file may be fine, so upgrade nanguard, or load it and call isfinite"
        )
    return _DTYPES[name]
