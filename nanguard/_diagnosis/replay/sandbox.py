"""Sets up the process for a replay and restores it afterwards, and gathers FSDP's weights for one.

The sandbox patches classes and functions of torch's and Python's, since the instances that a watched function
will reach cannot be known beforehand. The patches last for one replay, and other threads get the originals.
"""

from __future__ import annotations

import builtins
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanguard._core.copies import Slot, TensorCopy
from nanguard._core.kernels import local
from nanguard._core.replaying import is_replaying, replaying
from nanguard._core.training import Training
from nanguard._diagnosis.calls import Call, RandomState
from nanguard._diagnosis.replay.containment import ContainedTracer, UndoingTracer
from nanguard._diagnosis.replay.outputs import MutedStream, only_for_reading
from nanguard._diagnosis.replay.python_state import PythonStateSaver
from nanguard._patches import replaced
from nanguard._torch import distributed
from nanguard._torch.modules import is_a, named_modules, own_buffers, own_parameters
from nanguard._tree import rebuild

_MOST_HOST_BYTES = 2 << 30
_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"


_one_at_a_time = threading.RLock()


class _MatchesInReplay(type):
    """Makes every class count as a subclass, on a thread that is running a replay."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_replaying()


class _AnyWarningOfAReplay(Warning, metaclass=_MatchesInReplay):
    """A category for a warnings filter that matches every warning of a replay.

    The real step has given those warnings already. ``catch_warnings`` would silence the other threads too.
    """


def in_replay(owner: Any, name: str, stand_in: Callable[..., Any]) -> Any:
    """Return a context in which a replay that calls ``owner.name`` gets ``stand_in`` instead."""
    original = getattr(owner, name)
    return replaced(owner, name, lambda *a, **k: (stand_in if is_replaying() else original)(*a, **k))


def _forward_without_ddp(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """Call the module inside DDP, whose own forward would broadcast buffers and prepare a reduction."""
    if self.device_ids:
        device = torch.device(self.device_type, self.device_ids[0])
        args, kwargs = rebuild((args, kwargs), lambda x: x.to(device) if isinstance(x, Tensor) else x)
    return self.module(*args, **kwargs)


def _forward_on_one_thread(self: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
    """Run ``nn.DataParallel``'s chunks one after another on its first device.

    It would run its replicas on threads of their own, where the tracer sees nothing and nothing is undone.
    """
    if not self.device_ids:
        return self.module(*args, **kwargs)
    chunks = self.scatter(args, kwargs, [self.device_ids[0]] * len(self.device_ids))
    results = [self.module(*each, **named) for each, named in zip(*chunks, strict=True)]
    return results[0] if len(self.device_ids) == 1 else self.gather(results, self.output_device)


def _checkpoint_without_reentry(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Run a reentrant checkpoint as a non-reentrant one, since the former would write to ``.grad``."""
    return checkpointing.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


