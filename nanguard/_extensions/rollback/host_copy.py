"""Copies any value into host memory, and writes it back."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from nanguard._core.copies import TensorCopy, refill
from nanguard._torch.tensors import local
from nanguard._tree import rebuild, tensors_in


class HostCopy:
    """A copy in host memory of any value, such as a tensor or an optimizer's state, to restore many times."""

    def __init__(self, value: Any) -> None:
        self._value = rebuild(value, lambda leaf: leaf if isinstance(leaf, Tensor) else deepcopy(leaf))
        self._copies = [
            TensorCopy(part, local(part).detach().to("cpu", copy=True))
            for tensor in tensors_in(value)
            for part in _parts(tensor)
        ]
        self._lazy = [tensor for tensor in tensors_in(value) if nn.parameter.is_lazy(tensor)]

    def fits(self) -> bool:
        """Return whether every tensor still has the shape that it had."""
        are_lazy = all(map(nn.parameter.is_lazy, self._lazy))
        return are_lazy and all(local(each.tensor).shape == local(each.copy).shape for each in self._copies)

    def restore(self) -> Any:
        """Write the copies back into their tensors, and return the value around those tensors."""
        refill(self._copies)
        return rebuild(self._value, lambda leaf: leaf if isinstance(leaf, Tensor) else deepcopy(leaf))


def _parts(tensor: Tensor) -> list[Tensor]:
    """List the ordinary tensors that hold a tensor's data.

    A subclass such as torchao's is made of codes and scales. It lacks most operators, and its ``to`` may
    ignore ``copy=True``, so only those parts can be copied.
    """
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return []
    if not hasattr(own := local(tensor), "__tensor_flatten__"):
        return [tensor]
    return [part for name in own.__tensor_flatten__()[0] for part in _parts(getattr(own, name))]
