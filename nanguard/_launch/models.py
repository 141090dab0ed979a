"""Finds the models that an optimizer trains. It knows only their parameters, so the process is searched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from nanguard._adapter import alive, is_a
from nanguard._launch.optimizers import parameter_ids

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