def _ctc_loss_on_one_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Move lengths from the host to the device. Under a dispatch mode, torch divides by them as they are."""
    moved = (each.to(args[0].device) if isinstance(each, Tensor) else each for each in args)
    return original(*moved, **kwargs)


def parameters_now(training: Training) -> list[Tensor]:
    """Return the parameters that a forward would use. A gathered model holds others than its optimizer."""
    if not training.is_sharded:
        return training.parameters
    held = (each for _, module in training.modules for each in own_parameters(module).values())
    return list({id(each): each for each in held if each is not None}.values())


def accelerators(training: Training) -> set[torch.device]:
    """Return the devices other than the CPU that a replay may draw random numbers on.

    These are the model's. If no model is known, they are all that the process has begun to use.
    """
    if training.parameters:
        return {each for each in {p.device for p in training.parameters} if each.type not in ("cpu", "meta")}
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", lambda: True)():
        return set()
    return {torch.device(kind.type, index) for index in range(torch.accelerator.device_count())}


@dataclass
class Sandbox:
    """What ``sandbox`` has seen of a replay. The fields are set when the block is left.

    Attributes:
        changed_state: Whether the replay changed any Python object.
        streams_drawn: The slow random streams that it drew from.
    """

    changed_state: bool = False
    streams_drawn: set[str] = field(default_factory=set)


@contextmanager
def sandbox(
    training: Training,
    buffers: Iterable[tuple[Slot, TensorCopy]],
    tracer: UndoingTracer,
    state_saver: PythonStateSaver,
    function: Callable[..., Any],
    arguments: Iterable[Any],
) -> Iterator[Sandbox]:
    """Run the block with the buffers as they were before the step, and undo all that it changes.

    That covers the random streams, tensors, and the Python objects that the model, ``function``, its
    ``arguments`` and the global variables of its code lead to. Only a ``ContainedTracer`` keeps the block
    from talking to other ranks.
    """
    with _one_at_a_time, ExitStack() as stack:
        box = Sandbox()
        random = RandomState(None)
        stack.enter_context(replaying())
        stack.callback(random.restore)
        for device in accelerators(training):
            stack.callback(RandomState(device, ()).restore)
        stack.callback(tracer.undo_writes)
        with ExitStack() as swaps:
            stack.callback(lambda: setattr(box, "changed_state", state_saver.restore()))
            state_saver.save_roots(
                (*(module for _, module in training.modules), *parameters_now(training), function)
            )
            state_saver.save_roots(filter(None, (own_buffers(module) for _, module in training.modules)))
            state_saver.save_arguments(arguments)
            for (module, name), saved in buffers:
                now = dict(own_buffers(module).items()).get(name)
                if now is not None and saved.copy is not None and local(now).shape == saved.copy.shape:
                    swaps.callback(own_buffers(module).__setitem__, name, now)
                    own_buffers(module)[name] = saved.copy.to(now.device, copy=True)
            if is_alone := isinstance(tracer, ContainedTracer):
                state_saver.on_unseen_write = tracer.before_unseen_write
                install_stand_ins(swaps, tracer, training)
            isolate(swaps, may_abort=is_alone)
            swaps.callback(lambda: box.streams_drawn.update(random.moved()))
            yield box


def install_stand_ins(stack: ExitStack, tracer: ContainedTracer, training: Training) -> None:
    """Make a replay run with no wrapper that talks to other ranks, starts threads or writes ``.grad``."""
    for kind in set(map(type, training.fsdp1)):
        stack.enter_context(
            in_replay(kind, "forward", lambda self, *args, **kwargs: self.module(*args, **kwargs))
        )
    if engine := training.engine:
        for name, stand_in in engine.stand_ins().items():
            stack.enter_context(in_replay(type(engine.engine), name, stand_in))
    stack.enter_context(in_replay(DistributedDataParallel, "forward", _forward_without_ddp))
    stack.enter_context(in_replay(nn.DataParallel, "forward", _forward_on_one_thread))
    stack.enter_context(in_replay(checkpointing.CheckpointFunction, "apply", _checkpoint_without_reentry))
    stack.enter_context(in_replay(torch, "ctc_loss", partial(_ctc_loss_on_one_device, torch.ctc_loss)))
    for name, stand_in in tracer.collectives.stand_ins().items():
        if hasattr(torch.distributed, name):
            stack.enter_context(in_replay(torch.distributed, name, stand_in))


def isolate(stack: ExitStack, may_abort: bool = True) -> None:
    """Run a replay eagerly on this thread, with its output and its warnings muted, and no file written."""
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    for module in (builtins, io):
        stack.enter_context(in_replay(module, "open", only_for_reading(module.open, may_abort)))
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            stack.enter_context(replaced(sys, name, MutedStream(stream, is_replaying)))
    stack.enter_context(in_replay(logging.Logger, "handle", lambda *_: None))
    filters: Any = warnings.filters
    filters.insert(0, mute := ("ignore", None, _AnyWarningOfAReplay, None, 0))
    stack.callback(lambda: mute in filters and filters.remove(mute))


def other_sharded_modules(training: Training, calls: Sequence[Call]) -> list[nn.Module]:
    """Return the modules of a Trainer's other sharded models, such as DPO's reference model.

    They span the same ranks, and a replay needs them gathered too.
    """
    held = next((vars(call.trainer).values() for call in calls if call.trainer is not None), ())
    models = [each for each in held if isinstance(each, nn.Module) and is_a(each, _FSDP1, _FSDP2)]
    guarded = {id(module) for _, module in training.modules}
    return [module for _, module in named_modules(models) if id(module) not in guarded]


def all_can_gather(training: Training, others: Sequence[nn.Module]) -> bool:
    """Return whether all ranks have room to gather, and know of the same models. All must call this."""
    counts = set(training.ranks.gather(len(others) if has_room(training, others) else None).values())
    return counts == {len(others)}


def has_room(training: Training, others: Sequence[nn.Module] = ()) -> bool:
    """Return whether this rank has memory for the whole weights.

    The margin is wide, since to run out of memory inside a collective would hang the other ranks.
    """
    held = [*training.parameters, *(each for module in others for each in module.parameters(recurse=False))]
    wrappers: list[Any] = [*training.fsdp1, *(each for each in others if is_a(each, _FSDP1))]
    shards = max((each.world_size for each in wrappers), default=1)  # a DTensor knows its whole size
    size = sum(each.numel() * each.element_size() for each in held) * shards
    device = training.device
    if training.is_reducing():
        return False
    if device.type == "cuda":
        return 4 * size < torch.cuda.mem_get_info(device)[0] + _cached_bytes(device)
    return device.type == "cpu" and size <= _MOST_HOST_BYTES


def _cached_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def gathered(training: Training, others: Sequence[Any] = ()) -> Iterator[None]:
    """Run the block with FSDP's weights whole. Every rank must enter it, whichever one replays."""
    with ExitStack() as stack:
        for module in (*training.fsdp2, *(each for each in others if is_a(each, _FSDP2))):
            stack.enter_context(distributed.unsharded(module))
        for root in filter(
            distributed.is_root, (*training.fsdp1, *(each for each in others if is_a(each, _FSDP1)))
        ):
            stack.enter_context(root.summon_full_params(root, writeback=False))
        yield
