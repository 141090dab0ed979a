"""Finds the models and optimizers of a script, and the moment at which training begins."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nanguard._adapter import Patches, alive, before_compiling, is_a, is_guarded, is_staging


def parameter_ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _is_optimizer(thing: object) -> bool:
    """A framework's proxy need not be one of torch's."""
    is_named_so = any("Optimizer" in kind.__name__ for kind in type(thing).__mro__)
    return is_named_so and hasattr(thing, "param_groups")


def layers(optimizer: Any) -> list[Any]:
    """An optimizer or a proxy, and all that it wraps."""
    found = [optimizer]
    for each in found:
        inner = (value for value in list(vars(each).values()) if _is_optimizer(value))
        found += [value for value in inner if not any(value is seen for seen in found)]
    return found


def updating(optimizers: Sequence[Any]) -> list[Any]:
    """Of a wrapper and what it wraps, those whose ``step`` is sure to be called for every parameter."""
    left_out: set[int] = set()
    for outer in optimizers:
        if inner := [each for each in layers(outer)[1:] if each in optimizers]:
            is_covered = parameter_ids(outer) <= set().union(*map(parameter_ids, inner))
            left_out.update(map(id, [outer] if is_covered else inner))
    return [each for each in optimizers if id(each) not in left_out]


_SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


def is_sharded(model: nn.Module) -> bool:
    has_wrapper = any(is_a(module, *_SHARDED) for module in model.modules())
    return has_wrapper or any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def spans_ranks(model: nn.Module) -> bool:
    return is_sharded(model) or any(
        is_a(module, "DistributedDataParallel", "DDP") for module in model.modules()
    )


def _has_forward(module: nn.Module) -> bool:
    return any("forward" in vars(kind) for kind in type(module).__mro__ if kind is not nn.Module)


def _is_slice_of(model: nn.Module, others: Sequence[nn.Module]) -> bool:
    """``model[:3]`` is a new module at every step."""
    parts = set(map(id, model.children()))
    return type(model) is nn.Sequential and any(parts < set(map(id, each.modules())) for each in others)


class Models:
    """The outermost modules that are alive now. ``called`` is the module that is about to run, if one is."""

    def __init__(self, called: nn.Module | None) -> None:
        modules = [each for each in alive(nn.Module) if "_modules" in vars(each)]
        modules += [called] if called is not None else []  # gc.freeze() hides what was made before it
        inner = {id(child) for each in modules for child in each.children()}
        self._roots = list({id(each): each for each in modules if id(each) not in inner}.values())
        self._held = {id(root): set(map(id, root.parameters())) for root in self._roots}
        self._called = called

    def of(self, optimizer: Any) -> list[nn.Module]:
        """The largest comes first, and gives the parameters their names."""
        stepped = parameter_ids(optimizer)
        shares = {id(root): len(self._held[id(root)] & stepped) for root in self._roots}
        found = [root for root in self._roots if shares[id(root)]]
        if not found and self._called is not None:  # the optimizer may hold master copies of its weights
            return [self._called]
        found.sort(key=lambda root: (-shares[id(root)], type(root).__name__))
        return [root for at, root in enumerate(found) if not _is_slice_of(root, found[:at])]

    def with_state_only(self) -> list[nn.Module]:
        """Those that no optimizer trains, but whose buffers a batch may spoil: a teacher, a loss's centre."""
        return [
            root
            for root in self._roots
            if root.training
            and not any(parameter.requires_grad for parameter in root.parameters())
            and any(buffer.is_floating_point() and not buffer.is_meta for buffer in root.buffers())
        ]

    def entrances(self, models: Sequence[nn.Module]) -> Iterator[nn.Module]:
        """The modules that the loop calls. It may go by a method of the model's, straight to the parts."""
        for model in models:
            if _has_forward(model):
                yield model
            if self._is_passed_by(model) or not _has_forward(model):
                yield from self.entrances(list(model.children()))

    def _is_passed_by(self, model: nn.Module) -> bool:
        if (called := self._called) is None or called is model:
            return False
        return any(each is called for each in model.modules()) or _is_slice_of(called, [model])


class Tripwires:
    def __init__(self, guard: Callable[[weakref.WeakSet[Any], nn.Module | None], None]) -> None:
        """``guard`` gets the optimizers that were waiting, and the module that is about to run, if one is."""
        self._guard = guard
        # Each optimizer keeps its own patches alive.
        self._waiting: weakref.WeakKeyDictionary[Any, Callable[[], Patches | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._on_modules: Patches | None = None

    def wait_for(self, optimizer: Any) -> None:
        if optimizer not in self._waiting:
            patches = Patches()
            if not is_guarded(optimizer):  # its step may be the first sign, if that runs a closure
                patches.wrap(optimizer, "step", functools.partial(self._step, optimizer, patches))
            self._waiting[optimizer] = weakref.ref(patches)
        if self._on_modules is None:
            self._on_modules = Patches()
            self._trip_on_forward(self._on_modules)
        before_compiling(self._before_compiling)

    def forget(self, optimizer: Any) -> None:
        if (reference := self._waiting.pop(optimizer, None)) and (patches := reference()):
            patches.undo()

    def trip(self, called: nn.Module | None = None) -> None:
        if self._on_modules is not None:
            on_modules, self._on_modules = self._on_modules, None
            on_modules.undo()
            waiting = weakref.WeakSet(self._waiting)
            while self._waiting:
                self.forget(next(iter(self._waiting)))
            if waiting:
                self._guard(waiting, called)

    def _before_compiling(self, *_: Any) -> None:
        self.trip()

    def _step(
        self, optimizer: Any, _: Patches, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.trip()
        return optimizer.step(*args, **kwargs)

    def _trip_on_forward(self, patches: Patches) -> None:
        """Not a global hook, which would come too late for the guard's own to see this forward."""
        original = nn.Module.__call__

        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._on_modules is patches and _may_train(module):
                self.trip(module)
            return original(module, *args, **kwargs)

        def undo() -> None:
            if nn.Module.__call__ is call:  # else someone has wrapped it since, and it only calls through
                nn.Module.__call__ = original  # type: ignore[method-assign]

        nn.Module.__call__ = call  # type: ignore[method-assign]
        patches.on_undo(undo)


def _may_train(module: nn.Module) -> bool:
    if torch.is_inference_mode_enabled() or is_staging() or torch.utils.data.get_worker_info():
        return False
    return (torch.is_grad_enabled() or module.training) and next(module.parameters(), None) is not None
