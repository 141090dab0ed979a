"""Reads the private state of process groups, DDP and both FSDPs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from nanguard._torch import or_else

_NO_LEAVES = 'under FSDP a bad step\'s rank may not be known, and policy="drop" skips the step'


@or_else(lambda group: [], "the ranks talk on the model's device, whatever the backend")
def device_types(group: Any) -> list[str]:
    """List the kinds of device whose tensors a group can carry."""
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


@or_else(lambda ddp: False, "DDP's join() is not refused, and would hang")
def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


@or_else(lambda ddp: [], "a bad gradient may stay in the state of a DDP comm hook")
def comm_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def fsdp1_groups(fsdp: Any) -> list[Any]:
    return [group for group in (fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)) if group]


@or_else(lambda fsdp: [], _NO_LEAVES)
def fsdp1_leaves(fsdp: Any) -> list[Tensor]:
    return [] if fsdp._flat_param is None else [fsdp._flat_param]


@or_else(lambda module: [], _NO_LEAVES)
def fsdp2_leaves(module: Any) -> list[Tensor]:
    """List the unsharded parameters on which backward runs. They exist from the module's first forward on."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    found = (getattr(each, "_unsharded_param", None) for group in groups for each in group.fsdp_params)
    return [leaf for leaf in found if leaf is not None]


@or_else(lambda module: True, "FSDP's gradients are not read before they are clipped or applied")
def fsdp2_is_reducing(module: Any) -> bool:
    """Return whether a backward ends before its reductions do, as after ``set_is_last_backward(False)``."""
    context = module._get_fsdp_state()._state_ctx
    return not context.is_last_backward or bool(getattr(context, "manual_backward_finalization", False))


@contextmanager
def unsharded(module: Any) -> Iterator[None]:
    """Gather one FSDP2 module's weights, on every rank together. Inside the block its hooks only cast."""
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


@or_else(lambda *_: [], "the stages of a pipeline agree on a step only if you pass process_group")
def pipeline_groups(instances_of: Callable[[type], list[Any]], parameter_ids: Container[int]) -> list[Any]:
    """Return the group of each pipeline stage that runs one of these parameters. No parameter knows of it."""
    base = importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase
    stages = (each for each in instances_of(base) if vars(each))  # not one that has refused its arguments
    ours = (each for each in stages if any(id(p) in parameter_ids for p in each.submod.parameters()))
    return [stage.group or dist.group.WORLD for stage in ours]


def is_root(fsdp1: Any) -> bool:
    return bool(fsdp1._is_root)
