"""Finds the call to replay when an error is raised where no gradient is recorded.

That is in generation, in a rollout or in inference. Such forwards are far more frequent than steps, so little
is kept of them. An error that is raised inside one still has its arguments in the traceback.
"""

from __future__ import annotations

import functools
import linecache
import re
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanguard._diagnosis.batch import Arguments, loss_in
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.trace.provenance import has_nonfinite
from nanguard._incident import Cause
from nanguard._torch.dispatch import unobserved
from nanguard._torch.frames import Role, innermost, is_value_check, role_of, source_of
from nanguard._tree import SCALARS, leaves

# Other libraries' errors have no type that says that a NaN was behind them, so their words have to do.
_MENTIONS_NAN = re.compile(r"\b(is_?)?(nans?|infs?|infinit\w+|(non-?)?finite)\b", re.IGNORECASE)
_EXPLAINED = "_nanguard_has_explained"  # an attribute of an error whose cause is among its notes
_REPLAYED = "_nanguard_has_replayed"  # one of an error whose own call has been replayed, to no avail
_MOST_FORWARDS, _MOST_LEAVES, _MOST_BYTES = 4, 64, 8 << 20
_TESTS = frozenset({"isfinite", "isnan", "isinf", "item", "__float__", "ne", "eq", "__ne__", "__eq__"})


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


def mark_replayed(error: BaseException) -> None:
    """Keep later hooks from replaying the modules that an error has come through once more."""
    vars(error)[_REPLAYED] = True


def describe(error: BaseException) -> str:
    """Return an error's type and the first line of its message, which may be empty."""
    line = str(error).partition("\n")[0].removesuffix(", but found invalid values:")
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


class _Tested(TorchFunctionMode):
    """Notes the first non-finite tensor whose value the code asks about, as in ``if loss.isnan():``."""

    value: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TESTS and args and isinstance(args[0], Tensor):
            with unobserved():
                if self.value is None and has_nonfinite(args[0]):
                    self.value = args[0]
        return func(*args, **(kwargs or {}))


def returning_what_it_tested(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that returns ``None`` or exits when its loss is not finite, to return that loss."""

    @functools.wraps(function, assigned=(), updated=())  # diagnosis asks whose method it is
    def tested(*args: Any, **kwargs: Any) -> Any:
        result = None
        with _Tested() as mode, suppress(SystemExit):
            result = function(*args, **kwargs)
        return result if loss_in(result) is not None else mode.value

    return tested


def without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function to run without gradients in a replay, which would turn them on."""

    @functools.wraps(function, assigned=(), updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return evaluate


class LatestForwards:
    """The last few forwards outside training whose arguments are small, and the autocast of the latest.

    It keeps no model alive, and no object such as a cache of keys and values.
    """

    def __init__(self) -> None:
        self._forwards: deque[tuple[weakref.ref[nn.Module], Arguments]] = deque(maxlen=_MOST_FORWARDS)
        self._autocast: dict[str, torch.dtype] = {}

    def note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a forward that is about to run."""
        self._autocast = {}
        size = 0
        for number, (_, leaf) in enumerate(islice(leaves((args, kwargs)), _MOST_LEAVES + 1)):
            if type(leaf) is Tensor and leaf.layout is torch.strided and leaf.grad_fn is None:
                size, kind = size + leaf.nbytes, leaf.device.type
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    self._autocast[kind] = torch.get_autocast_dtype(kind)
            elif isinstance(leaf, np.ndarray):
                size += leaf.nbytes
            elif type(leaf) not in SCALARS or number == _MOST_LEAVES:
                size += _MOST_BYTES
        if size < _MOST_BYTES:
            self._forwards.append((weakref.ref(module), (args, kwargs)))
        else:
            self._forwards.clear()

    def clear(self) -> None:
        self._forwards.clear()

    def suspects(self, error: BaseException) -> Iterator[tuple[nn.Module, Call, bool]]:
        """Yield each call that may be behind an error, with its model and whether it raised the error."""
        with suppress(Exception):  # arguments that cannot be copied
            for model, function, arguments in () if _REPLAYED in vars(error) else _calls_in_traceback(error):
                yield model, self._call(model, function, arguments), True
            # No replay can show that an earlier forward led to the error, so the error has to say so.
            for reference, arguments in reversed(list(self._forwards)) if is_about_nan(error) else ():
                if (module := reference()) is not None:
                    yield module, self._call(module, module, arguments), False

    def _call(self, model: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Call:
        device = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        call = Call(without_grad(function), arguments, device, watched=False, clone=False, streams=())
        call.autocast = self._autocast.get(device.type)
        return call


def _calls_in_traceback(error: BaseException) -> Iterator[tuple[nn.Module, Callable[..., Any], Arguments]]:
    """Yield the outermost call of a module, or of its ``generate``, that an error has come through.

    The frames that call a module, and that of the ``torch.no_grad`` decorator, leave their arguments as they
    were given. Any other decorated function may be a whole evaluation, and is not run again.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_decorator = source_of(frame) == "torch.utils._contextlib" and "func" in frame.f_locals
        if role_of(frame) is Role.MODULE:
            given = frame.f_locals
            yield given["self"], given["self"], (given["args"], given["kwargs"])
            return
        if is_decorator and getattr(frame.f_locals["func"], "__name__", "") == "generate":
            function, args, kwargs = (frame.f_locals[name] for name in ("func", "args", "kwargs"))
            if args and isinstance(args[0], nn.Module):
                yield args[0], functools.partial(function, args[0]), (args[1:], kwargs)
                return
