"""Reads the private state of process groups, DDP and both FSDPs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from nanguard._torch import or_else, report_missing

_NO_LEAVES = 'under FSDP a bad step\'s rank may not be known, and policy="drop" skips the step'
DDP_BEFORE_FORWARD, DDP_AFTER_FORWARD = "_pre_forward", "_post_forward"  # its methods around the module's


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def global_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@or_else(lambda group: [], "the ranks talk on the model's device, whatever the backend")
def device_types(group: Any) -> list[str]:
    """List the kinds of device whose tensors a group can carry."""
    return [device.type for device in group._device_types]


def collectives_so_far(group: Any = None) -> int | None:
    """Count the collectives of a group, or of the world's. ``None`` means that this process is on its own.

    The count stays 0 on a backend that keeps none, such as MPI.
    """
    world: Any = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if not (world and world.size() > 1):
        return None
    try:
        return int((group or world)._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0


@or_else(lambda ddp: False, "DDP's join() is not refused, and would hang")
def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


@or_else(lambda ddp: [], "a bad gradient may stay in the state of a DDP comm hook")
def comm_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


@or_else(lambda fsdp: [dist.group.WORLD], "under hybrid sharding, all ranks of the world agree on a step")
def fsdp1_groups(fsdp: Any) -> list[Any]:
    is_hybrid = "HYBRID" in fsdp.sharding_strategy.name
    return list(filter(None, [fsdp.process_group, is_hybrid and fsdp._inter_node_pg]))


@or_else(lambda fsdp: [], _NO_LEAVES)
def fsdp1_leaves(fsdp: Any) -> list[Tensor]:
    return [] if fsdp._flat_param is None else [fsdp._flat_param]


def groups_of(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


@or_else(lambda module: [], _NO_LEAVES)
def fsdp2_leaves(module: Any) -> list[Tensor]:
    """List the unsharded parameters on which backward runs. They exist from the module's first forward on."""
    groups = groups_of(module._get_fsdp_state())
    return [
        each._unsharded_param
        for group in groups
        for each in group.fsdp_params
        if each.sharded_state.name == "UNSHARDED" or hasattr(each, "_unsharded_param")
    ]


@or_else(lambda module: True, "FSDP's gradients are not read before they are clipped or applied")
def fsdp2_is_reducing(module: Any) -> bool:
    """Return whether a backward ends before its reductions do, as after ``set_is_last_backward(False)``."""
    context = module._get_fsdp_state()._state_ctx
    return not context.is_last_backward or bool(getattr(context, "manual_backward_finalization", False))


@contextmanager
def _needed_for_a_replay() -> Iterator[None]:
    """Warn of a missing name, and let the error end the diagnosis, which has no way round it."""
    try:
        yield
    except AttributeError as error:
        report_missing(error, "under FSDP a bad step is not replayed")
        raise


@contextmanager
def unsharded(module: Any) -> Iterator[None]:
    """Gather one FSDP2 module's weights, on every rank together. Inside the block its hooks only cast."""
    with _needed_for_a_replay():
        state = module._get_fsdp_state()
        was_sharded = not any(group.is_unsharded for group in groups_of(state))
        before = state._training_state
        recomputing = type(before).PRE_BACKWARD  # as when a checkpoint is recomputed
    module.unshard()
    state._training_state = recomputing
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
    with _needed_for_a_replay():
        return bool(fsdp1._is_root)


def make_up_forwards(ddp: Any, loss: Tensor, missing: int, is_inside: bool) -> None:
    """Do what DDP would have done around the forwards that an error has cut short or left out.

    The rank can then go on to backward in step with the others.

    Before a forward DDP may broadcast buffers and rebuild its buckets, which the other ranks wait for. After
    it, the reducer is told to expect a backward, and which parameters that will reach. So it is told again
    even after a whole forward, since ``loss`` reaches other parameters than the real output did.
    """
    before: Callable[..., Any] = getattr(ddp, DDP_BEFORE_FORWARD)
    after: Callable[..., Any] = getattr(ddp, DDP_AFTER_FORWARD)
    if is_inside:
        after(loss)
    for _ in range(missing):
        before(loss)
        after(loss)
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])
