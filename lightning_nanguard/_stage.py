"""Holds the guard's hooks on the loaders and the validation steps of one call of the Trainer."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import _internals
from lightning_nanguard._logs import LightningLogs
from nanguard._api import (
    GuardState,
    LogBackend,
    Patches,
    Screen,
    ValidationStep,
    is_a,
    leaves,
    replaced,
)

_LEFT_OUT = "nanguard/left_out_validation_records"
_EPOCH_END = "on_validation_epoch_end"


def _has_own(owner: Any, hook: str) -> bool:
    """Return whether a module or a callback has a hook that is not Lightning's."""
    package = (getattr(getattr(owner, hook), "__module__", None) or "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


class Stage:
    """The guard's hooks on the loaders and the validation steps of one ``fit``, ``validate`` or ``test``.

    It starts at ``setup``: the first batches are asked for, and the sanity check runs, before training
    starts.
    """

    def __init__(self, trainer: Any, state: GuardState, name: str) -> None:
        self._trainer, self._state, self._patches = trainer, state, Patches()
        self._step = "test_step" if name == "test" else "validation_step"
        self._logged: dict[str, Any] = {}  # since the latest step began or ended
        self._metrics: dict[str, Tensor] = {}  # NaN for those that hold one from an earlier batch
        self._screen = Screen(state)
        self._logs = LightningLogs(trainer, has_log_dir=bool(state.options.log_dir))
        self.folder: str | None = None
        if trainer.world_size > 1:  # any rank may have a note to write, and all have just met at a barrier
            with state.log.surviving("find the log folder"):
                self.folder = self._logs.log_dir()
            self.folder = self._logs.main_folder = trainer.strategy.broadcast(self.folder)
        state.log.backend = self._logs
        state.events.use_models([trainer.lightning_module], self._patches)
        self._loop = loop = _internals.evaluation_loop(trainer, name)
        self._patches.wrap(trainer.strategy, "process_dataloader", self._process_dataloader)
        self._patches.wrap(trainer.strategy, self._step, self._validation_step)
        self._patches.wrap(loop, "run", self._run)
        _internals.on_log(loop, self._patches, self._logged.__setitem__)
        if name == "fit":
            _internals.around_epoch_log(trainer, self._patches, self._log_epoch)
            if self._screen.is_on:
                _internals.around_batches(loop, self._patches, self._screen_batch)

    def _process_dataloader(self, original: Callable[..., Any], loader: Any) -> Any:
        loader = original(loader)
        self._state.events.follow_loader(loader)
        return loader

    def _run(self, original: Callable[[], Any]) -> Any:
        self._state.events.begin_validation()
        self._metrics, self._screen = {}, Screen(self._state)
        result = original()
        if _internals.count_guards(self._trainer):
            self._state.events.end_validation(self._results(None))
        return result

    def _validation_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _internals.count_guards(self._trainer):
            return original(*args, **kwargs)
        self._logged.clear()
        models = [self._trainer.strategy.model]
        return self._state.validate(
            ValidationStep(models, original, (args, kwargs), self._results, self._replay())
        )

    def _results(self, returned: Any, is_real: bool = True) -> dict[str, Any]:
        """Collect the scalars that a step has logged or returned. It reads nothing from the device."""
        results = {}
        for name, value in self._logged.items():
            if is_a(value, "Metric"):
                value = torch.as_tensor(_internals.nan_in(value))
                if is_real:  # a spoilt metric stays so, and only the first batch is to blame
                    before, self._metrics[name] = self._metrics.get(name, value.new_zeros(())), value
                    value = torch.where(before.isnan(), 0, value)
            results[name] = value
        self._logged.clear()
        for path, value in leaves(returned, "the step's result"):
            if isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim):
                results[path] = value
        return results

    def _replay(self, step: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return the module's step, or another, for a diagnosis to run.

        It is a closure, in which a replay finds what it must restore.
        """
        module, logged, plugin = self._trainer.lightning_module, self._logged, self._trainer.precision_plugin
        function, trainer = step or getattr(module, self._step), self._trainer
        context = plugin.test_step_context if self._step == "test_step" else plugin.val_step_context
        package = type(self._loop).__module__.partition(".loops")[0]
        mute = import_module(f"{package}.loggers.logger").DummyLogger

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            logged[name] = value

        def replay(*args: Any, **kwargs: Any) -> Any:
            logged.clear()
            with ExitStack() as stack:
                stack.enter_context(replaced(module, "log", log))
                stack.enter_context(replaced(module, "print", lambda *_, **__: None))
                stack.callback(setattr, trainer, "loggers", trainer.loggers)
                trainer.loggers = [mute() for _ in trainer.loggers]
                stack.enter_context(context())
                return function(*args, **kwargs)

        return replay

    # Validation during a fit

    def _monitors(self) -> list[tuple[Any, str | None]]:
        """List what steers the run by a result, and that result's name. With none, none is altered."""
        callbacks, schedulers = self._trainer.callbacks, self._trainer.lr_scheduler_configs
        found = [(each, each.monitor) for each in callbacks if isinstance(getattr(each, "monitor", 0), str)]
        return found + [
            (e.scheduler, e.monitor) for e in schedulers if is_a(e.scheduler, "ReduceLROnPlateau")
        ]

    def _screen_batch(
        self, original: Callable[..., None], batch: Any, number: int, loader: int, iterator: Any
    ) -> None:
        """Take a batch's bad records out, before the step or any hook has seen them."""
        trainer, loop, found = self._trainer, self._loop, None
        # With an iterator, the step fetches its own batches.
        if iterator is None and self._monitors() and _internals.count_guards(trainer):
            batches = loop.max_batches[loader]
            if math.isinf(batches):
                batches = number + (1 if loop.batch_progress.is_last_batch else 2)
            # Such a hook may gather what the steps have collected, which takes equal sizes on all ranks.
            owners = (trainer.lightning_module, *trainer.callbacks) if trainer.world_size > 1 else ()
            keeps_size = any(_has_own(each, _EPOCH_END) for each in owners)
            steps = self._steps_on(batch, number, loader)
            found = self._screen.check(steps, (trainer.sanity_checking, loader), number, batches, keeps_size)
        if found is None:
            original(batch, number, loader, iterator)
        elif len(found.rows) < found.size:
            original(found.sound[0][0], number, loader, iterator)
        elif trainer.world_size > 1:  # the other ranks may wait for this step
            with _internals.unrecorded(loop):
                original(found.sound[0][0], number, loader, iterator)

    def _steps_on(self, batch: Any, number: int, loader: int) -> list[ValidationStep]:
        """Return the step on a batch as it was loaded, and then the same with the hooks that follow it."""
        module, loop, logged = self._trainer.lightning_module, self._loop, self._logged

        def step(batch: Any) -> Any:
            return module.validation_step(*_internals.prepare_batch(loop, batch, number, loader)[0])

        def with_hooks(batch: Any) -> None:
            for_step, for_hooks = _internals.prepare_batch(loop, batch, number, loader)
            module.on_validation_batch_end(module.validation_step(*for_step), *for_hooks)
            logged[_EPOCH_END] = 0.0
            try:
                module.on_validation_epoch_end()
            except Exception:  # as scikit-learn's metrics raise on a NaN
                logged[_EPOCH_END] = math.nan

        has_hooks = _has_own(module, _EPOCH_END) or _has_own(module, "on_validation_batch_end")
        models, results = [self._trainer.strategy.model], partial(self._results, is_real=False)
        return [
            ValidationStep(models, self._replay(each), ((batch,), {}), results)
            for each in (step, with_hooks)[: 1 + has_hooks]
        ]

    def _log_epoch(self, original: Callable[..., None], metrics: dict[str, Any]) -> None:
        """Log how many records were left out on all ranks, and warn of a NaN that a monitor will get."""
        trainer = self._trainer
        if trainer.sanity_checking or not _internals.count_guards(trainer):
            return original(metrics)
        monitored, names = trainer.callback_metrics, _internals.logged_names(self._loop)
        if (monitors := self._monitors()) and self._screen.is_on:
            left_out = torch.tensor(float(self._screen.left_out.total()), device=trainer.strategy.root_device)
            left_out = trainer.strategy.reduce(left_out, reduce_op="sum")
            if left_out or _LEFT_OUT in monitored:
                monitored[_LEFT_OUT] = metrics[_LEFT_OUT] = left_out
        for monitor, name in monitors:
            if name and name.startswith(names):
                self._screen.warn_of(type(monitor).__name__, name, monitored.get(name))
        return original(metrics)

    def close(self) -> None:
        self._patches.undo()
        self._state.events.stop_following()
        # First, or a test would log the counters of the fit before it.
        self._state.log.backend = LogBackend()
        self._state.log.finish()
