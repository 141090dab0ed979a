"""Explains one call that belongs to no guarded run, so that not even its models are known beforehand.

A first replay shows whether anything is wrong, and which modules the call reaches. ``find_cause`` does the
rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nanguard._core.training import Training
from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.calls import SLOW_STREAMS, Call
from nanguard._diagnosis.errors import ReplayAborted, is_out_of_memory
from nanguard._diagnosis.find_cause import Context, find_cause
from nanguard._diagnosis.history import RunHistory
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.replay.run import Replay, Symptom
from nanguard._diagnosis.replay.sandbox import accelerators
from nanguard._incident import Cause
from nanguard._torch.frames import is_value_check
from nanguard._torch.modules import own_modules


class _CallAsItIs(Call):
    """A call that is replayed with gradients on or off, as they are where it is made."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, device: torch.device) -> None:
        super().__init__(function, arguments, device, watched=True, clone=False, streams=SLOW_STREAMS)
        self._has_grad = torch.is_grad_enabled()

    @contextmanager
    def conditions(self) -> Iterator[None]:
        with super().conditions(), torch.set_grad_enabled(self._has_grad):
            yield


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Cause | None:
    """Call a module or any function under the tracer, and tell where its NaN or Inf came from.

    No guard or optimizer is needed. If the result is a scalar that requires a gradient, or has one as its
    ``loss``, backward is traced too. The function is run several times. Weights, buffers, ``.grad``, global
    variables and the random streams are left as they were, and what it prints or logs is dropped.

    Args:
        function: A module, a method such as ``model.generate``, or a function that reaches its modules in
            any way.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        The cause of a non-finite result or gradient, or of an error that such a value led to. ``None`` if
        there is none. Any other error of the function's comes through.

    Raises:
        RuntimeError: If the function cannot be run without side effects, as when it calls ``backward``,
            reads from an iterator or writes to a file.

    Examples:
        >>> import torch, nanguard
        >>> points = torch.tensor([[3.0, 4.0], [0.0, 0.0]], requires_grad=True)
        >>> cause = nanguard.explain(lambda x: x.square().sum(1).sqrt().mean(), points)
        >>> cause.phase, cause.op, cause.samples
        ('backward', 'sqrt', (1,))
    """
    if not callable(function):
        raise TypeError(f"nanguard.explain takes a function or a module first, not {type(function).__name__}")
    try:
        return explain_call(function, (args, kwargs))
    except ReplayAborted as aborted:
        raise RuntimeError(f"nanguard.explain cannot trace this call, as {aborted}") from None


def explain_call(function: Callable[..., Any], arguments: Arguments) -> Cause | None:
    """Do the work of ``explain``. It raises ``ReplayAborted`` for a call that cannot be replayed."""
    nothing = Training([], [], is_alone=True)
    devices = [tensor.device for _, tensor in inputs(arguments) if not tensor.is_cpu]
    in_use = sorted(accelerators(nothing), key=str)
    call = _CallAsItIs(function, arguments, [*devices, *in_use, torch.device("cpu")][0])
    symptom = Symptom({"loss"}, is_final=True, may_blame_batch=False, is_any_result=True)
    first = Replay(nothing, None, call, symptom)
    try:
        if first.run().sources is None:
            return None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reasons = {"exception"} if is_value_check(error) else ()
        symptom = Symptom(reasons, error=type(error), is_final=True, may_blame_batch=False)
        cause = _search(call, symptom, first)
        if cause is None or not hints.is_known(cause) or not (cause.phase or cause.module):
            raise
        return cause
    return _search(call, symptom, first)


def _search(call: Call, symptom: Symptom, first: Replay) -> Cause | None:
    """Search for the cause, with the modules that the first replay has reached as the models."""
    training = Training(outermost(first.state_saver.modules()), [], is_alone=True)
    if training.device.type != call.device.type and training.parameters:
        call = _CallAsItIs(call.function, call.arguments, training.device)
    history = RunHistory(streams=set(), loaders=Loaders())
    return find_cause([call], symptom, Context(training, None, history)).cause


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the modules that are no part of another. The largest comes first, and keeps its plain names."""
    inner = {
        id(part)
        for module in modules
        for child in own_modules(module).values()
        if child is not None
        for part in child.modules()
    }
    models = [module for module in modules if id(module) not in inner]
    return sorted(models, key=lambda model: -sum(1 for _ in model.modules()))
