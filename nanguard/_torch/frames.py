"""What torch is doing, as told by the Python frames that it runs in."""

from __future__ import annotations

import dis
import inspect
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import Any


class Role(Enum):
    MODULE = auto()  # calls a module, which is the frame's ``self``
    FUNCTION = auto()  # applies a custom autograd Function
    RECOMPUTE = auto()  # runs a checkpointed forward again
    BACKWARD = auto()
    GRAPH = auto()  # launches a CUDA graph
    KERNEL = auto()  # launches a Triton kernel
    COMPILED = auto()


_ROLES = {
    ("torch.nn.modules.module", "_call_impl"): Role.MODULE,
    ("torch.autograd.function", "apply"): Role.FUNCTION,
    ("torch.utils.checkpoint", "recompute_fn"): Role.RECOMPUTE,
    ("torch.utils.checkpoint", "backward"): Role.RECOMPUTE,
    ("torch.autograd.graph", "_engine_run_backward"): Role.BACKWARD,
    ("torch.cuda.graphs", "replay"): Role.GRAPH,
    ("triton.runtime.jit", "run"): Role.KERNEL,
    ("torch._dynamo.eval_frame", "compile_wrapper"): Role.COMPILED,
}


def source_of(frame: FrameType) -> str:
    """The name of the module whose code it runs."""
    return frame.f_globals.get("__name__") or ""


def role_of(frame: FrameType) -> Role | None:
    return _ROLES.get((source_of(frame), frame.f_code.co_name))


def is_only_returning_gradients() -> bool:
    """Whether the backward that runs on this thread is ``autograd.grad``'s, which writes no ``.grad``."""
    frame = inspect.currentframe()
    while frame is not None and source_of(frame) != "torch.autograd":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "grad"


def left_out(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Some of torch's functions forget an argument when they hand a call to a mode: l1_loss its weight."""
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
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    return traceback


def is_value_check(error: BaseException) -> bool:
    traceback = innermost(error)
    if traceback is None:
        return False
    frame, message = traceback.tb_frame, str(error)
    if type(error) is ValueError:
        in_torch = frame.f_globals.get("__name__", "").startswith("torch.distributions.")
        return in_torch and message.startswith(_FROM_DISTRIBUTIONS)
    by_python_code = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
    return type(error) is RuntimeError and not by_python_code and message.startswith(_FROM_KERNELS)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0].removesuffix(', but found invalid values:')}"
