"""The one function mode that is on in real steps, and that torch's own code does not notice.

It shows each call of a torch function to its listeners, which are the loss's tape and the live tracer.

Torch acts differently under any function mode, in three places. While the mode is on, one module-level
function is replaced for each of them:

* ``torch.compile`` guards on the stack of modes, and would compile again. So a listener to the loss leaves
  just before compiled code is entered. One to the whole step stays, and is left out of the graph.
* ``nn.MultiheadAttention`` and the Transformer encoder leave their fused path, and the other one rounds
  differently. So ``has_torch_function`` answers as if the mode were off.
* A mode cannot leave the stack from its own handler, as torch pushes it back afterwards. So
  ``Tensor.backward`` is intercepted one call earlier, where a listener to the loss leaves.

No class is patched. To do that in every step would clear Python's method caches.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import FrameType, FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanguard._diagnosis._internals.dispatch import never_compile_alone, set_function_mode
from nanguard._torch.frames import left_out

OnResult = Callable[[Any], Any] | None
OnCall = Callable[[Any, Any, tuple[Any, ...], dict[str, Any], FrameType], OnResult]

_has_torch_function = torch.overrides.has_torch_function
_AUGMENTED = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")
) | {"__ixor__", "__setitem__"}
_threads = threading.local()  # each has its own ``mode``, once it has needed one


def name_of(func: Any) -> str:
    """Return a torch function's name, without an operator's overload."""
    return getattr(func, "__name__", "").partition(".")[0]


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the arguments that a call of a torch function changes in place, or ``None``."""
    name = name_of(func)
    if name in _AUGMENTED or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return args[:1]
    if name in ("batch_norm", "instance_norm") and inspect.isfunction(func):
        return *args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
    return args[:1] if "distributed" in (getattr(func, "__module__", None) or "") else kwargs.get("out")


class Listener:
    """Is shown each call of a torch function on one thread, while it is on.

    ``on_call(func, args, kwargs, caller)`` runs before the call, and may return a function that is then given
    the result. With ``on_backward`` it listens only to a loss: it goes off at compiled code, for another such
    listener, and at ``Tensor.backward``, whose tensor ``on_backward`` is then given.

    Both are unbound methods of ``owner``, which is held weakly, as a run may end in the middle of a step.
    """

    def __init__(
        self, owner: Any, on_call: OnCall, on_backward: Callable[[Any, Tensor], None] | None = None
    ) -> None:
        self.owner = weakref.ref(owner)
        self.on_call, self.on_backward = on_call, on_backward
        weakref.finalize(owner, self.turn_off)

    def is_on_here(self) -> bool:
        return (mode := _QuietMode.here()) is not None and self in mode.listeners

    def turn_on(self) -> None:
        """Turn it on for this thread. It stays off if another thread has a listener."""
        if not hasattr(_threads, "mode"):
            _threads.mode = _QuietMode()
        mode: _QuietMode = _threads.mode
        if _QuietMode.current in (None, mode):
            kept = [e for e in mode.listeners if e is not self and not (self.on_backward and e.on_backward)]
            mode.set_listeners([*kept, self])

    def turn_off(self) -> None:
        if (mode := _QuietMode.current) is not None and self in mode.listeners:
            mode.set_listeners([each for each in mode.listeners if each is not self])

    def listen_in_backward(self, on: bool) -> None:
        """Begin or end listening inside a backward, which torch runs with no mode, and on any thread."""
        if (mode := _QuietMode.current) is not None and self in mode.listeners:
            set_function_mode(mode, on)


