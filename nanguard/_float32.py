"""Runs chosen modules in float32 while the rest of a model runs under autocast.

A module's ``forward`` is replaced on the instance by a ``functools.partial``, which ``torch.compile`` traces
and which ``deepcopy`` and pickle carry along. Pickled models name the functions of this file, so they
stay here.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nanguard._incident import listed
from nanguard._patches import Patches
from nanguard._torch.modules import named_modules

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
        if halves := [each.dtype for each in module.parameters() if each.dtype in _HALF]:
            raise ValueError(
                f"nanguard.keep_in_float32: {name!r} has {halves[0]} weights. "
                "Keep the model's weights in float32, and run it under torch.autocast"
            )
    for module in chosen.values():
        if _REPLICATE not in vars(module):
            before = vars(module).get("forward")
            patches.on_undo(partial(_uninstall, module, _install(module), before))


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


def _install(module: nn.Module) -> Any:
    """Replace a module's ``forward``, and return the new one. It shows the signature of the old."""
    forward = update_wrapper(partial(_forward_in_float32, module, module.forward), module.forward, updated=())
    vars(module).update({"forward": forward, _REPLICATE: partial(_replicate, module)})
    return forward


def _uninstall(module: nn.Module, forward: Any, before: Any) -> None:
    """Put the earlier ``forward`` back, unless something else has wrapped this one since."""
    if vars(module).get("forward") is forward:
        del vars(module)["forward"], vars(module)[_REPLICATE]
        if before is not None:
            vars(module)["forward"] = before


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), _REPLICATE)(module)
    del vars(replica)["forward"]
    _install(replica)
    return replica


def _forward_in_float32(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    tensors = tensors or list(module.parameters())
    kind = tensors[0].device.type if tensors else "cpu"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return forward(*args, **kwargs)
    with torch.autocast(kind, enabled=False):
        return forward(*_widened(args), **_widened(kwargs))


def _widened(value: Any) -> Any:
    """Return a value with its half precision tensors in float32.

    A container that has none is not copied, since the module may mean to write to it.
    """
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    if type(value) is dict:
        entries = {key: _widened(each) for key, each in value.items()}
        return value if all(entries[key] is each for key, each in value.items()) else entries
    if type(value) is tuple or type(value) is list:
        items = [_widened(each) for each in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    return value
