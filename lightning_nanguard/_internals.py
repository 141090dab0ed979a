"""Every use of Lightning's private parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._adapter import Patches, is_a, tensors_in

_SKIPPED = "nanguard/skipped_steps"


def proxied_optimizers(trainer: Any) -> list[Any]:
    return list(trainer.strategy._lightning_optimizers)


def logging_step(trainer: Any) -> int:
    step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return step


@lru_cache(maxsize=16, typed=True)
def _as_tensor(value: float) -> Tensor:
    return torch.tensor(value, device="cpu")


def show(trainer: Any, counts: Mapping[str, float]) -> None:
    """Put the counts in ``callback_metrics`` and, once there is a skip, in the progress bar."""
    connector = trainer._logger_connector
    connector._callback_metrics.update({f"nanguard/{key}": _as_tensor(n) for key, n in counts.items()})
    if counts["skipped_steps"]:
        connector._progress_bar_metrics[_SKIPPED] = counts["skipped_steps"]


def hold_followers(trainer: Any, patches: Patches, has_withheld: Callable[[], bool]) -> None:
    """Hold per-step schedulers and ``WeightAveraging``, whose turn comes right after theirs."""

    def update(original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not has_withheld():
            original(interval, *args, **kwargs)
            return
        for callback in _averagers(trainer):
            callback._latest_update_step = trainer.global_step

    patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def evaluation_loop(trainer: Any, stage: str) -> Any:
    if stage == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if stage == "test" else trainer.validate_loop


def on_log(loop: Any, patches: Patches, hear: Callable[[str, Any], None]) -> None:
    """Beneath ``self.log``, where a compiled step has already left its graph."""

    @torch.compiler.disable
    def log(
        original: Callable[..., None], hook: str, name: str, value: Any, *args: Any, **kwargs: Any
    ) -> None:
        hear(name, value)
        original(hook, name, value, *args, **kwargs)

    patches.wrap(loop._results, "log", log)


def holds_nan(metric: Any) -> bool:
    """Of a state that is a list, only the latest entry is read."""
    states = (getattr(metric, name) for name in metric._defaults)
    latest = [state[-1:] if isinstance(state, list) else state for state in states]
    return any(state.is_floating_point() and state.isnan().any() for state in tensors_in(latest))


def is_forward_only(trainer: Any) -> bool:
    """In the pass in which ``StochasticWeightAveraging`` recomputes BatchNorm's statistics."""
    return bool(trainer.fit_loop._skip_backward)


def has_own_code_before_step(trainer: Any) -> bool:
    """Whether a hook that is not Lightning's or the guard's runs between backward and the update."""
    owners = [trainer.lightning_module, *(each for each in trainer.callbacks if not is_a(each, "NanGuard"))]
    names = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
    hooks = [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]
    hooks += [getattr(trainer.precision_plugin, f"clip_grad_by_{way}") for way in ("norm", "value")]
    packages = {(getattr(hook, "__module__", None) or "").partition(".")[0] for hook in hooks}
    return not packages <= {"lightning", "pytorch_lightning"}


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
        """Returns the names of the torchmetrics that are spoiled, which cannot be mended."""
        spoiled = []
        monitored = self._trainer._logger_connector._callback_metrics
        for key, result in self._trainer.fit_loop.epoch_loop._results.items():
            if not result.is_tensor:
                states = tensors_in([getattr(result.value, name) for name in result.value._defaults])
                spoiled += [result.meta.name] * any(state.isnan().any() for state in states)
            elif result.meta.on_epoch:
                result._computed = None  # on every rank, as computing it again may sync
                if not result.value.isfinite().all():
                    self._restore(key, result)
            for name in (result.meta.name, f"{result.meta.name}_step") if monitored_too else ():
                if result.meta.on_step and name in monitored and not monitored[name].isfinite().all():
                    monitored[name] = self._monitored.get(name, monitored[name])
        return spoiled

    def _restore(self, key: str, result: Any) -> None:
        value, size, was_reset = self._sums.get(key, (None, None, True))
        if was_reset:
            value, size = result._defaults["value"], result._defaults.get("cumulated_batch_size")
        assert value is not None
        result.value = value.to(result.value.device, copy=True)
        if size is not None:
            result.cumulated_batch_size = size.to(result.value.device, copy=True)
