"""A tripwire in torch's clip functions.

Scripts import those functions by name, so wrapping them would miss most calls. Two helpers that they call
are wrapped instead, for as long as a guard exists.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from nanguard import _lookout
from nanguard._patches import Patches
from nanguard._torch.optim import GROUPING, TOTAL_NORM, clip_helper, set_clip_helper

_users: set[int] = set()
_originals: dict[str, Callable[..., Any]] = {}


def _total_norm(
    original: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The clip's own norm tells whether to look closer, so a clean step is not scanned for it."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    looks = _lookout.due_before_changing(tensors, mixes=True)
    is_usable = looks and norm_type == 2
    for lookout, _, _ in looks:  # the norm of shards may take a collective, which one rank must not run again
        is_usable = is_usable and not lookout.setup.is_sharded
    norm = original(tensors, norm_type, False, foreach) if is_usable else None
    if _lookout.take(looks, tensors, norm) or norm is None or (error_if_nonfinite and not norm.isfinite()):
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    return norm


def _grouping(original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
    """All the other ways to clip come by here. They do not spread a fault, or show it if they do."""
    if looks := _lookout.due_before_changing(lists[0]):
        _lookout.take(looks)
    return original(lists, *args, **kwargs)


def _wrap(name: str, around: Callable[..., Any]) -> None:
    _originals[name] = original = clip_helper(name)

    @functools.wraps(original)
    def tripwire(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_compiling() else around(original, *args, **kwargs)

    set_clip_helper(name, tripwire)


def _leave(user: int) -> None:
    _users.discard(user)
    while _originals and not _users:
        set_clip_helper(*_originals.popitem())


def trip_on_clipping(patches: Patches) -> None:
    _users.add(id(patches))
    if not _originals:
        _wrap(TOTAL_NORM, _total_norm)
        _wrap(GROUPING, _grouping)
    patches.on_undo(weakref.finalize(patches, _leave, id(patches)))
