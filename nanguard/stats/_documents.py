"""Opens a statistics file, whether it is JSON or arrays, within the limits on size."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nanguard._checkpoints._formats import HEAD, is_checkpoint, is_pickle
from nanguard._checkpoints._plain import read_plain
from nanguard.stats._json import LARGEST_DOCUMENT, read_json, too_large

Opener = Callable[[Path], io.BufferedReader]

_LARGEST_FILE = 4 << 30  # Of JSON Lines, which are read a line at a time.
_NOT_STATISTICS = {
    b"PAR1": "a parquet file; for a LeRobot dataset's frames, name the folder that holds meta/ and data/",
    b"\x89HDF": "an HDF5 file, which is not read",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}


def read_documents(path: Path, open_file: Opener) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value with its line number. Raises ``ValueError``, which names the file."""
    try:
        if path.is_dir():
            raise ValueError("a folder; name a statistics file in it, such as meta/stats.json")
        with open_file(path) as raw:
            yield from _documents(raw)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _documents(raw: io.BufferedReader) -> Iterator[tuple[int, Any]]:
    head, size = raw.peek(HEAD)[:HEAD], os.fstat(raw.fileno()).st_size
    for magic, cause in _NOT_STATISTICS.items():
        if head.startswith(magic):
            raise ValueError(cause)
    if size > _LARGEST_FILE:
        raise ValueError(
            f"too large to be statistics: {size / 2**30:.1f} GiB, and the limit is {_LARGEST_FILE >> 30} GiB"
        )
    if not (is_pickle(head) or is_checkpoint(head)):
        yield from read_json(raw)
        return
    if size > LARGEST_DOCUMENT or len(data := raw.read(LARGEST_DOCUMENT + 1)) > LARGEST_DOCUMENT:
        raise too_large("a file of arrays")
    try:
        document = read_plain(data)
    except ValueError as error:
        raise ValueError(f"not UTF-8 text, nor a whole file of arrays: {error}") from None
    yield 1, document
