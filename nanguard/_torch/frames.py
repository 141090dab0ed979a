"""Tells what torch is doing, and why it has raised, from the Python frames that it runs in."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType, FrameType, TracebackType
from typing import Any, TypeVar

import torch


class Role(Enum):
    """What a frame is known to do."""

    MODULE = auto()  # calls a module, which is the frame's ``self``
    FUNCTION = auto()  # is the forward of a custom autograd Function, or calls its forward or backward
    RECOMPUTE = auto()  # runs a checkpointed forward again
    BACKWARD = auto()
    GRAPH = auto()  # launches a CUDA graph, or another accelerator's
    KERNEL = auto()  # launches a Triton kernel
    COMPILED = auto()


_ROLES = {
    ("torch.nn.modules.module", "_call_impl"): Role.MODULE,
    ("torch.autograd.function", "apply"): Role.FUNCTION,
    ("torch.utils.checkpoint", "recompute_fn"): Role.RECOMPUTE,
    ("torch.utils.checkpoint", "backward"): Role.RECOMPUTE,
    ("torch.autograd.graph", "_engine_run_backward"): Role.BACKWARD,
    ("triton.runtime.jit", "run"): Role.KERNEL,
    ("torch._dynamo.eval_frame", "compile_wrapper"): Role.COMPILED,
}
_MOST_CODES = 8192
_T = TypeVar("_T")


def per_code(function: Callable[[FrameType], _T]) -> Callable[[FrameType], _T]:
    """Cache a function of a frame by the frame's code.

    The key is the code's id. Code objects are slow to hash, and those of two files may compare equal.
    """
    known: dict[int, tuple[CodeType, _T]] = {}

    def cached(frame: FrameType) -> _T:
        entry = known.get(id(frame.f_code))
        if entry is None:
            if len(known) >= _MOST_CODES:
                known.clear()
            entry = known[id(frame.f_code)] = frame.f_code, function(frame)
        return entry[1]

    return cached


def source_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return frame.f_globals.get("__name__") or ""


def role_of(frame: FrameType) -> Role | None:
    """Return what a frame does, if that matters to a trace. This is too slow to call without ``per_code``."""
    source, name = source_of(frame), frame.f_code.co_name
    if name == "replay" and source.startswith("torch.") and source.endswith(".graphs"):
        return Role.GRAPH  # torch.cuda, torch.xpu and torch.accelerator each have such a module
    if name == "forward" and _is_forward_of(torch.autograd.Function, frame.f_code):
        return Role.FUNCTION  # in torch 2.16 ``Function.apply`` is native, and has no frame to know it by
    return _ROLES.get((source, name))


def _is_forward_of(kind: type, code: CodeType) -> bool:
    """Return whether code is the static ``forward`` of a class or of any of its subclasses."""
    forward = vars(kind).get("forward")
    if forward is not None and getattr(inspect.unwrap(forward), "__code__", None) is code:
        return True
    subclasses: list[type] = type.__subclasses__(kind)
    return any(_is_forward_of(subclass, code) for subclass in subclasses)


def is_only_returning_gradients() -> bool:
    """Return whether this thread's backward is ``autograd.grad``'s, which writes no ``.grad``."""
    frame = inspect.currentframe()
    while frame is not None and source_of(frame) != "torch.autograd":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "grad"


def left_out(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that torch forgot when it handed a call to a mode, as l1_loss does its weight."""
    if (code := getattr(func, "__code__", None)) is None:
        return {}
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "handle_torch_function":
        frame = frame.f_back
    if not (frame and frame.f_back and frame.f_back.f_code is code):
        return {}
    names = code.co_varnames[len(args) : code.co_argcount]
    return {name: frame.f_back.f_locals[name] for name in names if name not in kwargs}


_FROM_DISTRIBUTIONS = ("Expected parameter", "Expected value argument")
_FROM_KERNELS = (
    "probability tensor contains either",
    "invalid multinomial distribution",
    "all elements of input should be between 0 and 1",
    "all elements of target should be between 0 and 1",
    "normal expects all elements of std >= 0",
    "normal expects std >= 0",
    "Expected p_in >= 0 && p_in <= 1",
    "invalid Poisson rate",
)


def innermost(error: BaseException) -> TracebackType | None:
    """Return the entry of an error's traceback at which it was raised."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    return traceback


def is_value_check(error: BaseException) -> bool:
    """Return whether one of torch's checks has refused a value, as ``Normal(nan, 1)`` does.

    These errors have no type of their own, so torch's words have to tell them.
    """
    traceback = innermost(error)
    if traceback is None:
        return False
    frame, message = traceback.tb_frame, str(error)
    if type(error) is ValueError:
        in_torch = frame.f_globals.get("__name__", "").startswith("torch.distributions.")
        return in_torch and message.startswith(_FROM_DISTRIBUTIONS)
    by_python_code = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
    return type(error) is RuntimeError and not by_python_code and message.startswith(_FROM_KERNELS)
