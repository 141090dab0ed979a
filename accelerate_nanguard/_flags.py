"""The launcher's command line: a flag for each option."""

from __future__ import annotations

import argparse
import pkgutil
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from nanguard._adapter import POLICIES, Options


def _steps(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a positive integer or none, not {text!r}") from None


def _function(text: str) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {text!r} as MODULE:FUNCTION: {error}") from None
    return found


_KINDS: dict[str, dict[str, Any]] = {
    "policy": {"choices": POLICIES},
    "exempt": {"action": "append", "metavar": "GLOB"},
    "log_dir": {"metavar": "DIR"},
    "on_incident": {"type": _function, "metavar": "MODULE:FUNCTION"},
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accelerate launch [its flags] -m accelerate_nanguard",
        description="Run an unedited Accelerate or Trainer script with every optimizer guarded.",
        allow_abbrev=False,
    )
    for option in fields(Options):
        if isinstance(option.default, bool):
            kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        else:
            kind = _KINDS.get(option.name, {"type": _steps, "metavar": "N|none"})
        spellings = dict.fromkeys([f"--{option.name.replace('_', '-')}", f"--{option.name}"])
        meaning = f"{option.metadata['help']} (default: {option.default})"
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=meaning, **kind)
    parser.add_argument("script", help="the training script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    return parser
