"""Starts the launcher in one Python process, and speaks when that process fails or ends.

Nothing here imports torch: a process that never trains should not pay for it.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from nanguard._incident import warn
from nanguard._launch.command import Settings
from nanguard._launch.frameworks import patches_for

if TYPE_CHECKING:
    from nanguard._launch.guards import Guards

_MARKER_VARIABLE = "NANGUARD_RUN_MARK"


class Process:
    """The launcher in this process. It patches each library when the script has imported it.

    ``is_late`` says that the process has been running for a while, as a notebook's kernel has, so that it
    may hold models and optimizers already.
    """

    current: ClassVar[Process | None] = None

    def __init__(self, settings: Settings, is_late: bool = False) -> None:
        self.settings, self._is_late = settings, is_late
        self.guards: Guards | None = None  # None until torch is imported
        self.has_guarded = False
        self._patches = patches_for(settings.only_accelerate)
        self._imports = _ImportWatcher(self._patches, self._patch)

    def start(self) -> None:
        """Begin to wait for imports. It replaces the launcher that was at work in this process, if any."""
        if Process.current:
            Process.current.stop()
        Process.current = self
        self._imports.start()

    def stop(self) -> None:
        """Take the launcher's guards and patches off. Those of the script's own stay."""
        Process.current = None
        self._imports.stop()
        if self.guards:
            self.guards.remove()
            self.guards = None

    def _patch(self, name: str, module: ModuleType) -> None:
        if self.guards is None:
            from nanguard._launch.guards import Guards

            self.guards = Guards(self.settings, self._is_late, on_guarding=self._note_guarding)
        self._patches[name](self.guards, module)

    def _note_guarding(self) -> None:
        """Tell the run's first process that this one guards something. See ``_ExitReport``."""
        first_pid, _, marker = os.environ.get(_MARKER_VARIABLE, "").partition(":")
        if marker and not self.has_guarded and first_pid != str(os.getpid()):
            with suppress(OSError):  # another process has been first, or the folder is gone
                open(marker, "x").close()
        self.has_guarded = True


def begin() -> None:
    """Start the launcher in a process of ``nanguard run``. ``sitecustomize`` calls this."""
    process = Process(Settings.from_environment())
    atexit.register(_fail_if_a_run_was_lost)  # first, so that it runs after every summary
    own_prefix = f"{os.getpid()}:"
    if os.environ.get(_MARKER_VARIABLE, own_prefix).startswith(own_prefix):
        _ExitReport(process).install()
    process.start()
    _install_excepthook(process)


# Waiting for imports


class _ImportWatcher:
    """A ``sys.meta_path`` finder that calls ``action(name, module)`` once a module of ``names`` is imported.

    The actions import nanguard's state, but the core may be what is importing torch at that moment, as after
    ``from nanguard import protect``. So the imports of nanguard's own modules are watched too, and an action
    waits until none of them is half imported.
    """

    def __init__(self, names: Iterable[str], action: Callable[[str, ModuleType], None]) -> None:
        self._names, self._action = list(names), action
        self._due: list[tuple[str, ModuleType]] = []
        self._busy = 0  # how many of our own imports and actions are under way

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._due += [(name, sys.modules[name]) for name in self._names if sys.modules.get(name)]
        self._run_due_actions()

    def stop(self) -> None:
        with suppress(ValueError):  # the script may have replaced the list
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Let the later finders find the module, and put a loader of ours around theirs."""
        if name not in self._names and not name.startswith("nanguard."):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            spec.loader = _Loader(spec, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, name: str, loader: Any, module: ModuleType) -> None:
        is_ours = name not in self._names
        self._busy += is_ours
        try:
            loader.exec_module(module)
        finally:
            self._busy -= is_ours
        if not is_ours:
            self._due.append((name, module))
        self._run_due_actions()

    def _run_due_actions(self) -> None:
        while self._due and not self._busy:
            self._busy += 1
            try:
                self._action(*self._due.pop(0))
            finally:
                self._busy -= 1


class _Loader:
    """Stands in for a module's loader until the module runs, and leaves the real one in its place."""

    def __init__(self, spec: ModuleSpec, execute: Callable[[str, Any, ModuleType], None]) -> None:
        self._loader: Any = spec.loader
        self._spec, self._execute = spec, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._execute(self._spec.name, self._loader, module)


# The end of the run


class _ExitReport:
    """Says at exit that nothing was guarded. It lives in the run's first process.

    That process may only start the ones that train. An environment variable gives them its id and the path
    of a marker file, which any of them creates when it guards something.

    A script that fails gets no such report, as its own error is what matters. An ``atexit`` handler cannot
    learn the exit status, and Hydra and click turn errors into ``sys.exit(1)``, so that function is wrapped.
    It is done by hand because ``Patches`` would import torch.
    """

    def __init__(self, process: Process) -> None:
        import tempfile  # only the first process needs it

        self._process, self._pid = process, os.getpid()
        self._marker = os.path.join(tempfile.gettempdir(), f"nanguard-{os.urandom(12).hex()}")
        self._has_failed = False

    def install(self) -> None:
        os.environ[_MARKER_VARIABLE] = f"{self._pid}:{self._marker}"
        atexit.register(self._report)
        original = sys.exit

        @functools.wraps(original)
        def exit_and_note_status(*args: Any) -> Any:
            self._has_failed = args not in ((), (None,), (0,))
            original(*args)

        sys.exit = exit_and_note_status

    def _report(self) -> None:
        """Warn that nothing was guarded, unless some process has guarded something or the script failed."""
        if os.getpid() != self._pid:  # a fork of the first process
            return
        with suppress(OSError):
            os.remove(self._marker)
            return
        process, script = self._process, sys.argv[0]
        has_failed = self._has_failed or hasattr(sys, "last_value")
        is_replaced = Process.current is not process
        if process.has_guarded or has_failed or is_replaced or os.environ.get("RANK", "0") != "0":
            return
        if process.settings.only_accelerate:
            message = f"no optimizer was guarded. {script} passed none to Accelerator.prepare"
        elif process.guards and process.guards.awaits_first_step:
            message = f"{script} ended before its first training step"
        else:
            message = f"no optimizer was guarded. {script} trained with none that can be"
        warn("nanguard: %s, so nothing was protected.", message)


def _fail_if_a_run_was_lost() -> None:
    """Give the process a failing status if a run lost nearly all its steps, and no error has said so.

    An ``atexit`` handler cannot set the status, and ``os._exit`` would lose what the script's open files
    still buffer. So the C library is asked to call ``_exit(1)``, which it does once Python has shut down.
    """
    if getattr(sys.modules.get("nanguard._log.log"), "lost_runs", None) and os.name == "posix":
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


# Tracebacks


def _install_excepthook(process: Process) -> None:
    """Have an uncaught error shown with its cause, if that was a NaN."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if process.guards:
            process.guards.explain(error)
        show(kind, error, traceback)

    sys.excepthook = hook
