"""The global random streams of torch, numpy and Python, saved cheaply enough for every step."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

_TWISTER_BYTES = 625 * 4
_numpy_generator = np.random.get_bit_generator  # type: ignore[attr-defined]
_numpy_state = partial(np.random.get_state, legacy=False)


class _Twister:
    """numpy and Python build their state word by word, so it is asked for only while the stream is in use.

    The generator's memory is read only to tell whether it has changed.
    """

    def __init__(self, get_state: Callable[[], Any], owner: object, address: int, size: int) -> None:
        self._get_state, self.owner = get_state, owner
        self._memory = (ctypes.c_char * size).from_address(address)
        self._seen, self._moved = b"", True

    def state(self) -> Any:
        now = self._memory.raw
        moved = now != self._seen
        if moved or self._moved:  # once more, as every other normal draw only uses up a spare one
            self._state, self._seen, self._moved = self._get_state(), now, moved
        return self._state


def _follow_python() -> _Twister:
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    header, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return _Twister(random.getstate, generator, id(generator) + header, end - header)


def _follow_numpy() -> _Twister | None:
    generator = _numpy_generator()
    if type(generator) is not np.random.MT19937:
        return None
    return _Twister(_numpy_state, generator, generator.ctypes.state_address, _TWISTER_BYTES)


_python, _numpy = _follow_python(), _follow_numpy()


class RandomState:
    def __init__(self, device: torch.device, hurried: bool = False) -> None:
        self._device = device
        self._torch = torch.default_generator.get_state()
        self._on_device = None
        if device.type != "cpu":
            self._on_device = torch.get_device_module(device).get_rng_state(device)
        self._python = _python.state() if hurried else random.getstate()
        if hurried and _numpy and _numpy.owner is _numpy_generator():
            self._numpy = _numpy.state()
        else:
            self._numpy = _numpy_state()

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        np.random.set_state(self._numpy)
        random.setstate(self._python)
