"""A function mode that is on for a part of each step, and that torch's own code does not notice.

Torch acts differently under any function mode, in three places. While the mode is on, one module-level
function is replaced for each of them:

* ``torch.compile`` guards on the stack of modes, and would compile again. So the mode goes off just before
  compiled code is entered.
* ``nn.MultiheadAttention`` and the Transformer encoder leave their fused path, and the other one rounds
  differently. So ``has_torch_function`` answers as if the mode were off.
* A mode cannot leave the stack from its own handler, as torch pushes it back afterwards. So
  ``Tensor.backward`` is intercepted one call earlier, and backward runs with the mode off.

No class is patched. To do that in every step would clear Python's method caches.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanguard._torch.dispatch import never_compile_alone, set_function_mode

_has_torch_function = torch.overrides.has_torch_function


class QuietMode(TorchFunctionMode):
    """Hands each call of a torch function to ``handler(func, args, kwargs)``, on one thread.

    Only one is on in a process at a time. ``before_backward`` is given the tensor whose ``backward`` is
    called, after the mode has gone off.
    """

    current: ClassVar[QuietMode | None] = None

    def __init__(self, handler: Callable[..., Any], before_backward: Callable[[Tensor], None]) -> None:
        self.handler, self.before_backward = handler, before_backward
        self._thread: int | None = None
        self._originals: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if QuietMode.current is self:
            return self.handler(func, args, kwargs or {})
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._leave_soon()

    @staticmethod
    def here() -> QuietMode | None:
        """Return the mode that is on for this thread, if there is one."""
        mode = QuietMode.current
        return mode if mode is not None and mode._thread == threading.get_ident() else None

    def turn_on(self) -> None:
        """Turn it on in place of this thread's other one. It stays off if another thread has one."""
        if other := QuietMode.here():
            other.turn_off()
        if QuietMode.current is None:
            places = _replacements()
            self._originals = [getattr(module, name) for module, name, _ in places]
            set_function_mode(self, True)
            for module, name, replacement in places:
                setattr(module, name, replacement)
            QuietMode.current, self._thread = self, threading.get_ident()

    def turn_off(self) -> None:
        """Turn it off. From its handler or another thread, it leaves the stack at its next call."""
        if QuietMode.current is self:
            QuietMode.current = None
            for (module, name, _), original in zip(_replacements(), self._originals, strict=True):
                setattr(module, name, original)
            set_function_mode(self, False)

    def _leave_soon(self) -> None:
        """Leave the stack as soon as torch has pushed the mode back.

        A profile function is the one way to run code right after a call that is under way. It is set for
        only the few events until then. Under a real profiler the mode stays, and passes every call through.
        """

        def leave(frame: Any, event: str, _: Any) -> None:
            if self in torch.overrides._get_current_function_mode_stack():
                sys.setprofile(None)
                set_function_mode(self, QuietMode.current is self)

        if sys.getprofile() is None and not torch.compiler.is_compiling():
            sys.setprofile(leave)


@cache
def _replacements() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Return each module, the name of a function in it, and what replaces that while a mode is on."""
    compiler = importlib.import_module("torch._dynamo.eval_frame")
    choose_callback, handle = compiler._callback_from_stance, torch.overrides.handle_torch_function

    def before_compiled_code(callback: Any) -> Any:
        if callback is not None and (mode := QuietMode.here()):  # it is None where compiling is disabled
            mode.turn_off()
        return choose_callback(callback)

    def has_torch_function(tensors: Any) -> bool:
        if QuietMode.here() is None or torch._C._len_torch_function_stack() > 1:
            return _has_torch_function(tensors)
        return any(type(each) is not Tensor and _overrides(each) for each in tensors)

    def handle_torch_function(function: Any, relevant: Any, *args: Any, **kwargs: Any) -> Any:
        if function.__name__ != "backward" or (mode := QuietMode.here()) is None:
            return handle(function, relevant, *args, **kwargs)
        mode.turn_off()
        mode.before_backward(args[0])
        return function(*args, **kwargs)

    torch.jit._builtins._register_builtin(has_torch_function, "aten::has_torch_function")
    never_compile_alone(QuietMode.__torch_function__)
    return [
        (compiler, "_callback_from_stance", before_compiled_code),
        (torch.overrides, "has_torch_function", has_torch_function),
        (importlib.import_module("torch._tensor"), "handle_torch_function", handle_torch_function),
    ]


def _overrides(value: Any) -> bool:
    """Return whether a value's class has a ``__torch_function__`` that is in force. A Parameter's is not."""
    disabled = torch._C._disabled_torch_function_impl
    return getattr(type(value), "__torch_function__", disabled) is not disabled
