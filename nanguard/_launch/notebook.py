"""``%load_ext nanguard`` starts the launcher inside an IPython kernel that is running already."""

from __future__ import annotations

import argparse
import shlex
from importlib import import_module
from typing import Any, NoReturn

from nanguard._launch.command import Settings, add_option_flags
from nanguard._launch.process import Process


class _MagicParser(argparse.ArgumentParser):
    """A parser whose errors are IPython's, which it shows in one line, and which end no process."""

    def error(self, message: str) -> NoReturn:
        raise import_module("IPython.core.error").UsageError(f"%nanguard: {message}")


def load(shell: Any) -> None:
    """Guard with the default options, or with the flags of the ``nanguard run`` that started the kernel."""
    shell.register_magic_function(_restart_with_flags, "line", "nanguard")
    shell.events.register("post_run_cell", _after_cell)
    if Process.current is None:
        Process(Settings.from_arguments(argparse.Namespace()), is_late=True).start()


def unload(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _after_cell)
    shell.magics_manager.magics["line"].pop("nanguard", None)
    if Process.current:
        Process.current.stop()


def _restart_with_flags(line: str) -> None:
    """Guard with other options from now on, as in ``%nanguard --policy drop``. See ``%nanguard --help``."""
    parser = _MagicParser(prog="%nanguard", description="Set all of the guard's options.", allow_abbrev=False)
    add_option_flags(parser)
    try:
        settings = Settings.from_arguments(parser.parse_args(shlex.split(line)))
        settings.check()
    except SystemExit:  # after --help
        return
    except ValueError as error:
        parser.error(str(error).removeprefix("nanguard: "))
    Process(settings, is_late=True).start()


def _after_cell(result: Any) -> None:
    """Show the cause if the cell has died of a NaN, and the summary if it had bad steps."""
    if not (Process.current and (guards := Process.current.guards)):
        return
    error = getattr(result, "error_in_exec", None)
    if error is not None:
        guards.explain(error)
    guards.end_cell(has_failed=error is not None)
