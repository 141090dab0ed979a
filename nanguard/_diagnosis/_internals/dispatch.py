"""Shows torch's work op by op, with dispatch modes, operator schemas, and the stack of function modes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanguard._torch import or_else

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_T = TypeVar("_T")


def _python_dispatch() -> Any:
    return importlib.import_module("torch.utils._python_dispatch")


# What stands in for a ``sys.setprofile`` hook that is paused. From Python 3.12 on, to have no hook at all and
# then one again makes the interpreter rewrite all running code, so a builtin of three arguments is set.
_PAUSED: Any = slice if sys.version_info >= (3, 12) else None


def per_operator(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Cache a function of an operator by its id, since an operator's hash is slow Python code."""
    known: dict[int, tuple[Any, _T]] = {}

    def cached(func: Any) -> _T:
        entry = known.get(id(func))
        if entry is None:
            entry = known[id(func)] = func, function(func)
        return entry[1]

    return cached


@cache
def _interceptor() -> Any:
    """Return the mode's class. It is defined on first use, so that a torch without its base can train."""

    class Interceptor(_python_dispatch().TorchDispatchMode):  # type: ignore[misc]
        """Hands each op to a handler. A profile hook is paused for torch's own, which run no user's code."""

        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Spare each op the wrapper that turns the compiler off. A replay has turned it off already."""
            return False

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            hook = sys.getprofile()
            sys.setprofile(hook and _PAUSED)
            try:
                kwargs = kwargs or {}
                if not isinstance(func, torch._ops.OpOverload):
                    sys.setprofile(hook)
                    return func(*args, **kwargs)
                if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
                    return NotImplemented  # a subclass comes back here as ops on its parts
                if _is_composite(func):  # autograd takes these apart, except under inference_mode
                    with self:
                        return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
                if func.namespace != "aten":
                    sys.setprofile(hook)
                return self.handler(func, args, kwargs)
            finally:
                sys.setprofile(hook)

    return Interceptor


@per_operator
def _is_composite(func: Any) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    own = any(has(func.name(), key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))
    return has(func.name(), torch._C.DispatchKey.CompositeImplicitAutograd) and not own


def intercepted(handler: Handler) -> Any:
    """Return a context in which ``handler(op, args, kwargs)`` runs in place of each op.

    Some gradients, such as that of ``prod``, take another formula in it: it is not for real steps.
    """
    return _interceptor()(handler)


def arguments_of(op: Any) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the op admits to writing to it."""
    return [(each.name, bool(each.alias_info and each.alias_info.is_write)) for each in op._schema.arguments]


@or_else(lambda _: None, "a replay needs room for a second set of gradients")
def own_memory(tensor: Tensor) -> tuple[str, Tensor] | None:
    """Return the attribute that holds a tensor's memory, and its value, unless another tensor may share that.

    The shards of FSDP 2 do share a buffer, but nothing else reads it.
    """
    if hasattr(tensor, "device_mesh") and type(shard := tensor._local_tensor) is Tensor:  # type: ignore[attr-defined]
        return "_local_tensor", shard
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    storage = tensor.untyped_storage()  # which counts as one user
    is_own = torch._C._storage_Use_Count(storage._cdata) <= 2 and storage.resizable()
    is_special = tensor.is_cpu and (storage.is_shared() or tensor.is_pinned())
    return ("data", tensor) if is_own and not is_special else None


_UNTRACED = "a real step cannot be traced, and some causes stay unknown"


@or_else(lambda: (), _UNTRACED)
def _hiders() -> tuple[Callable[[], Any], ...]:
    """Return the contexts that turn the function modes off, and the dispatch modes if there are any."""
    if torch._C._len_torch_dispatch_stack():
        return torch._C.DisableTorchFunction, _python_dispatch()._disable_current_modes
    return (torch._C.DisableTorchFunction,)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide ops from autograd and from every mode: selective checkpointing counts those that it sees."""
    with ExitStack() as stack:
        for hider in (*_hiders(), torch.no_grad):
            stack.enter_context(hider())
        yield


@or_else(lambda *_: None, _UNTRACED)
def _place_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    # All names are looked up first, so that a missing one does not leave the stack emptied.
    pop, push = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    stack = [pop() for _ in range(torch._C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # the mode of set_default_device insists on being lowest
        stack.insert(sum(other is default for other in stack[:1]), mode)
    for each in stack:
        push(each)


def set_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Put a mode beneath this thread's others, or take it out, so that their blocks end in any order."""
    _place_function_mode(mode, on)


@or_else(lambda _: None, "torch.compile may compile the tracer of real steps, which takes time")
def never_compile_alone(function: Callable[..., Any]) -> None:
    """Keep the compiler from making a graph of a function when it is called. It may still inline it."""
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)
