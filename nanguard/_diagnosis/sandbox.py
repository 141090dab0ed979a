"""Keeps a replay from leaving any trace on the run.

This is the one place that changes classes and functions of torch's, and only while a replay runs: the
instances that a watched function will reach cannot be known beforehand. Other threads get the originals.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nanguard._diagnosis.containment import ContainedTracer
from nanguard._diagnosis.keeper import Keeper
from nanguard._diagnosis.random_state import RandomState
from nanguard._measure.kernels import local
from nanguard._patches import replaced
from nanguard._restore.copies import Key, Saved
from nanguard._setup import Setup
from nanguard._torch.modules import own_buffers, own_parameters
from nanguard._tree import rebuild


class _State(threading.local):
    replaying = False


_state = _State()
_one_at_a_time = threading.RLock()


def is_replaying() -> bool:
    return _state.replaying


class _MatchesInReplay(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_replaying()


class _AnyWarningOfAReplay(Warning, metaclass=_MatchesInReplay):
    """The real step has given them. ``catch_warnings`` would silence the other threads too."""


def in_replay(owner: Any, name: str, stand_in: Callable[..., Any]) -> Any:
    original = getattr(owner, name)
    return replaced(owner, name, lambda *a, **k: (stand_in if is_replaying() else original)(*a, **k))


def _forward_without_ddp(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        device = torch.device(self.device_type, self.device_ids[0])
        args, kwargs = rebuild((args, kwargs), lambda x: x.to(device) if isinstance(x, Tensor) else x)
    return self.module(*args, **kwargs)


def _checkpoint_without_reentry(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """The reentrant kind would write to ``.grad``."""
    return checkpointing.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


def parameters_now(setup: Setup) -> list[Tensor]:
    """Those that a forward would use: a model that has been gathered holds others than its optimizer."""
    if not setup.is_sharded:
        return setup.parameters
    held = (each for _, module in setup.modules for each in own_parameters(module).values())
    return list({id(each): each for each in held if each is not None}.values())


@dataclass
class Sandbox:
    keeper: Keeper
    # Known once it is left:
    changed_state: bool = False
    streams_drawn: set[str] = field(default_factory=set)


@contextmanager
def sandbox(
    setup: Setup, buffers: Iterable[tuple[Key, Saved]], tracer: ContainedTracer, roots: Iterable[Any]
) -> Iterator[Sandbox]:
    """Inside, the buffers are as they were before the step. ``roots`` lead to what else must be put back."""
    with _one_at_a_time, ExitStack() as stack:
        box = Sandbox(Keeper(tracer.before_unseen_write))
        random = RandomState(None if setup.device.type == "cpu" else setup.device)
        stack.enter_context(replaced(_state, "replaying", True))
        stack.callback(random.restore)
        stack.callback(tracer.take_back)
        with ExitStack() as swaps:
            stack.callback(lambda: setattr(box, "changed_state", box.keeper.put_back()))
            box.keeper.keep((*(module for _, module in setup.modules), *parameters_now(setup), *roots))
            box.keeper.keep(own_buffers(module) for _, module in setup.modules)
            for (module, name), saved in buffers:
                now = dict(own_buffers(module).items()).get(name)
                if now is not None and saved.copy is not None and local(now).shape == saved.copy.shape:
                    swaps.callback(own_buffers(module).__setitem__, name, now)
                    own_buffers(module)[name] = saved.copy.to(now.device, copy=True)
            _divert(swaps, tracer, setup)
            swaps.callback(lambda: box.streams_drawn.update(random.moved()))
            yield box


def _divert(stack: ExitStack, tracer: ContainedTracer, setup: Setup) -> None:
    for kind in set(map(type, setup.fsdp1)):
        stack.enter_context(
            in_replay(kind, "forward", lambda self, *args, **kwargs: self.module(*args, **kwargs))
        )
    if engine := setup.engine:
        for name, stand_in in engine.stand_ins().items():
            stack.enter_context(in_replay(type(engine.engine), name, stand_in))
    stack.enter_context(in_replay(DistributedDataParallel, "forward", _forward_without_ddp))
    stack.enter_context(in_replay(checkpointing.CheckpointFunction, "apply", _checkpoint_without_reentry))
    for name, stand_in in tracer.peers.stand_ins().items():
        if hasattr(torch.distributed, name):
            stack.enter_context(in_replay(torch.distributed, name, stand_in))
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    filters: Any = warnings.filters
    filters.insert(0, mute := ("ignore", None, _AnyWarningOfAReplay, None, 0))
    stack.callback(lambda: mute in filters and filters.remove(mute))
