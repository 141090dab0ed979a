"""Reads a module's own tables, and names modules and parameters as they are in the unwrapped model.

torch's public iterators leave out entries that are ``None``, and spend most of their time on names.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from nanguard._torch import or_else

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_load_state_dict_post_hooks",
    "_state_dict_pre_hooks",
)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


@or_else(lambda module, buffer: buffer in module.state_dict(), "a bad step takes longer")
def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


@or_else(lambda module: False, "compiled modules are not recognised")
def is_compiled_in_place(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl or getattr(module, "_compiler_ctx", None))


def is_scripted(module: nn.Module) -> bool:
    """Return whether it is a TorchScript module, which takes no hooks."""
    return is_a(module, "ScriptModule")


def hooks_in(state: Mapping[str, Any]) -> dict[int, Any]:
    """Return, by id, a module's hooks of the kinds that the guard registers. ``state`` is its ``vars``."""
    return {key: hook for name in _HOOK_TABLES for key, hook in state.get(name, {}).items()}


def without_hooks(state: Mapping[str, Any], unwanted: Callable[[Any], bool]) -> dict[str, Any]:
    """Return a copy of a module's ``vars`` whose hook tables lack the unwanted hooks."""
    ids = {key for key, hook in hooks_in(state).items() if unwanted(hook)}
    tables = (
        name
        for name in (*_HOOK_TABLES, "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")
        if name in state
    )
    return {
        **state,
        **{n: OrderedDict(item for item in state[n].items() if item[0] not in ids) for n in tables},
    }


_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "_FabricModule"})
_WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def is_a(thing: object, *names: str) -> bool:
    """Do as ``isinstance``, by class name, for packages that the core does not import."""
    return any(cls.__name__ in names for cls in type(thing).__mro__)


def is_wrapper(module: nn.Module) -> bool:
    return is_a(module, *_WRAPPERS, "FullyShardedDataParallel", "OptimizedModule")


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, FSDP, ``torch.compile`` and their like."""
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
    """List every module once. A model whose names an earlier one has taken is prefixed ``model[index]``."""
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
    """List every parameter once. A tied one goes by its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in modules:
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                found.setdefault(id(parameter), (join(prefix, name), parameter))
    return list(found.values())


def is_replica(function: Any) -> bool:
    """Return whether it is one of the copies of a module that ``nn.DataParallel`` runs on a chunk each."""
    return "_is_replica" in getattr(function, "__dict__", ())
