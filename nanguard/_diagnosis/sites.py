"""Where in the user's code an op is running."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType

from nanguard._torch.replay import module_call_code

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
    module, module_call = None, module_call_code()
    in_function = recomputing = False
    while frame is not None:
        code, source = frame.f_code, frame.f_globals.get("__name__") or ""
        if code is module_call:
            if module is None:
                module = module_names.get(id(frame.f_locals["self"]))
        elif source.partition(".")[0] not in _NOT_THE_USERS:
            line = line or frame
            if in_function and caller is None:
                caller = frame
        elif source == "torch.autograd.function" and code.co_name == "apply":
            in_function = True
        elif source == "torch.utils.checkpoint":
            recomputing |= code.co_name in ("recompute_fn", "backward")
        elif code.co_name in ("_engine_run_backward", "run_forward_of_replay"):
            break
        frame = frame.f_back
    return Stack(_site(line, module), _site(caller, module) if in_function else None, recomputing)


def _site(frame: FrameType | None, module: str | None) -> Site:
    if frame is None:
        return Site(module=module or None)
    code = frame.f_code
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return Site(code.co_filename, frame.f_lineno, function, module or None)
