"""Where each library is patched, so that its own adapter is added as a user would add it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

Action = Callable[[Any], None]


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make ``owner.name(...)`` call ``wrapper(original, ...)``."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, function)


def after(owner: type, name: str, action: Action) -> None:
    """Call ``action(instance)`` when the method has returned."""

    def wrapper(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        action(instance)
        return result

    around(owner, name, wrapper)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, action: Action) -> None:
        self._loader: Any = spec.loader
        self._spec, self._action = spec, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)


class _Finder:
    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in behind if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            spec.loader = _Loader(spec, self._actions[name])  # type: ignore[assignment]
        return spec


def after_import(actions: Mapping[str, Action]) -> None:
    """Call each action with its module, as soon as that has been imported."""
    sys.meta_path.insert(0, _Finder(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])


if TYPE_CHECKING:
    from nanguard._launch.process import Process

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def _torch(process: Process, torch: Any) -> None:
    for name in ("__init__", "__setstate__"):  # a copy is not initialised
        after(torch.optim.Optimizer, name, lambda optimizer: process.loops().add_optimizer(optimizer))
    after(torch.nn.parallel.DistributedDataParallel, "__init__", lambda _: process.loops().look_again())


def _fabric(process: Process, wrappers: Any) -> None:
    after(vars(wrappers)["_FabricOptimizer"], "__init__", lambda proxy: process.loops().add_proxy(proxy))


def _accelerate(process: Process, module: Any) -> None:
    def attach(accelerator: Any) -> None:
        from accelerate_nanguard._plugin import attach_for_launcher

        attach_for_launcher(accelerator, process.settings.options())

    after(module.Accelerator, "__init__", attach)
    if not process.settings.only_accelerate:
        after(module.AcceleratedOptimizer, "__init__", lambda proxy: process.loops().leave([proxy]))


def make_way(optimizers: Sequence[Any]) -> None:
    """A script may give ``protect`` what it has prepared."""
    if plugin := sys.modules.get("accelerate_nanguard._plugin"):
        plugin.detach_for_launcher(optimizers)


def _import_lightnings_adapter() -> Any:
    """Left to itself, it would import Lightning under both names."""
    unused = [name for name in _LIGHTNINGS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]
    try:
        return import_module("lightning_nanguard")
    finally:
        for name in unused:
            del sys.modules[name]


def _lightning(process: Process, lightning: Any) -> None:
    added: weakref.WeakSet[Any] = weakref.WeakSet()

    def fit(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind, callbacks = _import_lightnings_adapter().NanGuard, trainer.callbacks
        guards = [each for each in callbacks if isinstance(each, kind)]
        if not guards:  # one from configure_callbacks replaces it
            added.add(guard := kind(**process.settings.options()))
            saving = (
                at for at, each in enumerate(callbacks) if isinstance(each, lightning.callbacks.Checkpoint)
            )
            callbacks.insert(next(saving, len(callbacks)), guard)
        elif len(guards) > 1:  # the script has added its own since an earlier fit
            callbacks[:] = [each for each in callbacks if not (each in guards and each in added)]
        return original(trainer, *args, **kwargs)

    around(lightning.Trainer, "fit", fit)
    # Also those of a search for the learning rate, which is meant to diverge.
    after(
        lightning.core.optimizer.LightningOptimizer, "__init__", lambda proxy: process.loops().leave([proxy])
    )
    base = getattr(sys.modules.get("lightning_nanguard._namespaces"), "Callback", None)
    if base and not issubclass(base, lightning.Callback):  # the script uses the second name after all
        base.__bases__ += (lightning.Callback,)


def _stable_baselines3(process: Process, module: Any) -> None:
    def init_callback(
        original: Callable[..., Any], model: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        from nanguard.sb3._callback import with_launchers_callback

        callback = with_launchers_callback(model, callback, process.settings.options(), process.loops().leave)
        return original(model, callback, *args, **kwargs)

    around(module.BaseAlgorithm, "_init_callback", init_callback)


PATCHES: dict[str, Callable[[Process, Any], None]] = {
    "torch": _torch,
    "accelerate.accelerator": _accelerate,
    "stable_baselines3.common.base_class": _stable_baselines3,
    **dict.fromkeys(_LIGHTNINGS, _lightning),
    **dict.fromkeys(("lightning.fabric.wrappers", "lightning_fabric.wrappers"), _fabric),
}
