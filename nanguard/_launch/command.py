"""The launcher's command line, and the settings that it hands to the processes of its run.

The command line has a flag for each of the guard's options, and then what to run.
"""

from __future__ import annotations

import argparse
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from nanguard._options import Options

USAGE = "%(prog)s [flags] (SCRIPT | -m MODULE | COMMAND) [its arguments]"
_METAVARS = {"exempt": "GLOB", "log_dir": "DIR", "on_incident": "MODULE:FUNCTION"}
_SETTINGS_VARIABLE = "NANGUARD_RUN"
_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Settings:
    """What the command tells the processes of its run. It travels as JSON in an environment variable."""

    flags: dict[str, Any]  # the options that were given, with ``on_incident`` still a name
    folder: str  # where the command was given
    only_accelerate: bool  # whether to guard only what Accelerate prepares

    @classmethod
    def from_arguments(cls, given: argparse.Namespace, only_accelerate: bool = False) -> Settings:
        flags = {each.name: getattr(given, each.name) for each in fields(Options) if each.name in given}
        if (folder := flags.get("log_dir")) and "://" not in folder:  # the script may change directory
            flags["log_dir"] = os.path.abspath(os.path.expanduser(folder))
        return cls(flags, os.getcwd(), only_accelerate)

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(**json.loads(os.environ[_SETTINGS_VARIABLE]))

    @property
    def log_folder(self) -> str:
        """Where incidents go if the framework has no log folder."""
        return self.flags.get("log_dir") or os.path.join(self.folder, "nanguard_logs")

    def options(self) -> dict[str, Any]:
        """Return the guard's keyword arguments. It imports ``on_incident``, which may be in ``folder``."""
        if (name := self.flags.get("on_incident")) is None:
            return self.flags
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            return self.flags | {"on_incident": pkgutil.resolve_name(name)}
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"--on-incident: cannot import {name!r} as MODULE:FUNCTION: {error}") from error

    def check(self) -> None:
        """Raise ``ValueError`` if a flag's value is not allowed."""
        Options.parse(self.options())

    def environment(self) -> dict[str, str]:
        """Return the environment in which every Python process starts the launcher."""
        return os.environ | {
            _SETTINGS_VARIABLE: json.dumps(vars(self)),
            "NANGUARD_RUN_PREFIX": sys.prefix,
            "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT_FOLDER, os.environ.get("PYTHONPATH")])),
        }


# The flags


def add_to(commands: Any) -> None:
    """Add ``run`` to the subcommands of ``nanguard``."""
    description = "Guard a training script with no edit to it."
    parser = commands.add_parser(
        "run", help="guard an unedited script", description=description, usage=USAGE, allow_abbrev=False
    )
    add_arguments(parser)
    parser.set_defaults(run=partial(start, parser))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the guard's options, and then what to run."""
    add_option_flags(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "words", metavar="SCRIPT ...", nargs=argparse.REMAINDER, help="what to run, and its own arguments"
    )


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of ``Options``. One that is not given is absent from the result."""
    hints = get_type_hints(Options)
    for option in fields(Options):
        spellings = dict.fromkeys([f"--{option.name.replace('_', '-')}", f"--{option.name}"])
        default = "none" if option.default in (None, ()) else option.default
        meaning = f"{option.metadata['help']} (default: {default})".replace("%", "%%")
        keywords = _keywords_for(option.name, hints[option.name], option.default)
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=meaning, **keywords)


def _keywords_for(name: str, hint: Any, default: Any) -> dict[str, Any]:
    """Return what ``add_argument`` needs to parse an option of this type."""
    if bool in (hint, *get_args(hint)):
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    if hint is int:
        return {"type": int, "metavar": "N"}
    if int in get_args(hint):
        return {"type": _integer_or_none, "metavar": "N|none"}
    return {"action": "append" if default == () else "store", "metavar": _METAVARS.get(name)}


def _integer_or_none(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a positive integer or none, not {text!r}") from None


# Running the script


def start(
    parser: argparse.ArgumentParser, given: argparse.Namespace, only_accelerate: bool = False
) -> NoReturn:
    """Replace this process by the script's, so that signals and the exit status need no passing on."""
    settings = Settings.from_arguments(given, only_accelerate)
    words = given.words[1:] if given.words[:1] == ["--"] else given.words
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the guard cannot be loaded into a Python that has the flag -E, -I or -S")
    try:
        command = _command_for(words, given.is_module)
        sys.path.append(os.path.dirname(os.path.realpath(words[0])))  # on_incident may be beside the script
        settings.check()
    except ValueError as error:
        parser.error(str(error).removeprefix("nanguard: "))
    sys.stdout.flush()
    try:
        if os.name == "nt":  # whose exec returns to the shell at once
            sys.exit(subprocess.call(command, env=settings.environment()))
        os.execvpe(command[0], command, settings.environment())
    except OSError as error:
        parser.error(f"cannot run {command[0]}: {error.strerror}")


def _command_for(words: list[str], is_module: bool) -> list[str]:
    """Return the command that runs a script, a folder with a ``__main__.py``, a module or a program."""
    if not words:
        raise ValueError("name the script to run")
    target = words[0]
    if is_module:
        return [*_python(), "-m", *words]
    is_script = os.path.isfile(target) and (target.endswith(".py") or not shutil.which(target))
    if is_script or os.path.isfile(os.path.join(target, "__main__.py")):
        return [*_python(), *words]
    if not shutil.which(target):
        raise ValueError(f"the script {target} does not exist, and no command has that name")
    return words


def _python() -> list[str]:
    """Return this interpreter with its flags, such as the ``-u`` that torchrun gives it."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-[A-Za-z]*[mc]", flags[-1]):  # the -m that ran us, perhaps joined as in -um
        flags[-1] = flags[-1][:-1]
    return [sys.executable, *(flag for flag in flags if flag != "-")]
