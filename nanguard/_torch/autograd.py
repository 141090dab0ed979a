"""The autograd engine, and the ways in which torch may be running code that is not training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

NO_BACKWARD = -1


def current_backward() -> int:
    """The number of the backward that this thread is running, or ``NO_BACKWARD``."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return current_backward() != NO_BACKWARD


def before_compiling(callback: Callable[..., None]) -> None:
    """Have it called whenever ``torch.compile`` is about to trace, until ``torch.compiler.reset``."""
    handler = torch._dynamo.callback_handler
    if callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def current_node() -> Any:
    return torch._C._current_autograd_node()


def when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def may_be_compiled() -> bool:
    """Whether ``torch.compile`` is tracing this code, or would trace a function that it calls."""
    return is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which forbids every read from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_staging() -> bool:
    """Whether ops are being recorded or transformed, so that the guard's own would be taken in too."""
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active() or is_capturing():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))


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
