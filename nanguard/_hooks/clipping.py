"""A tripwire in torch's clip functions, for loops that call them between backward and step.

Scripts import those functions by name, so wrapping them would miss most calls. All of them first pass
the gradients to one private helper, which is wrapped here for as long as a guard is waiting to look.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

_HELPER = "_group_tensors_by_device_and_dtype"
_original = getattr(clip_grad, _HELPER)
_waiting: set[weakref.WeakMethod] = set()
Listener = Callable[[Sequence[Tensor]], None]


def _tripwire(lists: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for reference in list(_waiting):
            if listener := reference():
                listener(lists[0])
    return _original(lists, *args, **kwargs)


def _forget(reference: weakref.WeakMethod) -> None:
    _waiting.discard(reference)
    if not _waiting:
        setattr(clip_grad, _HELPER, _original)


def listen(listener: Listener) -> None:
    _waiting.add(weakref.WeakMethod(listener, _forget))
    setattr(clip_grad, _HELPER, _tripwire)


def stop_listening(listener: Listener) -> None:
    _forget(weakref.WeakMethod(listener))
