"""Checks a Trainer's evaluation steps, and keeps bad records out of the evaluations that ``train`` makes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from nanguard._api import GuardState, Patches, Screen, ValidationStep, is_a, rebuild, replaced


class Evaluations:
    """Runs a Trainer's evaluation steps.

    The ranks gather equally many rows from each step. So a step's results keep a row for each bad record, and
    lose it once they are gathered.
    """

    def __init__(self, trainer: Any, state: GuardState) -> None:
        self._trainer, self._state, self._screen = trainer, state, Screen(state)
        self._is_monitored = False
        self._loader: tuple[str, int] | None = None  # the prefix and the length of one that is screened
        self._number = self._left_out = 0
        self._keep: Tensor | None = None  # the rows of the latest step on all ranks, unless all are kept

    def in_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the evaluation whose results go to early stopping, the best checkpoint and the scheduler."""
        trainer, patches, self._screen = self._trainer, Patches(), Screen(self._state)
        # Without that metric nothing steers by the results, and none is altered.
        if (
            self._screen.is_on
            and trainer.args.metric_for_best_model
            and not trainer.args.eval_use_gather_object
        ):
            patches.wrap(trainer, "evaluation_loop", self._loop)
        patches.wrap(trainer.callback_handler, "on_evaluate", self._on_evaluate)
        try:
            with replaced(self, "_is_monitored", True):
                return original(*args, **kwargs)
        finally:
            patches.undo()

    def _on_evaluate(
        self, original: Callable[..., Any], args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any
    ) -> Any:
        if self._is_monitored and (name := args.metric_for_best_model):
            name = name if name.startswith("eval_") else f"eval_{name}"
            watchers = (*self._trainer.callback_handler.callbacks, self._trainer.lr_scheduler)
            monitors = [
                type(e).__name__ for e in watchers if is_a(e, "EarlyStoppingCallback", "ReduceLROnPlateau")
            ]
            for monitor in ("the choice of the best checkpoint", *monitors):
                self._screen.warn_of(monitor, name, metrics.get(name))
        with replaced(self, "_is_monitored", False):  # a callback's own evaluate or predict is left alone
            return original(args, state, control, metrics, **kwargs)

    def _loop(self, original: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_monitored or kwargs.get("description") == "Prediction":
            return original(dataloader, *args, **kwargs)
        prefix, patches = kwargs.get("metric_key_prefix", "eval"), Patches()
        self._number = self._left_out = 0
        patches.wrap(self._trainer, "gather_function", self._gather)
        try:
            with replaced(self, "_loader", (prefix, len(dataloader) if has_length(dataloader) else 0)):
                output = original(dataloader, *args, **kwargs)
        finally:
            self._keep = None
            patches.undo()
        if self._left_out:
            output.metrics[f"{prefix}_nanguard_left_out_records"] = self._left_out
        return output

    def _gather(self, original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        gathered, keep = original(value, *args, **kwargs), self._keep
        if keep is None:
            return gathered

        def kept(leaf: Any) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.ndim and len(leaf) <= len(keep)
            return leaf[keep[: len(leaf)].to(leaf.device)] if has_rows else leaf

        return rebuild(gathered, kept)

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run ``prediction_step``."""
        trainer, models = self._trainer, [self._trainer.model_wrapped]
        if self._loader is None or len(args) < 2:
            return self._state.validate(ValidationStep(models, original, (args, kwargs)))

        @functools.wraps(original, assigned=(), updated=())  # diagnosis asks whose method it is
        def on_batch(inputs: Any) -> Any:
            return original(args[0], inputs, *args[2:], **kwargs)

        (prefix, length), number, self._number = self._loader, self._number, self._number + 1
        batches = length or number + (1 if trainer.accelerator.gradient_state.end_of_dataloader else 2)
        step = ValidationStep(models, on_batch, ((args[1],), {}))
        found = self._screen.check([step], prefix, number, batches)
        result = self._state.validate(ValidationStep(models, on_batch, found.sound) if found else step)
        keep = torch.ones(trainer.args.eval_batch_size, dtype=torch.bool, device="cpu")  # as the losses are
        if found and len(found.rows) == found.size:
            keep[:] = False
        elif found:
            keep[[row for row in found.rows if row < len(keep)]] = False
            result = rebuild(result, functools.partial(_with_gaps, found.rows, found.size))
        self._keep = None
        if found or trainer.args.world_size > 1:
            keep = trainer.gather_function(keep.to(trainer.args.device)).cpu()
            if left_out := int((~keep).sum()):
                self._keep, self._left_out = keep, self._left_out + left_out
        return result


def _with_gaps(gaps: tuple[int, ...], size: int, leaf: Any) -> Any:
    """Give a result of the smaller batch its full size again, with the first row repeated in the gaps."""
    if not (isinstance(leaf, Tensor) and leaf.shape[:1] == (size - len(gaps),)):
        return leaf
    rows = iter(range(size))
    return leaf[[0 if row in gaps else next(rows) for row in range(size)]]
