"""One Python process of a launched run: what it waits for, and what it says."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from nanguard._launch import frameworks
from nanguard._launch.command import Settings
from nanguard._launch.frameworks import Action, after_import

if TYPE_CHECKING:
    from torch import nn

    from nanguard._adapter import Attachment, Logbook

_FRAMEWORKS = {
    "LightningOptimizer": "Lightning",
    "AcceleratedOptimizer": "Accelerate",
    "_FabricOptimizer": "Fabric",
    "BasePolicy": "stable-baselines3",
}


def _kinds(things: Iterable[Any]) -> str:
    counts = Counter(type(each).__name__ for each in things)
    return " and ".join(name if n == 1 else f"{n} x {name}" for name, n in counts.items())


def _describe(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> str:
    from nanguard._adapter import is_a, unwrap_optimizer, unwrapped

    trained = {unwrapped(each): None for each in models if any(p.requires_grad for p in each.parameters())}
    ways = (
        way for name, way in _FRAMEWORKS.items() if any(is_a(each, name) for each in (*optimizers, *models))
    )
    what = _kinds(map(unwrap_optimizer, optimizers)) + (f" on {_kinds(trained)}" if trained else "")
    return f"{what} ({next(ways, 'plain torch')})"


class Announcement:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        from nanguard._adapter import Options

        options = Options.parse(flags)
        self._flags = {name: getattr(options, name) for name in flags if name != "log_dir"}
        self._due: weakref.WeakKeyDictionary[Attachment, tuple[Logbook, str]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def add(
        self, attachment: Attachment, logbook: Logbook, models: Sequence[nn.Module], optimizers: Sequence[Any]
    ) -> None:
        text = _describe(models, optimizers)
        if unused := [name for name, value in self._flags.items() if getattr(logbook.options, name) != value]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
            text += f" with the script's own guard, which ignores {flags}"
        self._due[attachment] = logbook, text

    def make(self) -> bool:
        """Returns whether any guard has begun since the latest call."""
        due = [each for attachment, each in self._due.items() if attachment.is_open]
        self._due.clear()
        if new := [text for _, text in due if text not in self._said]:
            self._said.update(new)
            logbook, _ = due[0]
            logbook.warn(tuple(new), f"guarding {'; '.join(new)}")
        return bool(due)


_OURS = ("nanguard.", "lightning_nanguard.", "accelerate_nanguard.")
_AT_WORK = ("nanguard._supervisor", "nanguard._lookout", "nanguard._setup")  # they call none of the script


def _without_wrappers(whole: TracebackType | None) -> TracebackType | None:
    entries = []
    entry = whole
    while entry:
        entries.append((entry, str(entry.tb_frame.f_globals.get("__name__"))))
        entry = entry.tb_next
    if not entries or entries[-1][1].startswith(_OURS) or any(name in _AT_WORK for _, name in entries):
        return whole  # the error is the guard's own
    kept = None
    for entry, name in reversed(entries):
        if not name.startswith(_OURS):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def on_uncaught_error(explain: Callable[[BaseException], None]) -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        explain(error)
        chain = [error]
        for each in chain:
            each.__traceback__ = _without_wrappers(each.__traceback__)
            chain += [older for older in (each.__cause__, each.__context__) if older and older not in chain]
        show(kind, error, error.__traceback__)

    sys.excepthook = hook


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
    on_uncaught_error(process.explain)
