"""Reads statistics files, whether JSON, JSON Lines or arrays, within limits on size, and writes JSON."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nanguard._atomic import atomically
from nanguard._checkpoints._formats import HEAD, is_checkpoint, is_pickle, reject_lfs_pointer
from nanguard._checkpoints._walk import read_plain

Opener = Callable[[Path], io.BufferedReader]

_LARGEST_FILE = 4 << 30  # Of JSON Lines, which are read a line at a time.
_NOT_STATISTICS = {
    b"PAR1": "a parquet file; for a LeRobot dataset's frames, name the folder that holds meta/ and data/",
    b"\x89HDF": "an HDF5 file, which is not read",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}


def read_documents(path: Path, open_file: Opener) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its line number. Raise ``ValueError``, which names the file."""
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
    """Yield the values of an open file, after telling its format by its first bytes."""
    head, size = raw.peek(HEAD)[:HEAD], os.fstat(raw.fileno()).st_size
    reject_lfs_pointer(head)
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


LARGEST_DOCUMENT = 128 << 20  # One value is decoded whole, into several times its size.


def too_large(what: str) -> ValueError:
    return ValueError(f"too large to be statistics: the limit for {what} is {LARGEST_DOCUMENT >> 20} MiB")


def read_json(raw: io.BufferedReader) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its line number. JSON Lines are read a line at a time."""
    try:
        with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as text:
            yield from _values(text)
    except UnicodeError:
        raise ValueError("not UTF-8, UTF-16 or UTF-32 text, or cut off within a character") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be statistics") from None


def write_atomically(path: Path, document: Any) -> None:
    """Write JSON to a temporary file, and then rename it, so that a crash leaves the old file whole."""
    text = json.dumps(document, indent=4) + "\n"
    target = Path(os.path.realpath(path))  # Write through a link, as `open` would.
    try:
        if target.exists() and not target.is_file():
            raise ValueError(f"{path}: cannot write: not a regular file")
        with atomically(str(target)) as partial:
            Path(partial).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"{path}: cannot write: {error.strerror or error}") from None


def _values(text: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
    """Yield JSON values a line at a time, until one turns out to span several lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    found = False
    for number, line in enumerate(iter(lambda: text.readline(LARGEST_DOCUMENT + 1), ""), start=1):
        if len(line) > LARGEST_DOCUMENT:
            raise too_large("one line")
        line = line.lstrip("\ufeff")  # Files that were joined with `cat` have a BOM in the middle.
        if not line.strip():
            continue
        found = True
        try:
            document = decoder.decode(line)
        except json.JSONDecodeError as error:
            if error.pos < len(line.rstrip()) and line.endswith("\n"):  # Broken, whatever follows.
                raise ValueError(_explain(error, number, is_last=not text.read(1 << 12).strip())) from None
            # Not one value a line, or cut short: the rest of the file will tell.
            yield from _spanning_lines(decoder, _with_the_rest(line, text), number)
            return
        yield number, document
    if not found:
        raise ValueError("the file is empty")


def _with_the_rest(line: str, text: io.TextIOWrapper) -> str:
    parts, size = [line], len(line)
    while part := text.read(1 << 20):
        parts.append(part)
        if (size := size + len(part)) > LARGEST_DOCUMENT:
            raise too_large("a file that is not one JSON value a line")
    return "".join(parts)


def _spanning_lines(decoder: json.JSONDecoder, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Yield the JSON values of a text, each with the line on which it starts."""
    text = text.rstrip()
    start, line = 0, first_line
    while start < len(text):
        if text[start].isspace():
            end = start + 1
        else:
            try:
                document, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise ValueError(_explain(error, first_line)) from None
            yield line, document
        line += text.count("\n", start, end)
        start = end


def _explain(error: json.JSONDecodeError, first_line: int, is_last: bool = True) -> str:
    """Word a JSON error, with its line, its column and the feature that it is in."""
    where = f"line {first_line + error.lineno - 1}, column {error.colno}"
    if (feature := _last_object_opened(error.doc, error.pos)) is not None:
        where += f", in or after {feature!r}"
    if is_last and error.doc.lstrip().startswith("{") and "}" not in error.doc[error.pos :]:
        return f"the JSON is truncated at {where}"
    near = " ".join(error.doc[max(error.pos - 12, 0) : error.pos + 12].split())
    return f"invalid JSON at {where}, near {near!r}: {error.msg.removesuffix(' at')}"


def _last_object_opened(text: str, position: int) -> str | None:
    """Return the key before the last ``{``, which in all these formats is a feature's name."""
    before = text[: max(text.rfind("{", 0, position), 0)].rstrip()
    if not before.endswith(":"):
        return None
    parts = before[-200:].rsplit('"', 2)
    return parts[1] if len(parts) == 3 else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, whose first value would go unchecked."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice in one object; remove one")
            seen.add(key)
    return mapping
