"""Finds the rows of a parquet file that hold NaN or Inf, a batch at a time. Needs pyarrow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_BATCH = 1 << 19  # Numbers read at once.
_INDICES = ("episode_index", "frame_index")


@dataclass(frozen=True)
class Batch:
    """Some rows of a parquet file, and where they hold NaN or Inf."""

    rows: int
    episodes: Integers | None  # Of each row, if the file has the column.
    frames: Integers | None  # Likewise.
    bad: dict[str, tuple[Integers, Integers]]  # Column → each bad number's row, and flat index in it.
    columns: dict[str, Any]  # The pyarrow arrays, by name.

    def shape(self, column: str, row: int) -> tuple[int, ...]:
        return np.shape(self.columns[column][row].as_py()) if column in self.columns else ()

    def numbers(self, column: str, size: int) -> NDArray[np.float64] | None:
        """Return a column with ``size`` floats in each row that is not null, if it is one."""
        if column not in self.columns:
            return None
        values = self.columns[column]
        values = getattr(values, "storage", values).drop_null()
        rows = len(values)
        while _is_list(values.type):
            values = values.flatten()
        if not pa.types.is_floating(values.type) or len(values) != rows * size:
            return None
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64).reshape(rows, size)


def read_batches(stream: IO[bytes]) -> Iterator[Batch]:
    """Yield a file's rows in batches, or raise ``ValueError``. It reads only floats, so no images."""
    try:
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        schema = file.schema_arrow
        columns = [field.name for field in schema if _holds_floats(field.type) or field.name in _INDICES]
        for group in range(file.num_row_groups):
            about = file.metadata.row_group(group)
            numbers = sum(about.column(index).num_values for index in range(about.num_columns))
            rows = max(_BATCH * about.num_rows // max(numbers, 1), 1)
            for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                yield _search(batch)
    except pa.ArrowException as error:
        raise ValueError(f"truncated, or not parquet: {error}") from None


def _holds_floats(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_floating(kind) or any(map(_holds_floats, inner))


def _search(batch: Any) -> Batch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    episodes, frames = (_index(columns[name]) if name in columns else None for name in _INDICES)
    bad: dict[str, tuple[Integers, Integers]] = {}
    for name, column in columns.items():
        for feature, rows, indices in _bad_numbers(name, column, np.arange(batch.num_rows)):
            before = bad.get(feature, (rows[:0], indices[:0]))
            bad[feature] = np.concatenate([before[0], rows]), np.concatenate([before[1], indices])
    return Batch(batch.num_rows, episodes, frames, bad, columns)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _index(column: Any) -> Integers:
    values = column.flatten() if _is_list(column.type) else column  # Some converters give it the shape [1].
    if values.null_count or len(values) != len(column):
        raise ValueError("a row has no single episode_index or frame_index")
    return np.asarray(values.cast(pa.int64()))


def _bad_numbers(name: str, values: Any, rows: Integers) -> Iterator[tuple[str, Integers, Integers]]:
    """Yield each feature with the rows and flat indices of its NaN and Inf.

    ``rows`` has the row of each value. A null is bad too: pandas writes NaN so, and it loads as NaN.
    """
    values = getattr(values, "storage", values)
    if not _holds_floats(values.type):
        return
    if pa.types.is_struct(values.type):
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from _bad_numbers(f"{name}.{field.name}", child, rows)
    elif _is_list(values.type):
        # Statistics that an episode lacks are null by design.
        if values.null_count and not name.startswith("stats/"):
            absent = rows[np.asarray(values.is_null())]
            yield name, absent, np.zeros_like(absent)
        lengths = np.asarray(pc.list_value_length(values).fill_null(0))
        yield from _bad_numbers(name, values.flatten(), np.repeat(rows, lengths))
    elif pa.types.is_floating(values.type):
        positions = np.flatnonzero(~np.isfinite(values.to_numpy(zero_copy_only=False)))
        if positions.size:
            yield name, rows[positions], positions - np.searchsorted(rows, rows[positions])
