"""Keeps a replay from reaching out of the process, since that could not be undone.

What it prints or logs is dropped, as the real step has said it already. It is aborted just before it would
write to a file, a database or a socket, start a thread or a process, or wait for the keyboard.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

from nanguard._diagnosis.errors import ReplayAborted
from nanguard._torch.frames import source_of

# Native functions and methods, whoever's they are.
_WRITING = frozenset({
    "open", "write", "writelines", "truncate", "tofile", "imwrite", "serialize_file", "connect", "execute",
    "executemany", "executescript", "sendall", "sendto", "sendmsg", "syslog", "input", "breakpoint",
})  # fmt: skip
# Those whose names are harmless elsewhere, as in ``str.replace`` or a generator's ``send``.
_OF_THE_SYSTEM = frozenset({
    "remove", "unlink", "rename", "replace", "mkdir", "rmdir", "link", "symlink", "chmod", "utime", "chdir",
    "pwrite", "writev", "ftruncate", "putenv", "unsetenv", "system", "fork", "kill", "_exit", "send",
})  # fmt: skip
SUSPECT_NAMES = _WRITING | _OF_THE_SYSTEM
# Python functions, by the start of their full name, whose native part makes no call that a profile hook sees.
_LEAVING = (
    "torch.serialization.save", "torch.jit._serialization.save", "h5py.", "tables.", "pyarrow.parquet.",
    "pyarrow.feather.", "soundfile.write", "threading.start", "subprocess.", "multiprocessing.process.start",
    "pdb.",
)  # fmt: skip


def refusal(what: str) -> ReplayAborted:
    return ReplayAborted(f"the step calls {what}, which could not be undone")


def leaves_the_process(frame: FrameType) -> bool:
    """Return whether a Python function must not run in a replay."""
    return f"{source_of(frame)}.{frame.f_code.co_name}".startswith(_LEAVING)


def check_native_call(name: str, owner: Any) -> None:
    """Abort at a native function that is among the ``SUSPECT_NAMES``, unless it stays in memory."""
    is_system = owner is os.remove.__self__ or type(owner).__module__ in ("socket", "ssl")  # type: ignore[attr-defined]
    if is_system or (name in _WRITING and not isinstance(owner, io.StringIO | io.BytesIO)):
        raise refusal(name)


def only_for_reading(original: Callable[..., Any], may_abort: bool) -> Callable[..., Any]:
    """Return a stand-in for ``open``. The profile hook cannot see the mode, and so refuses the real one.

    Where the step must not be aborted, what it writes is dropped.
    """

    def open_for_reading(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode).isdisjoint("wax+"):
            if may_abort:
                raise ReplayAborted("the step writes to a file")
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)

    return open_for_reading


class MutedStream:
    """Stands in for ``sys.stdout`` or ``sys.stderr``, and drops the text of a thread that ``is_muted``."""

    def __init__(self, stream: Any, is_muted: Callable[[], bool]) -> None:
        self._stream, self._is_muted = stream, is_muted

    def write(self, text: str) -> Any:
        return len(text) if self._is_muted() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
