"""The global random streams of torch, numpy and Python."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

# These build their state word by word, in 10 and 30 microseconds, so it is taken only for a step that draws.
SLOW_STREAMS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "random": (random.getstate, random.setstate),
    "numpy.random": (partial(np.random.get_state, legacy=False), np.random.set_state),
}


def is_same_state(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same_state(first[key], second[key]) for key in first)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else bool(first == second)


class RandomState:
    __slots__ = ("_device", "_on_device", "_torch", "slow")

    def __init__(self, device: torch.device | None, slow: Iterable[str] = SLOW_STREAMS) -> None:
        """``device`` is the accelerator, if there is one."""
        self._device = device
        self._torch = torch.default_generator.get_state()
        self._on_device = torch.get_device_module(device).get_rng_state(device) if device else None
        self.slow = {name: SLOW_STREAMS[name][0]() for name in slow} if slow else {}

    def by_stream(self) -> dict[str, Any]:
        return {"torch": self._torch, "on_device": self._on_device, **self.slow}

    def moved(self) -> set[str]:
        """The slow streams that have been drawn from since."""
        return {
            name for name, state in self.slow.items() if not is_same_state(state, SLOW_STREAMS[name][0]())
        }

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        if self._device:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        for name, state in self.slow.items():
            SLOW_STREAMS[name][1](state)
