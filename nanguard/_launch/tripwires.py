"""Learns that training is about to begin, before it has changed anything. They are gone once they trip."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nanguard._adapter import Patches, before_compiling, is_guarded, is_staging


class Tripwires:
    def __init__(self, guard: Callable[[weakref.WeakSet[Any], nn.Module | None], None]) -> None:
        """``guard`` gets the optimizers that were waiting, and the module that is about to run, if one is."""
        self._guard = guard
        # Each optimizer keeps its own patches alive.
        self._waiting: weakref.WeakKeyDictionary[Any, Callable[[], Patches | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._on_modules: Patches | None = None

    def wait_for(self, optimizer: Any) -> None:
        if optimizer not in self._waiting:
            patches = Patches()
            if not is_guarded(optimizer):  # its step may be the first sign, if that runs a closure
                patches.wrap(optimizer, "step", functools.partial(self._step, optimizer, patches))
            self._waiting[optimizer] = weakref.ref(patches)
        if self._on_modules is None:
            self._on_modules = Patches()
            self._trip_on_forward(self._on_modules)
        before_compiling(self._before_compiling)

    def forget(self, optimizer: Any) -> None:
        if (reference := self._waiting.pop(optimizer, None)) and (patches := reference()):
            patches.undo()

    def trip(self, called: nn.Module | None = None) -> None:
        if self._on_modules is not None:
            on_modules, self._on_modules = self._on_modules, None
            on_modules.undo()
            waiting = weakref.WeakSet(self._waiting)
            while self._waiting:
                self.forget(next(iter(self._waiting)))
            if waiting:
                self._guard(waiting, called)

    def _before_compiling(self, *_: Any) -> None:
        self.trip()

    def _step(
        self, optimizer: Any, _: Patches, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.trip()
        return optimizer.step(*args, **kwargs)

    def _trip_on_forward(self, patches: Patches) -> None:
        """Not a global hook, which would come too late for the guard's own to see this forward."""
        original = nn.Module.__call__

        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._on_modules is patches and _may_train(module):
                self.trip(module)
            return original(module, *args, **kwargs)

        def undo() -> None:
            if nn.Module.__call__ is call:  # else someone has wrapped it since, and it only calls through
                nn.Module.__call__ = original  # type: ignore[method-assign]

        nn.Module.__call__ = call  # type: ignore[method-assign]
        patches.on_undo(undo)


def _may_train(module: nn.Module) -> bool:
    if torch.is_inference_mode_enabled() or is_staging() or torch.utils.data.get_worker_info():
        return False
    return (torch.is_grad_enabled() or module.training) and next(module.parameters(), None) is not None