class _QuietMode(TorchFunctionMode):
    """One thread's mode, which is on while it has listeners. Only one is on in a process at a time."""

    current: ClassVar[_QuietMode | None] = None

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._thread = threading.get_ident()
        self._originals: list[Any] = []
        self._handler: Callable[..., Any] = _call_with_listeners

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._handler(self, sys._getframe(1), func, *args, **(kwargs or {}))

    @staticmethod
    def here() -> _QuietMode | None:
        """Return the mode that is on for this thread, if there is one."""
        mode = _QuietMode.current
        return mode if mode is not None and mode._thread == threading.get_ident() else None

    def set_listeners(self, listeners: list[Listener]) -> None:
        """Go on with the first listener, and off with the last.

        If that is in a listener or on another thread, the mode leaves the stack at its next call.
        """
        places = _replacements()
        self.listeners = listeners
        self._handler = _call_with_listeners
        for each in listeners:
            if each.on_backward is None:
                self._handler = _never_compiled()
        if listeners and _QuietMode.current is None:
            self._originals = [getattr(module, name) for module, name, _ in places]
            set_function_mode(self, True)
            for module, name, replacement in places:
                setattr(module, name, replacement)
            _QuietMode.current = self
        elif not listeners and _QuietMode.current is self:
            _QuietMode.current = None
            for (module, name, _), original in zip(places, self._originals, strict=True):
                setattr(module, name, original)
            set_function_mode(self, False)

    def leave_soon(self) -> None:
        """Leave the stack as soon as torch has pushed the mode back.

        A profile function is the one way to run code right after a call that is under way. It is set for
        only the few events until then. Under a real profiler the mode stays, and passes every call through.
        """

        def leave(frame: Any, event: str, _: Any) -> None:
            if self in torch.overrides._get_current_function_mode_stack():
                sys.setprofile(None)
                set_function_mode(self, _QuietMode.current is self)

        if sys.getprofile() is None:
            sys.setprofile(leave)


def _call_with_listeners(mode: _QuietMode, caller: FrameType, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run one torch function as it was called, and show it to the listeners."""
    if type(func) is FunctionType:
        kwargs |= left_out(func, args, kwargs)
    waiting = []
    try:
        for listener in mode.listeners:
            if (owner := listener.owner()) and (
                on_result := listener.on_call(owner, func, args, kwargs, caller)
            ):
                waiting.append(on_result)
        result = func(*args, **kwargs)
        for on_result in waiting:
            on_result(result)
        return result
    finally:
        if not mode.listeners:
            mode.leave_soon()


@cache
def _never_compiled() -> Callable[..., Any]:
    """Return the handler for use between the graphs of compiled code, where torch would compile it too."""
    return torch.compiler.disable(_call_with_listeners)


def _listener_to_loss() -> Listener | None:
    mode = _QuietMode.here()
    for each in mode.listeners if mode else ():
        if each.on_backward:
            return each
    return None


@cache
def _replacements() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Return each module, the name of a function in it, and what replaces that while a mode is on."""
    compiler = importlib.import_module("torch._dynamo.eval_frame")
    choose_callback, handle = compiler._callback_from_stance, torch.overrides.handle_torch_function

    def before_compiled_code(callback: Any) -> Any:
        if callback is not None and (listener := _listener_to_loss()):  # None: compiling is disabled
            listener.turn_off()
        return choose_callback(callback)

    def has_torch_function(tensors: Any) -> bool:
        if (
            torch.compiler.is_compiling()
            or _QuietMode.here() is None
            or torch._C._len_torch_function_stack() > 1
        ):
            return _has_torch_function(tensors)
        return any(type(each) is not Tensor and _overrides(each) for each in tensors)

    def handle_torch_function(function: Any, relevant: Any, *args: Any, **kwargs: Any) -> Any:
        if function.__name__ != "backward" or (listener := _listener_to_loss()) is None:
            return handle(function, relevant, *args, **kwargs)
        listener.turn_off()
        if listener.on_backward and (owner := listener.owner()):
            listener.on_backward(owner, args[0])
        return function(*args, **kwargs)

    torch.jit._builtins._register_builtin(has_torch_function, "aten::has_torch_function")
    never_compile_alone(_QuietMode.__torch_function__)
    return [
        (compiler, "_callback_from_stance", before_compiled_code),
        (torch.overrides, "has_torch_function", has_torch_function),
        (importlib.import_module("torch._tensor"), "handle_torch_function", handle_torch_function),
    ]


def _overrides(value: Any) -> bool:
    """Return whether a value's class has a ``__torch_function__`` that is in force. A Parameter's is not."""
    disabled = torch._C._disabled_torch_function_impl
    return getattr(type(value), "__torch_function__", disabled) is not disabled
