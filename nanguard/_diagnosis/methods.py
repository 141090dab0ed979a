"""Notices that the loop has entered a model by a method, as in ``model.forward(x)`` or ``model.loss(x)``.

No hook sees such a call. The guard sees only the parts of the model that it calls, whose inputs the method
has computed. So the method's own arguments are read from its frame, when it calls the first part.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import NON_FINITE, BatchAnomaly, find_anomalies
from nanguard._diagnosis.calls import Call
from nanguard._incident import Cause
from nanguard._owners import owner_of, owner_of_module

_OF_THE_LOOP = frozenset({"backward", "zero_grad"})  # names that show a function to be the training loop


class Methods:
    """The methods that the user's classes give to the guarded modules.

    Attributes:
        parts: The ids of the modules within one that has such methods.
        running: The id of the frame whose arguments were last read. Set it to ``None`` once that has ended.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.parts: set[int] = set()
        self.running: int | None = None
        self._functions: dict[int, FunctionType] = {}  # by the id of their code
        for module in modules:
            if functions := list(_methods_of(type(module))):
                self._functions |= {id(each.__code__): each for each in functions}
                if id(module) not in self.parts:
                    self.parts.update(id(part) for part in module.modules() if part is not module)

    def note(self, call: Call) -> None:
        """Tell a part's call which method it was made by, if any: the outermost within the loop."""
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame is not None and (
            _OF_THE_LOOP.isdisjoint(frame.f_code.co_names) or not owner_of(frame).is_user
        ):
            found = frame if id(frame.f_code) in self._functions else found
            frame = frame.f_back
        if found is None:
            return
        function = self._functions[id(found.f_code)]
        call.caller = function.__qualname__.rpartition("<locals>.")[2]
        if id(found) != self.running:
            self.running = id(found)
            if found.f_lasti < _first_change(found.f_code):
                call.entry = _call_of(function, found, call)


def _methods_of(kind: type) -> Iterable[FunctionType]:
    for each in (value for base in kind.__mro__ if base is not nn.Module for value in vars(base).values()):
        function = inspect.unwrap(each) if isinstance(each, FunctionType) else None
        if not isinstance(function, FunctionType) or not function.__code__.co_argcount:
            continue
        if owner_of_module(function.__module__ or "", function.__code__.co_filename).is_user:
            yield function


@cache
def _first_change(code: CodeType) -> int:
    """Return the offset of the first instruction that may rebind an argument, or set an item in one."""
    arguments = inspect.getargs(code)
    names = {*arguments.args, arguments.varargs, arguments.varkw}
    for each in dis.get_instructions(code):
        targets = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        is_local = each.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST"))
        if each.opname in ("STORE_SUBSCR", "STORE_SLICE") or (is_local and not names.isdisjoint(targets)):
            return each.offset
    return sys.maxsize


def _call_of(function: Callable[..., Any], frame: FrameType, part: Call) -> Call:
    """Return the call that is running in a frame. Its random state is that at ``part``."""
    given, positional = inspect.getargvalues(frame), frame.f_code.co_argcount
    owner, *args = (given.locals[name] for name in given.args[:positional])
    args += given.locals[given.varargs] if given.varargs else ()
    kwargs = {name: given.locals[name] for name in given.args[positional:]}
    kwargs |= given.locals[given.keywords] if given.keywords else {}
    method = MethodType(function, owner)
    call = Call(method, (tuple(args), kwargs), part.device, watched=False, clone=False, streams=())
    call.random = part.random
    return call


def about_part(cause: Cause, calls: Sequence[Call], training: Training) -> Cause:
    """Reword the cause of a non-finite input if that is a part's, which need not be the batch's."""
    found = find_anomalies(call for call in calls if call.caller)
    part = found.get(BatchAnomaly(NON_FINITE, cause.input or ""))
    if part is None or any(call.is_guilty and not call.caller for call in with_entries(calls)):
        return cause
    name = next((name for name, each in training.modules if each is part.function), None)
    hint = "that method was given the value, or has computed it: call the model itself, or watch the method"
    return hints.known(f"{part.caller} gave {name} a non-finite input", module=name, hint=hint)


def with_entries(calls: Iterable[Call]) -> list[Call]:
    """List the calls, each after that of the method which made it."""
    return [each for call in calls for each in (call.entry, call) if each]
