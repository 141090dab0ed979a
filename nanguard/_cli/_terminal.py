"""Gives the subcommands safe printing, a progress bar, and an exit status for crashes."""

from __future__ import annotations

import argparse
import functools
import io
import json
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

from nanguard._checkpoints._formats import explain_failure
from nanguard._incident import printable

Command = Callable[[argparse.Namespace], int]


def silence(*streams: TextIO) -> None:
    """Send what is left for closed pipes to nowhere, or Python would fail once more as it flushes at exit."""
    for stream in streams:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def failing_with_status_2(command: Command) -> Command:
    """Make a command that crashes exit with 2. Python would exit with 1, which here means "NaN found"."""

    @functools.wraps(command)
    def run(arguments: argparse.Namespace) -> int:
        try:
            status = command(arguments)
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # as after `| head`. The command was cut short, so it has no verdict
            silence(sys.stdout, sys.stderr)
            return 2
        except Exception as error:
            if not isinstance(error, MemoryError):
                traceback.print_exc()
            print(f"nanguard: {printable(explain_failure(error))}", file=sys.stderr)
            return 2

    return run


class Terminal:
    """Prints lines, and draws the bytes read so far on standard error if that is a terminal.

    The readers know nothing of the bar: they are handed ``open``, whose files count what is read from them.
    """

    def __init__(self) -> None:
        self._bar: Any = None
        self._drawn = False
        self._opened: set[Path] = set()
        self._ceiling = 0  # Where the bar stands once every file opened so far is done.

    def __enter__(self) -> Terminal:
        if sys.stderr.isatty():
            from tqdm import tqdm

            columns, lines = shutil.get_terminal_size()  # tqdm draws nothing where the size is given as 0.
            self._bar = tqdm(
                total=0,
                unit="B",
                unit_scale=True,
                delay=0.5,
                miniters=1,
                leave=False,
                ncols=(columns or 80) - 1,
                nrows=lines or 24,
            )
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def expect(self, paths: Iterable[Path]) -> None:
        """Add the sizes of files that will be read to the bar's total."""
        if self._bar is not None:
            self._bar.total += sum(os.path.getsize(path) for path in paths if os.path.isfile(path))

    def open(self, path: Path) -> io.BufferedReader:
        """Open a file whose reads move the bar."""
        if self._bar is None:
            return path.open("rb")
        file = _CountedFile(path, self._advance)
        if path not in self._opened:
            self._opened.add(path)
            self._advance(self._ceiling)  # Readers pass over what cannot hold a NaN.
            self._ceiling += os.fstat(file.fileno()).st_size
        return io.BufferedReader(file)

    def say(self, *lines: str) -> None:
        self._print(lines, sys.stdout)

    def say_json(self, document: object, indent: int | None = None) -> None:
        self._clear()
        print(json.dumps(document, indent=indent))

    def complain(self, *lines: str) -> None:
        self._print(lines, sys.stderr)

    def _print(self, lines: Iterable[str], stream: TextIO) -> None:
        self._clear()
        stream.writelines(f"{printable(line)}\n" for line in lines)
        stream.flush()

    def _clear(self) -> None:
        if self._drawn:
            self._bar.clear()
            self._drawn = False

    def _advance(self, size: int) -> None:
        if self._bar.update(min(size, self._ceiling - self._bar.n)):
            self._drawn = True


class _CountedFile(io.FileIO):
    """A file that reports the size of each read."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        self._advance(size or 0)
        return size
