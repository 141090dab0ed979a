"""A launcher's command line: a flag for each option, and then what to run."""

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

_VARIABLE = "NANGUARD_RUN"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Settings:
    flags: dict[str, Any]  # the options, with ``on_incident`` still a name
    folder: str  # where the command was given
    only_accelerate: bool

    @property
    def log_folder(self) -> str:
        return self.flags.get("log_dir") or os.path.join(self.folder, "nanguard_logs")

    def options(self) -> dict[str, Any]:
        """It imports ``on_incident``'s module, which may be in that folder."""
        if (name := self.flags.get("on_incident")) is None:
            return self.flags
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            return self.flags | {"on_incident": pkgutil.resolve_name(name)}
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"--on-incident: cannot import {name!r} as MODULE:FUNCTION: {error}") from error

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
        ours = {_VARIABLE: json.dumps(vars(self)), "NANGUARD_RUN_PREFIX": sys.prefix, "PYTHONPATH": path}
        return os.environ | ours

    @classmethod
    def of_this_run(cls) -> Settings:
        return cls(**json.loads(os.environ[_VARIABLE]))


USAGE = "%(prog)s [flags] (SCRIPT | -m MODULE | COMMAND) [its arguments]"
_METAVARS = {"exempt": "GLOB", "log_dir": "DIR", "on_incident": "MODULE:FUNCTION"}


def _count(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a positive integer or none, not {text!r}") from None


def _kind(name: str, hint: Any, default: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    if hint is int:
        return {"type": int, "metavar": "N"}
    if int in get_args(hint):
        return {"type": _count, "metavar": "N|none"}
    return {"action": "append" if default == () else "store", "metavar": _METAVARS.get(name)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hints = get_type_hints(Options)
    for option in fields(Options):
        spellings = dict.fromkeys([f"--{option.name.replace('_', '-')}", f"--{option.name}"])
        default = "none" if option.default in (None, ()) else option.default
        meaning = f"{option.metadata['help']} (default: {default})".replace("%", "%%")
        kind = _kind(option.name, hints[option.name], option.default)
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=meaning, **kind)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "words", metavar="SCRIPT ...", nargs=argparse.REMAINDER, help="what to run, and its own arguments"
    )


def _python() -> list[str]:
    """This interpreter with its flags, such as the ``-u`` that torchrun gives it."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-[A-Za-z]*[mc]", flags[-1]):
        flags[-1] = flags[-1][:-1]
    return [sys.executable, *(flag for flag in flags if flag != "-")]


def _command(words: list[str], is_module: bool) -> list[str]:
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


def start(
    parser: argparse.ArgumentParser, given: argparse.Namespace, only_accelerate: bool = False
) -> NoReturn:
    """This process becomes the script's, so signals and the exit status need no passing on."""
    flags = {option.name: getattr(given, option.name) for option in fields(Options) if option.name in given}
    if (folder := flags.get("log_dir")) and "://" not in folder:  # the script may change directory
        flags["log_dir"] = os.path.abspath(os.path.expanduser(folder))
    settings = Settings(flags, os.getcwd(), only_accelerate)
    words = given.words[1:] if given.words[:1] == ["--"] else given.words
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the guard cannot be loaded into a Python that has the flag -E, -I or -S")
    try:
        command = _command(words, given.is_module)
        sys.path.append(os.path.dirname(os.path.realpath(words[0])))  # on_incident may be beside the script
        Options.parse(settings.options())
    except ValueError as error:
        parser.error(str(error).removeprefix("nanguard: "))
    sys.stdout.flush()
    try:
        if os.name == "nt":  # whose exec returns to the shell at once
            sys.exit(subprocess.call(command, env=settings.environment()))
        os.execvpe(command[0], command, settings.environment())
    except OSError as error:
        parser.error(f"cannot run {command[0]}: {error.strerror}")


def add_to(commands: Any) -> None:
    description = "Guard a training script with no edit to it."
    parser = commands.add_parser(
        "run", help="guard an unedited script", description=description, usage=USAGE, allow_abbrev=False
    )
    add_arguments(parser)
    parser.set_defaults(run=partial(start, parser))
