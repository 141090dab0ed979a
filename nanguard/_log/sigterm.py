"""Runs some last functions when a SIGTERM that nobody handles is about to end the process.

A Python handler will not do. It waits for the main thread, which may be in a collective with ranks that have
died already, and code that sets a handler later would take it for one to call. So ``faulthandler``, whose
handler is written in C, notes the signal in a pipe, and a thread reads that. ``signal.getsignal`` goes on
giving the default, and any handler that is set later takes over.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_MOST_SECONDS = 5  # that the functions may put off the end by, as a tracker's server may not answer
_functions: dict[Callable[[], None], None] = {}
_watcher: _Watcher | None = None
# The process's real handler, also one that C code has set. The default is a null pointer.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Watcher:
    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        os.set_blocking(self.writing, False)
        self._handler: int | None = None
        self.thread = threading.Thread(target=self._wait, name="nanguard-sigterm", daemon=True)
        self.thread.start()

    def catch(self) -> None:
        if _get_handler(signal.SIGTERM) is None:
            self.let_go()  # faulthandler may not know that its handler has been replaced meanwhile
            faulthandler.register(signal.SIGTERM, self.writing)
            self._handler = _get_handler(signal.SIGTERM)

    def let_go(self) -> None:
        """Put the default back, unless somebody has set another handler since."""
        ours, self._handler = self._handler, None
        if ours:
            present = _get_handler(signal.SIGTERM)
            faulthandler.unregister(signal.SIGTERM)
            if present != ours:
                _set_handler(signal.SIGTERM, present)

    def _wait(self) -> None:
        if os.read(self.reading, 1):
            self.let_go()
            with suppress(RuntimeError):  # no thread can be started at exit
                threading.Timer(_MOST_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
            try:
                for function in list(_functions):
                    function()
            finally:
                os.kill(os.getpid(), signal.SIGTERM)


def call_at_sigterm(function: Callable[[], None]) -> None:
    """Have another thread call a function before a SIGTERM ends the process, unless that has a handler."""
    global _watcher
    if os.name == "posix" and threading.current_thread() is threading.main_thread():
        _functions[function] = None
        if _get_handler(signal.SIGTERM) is None:
            _watcher = _watcher or _Watcher()
            _watcher.catch()


def cancel(function: Callable[[], None]) -> None:
    """Undo ``call_at_sigterm``. If the signal has come already, the process ends here."""
    global _watcher
    if list(_functions) == [function] and (watcher := _watcher):
        _watcher = None
        watcher.let_go()
        os.close(watcher.writing)
        if threading.current_thread() is not watcher.thread:  # where the garbage collector may run
            watcher.thread.join()
            os.close(watcher.reading)
    _functions.pop(function, None)


def _forget_in_child() -> None:
    global _watcher
    if _watcher:
        os.close(_watcher.reading)
        os.close(_watcher.writing)
    _watcher = None
    _functions.clear()


if os.name == "posix":  # a forked child's signal must not reach the parent's pipe
    os.register_at_fork(
        before=lambda: _watcher.let_go() if _watcher else None,
        after_in_parent=lambda: _watcher.catch() if _watcher else None,
        after_in_child=_forget_in_child,
    )
