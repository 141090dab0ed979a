"""Follows each forward: of a watched function, which returns the loss, or else of the model itself.

The first forward of a step is the moment to save the buffers. All else is up to the extensions.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nanguard._core.extension import Arguments, Forward
from nanguard._core.replaying import is_replaying
from nanguard._torch.autograd import NO_BACKWARD, current_backward, is_staging
from nanguard._torch.modules import is_replica, is_scripted

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment


def _is_training() -> bool:
    return torch.is_grad_enabled() and not is_replaying() and not is_staging()


class _Running(threading.local):
    """The outermost forward of a followed module that this thread is in."""

    forward: Forward | None = None


class ForwardHooks:
    """Runs watched functions, and hooks the forwards of the modules that the loop calls.

    Attributes:
        in_watched_call: Whether a watched function is running, within which no forward counts.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._events = attachment, attachment.events
        self.in_watched_call = False
        self._running = _Running()
        self._at_step = 0  # when the latest outermost forward began

    def follow(self, modules: Iterable[nn.Module]) -> None:
        """Hook these modules. Of a container, which has no forward, hook what it holds."""
        for module in modules:
            if type(module) in (nn.ModuleDict, nn.ModuleList):
                self.follow(module.children())
            elif not is_scripted(module):  # which takes no hook
                self._attachment.patches.before_forward(module, self._before_module)
                self._attachment.patches.after_forward(module, self._after_module)

    def call(self, function: Callable[..., Any], arguments: Arguments, replay: Any = None) -> Any:
        """Run a watched function. ``replay`` stands in for it when a bad step is run again."""
        args, kwargs = arguments
        if self.in_watched_call or not _is_training():
            return function(*args, **kwargs)
        backwards = self._attachment.backwards
        self._begin(forward := Forward(replay or function, "watched"), arguments)
        before, self.in_watched_call = backwards.count, True
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            forward.has_run_backward = backwards.count != before
            if (result := self._events.on_error(forward, error)) is None:
                raise
        finally:
            self.in_watched_call = False
        forward.has_run_backward = backwards.count != before
        for listener in self._events.after_forward:
            listener(forward, result)
        return result

    def note(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Note a function that is about to run on a batch, and whose result the guard will not see."""
        if not self.in_watched_call and _is_training() and current_backward() == NO_BACKWARD:
            self._begin(Forward(function, "unwatched"), (args, {}))

    def _begin(self, forward: Forward, arguments: Arguments) -> None:
        if forward.kind != "evaluation" and self._attachment.buffers.awaits_forward:
            self._attachment.begin_step()
        for listener in self._events.before_forward:
            listener(forward, arguments)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # In a backward, it is a checkpoint's recomputation.
        if self.in_watched_call or is_replaying() or current_backward() != NO_BACKWARD or is_staging():
            return
        outer, trains = self._running.forward, torch.is_grad_enabled()
        steps = self._attachment.state.counters.steps
        # After a KeyboardInterrupt torch calls no hook, so a forward may seem to be running still.
        if (outer and outer.function is not module and steps == self._at_step) or is_replica(module):
            if trains:
                self._begin(Forward(module, "inner"), (args, kwargs))
            return
        self._at_step = steps
        self._begin(forward := Forward(module, "module" if trains else "evaluation"), (args, kwargs))
        self._running.forward = forward

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        """torch calls it for a forward that has raised too, with no result."""
        forward = self._running.forward
        if forward is None or forward.function is not module or is_replaying():
            return
        self._running.forward = None
        if result is None and (error := sys.exc_info()[1]) is not None:
            self._events.on_error(forward, error)
            return
        for listener in self._events.after_forward:
            listener(forward, result)
