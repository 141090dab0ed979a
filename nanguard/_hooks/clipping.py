"""A tripwire in torch's clip functions.

Scripts import those functions by name, so wrapping them would miss most calls. Two helpers that they call
are wrapped instead, one of them under its public name too, for as long as a guard exists.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from nanguard._measure import preclip
from nanguard._patches import Patches
from nanguard._torch.optim import (
    CLIP_BY_NORM,
    GROUPING,
    PUBLIC_NORM,
    TOTAL_NORM,
    caller_of_helper,
    clip_helper,
    set_clip_helper,
)

_HAVE_LOOKED = (CLIP_BY_NORM, (__name__, "_total_norm"))
_users: set[int] = set()
_originals: dict[str, Callable[..., Any]] = {}


def _total_norm(
    is_a_clip: bool,
    original: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The clip's own norm tells whether to look closer, so a clean step is not scanned for it.

    A norm that the loop asks for may be only for its log, so other tensors in that one decide nothing.
    """
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    looks = preclip.due_before_changing(tensors, mixes=is_a_clip)
    is_usable = looks and norm_type == 2
    for preclip_check, step, _ in looks:  # the norm of shards may take a collective, which must not run again
        is_own = is_a_clip or step.seen.keys() == set(map(id, tensors))
        is_usable = is_usable and is_own and not preclip_check.setup.is_sharded
    norm = original(tensors, norm_type, False, foreach) if is_usable else None
    was_mended = preclip.take(looks, tensors if is_a_clip else (), norm)
    if was_mended or norm is None or (error_if_nonfinite and not norm.isfinite()):
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    return norm


def _around_norm(is_a_clip: bool, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def tripwire(*args: Any, **kwargs: Any) -> Tensor:
        if is_compiling():
            return original(*args, **kwargs)
        return _total_norm(is_a_clip, original, *args, **kwargs)

    return tripwire


def _around_grouping(original: Callable[..., Any]) -> Callable[..., Any]:
    """All the other ways to clip come by here. They do not spread a fault, or show it if they do."""

    def tripwire(lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and caller_of_helper() not in _HAVE_LOOKED:
            preclip.take(preclip.due_before_changing(lists[0]))
        return original(lists, *args, **kwargs)

    return tripwire


_TRIPWIRES: dict[str, Callable[[Any], Callable[..., Any]]] = {
    TOTAL_NORM: functools.partial(_around_norm, True),
    PUBLIC_NORM: functools.partial(_around_norm, False),
    GROUPING: _around_grouping,
}


def _leave(user: int) -> None:
    _users.discard(user)
    while _originals and not _users:
        set_clip_helper(*_originals.popitem())


def trip_on_clipping(patches: Patches) -> None:
    _users.add(id(patches))
    if not _originals:
        for name, around in _TRIPWIRES.items():
            _originals[name] = original = clip_helper(name)
            set_clip_helper(name, functools.wraps(original)(around(original)))
    patches.on_undo(weakref.finalize(patches, _leave, id(patches)))
