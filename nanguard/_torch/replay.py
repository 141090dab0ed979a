"""What tracing and replaying need to know of autograd's graph, of tensors and of modules."""

from __future__ import annotations

import inspect
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn


def is_only_returning_gradients() -> bool:
    """Whether the backward that runs on this thread is ``autograd.grad``'s, which writes no ``.grad``."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "grad"


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Higher derivatives use zeros that have no memory. To read one from a dispatch mode is a segfault."""
    return tensor._is_zerotensor()


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def is_compiled_entry(frame: FrameType) -> bool:
    """Whether the frame is the wrapper that ``torch.compile`` puts around a function."""
    code = frame.f_code
    return "saved_dynamic_layer_stack_depth" in code.co_varnames


def module_call_code() -> CodeType:
    return nn.Module._call_impl.__code__
