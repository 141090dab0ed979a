"""The ``nanguard`` command. Each subcommand is added by its own module."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from nanguard import __version__
from nanguard._cli import check, report, stats
from nanguard._launch import command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nanguard", description="Guard training, and find NaN and Inf in what it stores."
    )
    parser.add_argument("--version", action="version", version=f"nanguard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (command, report, check, stats):
        module.add_to(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
