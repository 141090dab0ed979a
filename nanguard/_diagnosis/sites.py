"""Where in the user's code an op is running."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType

from nanguard._torch.frames import Role, role_of, source_of

_NOT_THE_USERS = frozenset(
    {"torch", "nanguard", "lightning_nanguard", "accelerate_nanguard", "contextlib", "functools"}
    | {"accelerate", "deepspeed", "lightning", "pytorch_lightning"}
)


@dataclass(frozen=True)
class Site:
    file: str | None = None
    line: int | None = None
    function: str | None = None
    module: str | None = None


@dataclass(frozen=True)
class Stack:
    site: Site  # the innermost line that is the user's
    caller: Site | None  # the line that applied the custom autograd Function that is running, if one is
    recomputing: bool  # whether activation checkpointing is running a forward again


def read_stack(module_names: Mapping[int, str]) -> Stack:
    """Walks outwards, but not past the start of a backward or a replay: what lies beyond is no cause."""
    frame: FrameType | None = inspect.currentframe()
    line: FrameType | None = None
    caller: FrameType | None = None
    module = None
    in_function = recomputing = False
    while frame is not None:
        role = role_of(frame)
        if role is Role.MODULE:
            if module is None:
                module = module_names.get(id(frame.f_locals["self"]))
        elif role is Role.BACKWARD or frame.f_code.co_name == "run_forward_of_replay":
            break
        elif role is None and source_of(frame).partition(".")[0] not in _NOT_THE_USERS:
            line = line or frame
            if in_function and caller is None:
                caller = frame
        in_function |= role is Role.FUNCTION
        recomputing |= role is Role.RECOMPUTE
        frame = frame.f_back
    return Stack(_site(line, module), _site(caller, module) if in_function else None, recomputing)


def _site(frame: FrameType | None, module: str | None) -> Site:
    if frame is None:
        return Site(module=module or None)
    code = frame.f_code
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return Site(code.co_filename, frame.f_lineno, function, module or None)
