"""Reads and annotates the errors that diagnosis meets: those of the user's code, and its own."""

from __future__ import annotations

import linecache
import math
import re
import traceback
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanguard._diagnosis.tensors import has_nonfinite, is_additive_mask
from nanguard._incident import Cause, NonFiniteError
from nanguard._torch import report_if_missing
from nanguard._torch.frames import innermost, is_value_check
from nanguard._tree import batch_leaves

_MOST_LEAVES = 256  # of one local variable, that are looked at
NOT_EXPLAINED = "some bad steps are not explained"
# Other libraries' errors have no type that says that a NaN was behind them, so their words have to do.
_MENTIONS_NAN = re.compile(r"\b(is_?)?(nans?|infs?|infinit\w+|(non-?)?finite)\b", re.IGNORECASE)
_EXPLAINED = "_nanguard_has_explained"  # an attribute of an error whose cause is among its notes
_REPLAYED = "_nanguard_has_replayed"  # one of an error whose own call has been replayed, to no avail


class ReplayAborted(BaseException):
    """Stops a replay that could harm the run, or whose result could not be trusted.

    Its text completes "not replayed, as". It is raised inside the user's code, and is a ``BaseException`` so
    that no ``except Exception`` there can swallow it.
    """


class NeedsOtherRanks(ReplayAborted):
    """Stops a replay at a collective, for which a rerun by all ranks may do instead."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out.

    MPS, cuBLAS and the host's allocator raise a plain ``RuntimeError``, so only its words can tell.
    """
    phrases = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe_failure(error: Exception) -> str:
    """Return the hint for a cause that is unknown because diagnosis itself raised.

    It also warns, if the reason is a private name that this torch lacks.
    """
    report_if_missing(error, NOT_EXPLAINED)
    return f"diagnosis failed with {type(error).__name__}: {str(error)[:200]}"


def is_about_nan(error: BaseException) -> bool:
    """Return whether an error's message, or the line that raised it, speaks of a NaN or an Inf."""
    place = innermost(error)
    line = linecache.getline(place.tb_frame.f_code.co_filename, place.tb_lineno) if place else ""
    return is_value_check(error) or bool(_MENTIONS_NAN.search(f"{error} {line}"))


def is_explained(error: BaseException) -> bool:
    return _EXPLAINED in vars(error)


def add_cause(error: BaseException, cause: Cause) -> None:
    """Add a cause to an error's notes, and keep later hooks from explaining it again."""
    vars(error)[_EXPLAINED] = True
    note = f"nanguard: a non-finite value led to this error\n{cause}"
    vars(error).setdefault("__notes__", []).append(note)  # add_note needs Python 3.11


def was_replayed(error: BaseException) -> bool:
    return _REPLAYED in vars(error)


def mark_replayed(error: BaseException) -> None:
    """Keep later hooks from replaying the modules that an error has come through once more."""
    vars(error)[_REPLAYED] = True


def may_be_due_to_nan(error: BaseException, needs_sign: bool = True) -> bool:
    """Return whether an error is worth a replay: it is not the guard's own, nor for want of memory.

    With ``needs_sign`` it must also speak of a NaN or an Inf, or have come through a function that holds one,
    so that a call which has failed for an ordinary reason is not run again.
    """
    if not isinstance(error, Exception) or isinstance(error, NonFiniteError) or is_out_of_memory(error):
        return False
    return not needs_sign or is_about_nan(error) or _has_passed_a_nan(error)


def _has_passed_a_nan(error: BaseException) -> bool:
    """Return whether a local variable in an error's traceback holds a non-finite value that is no mask."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    variables = (each for f in frames if f.f_locals is not f.f_globals for each in list(f.f_locals.items()))
    for name, value in {id(value): (name, value) for name, value in variables}.values():
        with suppress(Exception):  # one that cannot be read
            leaves = islice(batch_leaves(value), _MOST_LEAVES)
            if any(_is_fault(name + path, leaf) for path, leaf in leaves):
                return True
    return False


def _is_fault(path: str, value: Any) -> bool:
    """A lone infinite Python float is no fault, as it is mostly a bound or the best loss so far."""
    if isinstance(value, Tensor):
        return has_nonfinite(value) and not is_additive_mask(path, value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and not np.isfinite(value).all()
    return isinstance(value, float | np.floating) and math.isnan(value)
