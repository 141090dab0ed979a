"""Runs chosen modules in float32 while the rest of a model runs under autocast.

A module's ``forward`` is replaced on the instance by a ``functools.partial``, which ``torch.compile`` traces
and which ``deepcopy`` and pickle carry along. Pickled models name the functions of this file, so they
stay here.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanguard._incident import listed
from nanguard._patches import Patches, replaced
from nanguard._torch import fsdp
from nanguard._torch.modules import is_a, named_modules, own_buffers, own_parameters, unwrapped
from nanguard._tree import rebuild, tensors_in

_Model = TypeVar("_Model", bound=nn.Module)
_HALF = (torch.float16, torch.bfloat16)
# ``nn.DataParallel`` copies a module's attributes with this method, and a copied ``forward`` would still be
# bound to the module on the first device.
_REPLICATE = "_replicate_for_data_parallel"


def keep_in_float32(model: _Model, names: str | Iterable[str]) -> _Model:
    """Make the named modules compute in float32, while the rest of the model stays under autocast.

    This is the fix for a layer that overflows float16. Inside such a module autocast is off and half
    precision arguments are widened, so its result is float32. Outside autocast nothing changes. The weights
    keep their names and types, so the change is not in a ``state_dict``: call this again on a model that is
    built anew. A deep copy or a pickle of the model keeps it. A second call for a module does nothing.
    Under FSDP's mixed precision, call it after sharding. The gathered weights are widened for each call.

    Args:
        model: The model, which is changed in place.
        names: Names as in ``model.named_modules()``, or globs such as ``"encoder.*.wo"``. Wrappers such as
            DDP and ``torch.compile`` add nothing to a name.

    Returns:
        The model.

    Raises:
        ValueError: If a name matches no module, or a named module has half precision weights. Its float32
            result would not suit the next layer of such a model, so keep the weights in float32 and use
            ``torch.autocast``. The model is then left as it was.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        >>> model = nanguard.keep_in_float32(model, ["1"])
        >>> with torch.autocast("cpu", torch.float16):
        ...     model[0](torch.ones(2)).dtype, model(torch.ones(2)).dtype
        (torch.float16, torch.float32)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"nanguard.keep_in_float32: model must be a torch.nn.Module, not {type(model).__name__}"
        )
    keep_modules_in_float32(named_modules([model]), [names] if isinstance(names, str) else names, Patches())
    return model


def keep_modules_in_float32(
    modules: Sequence[tuple[str, nn.Module]], names: Iterable[str], patches: Patches
) -> None:
    """Do the work of ``keep_in_float32`` on named modules, in a way that ``patches.undo`` takes back."""
    by_name = dict(modules)  # of a wrapper and the module in it, which share a name, this keeps the second
    chosen = {match: by_name[match] for name in names for match in _matches(name, list(by_name))}
    for name, module in chosen.items():
        halves = [each.dtype for each in module.parameters() if each.dtype in _HALF]
        if halves and not fsdp.is_managed(module):  # whose weights are half precision while they are gathered
            raise ValueError(
                f"nanguard.keep_in_float32: {name!r} has {halves[0]} weights. "
                "Keep the model's weights in float32, and run it under torch.autocast"
            )
    for module in chosen.values():
        _install(module, _forward_in_float32, patches)
    if chosen and dist.is_available() and dist.is_initialized():
        _let_float32_through_fsdp([module for _, module in modules], patches)


def _let_float32_through_fsdp(modules: Sequence[nn.Module], patches: Patches) -> None:
    """Make the rest of a model take a float32 result, if FSDP gives it half precision weights.

    Autocast does not cast the weights of every norm layer. FSDP 2 rounds what enters and leaves each part
    that is sharded by itself, which would bring the overflow back. The outermost part may go on doing so.
    """
    for module in modules:
        if "Norm" in type(module).__name__ and _REPLICATE not in vars(module):
            _install(module, _forward_of_norm, patches)
    for unit in [module for module in modules if is_a(module, "FSDPModule")][1:]:
        if undo := fsdp.stop_casting(unit):
            patches.on_undo(undo)


