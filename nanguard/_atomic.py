"""Writes a file or a folder whole or not at all. It does not import torch."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

PARTIAL = ".partial"
_LONGEST_NAME = 40  # of the target's name within the temporary one, which must fit the file system too


@contextmanager
def atomically(target: str) -> Iterator[str]:
    """Yield a path to write to, which is renamed to ``target`` if the block succeeds.

    ``target`` may be an fsspec URL. A file that is replaced passes its permissions on. Until the rename, no
    other user can read a local file. A process that is killed leaves ``.NAME.*.partial`` beside the target.
    """
    folder, name = os.path.split(target)
    prefix = f".{name[:_LONGEST_NAME]}."
    if "://" in target:
        import fsspec  # torch depends on it

        files, partial = fsspec.url_to_fs(url := os.path.join(folder, prefix + os.urandom(4).hex() + PARTIAL))
        try:
            yield url
            files.mv(partial, fsspec.url_to_fs(target)[1], recursive=True)
        finally:
            if files.exists(partial):
                files.rm(partial, recursive=True)
        return
    private = tempfile.mkdtemp(PARTIAL, prefix, folder or os.curdir)
    try:
        yield (partial := os.path.join(private, name))
        if os.path.isfile(partial):
            with open(partial, "rb+" if os.name == "nt" else "rb") as file:  # Windows syncs only for a writer
                os.fsync(file.fileno())
            if os.path.isfile(target):
                shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        shutil.rmtree(private, ignore_errors=True)
