"""One forward of a step, kept until the verdict so that it can be run again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments, rebuild
from nanguard._diagnosis.random_state import RandomState

_version_of = attrgetter("_version")


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        device: torch.device,
        watched: bool,
        clone: bool,
    ) -> None:
        self.function, self.device, self.watched = function, device, watched
        self.loss: Tensor | None = None
        self.obstacle: str | None = None  # why it cannot be replayed
        self._cloned = clone
        self._leaves: list[Tensor] = []
        self.arguments: Arguments = rebuild(arguments, self._hold)
        self._versions = list(map(_version_of, self._leaves))
        self._random = RandomState(device, hurried=True)
        self._autocast = (
            torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        )

    def _hold(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.requires_grad:  # or the graph behind it would stay alive
            leaf = leaf.detach().requires_grad_()
        if not leaf.is_inference():
            self._leaves.append(leaf)
        return fresh_copy(leaf) if self._cloned else leaf

    def was_written_to(self) -> bool:
        return list(map(_version_of, self._leaves)) != self._versions

    def is_intact(self) -> bool:
        return self._cloned or not self.was_written_to()

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """The random state and autocast under which the call ran."""
        self._random.restore()
        with ExitStack() as stack:
            if torch.amp.is_autocast_available(self.device.type):
                enabled = self._autocast is not None
                stack.enter_context(
                    torch.autocast(self.device.type, self._autocast, enabled, cache_enabled=False)
                )
            yield


def fresh_copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy()
