"""Runs the function that turns a batch into a loss, in the guard's sight."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from nanguard._diagnosis import is_replaying, loss_in
from nanguard._guard import Core
from nanguard._torch.value_checks import describe, is_value_check

Function = TypeVar("Function", bound=Callable[..., Any])


def watched(function: Function, current_core: Callable[[], Core | None]) -> Function:
    if not callable(function):
        raise TypeError(f"nanguard: watch takes the function that computes the loss, not {function!r}")

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        core = None if torch.compiler.is_compiling() else current_core()
        return call_watched(core, function, args, kwargs) if core else function(*args, **kwargs)

    return cast(Function, wrapper)


def call_watched(
    core: Core,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    replay: Callable[..., Any] | None = None,
) -> Any:
    """``replay`` stands in for ``function`` when a bad step is run again."""
    if core.in_watched_call or not torch.is_grad_enabled() or is_replaying():
        return function(*args, **kwargs)
    core.is_watching = True
    core.begin()
    diagnoser, backwards, error = core.diagnoser, core.backwards, None
    call = diagnoser.note_call(replay or function, args, kwargs) if diagnoser else None
    core.in_watched_call = True
    try:
        result = function(*args, **kwargs)
    except BaseException as raised:
        if not (core.options.skip_errors and is_value_check(raised)):
            if diagnoser:
                diagnoser.stop_tracing()
            raise
        error = describe(raised)
        result = torch.full((), torch.nan, device=core.setup.device, requires_grad=True).clone()
    finally:
        core.in_watched_call = False
    loss = loss_in(result)
    if loss is None:
        return result
    value = loss.detach()
    pending = [call]

    def take_note(*_: Any) -> None:
        if pending:  # once, and then let go of the batch: the loop may keep the loss
            call = pending.pop()
            core.before_backward(value, error)
            if diagnoser and call:
                diagnoser.keep(call, value)

    if core.backwards != backwards:  # it ran backward itself, which a replay must not
        if call:
            call.obstacle = "the watched function runs backward itself"
        take_note()
    elif loss.grad_fn is not None:
        # Only a loss that reaches backward counts: the loop may be evaluating, or may drop the batch.
        loss.grad_fn.register_prehook(take_note)
    return result
