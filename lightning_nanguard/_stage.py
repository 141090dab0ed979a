"""Holds the guard's hooks on the loaders and the validation steps of one call of the Trainer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard import _internals
from lightning_nanguard._logs import LightningLogs
from nanguard._api import (
    GuardState,
    LogBackend,
    Patches,
    ValidationStep,
    is_a,
    leaves,
    replaced,
)


class Stage:
    """The guard's hooks on the loaders and the validation steps of one ``fit``, ``validate`` or ``test``.

    It starts at ``setup``: the first batches are asked for, and the sanity check runs, before training
    starts.
    """

    def __init__(self, trainer: Any, state: GuardState, name: str) -> None:
        self._trainer, self._state, self._patches = trainer, state, Patches()
        self._step = "test_step" if name == "test" else "validation_step"
        self._logged: dict[str, Any] = {}  # since the latest step began or ended
        self._bad_metrics: set[str] = set()  # the metrics that hold a NaN from an earlier batch
        self._logs = LightningLogs(trainer, has_log_dir=bool(state.options.log_dir))
        self.folder: str | None = None
        if trainer.world_size > 1:  # any rank may have a note to write, and all have just met at a barrier
            with state.log.surviving("find the log folder"):
                self.folder = self._logs.log_dir()
            self.folder = self._logs.main_folder = trainer.strategy.broadcast(self.folder)
        state.log.backend = self._logs
        state.events.use_models([trainer.lightning_module], self._patches)
        loop = _internals.evaluation_loop(trainer, name)
        self._patches.wrap(trainer.strategy, "process_dataloader", self._process_dataloader)
        self._patches.wrap(trainer.strategy, self._step, self._validation_step)
        self._patches.wrap(loop, "run", self._run)
        _internals.on_log(loop, self._patches, self._logged.__setitem__)

    def _process_dataloader(self, original: Callable[..., Any], loader: Any) -> Any:
        loader = original(loader)
        self._state.events.follow_loader(loader)
        return loader

    def _run(self, original: Callable[[], Any]) -> Any:
        self._state.events.begin_validation()
        self._bad_metrics.clear()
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

    def _results(self, returned: Any) -> dict[str, Any]:
        """Collect the scalars that a step has logged or returned."""
        results = {}
        for name, value in self._logged.items():
            if not is_a(value, "Metric"):
                results[name] = value
            elif name not in self._bad_metrics and _internals.holds_nan(value):
                self._bad_metrics.add(name)
                results[name] = torch.nan
        self._logged.clear()
        for path, value in leaves(returned, "the step's result"):
            if isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim):
                results[path] = value
        return results

    def _replay(self) -> Callable[..., Any]:
        """Return the step for a diagnosis to run.

        It is a closure, in which a replay finds what it must restore.
        """
        module, logged, plugin = self._trainer.lightning_module, self._logged, self._trainer.precision_plugin
        step = getattr(module, self._step)
        context = plugin.test_step_context if self._step == "test_step" else plugin.val_step_context

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            logged[name] = value

        def replay(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                stack.enter_context(replaced(module, "log", log))
                stack.enter_context(replaced(module, "print", lambda *_, **__: None))
                stack.enter_context(context())
                return step(*args, **kwargs)

        return replay

    def close(self) -> None:
        self._patches.undo()
        self._state.events.stop_following()
        # First, or a test would log the counters of the fit before it.
        self._state.log.backend = LogBackend()
        self._state.log.finish()
