"""A module's own tables. The public iterators leave out ``None`` entries, and spend their time on names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

_HOOK_TABLES = ("_forward_pre_hooks", "_load_state_dict_post_hooks")


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_compiled_in_place(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl or getattr(module, "_compiler_ctx", None))


def hooks_in(state: Mapping[str, Any]) -> dict[int, Any]:
    """By id, the hooks of the kinds that the guard registers, from a module's ``vars``."""
    return {key: hook for name in _HOOK_TABLES for key, hook in state.get(name, {}).items()}


def without_hooks(state: Mapping[str, Any], unwanted: Callable[[Any], bool]) -> dict[str, Any]:
    ids = {key for key, hook in hooks_in(state).items() if unwanted(hook)}
    tables = (name for name in (*_HOOK_TABLES, "_forward_pre_hooks_with_kwargs") if name in state)
    return {
        **state,
        **{n: OrderedDict(item for item in state[n].items() if item[0] not in ids) for n in tables},
    }
