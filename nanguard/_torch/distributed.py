"""Process groups, DDP and both FSDPs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor


def device_types(group: Any) -> list[str]:
    """The kinds of device whose tensors the group can carry."""
    return [device.type for device in group._device_types]


def collectives_so_far() -> int | None:
    """Count the collectives of the world's group. ``None`` means that this process is on its own.

    The count stays 0 on a backend that keeps none, such as MPI.
    """
    world: Any = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if not (world and world.size() > 1):
        return None
    try:
        return int(world._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def comm_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def fsdp1_groups(fsdp: Any) -> list[Any]:
    return [group for group in (fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)) if group]


def fsdp1_leaves(fsdp: Any) -> list[Tensor]:
    return [] if fsdp._flat_param is None else [fsdp._flat_param]


def fsdp2_leaves(module: Any) -> list[Tensor]:
    """The unsharded stand-ins on which backward runs. They exist from the module's first forward on."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    found = (getattr(each, "_unsharded_param", None) for group in groups for each in group.fsdp_params)
    return [leaf for leaf in found if leaf is not None]


def fsdp2_is_reducing(module: Any) -> bool:
    """After ``set_is_last_backward(False)``, a backward ends before its reductions do."""
    return not module._get_fsdp_state()._state_ctx.is_last_backward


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
