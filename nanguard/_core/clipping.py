"""Checks the gradients before a clip changes them, and keeps what it finds for the step.

Clipping destroys the evidence: it spreads one NaN to every gradient, and turns an Inf into a number. Scripts
import the clip functions by name, so wrapping those would miss most calls. The helpers that they call are
wrapped instead, under their public names too.

No other rank is asked here, and the verdict is taken in the step. The clip sees the gradients as they are, so
a script's own test of their norm still works. Only ``policy="zero"`` clamps them first.

On an accelerator, a clip by norm does not wait for the device. Its norm is read with the step's check, and if
that norm is non-finite the clip changes nothing, so the gradients can still be counted then.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from nanguard._core import gradients
from nanguard._core.check import norm_shares
from nanguard._core.guard import open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import SAFE
from nanguard._core.policy import History, decide
from nanguard._core.reports import agree
from nanguard._patches import Patches
from nanguard._torch import optim
from nanguard._torch.autograd import is_staging
from nanguard._torch.tensors import stamp

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment


class _Due(NamedTuple):
    """An optimizer whose gradients have not been checked as they are now."""

    attachment: Attachment
    optimizer: GuardedOptimizer
    gradients: list[Tensor]


def install(patches: Patches) -> None:
    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        optim.TOTAL_NORM: partial(_around_norm, True),
        optim.PUBLIC_NORM: partial(_around_norm, False),
        optim.SCALING: _around_scaling,
        optim.PUBLIC_SCALING: _around_public_scaling,
        optim.GROUPING: _around_grouping,
    }
    for (module, name), around in wrappers.items():
        if hasattr(module, name):
            patches.wrap_global(module, name, around)


def _around_norm(is_a_clip: bool, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return original(*args, **kwargs) if is_compiling() else _total_norm(is_a_clip, original, *args, **kwargs)


def _total_norm(
    is_a_clip: bool,
    original: Callable[..., Tensor],
    /,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Return the total norm, and use it as the check, so that a clean step is not read once more.

    A norm that the loop asks for itself may be only for its log, so other tensors in it decide nothing.
    """
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    due = _due_before_changing(tensors, mixes=is_a_clip)
    is_usable = due and norm_type == 2
    for attachment, optimizer, _ in due:  # the norm of shards may take a collective, which must not run twice
        is_own = is_a_clip or optimizer.step.checked.keys() == set(map(id, tensors))
        is_usable = is_usable and is_own and not attachment.training.is_sharded
    norm = original(tensors, norm_type, False, *args, **kwargs) if is_usable else None
    if norm is not None and not (norm.is_cpu or error_if_nonfinite) and _may_stay_unread(due, tensors):
        due[0].optimizer.step.unread_norm = norm
        return norm
    were_changed = _check(due, tensors if is_a_clip else (), norm)
    if were_changed or norm is None or (error_if_nonfinite and not norm.isfinite()):
        return original(tensors, norm_type, error_if_nonfinite, *args, **kwargs)
    return norm


def _may_stay_unread(due: list[_Due], tensors: list[Tensor]) -> bool:
    """Return whether a clip's norm is one optimizer's alone, and nothing is done about it before the step."""
    (attachment, optimizer, own), *others = due
    is_own = not others and (own is tensors or set(map(id, tensors)) == optimizer.step.checked.keys())
    return is_own and attachment.state.options.policy != "zero" and not attachment.training.scaler


