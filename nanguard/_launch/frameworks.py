"""Patches each library so that it gets its own integration, added as a user would add it.

Each function here is called with its library's module, once the script has imported that.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanguard._launch.guards import Guards

Patch = Callable[["Guards", Any], None]
_LIGHTNING_NAMES = ("lightning.pytorch", "pytorch_lightning")


def patches_for(only_accelerate: bool) -> dict[str, Patch]:
    """Return the patch for each module's name. torch's comes first, as the others build on it."""
    if only_accelerate:
        return {"accelerate.accelerator": _patch_accelerate}
    return {
        "torch": _patch_torch,
        "safetensors.torch": _patch_safetensors,
        "accelerate.accelerator": _patch_accelerate,
        "stable_baselines3.common.base_class": _patch_stable_baselines3,
        "fastai.optimizer": _patch_fastai,
        "fastai.callback.fp16": _patch_fastai_float16,
        **dict.fromkeys(_LIGHTNING_NAMES, _patch_lightning),
        **dict.fromkeys(("lightning.fabric.wrappers", "lightning_fabric.wrappers"), _patch_fabric),
    }


def _patch_torch(guards: Guards, torch: Any) -> None:
    """Learn of every module and optimizer, and watch backward passes and saves."""
    modules, optimizer = guards.modules, torch.optim.Optimizer
    modules.install(guards.patches)
    guards.for_existing(torch.nn.Module, modules.add)
    with suppress(AttributeError):  # torch is dropping TorchScript
        guards.on_new(torch.jit.ScriptModule, modules.add)  # which registers its parts in its own way
    guards.on_new(optimizer, guards.add_optimizer, existing=guards.add_existing_optimizer)
    guards.on_new(torch.nn.parallel.DistributedDataParallel, lambda _: guards.loops.find_models_again())
    guards.after(torch.nn.Module, "__setstate__", modules.add)  # a copy is never initialised
    guards.after(optimizer, "__setstate__", guards.add_optimizer)
    guards.unguarded.install(guards.patches)
    guards.saving.install()


def _patch_safetensors(guards: Guards, module: Any) -> None:
    guards.wrap_function(module, "save_file", guards.saving.save_file)


def _patch_fabric(guards: Guards, wrappers: Any) -> None:
    """Fabric's loop is a plain one, but its calls to ``zero_grad`` go to a proxy of the optimizer."""

    def add_proxy(proxy: Any) -> None:
        guards.loops.add_proxy(proxy)

    guards.on_new(vars(wrappers)["_FabricOptimizer"], add_proxy, existing=add_proxy)


def _patch_fastai(guards: Guards, module: Any) -> None:
    """fastai's optimizers do not inherit from torch's, but have all that a guard needs of one."""
    guards.on_new(module.Optimizer, guards.add_optimizer, existing=guards.add_existing_optimizer)


def _patch_fastai_float16(guards: Guards, module: Any) -> None:
    """Show the guard the bad steps that fastai's ``to_fp16`` cancels.

    fastai hands its GradScaler a callback in place of the optimizer, and cancels the step if the scaler
    finds a NaN or an Inf. The guard would never hear of a bad batch, nor restore the buffers that it changed.
    """

    def before_step(original: Callable[..., Any], /, callback: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(callback, *args, **kwargs)
        except module.CancelStepException:
            guards.loops.step_if_loss_is_bad(callback.learn.opt, callback.learn.loss)
            raise

    guards.patches.wrap_global(module.MixedPrecision, "before_step", before_step)


def _patch_accelerate(guards: Guards, module: Any) -> None:
    """Attach a plugin to each Accelerator. That covers the Trainer and TRL too."""

    def attach(accelerator: Any, is_new: bool = True) -> None:
        from accelerate_nanguard._plugin import attach_for_launcher

        attach_for_launcher(accelerator, guards.settings.options(), is_new)

    def leave(proxy: Any) -> None:
        guards.loops.leave([proxy])

    if not guards.settings.only_accelerate:
        guards.on_new(module.AcceleratedOptimizer, leave, existing=leave)
    guards.on_new(module.Accelerator, attach, existing=partial(attach, is_new=False))
    guards.patches.on_undo(partial(detach_plugins, None))


def detach_plugins(optimizers: Sequence[Any] | None) -> None:
    """Remove the launcher's Accelerate plugins from these optimizers, or from all of them for ``None``."""
    if "accelerate_nanguard" in sys.modules:  # else there is no plugin
        from accelerate_nanguard._plugin import detach_for_launcher

        detach_for_launcher(optimizers)


def _import_lightning_callback() -> Any:
    """Import ``NanGuard`` without importing Lightning under the name that the script does not use.

    The callback inherits from the ``Callback`` of both names, if both are installed, and each import takes
    seconds. A ``None`` in ``sys.modules`` makes a name look absent.
    """
    unused = [name for name in _LIGHTNING_NAMES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]
    try:
        return import_module("lightning_nanguard").NanGuard
    finally:
        for name in unused:
            del sys.modules[name]


def _patch_lightning(guards: Guards, lightning: Any) -> None:
    """Add a ``NanGuard`` callback at ``fit``, unless the Trainer has one."""
    added: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()  # by Trainer

    def remove_from(trainer: Any) -> None:
        if reference := added.pop(trainer, None):
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not reference()]

    def remove_from_all() -> None:
        for trainer in list(added):
            remove_from(trainer)

    def fit(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback_class, callbacks = _import_lightning_callback(), trainer.callbacks
        present = sum(isinstance(each, callback_class) for each in callbacks)
        if not present:  # if configure_callbacks returns one, Lightning replaces ours with it
            callback = sys.modules[callback_class.__module__].launchers_callback(guards.settings.options())
            saves = [isinstance(each, lightning.callbacks.Checkpoint) for each in callbacks]
            callbacks.insert([*saves, True].index(True), callback)  # Lightning keeps checkpoints last
            added[trainer] = weakref.ref(callback)
        elif present > 1:  # the script has added its own since an earlier fit
            remove_from(trainer)
        return original(trainer, *args, **kwargs)

    def leave(proxy: Any) -> None:
        guards.loops.leave([proxy])

    guards.patches.wrap_global(lightning.Trainer, "fit", fit)
    guards.patches.on_undo(remove_from_all)
    # This also leaves out the optimizers of a search for the learning rate, which is meant to diverge.
    guards.on_new(lightning.core.optimizer.LightningOptimizer, leave, existing=leave)
    # The script may import Lightning's second name after the callback was imported with only the first.
    imported = getattr(sys.modules.get("lightning_nanguard"), "NanGuard", None)
    if imported and not issubclass(imported, lightning.Callback):
        imported.__bases__ += (lightning.Callback,)


def _patch_stable_baselines3(guards: Guards, module: Any) -> None:
    """Add a ``NanGuardCallback`` at ``learn``, unless it is given one."""

    def init_callback(
        original: Callable[..., Any], /, model: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        from nanguard.sb3._callback import with_launchers_callback

        callback = with_launchers_callback(model, callback, guards.settings.options(), guards.loops.leave)
        return original(model, callback, *args, **kwargs)

    guards.patches.wrap_global(module.BaseAlgorithm, "_init_callback", init_callback)
