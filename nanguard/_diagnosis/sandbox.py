"""Keeps a replay from leaving any trace on the run.

This is the one place that changes classes, and only while a replay runs: the instances that a watched
function will reach cannot be known beforehand.
"""

from __future__ import annotations

import copy
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanguard._diagnosis.batch import rebuild
from nanguard._diagnosis.lineage import Birth, key_of
from nanguard._diagnosis.random_state import RandomState
from nanguard._diagnosis.tracer import Op, Tracer
from nanguard._measure.kernels import local
from nanguard._patches import replaced
from nanguard._restore.buffers import Key
from nanguard._restore.copies import Saved
from nanguard._setup import Setup
from nanguard._tree import tensors_in

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers", "_parameters", "_modules"}
_state = threading.local()


def is_replaying() -> bool:
    return getattr(_state, "replaying", False)


class Unsafe(BaseException):
    """Ends a replay that must not go on. No ``except Exception`` of the user's can swallow it."""


class ContainedTracer(Tracer):
    """Also stops collectives, and takes back every write to a tensor that is older than the replay."""

    def __init__(self, setup: Setup, heal: Collection[Birth]) -> None:
        super().__init__(setup, heal)
        self.drew_elsewhere = False
        self._own: set[int | None] = set()
        self._undo: dict[object, Callable[[], Any]] = {}

    def own(self, value: Any) -> None:
        self._own.update(map(key_of, tensors_in(value)))

    def before_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op.is_collective:
            raise Unsafe("the step runs a collective")
        node = torch._C._current_autograd_node()
        if type(node).__name__ == "AccumulateGrad":
            raise Unsafe("the step runs backward itself")
        for target in op.writes_to(args, kwargs):
            key = key_of(target)
            place = (key, target.storage_offset(), target.shape, target.stride())
            if key not in self._own and place not in self._undo:
                self._undo[place] = Saved(target, target.detach().clone()).refill
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator):
                self.drew_elsewhere = True
                self._undo[object()] = partial(generator.set_state, generator.get_state())

    def after_op(self, op: Op, result: Any) -> None:
        if not op.written and (op.makes_values or "empty" in op.name) and op.name != "lift_fresh":
            self.own(result)

    def take_back(self) -> None:
        for undo in reversed(self._undo.values()):
            undo()


def _keep_attributes(stack: ExitStack, module: nn.Module) -> None:
    """Counters, lists of outputs and metric states are put back as they are now."""
    attributes = vars(module)
    containers = [attributes] + [
        value
        for name, value in attributes.items()
        if name not in _TORCHS_OWN and type(value) in (list, dict, set, deque)
    ]
    copies = [copy.copy(container) for container in containers]

    def put_back() -> None:
        for container, before in zip(containers, copies, strict=True):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)

    stack.callback(put_back)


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


@contextmanager
def sandbox(setup: Setup, buffers: Iterable[tuple[Key, Saved]], tracer: ContainedTracer) -> Iterator[None]:
    """Inside, the buffers are as they were before the step."""
    with ExitStack() as stack, ExitStack() as found_later:
        stack.enter_context(replaced(_state, "replaying", True))
        stack.callback(RandomState(setup.device).restore)
        stack.callback(tracer.take_back)
        kept = {id(module) for _, module in setup.modules}
        for _, module in setup.modules:
            _keep_attributes(stack, module)
        for parameter in setup.parameters:  # assigning to .data is no op that the tracer would see
            stack.callback(setattr, parameter, "data", parameter.data)
        for (module, name), saved in buffers:
            if saved.tensor is not None and saved.copy is not None and name in module._buffers:
                now = module._buffers[name]
                if now is not None and local(now).shape == saved.copy.shape:
                    module._buffers[name] = saved.copy.to(now.device, copy=True)

        def keep(module: nn.Module, *_: Any) -> None:
            if id(module) not in kept and "_modules" in vars(module):
                kept.add(id(module))
                _keep_attributes(found_later, module)

        if torchmetrics := sys.modules.get("torchmetrics"):
            set_attribute = torchmetrics.Metric.__setattr__

            def set_on_metric(metric: nn.Module, name: str, value: Any) -> None:
                keep(metric)  # update() and forward() set an attribute before they change anything
                set_attribute(metric, name, value)

            stack.enter_context(replaced(torchmetrics.Metric, "__setattr__", set_on_metric))
        stack.callback(nn.modules.module.register_module_forward_pre_hook(keep).remove)
        stack.enter_context(replaced(DistributedDataParallel, "forward", _forward_without_ddp))
        without_reentry = staticmethod(_checkpoint_without_reentry)
        stack.enter_context(replaced(checkpointing.CheckpointFunction, "apply", without_reentry))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the real step has given them
        yield
