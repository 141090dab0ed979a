"""Finds a script's models, the optimizers that wrap others, and the moment at which training begins."""

from __future__ import annotations

import gc
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from nanguard._api import (
    Attachment,
    Patches,
    before_compiling,
    is_a,
    is_guarded,
    is_scripted,
    is_staging,
    parameters_of,
    unwrap_optimizer,
    unwrapped,
)

_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")
_SHARE_FOR_COLLECTIONS = 0.02  # of the run's time


class Guarded(NamedTuple):
    """One guard that is on, with what it is on. It keeps them all alive, so nothing stores it."""

    attachment: Attachment  # its hooks
    models: list[nn.Module]  # with their wrappers
    optimizers: list[Any]  # without a framework's proxies


def describe(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> str:
    """Name optimizers and their models by class, as in "2 x Adam on Generator and Critic"."""
    trained = {unwrapped(each): None for each in models if any(p.requires_grad for p in each.parameters())}
    return _class_names(map(unwrap_optimizer, optimizers)) + (
        f" on {_class_names(trained)}" if trained else ""
    )


def _class_names(things: Iterable[Any]) -> str:
    counts = Counter(type(each).__name__ for each in things)
    return " and ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())


# Optimizers


def parameter_ids(optimizers: Iterable[Any]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _is_optimizer(thing: object) -> bool:
    """Tell an optimizer by its class's name, because a framework's proxy need not inherit from torch's."""
    is_named_so = any("Optimizer" in cls.__name__ for cls in type(thing).__mro__)
    return is_named_so and hasattr(thing, "param_groups")


def with_inner_optimizers(optimizer: Any) -> list[Any]:
    """Return an optimizer or a proxy, followed by all the optimizers that it wraps."""
    found = [optimizer]
    for each in found:
        inner = (value for value in list(vars(each).values()) if _is_optimizer(value))
        found += [value for value in inner if not any(value is seen for seen in found)]
    return found


def without_duplicate_layers(optimizers: Sequence[Any]) -> list[Any]:
    """Of a wrapper and what it wraps, keep the side whose ``step`` is called for every parameter."""
    given, left_out = set(map(id, optimizers)), set[int]()
    for outer in optimizers:
        if inner := [each for each in with_inner_optimizers(outer)[1:] if id(each) in given]:
            inner_covers_all = parameter_ids([outer]) <= parameter_ids(inner)
            left_out.update(map(id, [outer] if inner_covers_all else inner))
    return [each for each in optimizers if id(each) not in left_out]


# Models


def is_sharded(model: nn.Module) -> bool:
    has_wrapper = any(is_a(module, *_SHARDING_WRAPPERS) for module in model.modules())
    return has_wrapper or any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def spans_ranks(model: nn.Module) -> bool:
    """Return whether a wrapper, such as DDP or FSDP, shares the model's gradients with other ranks."""
    has_ddp = any(is_a(module, "DistributedDataParallel", "DDP") for module in model.modules())
    return has_ddp or is_sharded(model)


def _has_forward(module: nn.Module) -> bool:
    return any("forward" in vars(cls) for cls in type(module).__mro__ if cls is not nn.Module)


def _is_slice_of(model: nn.Module, others: Sequence[nn.Module]) -> bool:
    """Return whether the model is something like ``other[:3]``, which is a new module at every step."""
    parts = set(map(id, model.children()))
    return type(model) is nn.Sequential and any(parts < set(map(id, each.modules())) for each in others)


class ModuleRegistry:
    """Every module in the process that has a parameter, a buffer or a child, by weak reference.

    An optimizer knows only its parameters, and a parameter does not know its module. Noting each module as
    it is made saves a search of the whole heap for each optimizer.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._next_collection = 0.0

    def install(self, patches: Patches) -> None:
        """Use registration hooks, as ``torch.compile`` cannot trace a wrapped ``Module.__init__``."""

        def note(module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_dynamo_compiling():
                self.add(module)

        for register in (
            register_module_parameter_registration_hook,
            register_module_buffer_registration_hook,
            register_module_module_registration_hook,
        ):
            patches.on_undo(register(note).remove)

    def add(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def models(self, called: nn.Module | None = None) -> Models:
        """Return the models as they are now. ``called`` is the module that is about to run, if one is."""
        started = time.monotonic()
        found = (reference() for reference in self._modules.valuerefs())  # a copy: a thread may add more
        models = Models([each for each in (*found, called) if each is not None], called)
        # Garbage slows this search, so a collection is due once the searches have cost as much as one.
        self._next_collection -= (time.monotonic() - started) / _SHARE_FOR_COLLECTIONS
        return models

    def drop_garbage(self, only_if_cheap: bool) -> None:
        """Free the models and optimizers that the script has dropped, so that they are not found.

        A guard and its optimizer refer to each other, so only the garbage collector frees them and their
        model. A full collection can take a second, which is too long for every client of a federated
        simulation. ``only_if_cheap`` keeps collections to a small share of the run's time.
        """
        if (started := time.monotonic()) >= self._next_collection or not only_if_cheap:
            gc.collect()
            self._next_collection = started + (time.monotonic() - started) / _SHARE_FOR_COLLECTIONS


class Models:
    """The modules of the process at one moment, arranged into models. It keeps them all alive.

    It reads each module's own tables, because ``children()`` and ``parameters()`` are several times slower,
    and a simulation may hold thousands of models.
    """

    def __init__(self, modules: list[nn.Module], called: nn.Module | None) -> None:
        self.called = called
        self._parents: dict[int, list[nn.Module]] = defaultdict(list)  # by the id of a module or parameter
        seen: dict[int, nn.Module] = {}
        for module in modules:  # the list grows, as a child may have been made in a way that was not noted
            if id(module) not in seen and "_modules" in (tables := vars(module)):
                seen[id(module)] = module
                children = [child for child in tables["_modules"].values() if child is not None]
                modules += children
                for part in (*children, *tables.get("_parameters", {}).values()):
                    self._parents[id(part)].append(module)
        self.outermost = [module for key, module in seen.items() if key not in self._parents]

    def _outermost_around(self, part: int) -> dict[int, nn.Module]:
        """Return the outermost modules that hold the parameter with this id, by their own ids."""
        around = {id(each): each for each in self._parents.get(part, ())}
        pending = list(around)
        while pending:
            new = {id(each): each for each in self._parents.get(pending.pop(), ()) if id(each) not in around}
            around |= new
            pending += new
        return {key: module for key, module in around.items() if key not in self._parents}

    def owners(self, optimizer: Any) -> list[nn.Module]:
        """Return the models that hold an optimizer's parameters. The first holds most, and names them."""
        models: dict[int, nn.Module] = {}
        shares: Counter[int] = Counter()
        for parameter in parameters_of(optimizer):
            around = self._outermost_around(id(parameter))
            models |= around
            shares.update(around.keys())
        found = sorted(models.values(), key=lambda model: (-shares[id(model)], type(model).__name__))
        return [model for at, model in enumerate(found) if not _is_slice_of(model, found[:at])]

    def trained_by(self, optimizer: Any) -> list[nn.Module]:
        """Return the owners, or else the model that is called: the optimizer may hold master copies."""
        return self.owners(optimizer) or ([] if self.called is None else [self.called])

    def with_buffers_only(self) -> list[nn.Module]:
        """Return the models that nothing trains but whose buffers a batch changes, such as a teacher."""
        return [
            model
            for model in self.outermost
            if model.training
            and not any(parameter.requires_grad for parameter in model.parameters())
            and any(buffer.is_floating_point() and not buffer.is_meta for buffer in model.buffers())
        ]

    def entry_points(self, models: Iterable[nn.Module]) -> Iterator[nn.Module]:
        """Yield the modules that the loop calls. A model's own method may call its parts directly."""
        for model in models:
            if _has_forward(model):
                yield model
            if self._is_bypassed(model) or not _has_forward(model):
                yield from self.entry_points(model.children())

    def _is_bypassed(self, model: nn.Module) -> bool:
        """Return whether the loop has called a part of this model without calling the model."""
        if self.called is None or self.called is model:
            return False
        return any(each is self.called for each in model.modules()) or _is_slice_of(self.called, [model])


# The start of training


def may_train(module: nn.Module) -> bool:
    """Return whether the forward that this module is about to run could be part of a training step."""
    if torch.is_inference_mode_enabled() or is_staging() or torch.utils.data.get_worker_info():
        return False
    return (torch.is_grad_enabled() or module.training) and next(module.parameters(), None) is not None


class TrainingStart:
    """Holds new optimizers until training is about to begin, and hands them over before anything changes.

    The first sign may be any module's forward, a backward, a compilation or the optimizer's own ``step``.
    The hooks for these are removed at that sign. ``on_start`` gets the optimizers, and the module that is
    about to run, if one is.
    """

    def __init__(self, on_start: Callable[[weakref.WeakSet[Any], nn.Module | None], None]) -> None:
        self._on_start = on_start
        # The values are weak too, as patches refer to their optimizer. It keeps them alive in turn.
        self._waiting: weakref.WeakKeyDictionary[Any, Callable[[], Patches | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._forward_patch: Patches | None = None

    def wait_for(self, optimizer: Any) -> None:
        if optimizer not in self._waiting:
            patches = Patches()
            if not is_guarded(optimizer):  # its step is the first sign if that runs a closure
                patches.wrap(optimizer, "step", partial(self._step, optimizer, patches))
            self._waiting[optimizer] = weakref.ref(patches)
        if self._forward_patch is None:
            # A global forward hook would be too late: by then torch has listed the hooks that it will call
            # for this forward, and the new guard's would not be among them.
            self._forward_patch = Patches()
            self._forward_patch.wrap_global(nn.Module, "__call__", self._call_module)
        before_compiling(self._before_compiling)

    def forget(self, optimizer: Any) -> None:
        if (reference := self._waiting.pop(optimizer, None)) and (patches := reference()):
            patches.undo()

    def stop_waiting(self) -> weakref.WeakSet[Any]:
        """Remove the hooks, and return the optimizers that were waiting."""
        if self._forward_patch is not None:
            self._forward_patch.undo()
            self._forward_patch = None
        waiting = weakref.WeakSet(self._waiting)
        while self._waiting:
            self.forget(next(iter(self._waiting)))
        return waiting

    def start(self, called: nn.Module | None = None) -> None:
        """Hand over the optimizers that are waiting, if there are any."""
        if self._forward_patch is not None and (waiting := self.stop_waiting()):
            self._on_start(waiting, called)

    def _before_compiling(self, *_: Any) -> None:
        self.start()

    def _step(
        self, optimizer: Any, _kept_alive: Patches, _original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.start()
        return optimizer.step(*args, **kwargs)  # looked up again, to go through the new guard

    def _call_module(
        self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_compiling() and may_train(module):
            self.start(module)
        return original(module, *args, **kwargs)


class NextUse:
    """Hooks that notice when an unused optimizer is used again, or when one of these modules is.

    ``on_use`` gets the optimizer, and the module and its arguments if a forward was the sign. The optimizer
    keeps this object alive, and nothing else does.
    """

    def __init__(self, optimizer: Any, modules: Iterable[nn.Module], on_use: Callable[..., None]) -> None:
        self._optimizer, self._on_use = optimizer, torch.compiler.disable(on_use)
        self.patches = Patches()
        for name in ("zero_grad", "step"):
            if hasattr(optimizer, name):
                self.patches.wrap(optimizer, name, partial(self._call_optimizer, name))
        for module in modules:
            if not is_scripted(module):  # which takes no hook
                self.patches.before_forward(module, self._before_forward)

    def _call_optimizer(self, name: str, _original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._on_use(self._optimizer)
        return getattr(self._optimizer, name)(*args, **kwargs)  # looked up again, to go through the new guard

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        """``kwargs`` is optional, as torch leaves it out if an earlier hook has removed this one."""
        if torch.is_grad_enabled() and may_train(module):
            self._on_use(self._optimizer, module, args, kwargs)
