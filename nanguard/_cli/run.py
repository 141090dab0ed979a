"""``nanguard run``: guard a training script with no edit to it, whatever it is built on."""

from __future__ import annotations

from functools import partial
from typing import Any

from nanguard._launch import command


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run", help="guard an unedited script", description=__doc__, usage=command.USAGE, allow_abbrev=False
    )
    command.add_arguments(parser)
    parser.set_defaults(run=partial(command.start, parser))
