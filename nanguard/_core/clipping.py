"""Has torch's clip functions call the guard before they change a gradient.

Clipping destroys the evidence: it spreads one NaN to every gradient, and turns an Inf into a number. Scripts
import the clip functions by name, so wrapping those would miss most calls. The two helpers that they call are
wrapped instead, one of them under its public name too, for as long as a guard exists.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from nanguard._core import preclip
from nanguard._patches import Patches, SharedPatch
from nanguard._torch import optim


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
    due = preclip.due_before_changing(tensors, mixes=is_a_clip)
    is_usable = due and norm_type == 2
    for check, step, _ in due:  # the norm of shards may take a collective, which must not run twice
        is_own = is_a_clip or step.checked.keys() == set(map(id, tensors))
        is_usable = is_usable and is_own and not check.training.is_sharded
    norm = original(tensors, norm_type, False, *args, **kwargs) if is_usable else None
    were_changed = preclip.run(due, tensors if is_a_clip else (), norm)
    if were_changed or norm is None or (error_if_nonfinite and not norm.isfinite()):
        return original(tensors, norm_type, error_if_nonfinite, *args, **kwargs)
    return norm


def _around_grouping(original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
    """Check before clipping by value or by a given norm, which both sort the gradients by device first."""
    if not is_compiling() and not optim.is_grouping_for_a_norm(_total_norm):
        preclip.run(preclip.due_before_changing(lists[0]))
    return original(lists, *args, **kwargs)


def _install(patches: Patches) -> None:
    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        optim.TOTAL_NORM: partial(_around_norm, True),
        optim.PUBLIC_NORM: partial(_around_norm, False),
        optim.GROUPING: _around_grouping,
    }
    for (module, name), around in wrappers.items():
        if hasattr(module, name):
            patches.wrap_global(module, name, around)


_clip_patch = SharedPatch(_install)


def hook_clipping(patches: Patches) -> bool:
    """Wrap the helpers until ``patches`` are undone. Return whether this torch has them all."""
    _clip_patch.use(patches)
    return optim.has_clip_helpers()
