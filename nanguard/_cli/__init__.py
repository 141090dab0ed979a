"""The ``nanguard`` command. Each subcommand is added by its own module."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from nanguard import __version__

_MODULES = {"run": "_launch.command", "report": "_cli.report", "check": "_cli.check", "stats": "_cli.stats"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nanguard", description="Guard training, and find NaN and Inf in what it stores."
    )
    parser.add_argument("--version", action="version", version=f"nanguard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    first = (sys.argv[1:] if argv is None else argv)[:1]
    for name in [each for each in first if each in _MODULES] or _MODULES:  # the others are slow to import
        import_module(f"nanguard.{_MODULES[name]}").add_to(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
