"""Holds every use of torch's private names, and of DeepSpeed's and Opacus's.

A torch release may drop any of them. So each use either has a fallback (``or_else``, ``look_up``), or serves
diagnosis, whose failure costs only the explanation (``report_if_missing``), or is tried when the guard is
attached (``require``).
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from nanguard._incident import Refusal, warn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_reported: set[str] = set()


def report_missing(what: object, cost: str) -> None:
    """Warn that this torch lacks something that nanguard uses: once for each name, and for each cost."""
    if _reported.isdisjoint(keys := (cost, getattr(what, "name", None) or str(what))):
        _reported.update(keys)
        message = "nanguard: torch %s lacks something that nanguard uses (%s), so %s. Upgrade nanguard"
        warn(message, torch.__version__, what, cost)


def or_else(fallback: Callable[..., Any], cost: str) -> Callable[[_Function], _Function]:
    """Make a function call ``fallback`` with the same arguments if a private name that it uses is gone."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def attempt(*args: Any) -> Any:
            try:
                return function(*args)
            except (AttributeError, ImportError) as error:
                report_missing(error, cost)
            return fallback(*args)

        return cast(_Function, attempt)

    return decorate


def look_up(find: Callable[[], _Function], fallback: Callable[..., Any], cost: str) -> _Function:
    """Do as ``or_else`` for a function that every step calls, but look it up once and add no wrapper."""
    try:
        return find()
    except AttributeError:
        return cast(_Function, or_else(fallback, cost)(lambda *args: find()(*args)))


def report_if_missing(error: BaseException, cost: str) -> None:
    """Warn if an error that the caller survives was raised for want of a private name."""
    if isinstance(error, AttributeError | ImportError):
        sources = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        innermost = next((each for each in reversed(sources) if not each.startswith("importlib")), "")
        if innermost.startswith((__name__, "nanguard._diagnosis._internals")):
            report_missing(error, cost)


def require(what: str, attempt: Callable[[], object]) -> None:
    """Refuse to guard ``what`` now, rather than fail days into the run, if ``attempt`` misses a name."""
    try:
        attempt()
    except (AttributeError, ImportError, KeyError) as error:
        reason = f"torch {torch.__version__} lacks something that the check needs ({error}). Upgrade nanguard"
        raise Refusal(what, reason) from error
