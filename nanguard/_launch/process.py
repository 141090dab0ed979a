"""One Python process of a launched run: what it waits for, and what it says."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from nanguard._launch import frameworks, tracebacks
from nanguard._launch.patching import Action, after_import
from nanguard._launch.settings import Settings

_MARK = "NANGUARD_RUN_MARK"  # the first process's id, and the file by which others tell it that they guard
_NONE_TRAINED = "trained with none that can be"


class Process:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._has_guarded = False
        self._loops: Any = None
        self._unannounced: Any = None
        self._attachments: weakref.WeakSet[Any] = weakref.WeakSet()

    def loops(self) -> Any:
        """The guard of plain torch. It is made with the first optimizer, as it takes a while to import."""
        if self._loops is None:
            from nanguard._launch.loops import Loops

            self._loops = Loops(self.settings.options(), before_training=self._announce)
        return self._loops

    def watch_guards(self, module: Any) -> None:
        module.Attachment.observers.append(self._before_attaching)

    def _before_attaching(self, attachment: Any, logbook: Any, models: Any, optimizers: Any) -> None:
        """For every guard, the script's own too. Any other makes way for it."""
        frameworks.make_way(optimizers)
        self._attachments.add(attachment)
        logbook.serve_launcher(self.settings.log_folder)
        if self.settings.only_accelerate:
            self._note_that_it_guards()
            return
        from nanguard._launch.announcement import Announcement

        if self._loops:
            self._loops.make_way(logbook, optimizers)
        self._unannounced = self._unannounced or Announcement(self.settings.options())
        self._unannounced.add(attachment, logbook, models, optimizers)

    def _announce(self) -> None:
        if self._unannounced and self._unannounced.make():
            self._note_that_it_guards()

    def _note_that_it_guards(self) -> None:
        pid, _, path = os.environ.get(_MARK, "").partition(":")
        if not self._has_guarded and pid != str(os.getpid()):
            with suppress(OSError):  # another process has been first, or the folder is gone
                open(path, "x").close()
        self._has_guarded = True

    def explain(self, error: BaseException) -> None:
        """A script may die of a NaN before any step could be skipped, as in ``Normal(nan, 1)``."""
        notes = vars(error).get("__notes__", [])
        if not any(note.startswith("nanguard: ") for note in notes):  # which a watched function has added
            causes = (each.explain_crash(error) for each in list(self._attachments) if each.is_open)
            if cause := next(filter(None, causes), None):
                vars(error)["__notes__"] = [
                    *notes,
                    f"nanguard: a forward before this error was not finite\n{cause}",
                ]

    def end(self, pid: int, mark: str) -> None:
        """In the first process of the run."""
        if os.getpid() != pid:  # a fork of it
            return
        with suppress(OSError):
            os.remove(mark)
            return
        has_failed = hasattr(sys, "last_value")  # then its traceback is the last word
        if not (self._has_guarded or has_failed) and os.environ.get("RANK", "0") == "0":
            deed = "passed none to Accelerator.prepare" if self.settings.only_accelerate else _NONE_TRAINED
            logging.getLogger("nanguard").warning(
                "nanguard: no optimizer was guarded. %s %s, so nothing was protected.",
                sys.argv[0],
                deed,
            )


def begin() -> None:
    process = Process(Settings.of_this_run())
    pid = str(os.getpid())
    if os.environ.get(_MARK, f"{pid}:").startswith(f"{pid}:"):
        import tempfile

        mark = os.path.join(tempfile.gettempdir(), f"nanguard-{os.urandom(12).hex()}")
        os.environ[_MARK] = f"{pid}:{mark}"
        atexit.register(process.end, os.getpid(), mark)
    actions: dict[str, Action] = {"nanguard._attachment": process.watch_guards}
    for name, patch in frameworks.PATCHES.items():
        if name == "accelerate.accelerator" or not process.settings.only_accelerate:
            actions[name] = partial(patch, process)
    after_import(actions)
    tracebacks.on_uncaught_error(process.explain)
