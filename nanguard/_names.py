"""Names of modules and parameters as they are in the unwrapped model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from nanguard._torch.modules import own_buffers, own_modules, own_parameters

_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "_FabricModule"})
_WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def is_a(thing: object, *names: str) -> bool:
    """``isinstance`` by class name, for packages that the core does not import."""
    return any(cls.__name__ in names for cls in type(thing).__mro__)


def is_wrapper(module: nn.Module) -> bool:
    return is_a(module, *_WRAPPERS, "FullyShardedDataParallel", "OptimizedModule")


def unwrapped(model: nn.Module) -> nn.Module:
    return next((module for module in model.modules() if not is_wrapper(module)), model)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        wraps = bool(own_modules(module)) and is_a(module, *_WRAPPERS)
        for key, child in own_modules(module).items():
            if child is not None:
                yield from _walk(child, name if wraps or key in _WRAPPED else join(name, key), seen)


def named_modules(models: Sequence[nn.Module]) -> list[tuple[str, nn.Module]]:
    """Every module once. A model whose names an earlier one has taken is prefixed ``model[index]``."""
    found: list[tuple[str, nn.Module]] = []
    seen: set[int] = set()
    taken: set[str] = set()
    for index, model in enumerate(models):
        modules = list(_walk(model, "", seen))
        names = {
            join(name, key)
            for name, m in modules
            for key in (*own_parameters(m).keys(), *own_buffers(m).keys())
        }
        if names & taken:
            modules = [(join(f"model[{index}]", name).rstrip("."), m) for name, m in modules]
        taken |= names
        found += modules
    return found


def named_parameters(modules: Sequence[tuple[str, nn.Module]]) -> list[tuple[str, nn.Parameter]]:
    """Every parameter once: a tied one goes by its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in modules:
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                found.setdefault(id(parameter), (join(prefix, name), parameter))
    return list(found.values())
