"""Explains a crash that a NaN has caused in a script that trains nothing, or that has not begun to.

No guard is on such a script's models. So calls of modules are followed until the first guard is, and a little
is kept of the outermost ones. That stops at ``torch.compile``, which would trace the wrapper.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nanguard._adapter import GuardCore, Patches, is_staging


class _Calling(threading.local):
    """Says for each thread whether it is inside a module's call."""

    is_inside = False


class Inference:
    """Follows the forwards that no guard sees. ``make_core`` is called at the first of them."""

    def __init__(self, make_core: Callable[[], GuardCore]) -> None:
        self._make_core = make_core
        self._core: GuardCore | None = None
        self._calling = _Calling()
        self._patches = Patches()

    def install(self) -> None:
        self._patches.wrap_global(nn.Module, "__call__", self.call_module)
        self._patches.wrap_global(torch, "compile", self._compile)

    def remove(self) -> None:
        self._patches.undo()

    def _compile(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        return original(*args, **kwargs)

    def call_module(
        self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a module, and note the call unless it is within another module's."""
        if torch.compiler.is_compiling() or self._calling.is_inside or is_staging():
            return original(module, *args, **kwargs)
        self._core = self._core or self._make_core()
        self._core.validation.note_forward(module, args, kwargs)
        self._calling.is_inside = True
        try:
            return original(module, *args, **kwargs)
        finally:
            self._calling.is_inside = False

    def explain(self, error: BaseException) -> None:
        """Log the cause of an error and add it to the error's notes, if it is a NaN in one of those calls."""
        self._core = self._core or self._make_core()
        self._core.validation.explain_crash(error)
