"""Asks the autograd engine what it is doing, and tells training from code that torch only traces."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, cuda, xpu
from torch.compiler import is_dynamo_compiling

from nanguard._torch import look_up, or_else, report_missing
from nanguard._tree import tensors_in

_first = itemgetter(0)
_WIDER = "diagnosis also searches the batches that no backward has reached"

NO_BACKWARD = -1
_NO_RANK = "a bad step's rank is known only if its loss is non-finite"
_NOT_STAGING = "tracing or exporting a guarded model is not recognised"

# The number of the backward that this thread is running, or NO_BACKWARD.
current_backward = look_up(lambda: torch._C._current_graph_task_id, lambda: NO_BACKWARD, _NO_RANK)
_swap_compiler = look_up(
    lambda: torch._C._dynamo.eval_frame.set_eval_frame, lambda _: True, "every step takes a little longer"
)
_jit_trace = look_up(lambda: torch._C._get_tracing_state, bool, _NOT_STAGING)
_is_in_functorch = look_up(lambda: torch._C._are_functorch_transforms_active, bool, _NOT_STAGING)
_dispatch_modes = look_up(lambda: torch._C._len_torch_dispatch_stack, int, _NOT_STAGING)


def engine_entry() -> tuple[Any, str]:
    """Return the module and the name of the function through which every backward enters the engine."""
    if hasattr(torch.autograd, "_engine_run_backward"):
        return torch.autograd, "_engine_run_backward"
    report_missing("_engine_run_backward", "a backward is seen only if it goes by torch.autograd.backward")
    return torch.autograd, "backward"


def _has_backward_frame() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.autograd" for frame, _ in traceback.walk_stack(None))


@or_else(_has_backward_frame, _NO_RANK)
def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != NO_BACKWARD


@or_else(lambda callback: None, "the launcher may miss the first step of a compiled model")
def before_compiling(callback: Callable[..., None]) -> None:
    """Have it called whenever ``torch.compile`` is about to trace, until ``torch.compiler.reset``."""
    handler = torch._dynamo.callback_handler
    if callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


@or_else(lambda: None, "a fault in backward is not traced to its line")
def current_node() -> Any:
    return torch._C._current_autograd_node()


@or_else(lambda callback: None, _NO_RANK)
def when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def may_be_compiled() -> bool:
    """Return whether ``torch.compile`` is tracing this code, or would trace a function that it calls.

    It reads the compiler's callback by taking it out and putting it back. Torch has a getter, but in 2.6 each
    call of it releases a reference that it does not own, and in the end the interpreter crashes.
    """
    if is_dynamo_compiling():
        return True
    if (callback := _swap_compiler(None)) is not None:
        _swap_compiler(callback)
    return callback is not None


def is_capturing() -> bool:
    """Return whether a device's graph is being captured, which forbids every read from that device."""
    if cuda.is_initialized():
        return cuda.is_current_stream_capturing()
    return xpu.is_initialized() and getattr(xpu, "is_current_stream_capturing", bool)()  # not in every torch


def is_staging() -> bool:
    """Return whether ops are being traced, exported or transformed, which would take in the guard's own."""
    return bool(_jit_trace() or _is_in_functorch() or is_capturing() or (_dispatch_modes() and _is_faking()))


@or_else(bool, _NOT_STAGING)
def _is_faking() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))


def next_node_number() -> int:
    """Return the number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_custom_node(kind: type) -> bool:
    """Return whether it is the node of a custom Function, which is also that Function's ``ctx``."""
    return issubclass(kind, torch.autograd.function.BackwardCFunction)


def recomputes(node: Any) -> bool:
    """Return whether it is reentrant checkpointing's node, which runs a forward and a backward of its own."""
    return node.name() == "CheckpointFunctionBackward"


def leaf_of(node: Any) -> Tensor | None:
    """Return the tensor to whose ``.grad`` a node adds, if it does."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def nodes_behind(outputs: Any) -> list[Any]:
    """List the nodes that a backward from these outputs would run."""
    nodes: list[Any] = list({each.grad_fn: None for each in tensors_in(outputs) if each.grad_fn is not None})
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


@or_else(id, _WIDER)
def key_of(node: Any) -> int:
    """Return the number by which ``numbers_behind`` knows a node."""
    return node._sequence_nr()


@or_else(lambda outputs, wanted: list(wanted), _WIDER)
def numbers_behind(outputs: Iterable[Tensor], wanted: Collection[int]) -> list[int]:
    """Return which of these nodes a backward from the outputs would run. Older ones are not visited."""
    oldest, found, seen = min(wanted), [], set()
    nodes = [each.grad_fn for each in outputs]
    for node in nodes:
        if node is not None and (number := node._sequence_nr()) >= oldest and number not in seen:
            seen.add(number)
            if number in wanted:
                found.append(number)
            if number > oldest:
                nodes += map(_first, node.next_functions)
    return found


def leaves_behind(outputs: Any) -> list[Tensor]:
    """List the tensors to whose ``.grad`` a backward from these outputs would add."""
    return [leaf for leaf in map(leaf_of, nodes_behind(outputs)) if leaf is not None]


@or_else(lambda storage: storage.data_ptr(), "diagnosis may take two tensors for one")
def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def _has_no_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.data_ptr()


@or_else(_has_no_memory, "a bad step takes longer")
def is_symbolic_zero(tensor: Tensor) -> bool:
    """Tell the zeros without memory that higher derivatives use. A dispatch mode that reads one crashes."""
    return tensor._is_zerotensor()


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks
