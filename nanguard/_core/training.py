"""Describes what is being trained: the models, the optimizers, and how they are spread over the ranks."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanguard._core.guarded_optimizer import GuardedOptimizer, parameters_of
from nanguard._core.ranks import Ranks, Shard
from nanguard._incident import Refusal
from nanguard._torch import distributed, optim, require
from nanguard._torch.distributed import global_rank, world_size
from nanguard._torch.modules import is_a, is_compiled_in_place, named_modules, named_parameters, own_modules
from nanguard._torch.tensors import stamp

if TYPE_CHECKING:
    from nanguard._deepspeed import Engine

_T = TypeVar("_T")


def alive(cls: type[_T]) -> list[_T]:
    """List every instance of a class in the process.

    It is slow, and is for objects that the model does not know.
    """
    return [thing for thing in gc.get_objects() if type.__subclasscheck__(cls, type(thing))]


def layers_of(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and those that it wraps. Any of them may hold state."""
    yield optimizer
    for inner in [*vars(optimizer).values(), *optim.host_optimizers(optimizer)]:
        if isinstance(inner, torch.optim.Optimizer) and optimizer not in vars(inner).values():
            yield from layers_of(inner)


def _engine(module: nn.Module) -> Engine:
    from nanguard._deepspeed import Engine

    return Engine(module)


class Training:
    """The models and optimizers that one guard protects, and all that it has looked up about them.

    Attributes:
        models: The models, with their wrappers.
        optimizers: The optimizers.
        scaler: The GradScaler of the gradients at hand, or the engine's own scaler, if there is one.
        schedulers: The schedulers that the framework knows of.
        averages: The moving averages of the weights that the framework updates.
        other_names: What ``exempt`` may name beside parameters and buffers.
        engine: The DeepSpeed engine, if there is one.
        modules: Every module, with its name in the unwrapped model.
        module_ids: The ids of their children, by which a change is seen.
        fsdp1: The modules that are FSDP 1's wrappers.
        fsdp2: The modules that ``fully_shard`` was applied to.
        meshes: The device meshes of the parameters that are DTensors.
        parameters: Every parameter of the models and of the optimizers.
        names: Their names, by id.
        unheld: The models' parameters that no optimizer holds.
        unreached: The optimizers' parameters that are in no model and that no backward has reached, by id.
            They may be master copies of the model's weights.
        is_sharded: Whether a rank holds only a part of the weights or the gradients.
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
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.schedulers = list(schedulers)
        self.averages = list(averages)
        self.other_names = list(other_names)
        self._process_group = process_group
        self._is_alone = is_alone  # the other ranks train other models, or none
        require("any step", lambda: named_modules(self.models))
        self.modules = named_modules(self.models)
        engines = [_engine(module) for _, module in self.modules if is_a(module, "DeepSpeedEngine")]
        if len(engines) > 1:
            raise Refusal("several DeepSpeed engines at once", "give each its own guard")
        self.engine = engines[0] if engines else None
        self.scaler = self.engine.scaler if self.engine else self.scaler
        given = [self.engine.optimizer] if self.engine else optimizers
        self.optimizers = [GuardedOptimizer(each, number, self) for number, each in enumerate(given)]
        require("any step", lambda: stamp([torch.empty(0)]))
        self.unreached: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look the modules and parameters up again. It is slow, so a clean step does not."""
        self.modules = named_modules(self.models)
        children = [own_modules(module).values() for _, module in self.modules]  # live views
        self._children, self._no_children = [c for c in children if c], [c for c in children if not c]
        self.module_ids = [*map(id, chain(*children))]
        self.fsdp1: list[Any] = [m for _, m in self.modules if is_a(m, "FullyShardedDataParallel")]
        self.fsdp2 = [module for _, module in self.modules if is_a(module, "FSDPModule")]
        self._find_parameters()
        self.meshes = {p.device_mesh for p in self.parameters if hasattr(p, "device_mesh")}
        self.is_sharded = bool(self.fsdp1 or self.fsdp2 or self.meshes or self.engine)
        for optimizer in self.optimizers:
            optimizer.measure_size()

    def _find_parameters(self) -> None:
        """Name the parameters of the models and of the optimizers, and find those that are in no model."""
        named, known = named_parameters(self.modules), self.names
        self.names = {id(parameter): name for name, parameter in named}
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        in_models, held = set(self.names), set[int]()
        for optimizer in self.optimizers:
            parameters, optimizer.parameter_ids = parameters_of(optimizer), optimizer.listed_ids()
            optimizer.outside = [parameter for parameter in parameters if id(parameter) not in in_models]
            held.update(optimizer.parameter_ids)
            for position, parameter in enumerate(parameters):
                if id(parameter) not in self.names:
                    self.names[id(parameter)] = f"optimizer[{optimizer.number}].params[{position}]"
                    self.parameters.append(parameter)
        self.unheld: list[Tensor] = [parameter for _, parameter in named if id(parameter) not in held]
        self.unreached = {
            id(p): p
            for optimizer in self.optimizers
            for p in optimizer.outside
            if id(p) in self.unreached or not known or (id(p) not in known and p.grad is None)
        }

    def name_of(self, parameter: Tensor) -> str:
        return self.names.get(id(parameter), "(outside the model, and clipped with it)")

    def layers(self) -> list[Any]:
        """List the optimizers, and all those that they wrap."""
        return [layer for each in self.optimizers for layer in layers_of(each.optimizer)]

    def has_other_modules(self) -> bool:
        """Return whether a module has been added, replaced or removed since ``refresh``."""
        return any(self._no_children) or [*map(id, chain(*self._children))] != self.module_ids

    def leaves(self) -> list[Tensor]:
        """List the tensors in which backward accumulates gradients. Under FSDP they are no parameters."""
        flat = (leaf for module in self.fsdp1 for leaf in distributed.fsdp1_leaves(module))
        unsharded = (leaf for module in self.fsdp2 for leaf in distributed.fsdp2_leaves(module))
        found = {id(leaf): leaf for leaf in (*self.parameters, *flat, *unsharded)}
        return [leaf for leaf in found.values() if not nn.parameter.is_lazy(leaf)]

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
