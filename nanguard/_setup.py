"""What is being trained: models, optimizers, and how they are spread over ranks."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanguard._deepspeed import Engine
from nanguard._incident import refusal
from nanguard._measure.ranks import Ranks, Shard, global_rank, world_size
from nanguard._names import is_a, named_modules, named_parameters

_T = TypeVar("_T")


def alive(cls: type[_T]) -> list[_T]:
    """Every instance in the process, for objects that point at the model and not the reverse. Slow."""
    return [thing for thing in gc.get_objects() if type.__subclasscheck__(cls, type(thing))]


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer beneath a framework's proxy."""
    while is_a(optimizer, "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def layers_of(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those that it wraps. Any of them may hold state."""
    yield optimizer
    for inner in list(vars(optimizer).values()):
        if isinstance(inner, torch.optim.Optimizer) and optimizer not in vars(inner).values():
            yield from layers_of(inner)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Setup:
    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        *,
        scaler: Any = None,
        process_group: Any = None,
        schedulers: Sequence[Any] = (),
        averages: Sequence[nn.Module] = (),
    ) -> None:
        self.models = list(models)
        self.optimizers = [unwrap_optimizer(optimizer) for optimizer in optimizers]
        # These proxies inherit zero_grad, and do not pass the call on to the optimizer.
        self.proxies = [
            each if is_a(each, "LightningOptimizer", "_FabricOptimizer") else None for each in optimizers
        ]
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.schedulers = list(schedulers)
        self.averages = list(averages)  # moving averages of the weights that the framework updates
        self._process_group = process_group
        self.modules = named_modules(self.models)
        engines = [Engine(module) for _, module in self.modules if is_a(module, "DeepSpeedEngine")]
        if len(engines) > 1:
            raise refusal("several DeepSpeed engines at once", "give each its own guard")
        self.engine = engines[0] if engines else None
        if self.engine:
            self.optimizers = [self.engine.optimizer]
        for optimizer in self.optimizers:
            if any(isinstance(layer, torch.optim.LBFGS) for layer in layers_of(optimizer)):
                raise refusal(
                    "LBFGS", "it moves the weights between evaluations, so a step cannot be skipped"
                )
        self.refresh()

    def refresh(self) -> None:
        """Look the tensors up again. Too slow for every step; see ``is_stale``."""
        self.modules = named_modules(self.models)
        self.fsdp1: list[Any] = [
            module for _, module in self.modules if is_a(module, "FullyShardedDataParallel")
        ]
        self._sizes = self._group_sizes()
        named = named_parameters(self.modules)
        self.names = {id(parameter): name for name, parameter in named}
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        stepped = [parameters_of(optimizer) for optimizer in self.optimizers]
        for index, parameters in enumerate(stepped):
            for position, parameter in enumerate(parameters):
                if id(parameter) not in self.names:
                    self.names[id(parameter)] = f"optimizer[{index}].params[{position}]"
                    self.parameters.append(parameter)
        # A parameter that no optimizer holds belongs to all: it may feed master weights, or be clipped along.
        owned = [set(map(id, parameters)) for parameters in stepped]
        anyones = set().union(*owned)
        self.scopes = [[p for p in self.parameters if id(p) in own or id(p) not in anyones] for own in owned]
        self.meshes = {p.device_mesh for p in self.parameters if hasattr(p, "device_mesh")}
        self.fsdp2 = [module for _, module in self.modules if is_a(module, "FSDPModule")]
        self.is_sharded = bool(self.fsdp1 or self.fsdp2 or self.meshes or self.engine)

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]

    def is_stale(self) -> bool:
        return self._group_sizes() != self._sizes

    def leaves(self) -> list[Tensor]:
        """The tensors in which backward accumulates gradients."""
        flat = [module._flat_param for module in self.fsdp1 if module._flat_param is not None]
        found = {id(leaf): leaf for leaf in (*self.parameters, *flat) if not nn.parameter.is_lazy(leaf)}
        return list(found.values())

    def gradients(self, index: int) -> list[tuple[Tensor, Tensor]]:
        """Parameter and gradient, for all that this rank holds of one optimizer's."""
        if self.engine and self.engine.partitions:
            return self.engine.gradients()
        return [(p, gradient) for p in self.scopes[index] if (gradient := p.grad) is not None]

    def shard(self, tensor: Any, is_gradient: bool = False) -> Shard:
        if hasattr(tensor, "device_mesh"):
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
            return tuple(None if placement.is_replicate() else at for placement, at in places)
        if self.fsdp1:
            fsdp = self.fsdp1[0]
            return None if fsdp.sharding_strategy.name == "NO_SHARD" else fsdp.rank
        if (
            self.engine
            and not self.engine.gradients_are_whole
            and (is_gradient or hasattr(tensor, "ds_tensor"))
        ):
            return global_rank()
        return None

    @property
    def device(self) -> torch.device:
        devices = [parameter.device for parameter in self.parameters if not parameter.is_meta]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @cached_property
    def ddp(self) -> list[DistributedDataParallel]:
        """The DDP wrappers around these parameters, even those that the loop keeps to itself."""
        found = [module for _, module in self.modules if isinstance(module, DistributedDataParallel)]
        if found or self.is_sharded or world_size() == 1:
            return found
        built = (ddp for ddp in alive(DistributedDataParallel) if "reducer" in vars(ddp))
        return [ddp for ddp in built if any(id(p) in self.names for p in ddp.module.parameters())]

    @cached_property
    def ranks(self) -> Ranks:
        """Resolved at the first step, as a loop may wrap its model after it has asked for a guard."""
        if world_size() == 1:
            return Ranks()
        if self._process_group is not None:
            return Ranks([self._process_group], self.device)
        groups = [ddp.process_group for ddp in self.ddp]
        for fsdp in self.fsdp1[:1]:
            groups += filter(None, [fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)])
        for mesh in sorted(self.meshes, key=lambda mesh: (-mesh.size(), mesh.mesh_dim_names or ())):
            groups += mesh.get_all_groups()
        return Ranks(groups or [dist.group.WORLD], self.device)

    def is_compiled(self) -> bool:
        return any(
            is_a(module, "OptimizedModule")
            or module._compiled_call_impl
            or getattr(module, "_compiler_ctx", None)
            for _, module in self.modules
        )

    def refuse_join(self) -> None:
        if any(ddp._join_config.enable for ddp in self.ddp):
            raise refusal(
                "DDP's join()",
                "a rank that has joined could not agree on a step. Give the ranks equal inputs",
            )

    def is_accumulating(self) -> bool:
        """Whether the loop is in ``no_sync``, where ranks need not run equally many backwards."""
        return any(not ddp.require_backward_grad_sync for ddp in self.ddp) or any(
            not fsdp._sync_gradients for fsdp in self.fsdp1[:1]
        )
