"""Makes a sharded model whole for a while, so that one rank can run it alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def unsharded(module: Any) -> Iterator[None]:
    """For one module of FSDP2's, on every rank together. Inside, its hooks only cast."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    was_sharded, before = not any(group.is_unsharded for group in groups), state._training_state
    module.unshard()
    state._training_state = type(before).PRE_BACKWARD  # as when a checkpoint is recomputed
    try:
        yield
    finally:
        state._training_state = before
        if was_sharded:
            module.reshard()


def is_root(fsdp1: Any) -> bool:
    return bool(fsdp1._is_root)
