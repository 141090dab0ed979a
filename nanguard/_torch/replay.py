"""What tracing and replaying need to know of autograd's nodes and of tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_custom_node(kind: type) -> bool:
    """Whether it is the node of a custom Function, which is also that Function's ``ctx``."""
    return issubclass(kind, torch.autograd.function.BackwardCFunction)


def recomputes(node: Any) -> bool:
    """Whether it is reentrant checkpointing's, which runs a forward and a backward of its own."""
    return node.name() == "CheckpointFunctionBackward"


def leaf_of(node: Any) -> Tensor | None:
    """The tensor to whose ``.grad`` the node adds."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Higher derivatives use zeros that have no memory. To read one from a dispatch mode is a segfault."""
    return tensor._is_zerotensor()


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks
