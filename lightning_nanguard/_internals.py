"""Every use of Lightning's private parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._hooks.patches import Patches
from nanguard._names import is_a
from nanguard._tree import tensors_in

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


def hold_step_schedulers(trainer: Any, patches: Patches, withheld: Callable[[], bool]) -> None:
    def update(original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not withheld():
            original(interval, *args, **kwargs)

    patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def _averagers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "WeightAveraging")]


def averaged_models(trainer: Any) -> list[nn.Module]:
    return [each._average_model for each in _averagers(trainer) if each._average_model is not None]


def hold_weight_averaging(trainer: Any) -> None:
    for callback in _averagers(trainer):
        callback._latest_update_step = trainer.global_step + 1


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
