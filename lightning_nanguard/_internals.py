"""Holds every use of Lightning's private parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._api import Patches, is_a, per_type, tensors_in

_SKIPPED = "nanguard/skipped_steps"
_HOOK = attrgetter("on_before_optimizer_step")
_OF_MODULE = attrgetter("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
# The methods of a precision plugin that are running, or are called, between the hook and the update.
_PLUGINS_STEP = (
    "optimizer_step",
    "_wrap_closure",
    "_after_closure",
    "_clip_gradients",
    "clip_gradients",
    "clip_grad_by_norm",
    "clip_grad_by_value",
)


@per_type
def _is_guard(kind: type) -> bool:
    return any(each.__name__ == "NanGuard" for each in kind.__mro__)


def count_guards(trainer: Any) -> int:
    """Count the Trainer's guards.

    There is none during a search for the learning rate, which sets the callbacks aside and is meant to
    diverge.
    """
    return sum(map(_is_guard, map(type, trainer.callbacks)))


def proxied_optimizers(trainer: Any) -> list[Any]:
    return list(trainer.strategy._lightning_optimizers)


def logging_step(trainer: Any) -> int:
    step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return step


def as_metrics(counts: Mapping[str, float]) -> dict[str, Tensor]:
    return {f"nanguard/{key}": torch.tensor(value, device="cpu") for key, value in counts.items()}


def show(trainer: Any, metrics: Mapping[str, Tensor], skipped_steps: int) -> None:
    """Put the counts in ``callback_metrics`` and, once there is a skip, in the progress bar."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(metrics)
    if skipped_steps:
        connector._progress_bar_metrics[_SKIPPED] = skipped_steps


def hold_schedulers(trainer: Any, patches: Patches, has_skipped: Callable[[], bool]) -> None:
    """Keep per-step schedulers, and ``WeightAveraging`` right after them, from moving on a skipped step."""

    def update(original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not has_skipped():
            original(interval, *args, **kwargs)
            return
        for callback in _averagers(trainer):
            callback._latest_update_step = trainer.global_step

    patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def evaluation_loop(trainer: Any, stage: str) -> Any:
    if stage == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if stage == "test" else trainer.validate_loop


def on_log(loop: Any, patches: Patches, listener: Callable[[str, Any], None]) -> None:
    """Call ``listener(name, value)`` beneath ``self.log``, where a compiled step has left its graph."""

    @torch.compiler.disable
    def log(
        original: Callable[..., None], hook: str, name: str, value: Any, *args: Any, **kwargs: Any
    ) -> None:
        listener(name, value)
        original(hook, name, value, *args, **kwargs)

    patches.wrap(loop._results, "log", log)


def nan_in(metric: Any) -> Tensor | float:
    """Return a scalar that is NaN if a torchmetric's state holds one. Of a list, the latest entry counts."""
    states = (getattr(metric, name) for name in metric._defaults)
    latest = tensors_in([state[-1:] if isinstance(state, list) else state for state in states])
    return sum((each.clamp(0, 0).sum() for each in latest if each.is_floating_point()), 0.0)


def around_batches(loop: Any, patches: Patches, around: Callable[..., None]) -> None:
    """Wrap all that is done with a batch, from before it is moved to the device."""
    patches.wrap(loop, "_evaluation_step", around)


def around_epoch_log(trainer: Any, patches: Patches, around: Callable[..., None]) -> None:
    """Wrap the logging of a validation's results, which comes before the monitors act."""
    patches.wrap(trainer._logger_connector, "log_eval_end_metrics", around)


def prepare_batch(loop: Any, batch: Any, number: int, loader: int) -> tuple[Any, Any]:
    """Move a batch as the loop does. Return the arguments for ``validation_step``, and those for hooks."""
    trainer = loop.trainer
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=loader)
    given = loop._build_kwargs(
        batch, number, loader if loop._is_sequential and loop.num_dataloaders > 1 else None
    )
    return loop._build_step_args_from_hook_kwargs(given, "validation_step"), given.values()


