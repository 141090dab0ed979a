"""torch's process-wide hooks, of which all guards share one of each kind.

torch walks its table of such hooks in place. The collector can free an old guard meanwhile, and an entry that
left the table then would raise in the user's step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nanguard._patches import WeakHook


class GlobalHook:
    def __init__(self, register: Callable[[Any], RemovableHandle]) -> None:
        self._register = register
        self._handle: RemovableHandle | None = None
        self._listeners: list[WeakHook] = []

    def __call__(self, *args: Any) -> None:
        if not is_compiling():
            for listener in self._listeners.copy():
                listener(*args)

    def add(self, method: Callable[..., None]) -> Callable[[], None]:
        """Returns the function that removes it, which is safe in a finalizer."""
        self._listeners.append(listener := WeakHook(method))
        self._handle = self._handle or self._register(self)
        return partial(self._remove, listener)

    def _remove(self, listener: WeakHook) -> None:
        self._listeners.remove(listener)
        handle = self._handle
        # A walk that is at the table's only entry is over. Beside other people's, the hook stays, idle.
        if handle and not self._listeners and len(handle.hooks_dict_ref() or ()) <= 1:
            self._handle = None
            handle.remove()


before_any_step = GlobalHook(register_optimizer_step_pre_hook)
before_any_forward = GlobalHook(register_module_forward_pre_hook)
after_any_forward = GlobalHook(register_module_forward_hook)
