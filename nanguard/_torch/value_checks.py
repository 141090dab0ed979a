"""Tells torch's own checks of tensor values from every other exception."""

from __future__ import annotations

import dis
from types import TracebackType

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
