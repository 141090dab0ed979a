"""Reads the private state of optimizers and GradScalers, and finds the helpers of torch's clip functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils
from torch.nn.utils import clip_grad

from nanguard._torch import report_missing, require
from nanguard._torch.modules import is_a
from nanguard._tree import tensors_in

# The helpers of torch's clip functions, each with the module in which they look it up.
_code = attrgetter("__code__")
TOTAL_NORM = clip_grad, "_get_total_norm"
PUBLIC_NORM = utils, "get_total_norm"  # another name for it, by which Accelerate and transformers clip
SCALING = clip_grad, "_clip_grads_with_norm_"
PUBLIC_SCALING = utils, "clip_grads_with_norm_"
GROUPING = clip_grad, "_group_tensors_by_device_and_dtype"


def has_clip_helpers() -> bool:
    missing = [name for module, name in (TOTAL_NORM, SCALING, GROUPING) if not hasattr(module, name)]
    if missing:
        report_missing(missing[0], "the gradients are read once more after each backward")
    return not missing


def is_grouping_for_a_norm(*wrappers: Callable[..., Any]) -> bool:
    """Return whether ``GROUPING`` was called through one of the guard's wrappers of a clip by norm.

    Those have checked the gradients already. Nothing but the stack tells them from ``clip_grad_value_``.
    """
    try:
        # Beyond this function, the two frames of the guard's wrapper, the helper and its no_grad wrapper.
        frame = sys._getframe(5)
    except ValueError:  # the caller is no Python code, such as the autograd engine on a thread of its own
        return False
    return frame.f_code in map(_code, wrappers)


def takes_hooks(optimizer: Any) -> bool:
    """Return whether it can register hooks. Many wrappers never call ``Optimizer.__init__``."""
    try:
        optimizer.register_step_pre_hook(print).remove()
    except AttributeError:
        return False
    return "defaults" in vars(optimizer)


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it was stepped before an optimizer whose step was skipped."""
    optimizer._opt_called = True


def is_offloaded(optimizer: Any) -> bool:
    """Return whether it is torchao's, whose gradients a side stream copies to the host."""
    return is_a(optimizer, "CPUOffloadOptimizer")


def require_offload_state(offloaded: Any) -> None:
    require("this CPUOffloadOptimizer", lambda: offloaded_gradients(offloaded, []))


def offloaded_gradients(offloaded: Any, parameters: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair the model's parameters with the gradients that this optimizer would apply, once they have arrived.

    It waits for the copies only within its step. A host gradient that is not in its queue is not applied, and
    holds an older step's values or uninitialised memory.
    """
    for copied in offloaded.queue.values():
        copied.synchronize()
    on_host = {id(each) for each in offloaded.param_d2h_map.values()}
    pairs = [(each, offloaded.param_d2h_map[each].grad) for each in offloaded.queue]
    return pairs + [(p, p.grad) for p in parameters if id(p) not in on_host and p.grad is not None]


def host_optimizers(optimizer: Any) -> list[Any]:
    """List the optimizers that torchao's keeps, one for each offloaded parameter."""
    held = vars(optimizer).get("optim_dict")
    return list(held.values()) if held and is_offloaded(optimizer) else []


def pass_over_step(optimizer: Any) -> None:
    """Do the bookkeeping of a step that is skipped, for the optimizers that need it."""
    if is_opacus(optimizer):  # use up the step's place in a logical batch, or later ones would end wrongly
        optimizer._is_last_step_skipped = optimizer._check_skip_next_step()
    elif is_offloaded(optimizer):
        optimizer.queue.clear()


def require_scaler_state(scaler: Any) -> None:
    """Refuse a GradScaler whose private state the guard cannot read on this torch."""

    def attempt() -> None:
        scale_of(scaler), has_unscaled(scaler, None)
        scaler._per_optimizer_states.default_factory()["found_inf_per_device"]

    require("a GradScaler", attempt)


def _state(scaler: Any, optimizer: Any) -> dict[str, Any]:
    state: dict[str, Any] = scaler._per_optimizer_states.get(id(optimizer), {})
    return state


def scale_of(scaler: Any) -> Tensor | None:
    scale: Tensor | None = scaler._scale
    return scale


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    return _state(scaler, optimizer).get("stage") is torch.amp.grad_scaler.OptState.UNSCALED


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """Return what ``unscale_`` found, as a tensor of 0 or 1 for each device."""
    return list(_state(scaler, optimizer).get("found_inf_per_device", {}).values())


def unscales_itself(optimizer: Any) -> bool:
    """Return whether it is a fused optimizer, to which the scaler hands gradients that are still scaled."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@cache
def _code_of_step() -> Any:
    return inspect.unwrap(torch.amp.GradScaler.step).__code__  # the launcher wraps it


def is_called_by_a_scaler() -> bool:
    """Return whether ``GradScaler.step`` is on the stack, which the optimizer has no other way to know."""
    frame: FrameType | None = sys._getframe(1)
    step = _code_of_step()
    while frame is not None:
        if frame.f_code is step and frame.f_locals["self"].is_enabled():
            return True
        frame = frame.f_back
    return False


def is_opacus(optimizer: Any) -> bool:
    """Return whether it is Opacus's, which builds ``.grad`` inside its step, from per-sample gradients."""
    return is_a(optimizer, "DPOptimizer")


def per_sample_gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each parameter with its per-sample gradients. Ghost clipping has only ``.grad``."""
    return [
        (parameter, gradient)
        for parameter in parameters
        for gradient in list(tensors_in(getattr(parameter, "grad_sample", None)))
        or tensors_in(parameter.grad)
    ]
