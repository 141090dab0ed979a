"""Lowers the learning rate for the length of an update, so that no scheduler sees or undoes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard._patches import Patches
from nanguard._setup import Setup, layers_of


class Rate:
    def __init__(self, setup: Setup, patches: Patches) -> None:
        self._optimizers = setup.optimizers
        self._lowered: list[tuple[dict[str, Any], Any, Any]] = []  # each group, its rate, and the lower one
        patches.on_undo(self.put_back)
        if setup.engine:  # whose own step goes on to the scheduler's
            patches.wrap(setup.optimizers[0], "step", self._step)

    def lower(self, index: int, factor: float) -> None:
        self.put_back()  # the latest update may have raised
        layers = layers_of(self._optimizers[index])
        for group in {id(group): group for layer in layers for group in layer.param_groups}.values():
            if (rate := group.get("lr")) is not None:
                group["lr"] = rate * factor
                self._lowered.append((group, rate, group["lr"]))

    def put_back(self) -> None:
        while self._lowered:
            group, rate, lowered = self._lowered.pop()
            if group["lr"] is lowered:
                group["lr"] = rate

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self.put_back()
