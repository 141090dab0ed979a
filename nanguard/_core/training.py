"""Describes what is being trained: the models, the optimizers, and how they are spread over the ranks."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanguard._core.ranks import Ranks, Shard, global_rank, world_size
from nanguard._deepspeed import Engine
from nanguard._incident import Refusal
from nanguard._torch import distributed, optim, require
from nanguard._torch.modules import is_a, is_compiled_in_place, named_modules, named_parameters, own_modules
from nanguard._torch.tensors import JOINABLE, SMALL, stamp

_T = TypeVar("_T")
Pairs = list[tuple[Tensor, Tensor]]  # parameter and gradient


def alive(cls: type[_T]) -> list[_T]:
    """List every instance of a class in the process.

    It is slow, and is for objects that the model does not know.
    """
    return [thing for thing in gc.get_objects() if type.__subclasscheck__(cls, type(thing))]


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer beneath a framework's proxy."""
    while is_a(optimizer, "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def layers_of(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and those that it wraps. Any of them may hold state."""
    yield optimizer
    for inner in [*vars(optimizer).values(), *optim.host_optimizers(optimizer)]:
        if isinstance(inner, torch.optim.Optimizer) and optimizer not in vars(inner).values():
            yield from layers_of(inner)


def parameters_of(optimizer: Any) -> list[Tensor]:
    """List an optimizer's parameters, each once: torch only warns about one that is listed twice."""
    return list({id(each): each for group in optimizer.param_groups for each in group["params"]}.values())


def _listed_ids(optimizer: Any) -> list[int]:
    ids: list[int] = []
    for group in optimizer.param_groups:
        ids += map(id, group["params"])
    return ids


class Training:
    """The models and optimizers that one guard protects, and all that it has looked up about them.

    Attributes:
        models: The models, with their wrappers.
        optimizers: The optimizers, without a framework's proxies.
        proxies: For each, a proxy whose ``zero_grad`` does not reach the optimizer's, or ``None``.
        scaler: The GradScaler of the gradients at hand, if there is one.
        scaler_keys: For each optimizer, the object by which the scaler knows it.
        schedulers: The schedulers that the framework knows of.
        averages: The moving averages of the weights that the framework updates.
        other_names: What ``exempt`` may name beside parameters and buffers.
        engine: The DeepSpeed engine, if there is one.
        modules: Every module, with its name in the unwrapped model.
        module_ids: The ids of their children, by which a change is seen.
        fsdp1: The modules that are FSDP 1's wrappers.
        fsdp2: The modules that ``fully_shard`` was applied to.
        meshes: The device meshes of the parameters that are DTensors.
        stepped_ids: For each optimizer, the ids of its parameters.
        parameters: Every parameter of the models and of the optimizers.
        names: Their names, by id.
        outside: For each optimizer, its parameters that are in no model.
        unreached: Those that no backward has reached, by id. They may be master copies of the model's
            weights.
        is_sharded: Whether a rank holds only a part of the weights or the gradients.
        is_small: For each optimizer, whether its gradients are so few that one copy is the fastest way to
            read them.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        *,
        scaler: Any = None,
        process_group: Any = None,
        is_alone: bool = False,
        schedulers: Sequence[Any] = (),
        averages: Sequence[nn.Module] = (),
        other_names: Sequence[str] = (),
    ) -> None:
        self.models = list(models)
        self.optimizers = [unwrap_optimizer(optimizer) for optimizer in optimizers]
        self.proxies = [
            each if is_a(each, "LightningOptimizer", "_FabricOptimizer") else None for each in optimizers
        ]
        self.scaler_keys = list(self.optimizers)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.schedulers = list(schedulers)
        self.averages = list(averages)
        self.other_names = list(other_names)
        self._process_group = process_group
        self._is_alone = is_alone  # the other ranks train other models, or none
        require("any step", lambda: named_modules(self.models))
        self.modules = named_modules(self.models)
        engines = [Engine(module) for _, module in self.modules if is_a(module, "DeepSpeedEngine")]
        if len(engines) > 1:
            raise Refusal("several DeepSpeed engines at once", "give each its own guard")
        self.engine = engines[0] if engines else None
        if self.engine:
            self.optimizers = [self.engine.optimizer]
        for optimizer in self.optimizers:
            if any(isinstance(layer, torch.optim.LBFGS) for layer in layers_of(optimizer)):
                raise Refusal(
                    "LBFGS", "it moves the weights between evaluations, so a step cannot be skipped"
                )
        require("any step", lambda: stamp([torch.empty(0)]))
        self._is_opacus = list(map(optim.is_opacus, self.optimizers))
        self._is_offloaded = list(map(optim.is_offloaded, self.optimizers))
        for optimizer in filter(optim.is_offloaded, self.optimizers):
            optim.require_offload_state(optimizer)
        self.unreached: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look the modules and parameters up again. It is slow, so ``has_other_*`` say when it is needed."""
        self.modules = named_modules(self.models)
        children = [own_modules(module).values() for _, module in self.modules]  # live views
        self._children, self._no_children = [c for c in children if c], [c for c in children if not c]
        self.module_ids = [*map(id, chain(*children))]
        self.fsdp1: list[Any] = [m for _, m in self.modules if is_a(m, "FullyShardedDataParallel")]
        self.fsdp2 = [module for _, module in self.modules if is_a(module, "FSDPModule")]
        self._find_parameters()
        self.meshes = {p.device_mesh for p in self.parameters if hasattr(p, "device_mesh")}
        self.is_sharded = bool(self.fsdp1 or self.fsdp2 or self.meshes or self.engine)
        self.is_small = list(map(self._is_small, range(len(self.optimizers))))

    def _find_parameters(self) -> None:
        """Name the parameters of the models and of the optimizers, and find those that are in no model."""
        named, known = named_parameters(self.modules), self.names
        self.names = {id(parameter): name for name, parameter in named}
        stepped = [parameters_of(optimizer) for optimizer in self.optimizers]
        self.stepped_ids = list(map(_listed_ids, self.optimizers))
        held = {key for ids in self.stepped_ids for key in ids}
        self._unheld = [parameter for _, parameter in named if id(parameter) not in held]
        self.outside = [[p for p in parameters if id(p) not in self.names] for parameters in stepped]
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        for index, parameters in enumerate(stepped):
            for position, parameter in enumerate(parameters):
                if id(parameter) not in self.names:
                    self.names[id(parameter)] = f"optimizer[{index}].params[{position}]"
                    self.parameters.append(parameter)
        self.unreached = {
            id(p): p
            for parameters in self.outside
            for p in parameters
            if id(p) in self.unreached or not known or (id(p) not in known and p.grad is None)
        }

    def _is_small(self, index: int) -> bool:
        if self.is_sharded or self._is_opacus[index] or self.outside[index]:
            return False
        parameters = parameters_of(self.optimizers[index])
        are_plain = all(type(p) is nn.Parameter and p.is_cpu and p.dtype in JOINABLE for p in parameters)
        return are_plain and sum(map(Tensor.numel, parameters)) <= SMALL

    def name_of(self, parameter: Tensor) -> str:
        return self.names.get(id(parameter), "(outside the model, and clipped with it)")

    def layers(self) -> list[Any]:
        """List the optimizers, and all those that they wrap."""
        return [layer for optimizer in self.optimizers for layer in layers_of(optimizer)]

    def has_other_modules(self) -> bool:
        """Return whether a module has been added, replaced or removed since ``refresh``."""
        return any(self._no_children) or [*map(id, chain(*self._children))] != self.module_ids

    def has_other_parameters(self, index: int) -> bool:
        """Return whether an optimizer's parameters have changed since ``refresh``."""
        return _listed_ids(self.optimizers[index]) != self.stepped_ids[index]

    def leaves(self) -> list[Tensor]:
        """List the tensors in which backward accumulates gradients. Under FSDP they are no parameters."""
        flat = (leaf for module in self.fsdp1 for leaf in distributed.fsdp1_leaves(module))
        unsharded = (leaf for module in self.fsdp2 for leaf in distributed.fsdp2_leaves(module))
        found = {id(leaf): leaf for leaf in (*self.parameters, *flat, *unsharded)}
        return [leaf for leaf in found.values() if not nn.parameter.is_lazy(leaf)]

    def gradients(self, index: int) -> list[Tensor]:
        """List this rank's part of the gradients that an optimizer would apply, or builds its own from."""
        if self.engine or self.unreached or self._is_opacus[index] or self._is_offloaded[index]:
            return [gradient for _, gradient in self.pairs(index)]
        gradients = {}  # by id, as a parameter may be listed twice
        for group in self.optimizers[index].param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    gradients[id(gradient)] = gradient
        return list(gradients.values())

    def pairs(self, index: int) -> Pairs:
        """List the same gradients, each with its parameter."""
        if self.engine and self.engine.partitions:
            return self.engine.gradients()
        parameters = parameters_of(self.optimizers[index])
        if self._is_offloaded[index]:
            return optim.offloaded_gradients(self.optimizers[index], parameters)
        if self._is_opacus[index]:
            return optim.per_sample_gradients(parameters)
        if self.unreached and any(id(parameter) in self.unreached for parameter in self.outside[index]):
            parameters = self._unheld + parameters
        return [(parameter, gradient) for parameter in parameters if (gradient := parameter.grad) is not None]

    def shard(self, tensor: Any, is_gradient: bool = False) -> Shard:
        """Return a key that is equal on the ranks that hold the same part of a tensor."""
        if hasattr(tensor, "device_mesh"):
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
            return tuple(None if placement.is_replicate() else at for placement, at in places)
        if self.fsdp1:
            fsdp = self.fsdp1[0]
            return None if fsdp.sharding_strategy.name == "NO_SHARD" else fsdp.rank
        partitioned = self.engine and not self.engine.gradients_are_whole
        return global_rank() if partitioned and (is_gradient or hasattr(tensor, "ds_tensor")) else None

    def copies(self, gradient: Any) -> float:
        """Return how many ranks hold this same part of a gradient."""
        if hasattr(gradient, "device_mesh"):
            sizes = zip(gradient.placements, gradient.device_mesh.shape, strict=True)
            return self.ranks.size / math.prod(
                size for placement, size in sizes if not placement.is_replicate()
            )
        if self.shard(gradient, is_gradient=True) is None:
            return self.ranks.size
        return self.ranks.size / self.fsdp1[0].world_size if self.fsdp1 else 1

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
        """The ranks that must agree on a step.

        They are found at the first step, as a loop may wrap its model late.
        """
        if world_size() == 1 or self._is_alone:
            return Ranks()
        if self._process_group is not None:
            return Ranks([self._process_group], self.device)
        groups = [ddp.process_group for ddp in self.ddp]
        for fsdp in self.fsdp1[:1]:
            groups += distributed.fsdp1_groups(fsdp)
        for mesh in sorted(self.meshes, key=lambda mesh: (-mesh.size(), mesh.mesh_dim_names or ())):
            groups += mesh.get_all_groups()
        if groups and "torch.distributed.pipelining" in sys.modules:
            groups += distributed.pipeline_groups(alive, self.names)
        return Ranks(groups or [dist.group.WORLD], self.device)

    def find_ranks_again(self) -> None:
        """Forget what was found for a backward before the first step, such as a trial before DDP."""
        for name in ("ddp", "ranks"):
            vars(self).pop(name, None)

    def is_compiled(self) -> bool:
        return any(
            is_a(module, "OptimizedModule") or is_compiled_in_place(module) for _, module in self.modules
        )

    def is_reducing(self) -> bool:
        """Return whether the gradients may not be read yet, although backward has ended."""
        if self.engine or any(map(distributed.fsdp2_is_reducing, self.fsdp2[:1])):
            return True
        return any(getattr(ddp, "require_manual_backward_finalization", False) for ddp in self.ddp)