def _matches(name: str, known: list[str]) -> list[str]:
    """Return the module names that a name or a glob stands for."""
    if not isinstance(name, str):
        raise TypeError(f"nanguard.keep_in_float32: names must be strings, not {type(name).__name__}")
    if found := [name] if name in known else [each for each in known if each and fnmatchcase(each, name)]:
        return found
    near = [each for each in known if each.endswith(f".{name}")]
    near = near or difflib.get_close_matches(name, list(filter(None, known)), n=4, cutoff=0)
    nearest = f" The nearest names are {listed(map(repr, near), 4)}" if near else ""
    raise ValueError(f"nanguard.keep_in_float32: no module matches {name!r}.{nearest}")


def _install(module: nn.Module, wrapper: Callable[..., Any], patches: Patches) -> None:
    """Wrap a module's ``forward``, unless that has been done. The new one shows the signature of the old."""
    before = {name: vars(module)[name] for name in ("forward", _REPLICATE) if name in vars(module)}
    if _REPLICATE in before and before[_REPLICATE].keywords.get("wrapper", _forward_in_float32) is wrapper:
        return
    forward = update_wrapper(partial(wrapper, module, module.forward), module.forward, updated=())
    vars(module).update({"forward": forward, _REPLICATE: partial(_replicate, module, wrapper=wrapper)})
    patches.on_undo(partial(_uninstall, module, forward, before))


def _uninstall(module: nn.Module, forward: Any, before: dict[str, Any]) -> None:
    """Put the earlier ``forward`` back, unless something else has wrapped this one since."""
    if vars(module).get("forward") is forward:
        del vars(module)["forward"], vars(module)[_REPLICATE]
        vars(module).update(before)


def _replicate(module: nn.Module, wrapper: Callable[..., Any] | None = None) -> nn.Module:
    replica = getattr(type(module), _REPLICATE)(module)
    del vars(replica)["forward"], vars(replica)[_REPLICATE]
    _install(replica, wrapper or _forward_in_float32, Patches())
    return replica


def _forward_in_float32(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    tensors = tensors or list(module.parameters())
    kind = tensors[0].device.type if tensors else "cpu"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return forward(*args, **kwargs)
    with torch.autocast(kind, enabled=False):
        if fsdp.is_managed(module):
            return _forward_under_fsdp(module, forward, *args, **kwargs)
        return forward(*_widened(args), **_widened(kwargs))


def _forward_of_norm(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if fsdp.is_managed(module) and args and getattr(args[0], "dtype", None) is torch.float32:
        return _forward_under_fsdp(module, forward, *args, **kwargs)
    return forward(*args, **kwargs)


def _forward_under_fsdp(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        _widen_weights(module, stack)
        return forward(*_widened(args), **_widened(kwargs))


def _widen_weights(module: nn.Module, stack: ExitStack) -> None:
    """Give a module and its children float32 copies of their gathered weights, until ``stack`` is closed.

    FSDP 1 puts a weight among the parameters, the plain attributes, or both. A child that is sharded by
    itself gathers its weights only when it is called, so it widens them then.
    """
    tables: list[dict[str, Any]] = [own_parameters(module), own_buffers(module), vars(module)]
    for table in tables:
        for name, half in list(table.items()):
            if _is_half(half) and not is_a(half, "FlatParameter"):
                table[name] = wide = half.float()
                stack.callback(_put_back, table, name, half, wide, table is own_buffers(module))
    for child in module.children():
        if is_a(child, "FullyShardedDataParallel", "FSDPModule"):
            inner = unwrapped(child)
            stack.enter_context(
                replaced(inner, "forward", partial(_forward_under_fsdp, inner, inner.forward))
            )
        else:
            _widen_weights(child, stack)


def _put_back(table: dict[str, Any], name: str, half: Tensor, wide: Tensor, is_buffer: bool) -> None:
    """Undo a widening, unless the module has assigned another tensor. A buffer keeps its updates."""
    if table.get(name) is wide:
        table[name] = half
        if is_buffer:
            half.data.copy_(wide)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALF


def _widened(value: Any) -> Any:
    """Return a value with its half precision tensors in float32.

    A container that has none is not copied, since the module may mean to write to it.
    """
    return rebuild(
        value,
        lambda leaf: leaf.float() if _is_half(leaf) else leaf,
        is_leaf=lambda each: not any(_is_half(tensor) for tensor in tensors_in(each)),
    )