def logged_names(loop: Any) -> tuple[str, ...]:
    return tuple(result.meta.name for result in loop._results.values())


@contextmanager
def unrecorded(loop: Any) -> Iterator[None]:
    """Take what the block adds back out of the sums of ``self.log`` and out of the module's torchmetrics."""
    held = [each for each in loop.trainer.lightning_module.modules() if is_a(each, "Metric")]
    before = {
        id(metric): deepcopy({name: getattr(metric, name) for name in metric._defaults})
        for metric in (*held, *loop._results.values())
    }
    yield
    for metric in (*held, *loop._results.values()):
        for name, default in metric._defaults.items():
            now = getattr(metric, name)
            value = before[id(metric)][name] if id(metric) in before else default
            setattr(metric, name, value.to(now.device, copy=True) if isinstance(value, Tensor) else value)


def is_forward_only(trainer: Any) -> bool:
    """Return whether this is the pass in which ``StochasticWeightAveraging`` recomputes BatchNorm."""
    return bool(trainer.fit_loop._skip_backward)


class CodeAfterTheHook:
    """Tells whether code that is not Lightning's runs between the guard's hook and the update."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._of_plugin = attrgetter(
            *(name for name in _PLUGINS_STEP if hasattr(trainer.precision_plugin, name))
        )
        self._hooks: list[Any] = []
        self._is_users = True

    def is_users(self, guard: Any) -> bool:
        """Look the hooks up at each step, and ask whose they are only if one has been replaced."""
        callbacks, strategy = self._trainer.callbacks, self._trainer.strategy
        later = callbacks[[*map(id, callbacks), id(guard)].index(id(guard)) + 1 :]
        hooks = [*map(_HOOK, later), *_OF_MODULE(strategy.lightning_module)]
        hooks += self._of_plugin(strategy.precision_plugin)
        if hooks != self._hooks:
            packages = {(getattr(hook, "__module__", None) or "").partition(".")[0] for hook in hooks}
            self._hooks, self._is_users = hooks, not packages <= {"lightning", "pytorch_lightning"}
        return self._is_users


def _averagers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "WeightAveraging")]


def averaged_models(trainer: Any) -> list[nn.Module]:
    return [each._average_model for each in _averagers(trainer) if each._average_model is not None]


class LoggedValues:
    """Takes a bad step's NaN back out of the epoch means of ``self.log``, which EarlyStopping watches.

    Lightning rebinds these sums and never writes to them, so saving them copies nothing.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.save()

    def save(self) -> None:
        results = self._trainer.fit_loop.epoch_loop._results
        self._sums = {
            key: (result.value, getattr(result, "cumulated_batch_size", None), result.has_reset)
            for key, result in results.items()
            if result.is_tensor
        }
        self._monitored = dict(self._trainer._logger_connector._callback_metrics)

    def drop_nonfinite(self, monitored_too: bool) -> list[str]:
        """Restore the sums that are non-finite, and name the torchmetrics that cannot be restored."""
        names = []
        monitored = self._trainer._logger_connector._callback_metrics
        for key, result in self._trainer.fit_loop.epoch_loop._results.items():
            if not result.is_tensor:
                states = tensors_in([getattr(result.value, name) for name in result.value._defaults])
                names += [result.meta.name] * any(state.isnan().any() for state in states)
            elif result.meta.on_epoch:
                result._computed = None  # on every rank, as computing it again may sync
                if not result.value.isfinite().all():
                    self._restore(key, result)
            for name in (result.meta.name, f"{result.meta.name}_step") if monitored_too else ():
                if result.meta.on_step and name in monitored and not monitored[name].isfinite().all():
                    monitored[name] = self._monitored.get(name, monitored[name])
        return names

    def _restore(self, key: str, result: Any) -> None:
        value, size, was_reset = self._sums.get(key, (None, None, True))
        if was_reset:
            value, size = result._defaults["value"], result._defaults.get("cumulated_batch_size")
        assert value is not None
        result.value = value.to(result.value.device, copy=True)
        if size is not None:
            result.cumulated_batch_size = size.to(result.value.device, copy=True)