def _around_scaling(
    original: Callable[..., Any], parameters: Any, max_norm: float, norm: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Have the clip multiply by 1 if a norm that nobody has read yet is non-finite."""
    if not (norm.is_cpu or is_compiling()) and any(each.step.unread_norm is norm for _, each in _unread()):
        norm = norm.nan_to_num(0.0, 0.0, 0.0)
    return original(parameters, max_norm, norm, *args, **kwargs)


def _around_public_scaling(
    original: Callable[..., Any],
    parameters: Any,
    max_norm: float,
    total_norm: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Do the same for a clip in two calls, as Accelerate's, whose norm may have more in it than was seen."""
    for _, optimizer in () if is_compiling() or total_norm.is_cpu else _unread():
        step, parameters = optimizer.step, [parameters] if isinstance(parameters, Tensor) else [*parameters]
        is_alike = type(total_norm) is Tensor and not total_norm.ndim
        if is_alike and {id(p.grad) for p in parameters if p.grad is not None} == step.checked.keys():
            assert step.unread_norm is not None
            step.unread_norm = total_norm = total_norm + 0 * step.unread_norm  # non-finite if either is
            return _around_scaling(original, parameters, max_norm, total_norm, *args, **kwargs)
    return original(parameters, max_norm, total_norm, *args, **kwargs)


def _unread() -> list[tuple[Attachment, GuardedOptimizer]]:
    """List the optimizers that have a norm on the device."""
    every = (
        (attachment, each) for attachment in open_attachments() for each in attachment.training.optimizers
    )
    return [(attachment, each) for attachment, each in every if each.step.unread_norm is not None]


def read_norm(attachment: Attachment, optimizer: GuardedOptimizer) -> None:
    """Read a clip's norm that is still on the device, and count the gradients if it is suspect."""
    step = optimizer.step
    if (norm := step.unread_norm) is None:
        return
    step.unread_norm, due = None, _Due(attachment, optimizer, optimizer.gradients())
    if _is_suspect(due, [], norm):
        _count(due, [])
        assert step.found is not None
        # Gradients that the loop has made finite since were never clipped, and must not be applied.
        if not (step.found.bad_gradients or norm.isfinite()):
            step.found = replace(step.found, squares=dict.fromkeys(step.found.squares, math.inf))


def _around_grouping(original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
    """Check before clipping by value or by a given norm, which both sort the gradients by device first."""
    if not is_compiling() and not optim.is_grouping_for_a_norm(_total_norm, _around_scaling):
        check_before_changing(lists[0])
    return original(lists, *args, **kwargs)


def check_now(optimizers: Iterable[GuardedOptimizer]) -> None:
    """Check these optimizers' gradients, as code that the guard cannot see into may change them next."""
    check_before_changing([gradient for optimizer in optimizers for gradient in optimizer.gradients()])


def check_before_changing(tensors: list[Tensor], but: GuardedOptimizer | None = None) -> None:
    """Have every guarded optimizer that holds one of these gradients check its own."""
    _check(_due_before_changing(tensors, but))


def _due_before_changing(
    tensors: list[Tensor], but: GuardedOptimizer | None = None, mixes: bool = False
) -> list[_Due]:
    """List the optimizers that hold one of these gradients, and have not checked it as it is now.

    If the change ``mixes`` the gradients, as clipping by norm does, they must have checked them all.
    """
    due, changing = [], stamp(tensors)
    for attachment in open_attachments():
        # DeepSpeed clips within its step, after the verdict.
        for optimizer in () if attachment.training.engine else attachment.training.optimizers:
            step = optimizer.step
            if step.unread_norm is not None and not changing.keys().isdisjoint(step.checked):
                read_norm(attachment, optimizer)
            if optimizer is but or changing.items() <= step.checked.items():
                continue
            are_these = len(changing) == len(tensors) and changing == step.after_backward
            own = tensors if are_these else optimizer.gradients()
            shared = () if are_these else changing.keys() & map(id, own)
            if are_these or any(mixes or step.checked.get(key) != changing[key] for key in shared):
                if is_staging():
                    return []
                step.checked = changing if are_these else stamp(own)
                due.append(_Due(attachment, optimizer, own))
    return due


def _check(due: Iterable[_Due], together: Sequence[Tensor] = (), norm: Tensor | None = None) -> bool:
    """Run the checks that are due, and return whether they changed any gradient.

    ``together`` are the tensors that are clipped by one norm, and ``norm`` is that norm, if it is known.
    """
    suspects = []
    for each in due:  # all look before any clamps
        step, others = each.optimizer.step, []
        if together and together is not each.gradients and set(map(id, together)) != step.checked.keys():
            others = [tensor for tensor in together if id(tensor) not in step.checked]
        is_whole = not others and (not together or len(together) == len(each.gradients))
        if _is_suspect(each, others, norm if is_whole else None):
            _count(each, others)
            suspects.append(each)
    return bool(suspects) and any([_clamp(each) for each in suspects])  # noqa: C419


def _is_suspect(due: _Due, others: list[Tensor], norm: Tensor | None) -> bool:
    """Return whether the gradients need counting before they are clipped. If not, note their norm.

    ``others`` are clipped together with them. ``norm`` is their own, if the clip has computed it.
    """
    attachment, optimizer, own = due
    training, step = attachment.training, optimizer.step
    scale = optimizer.scale_in_gradients() if training.scaler else None
    if norm is not None and scale is None:
        sizes = [norm.item()]
        share: float | None = sizes[0] / training.ranks.root_of_size
    else:
        others = others + ([] if scale is None else [scale])
        vector, are_norms = norm_shares(training, optimizer, own, others, attachment.wants_norm())
        sizes = vector.tolist()
        factor = 1.0 if scale is None else sizes[-1] or 1.0
        share = math.hypot(*sizes[: len(sizes) - len(others)]) / factor if are_norms else None
    if not sum(sizes) < SAFE:  # as a NaN is not
        return True
    if share is not None and (step.norm is None or share > step.norm):
        step.norm = share
    return False


def _count(due: _Due, others: list[Tensor]) -> None:
    """Keep, for the step, the counts of its gradients and of the others that are clipped with them."""
    training, step = due.attachment.training, due.optimizer.step
    if others:
        training.refresh()
        owners = {id(parameter.grad): parameter for parameter in training.parameters}
        step.clipped_with = [(owners.get(id(each), each), each) for each in others]
    step.found = gradients.count(training, due.optimizer, due.optimizer.pairs() + step.clipped_with)


def _clamp(due: _Due) -> bool:
    """Zero the non-finite elements, if the step would do so had no other rank seen anything."""
    attachment, optimizer, _ = due
    training, options, step = attachment.training, attachment.state.options, optimizer.step
    if options.policy != "zero" or step.found is None:
        return False
    report = agree({0: gradients.with_losses(step, step.found)}, options.check_loss)
    # Whether an overflow is routine depends on the others' losses. Ranks that will step must clamp alike.
    history = History() if training.ranks.size > 1 else attachment.loss_scales.history()
    if (
        decide(report, replace(options, patience=None), history).gradients != "clamp"
        or "gradients" not in report.reasons
    ):
        return False
    gradients.zero(training, optimizer.pairs() + step.clipped_with, report, "clamp")
    step.found = replace(step.found, was_clamped=True)
    step.after_backward = step.checked = stamp(optimizer.gradients())
    return True
