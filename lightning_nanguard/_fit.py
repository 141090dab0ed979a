"""Holds the guard's hooks on the training steps of one fit."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard import _internals
from lightning_nanguard._logs import LightningLogs
from nanguard._api import (
    COUNTERS,
    Attachment,
    GuardState,
    LogBackend,
    Origin,
    Refusal,
    are_same,
    is_a,
    replaced,
)


class _Progress(NamedTuple):
    steps: int
    bad_steps: int
    skipped_steps: int
    rollbacks: int


_progress = attrgetter(*_Progress._fields)
_all_but_steps = attrgetter(*(name for name in COUNTERS if name != "steps"))


class Fit:
    """The guard's hooks on one fit: on ``training_step``, backward, saving, the schedulers and ``self.log``.

    The Trainer keeps it alive. The callback does not, so that it keeps no model alive.
    """

    def __init__(self, trainer: Any, state: GuardState, main_folder: str | None) -> None:
        self.module = module = trainer.lightning_module
        self._trainer, self._state, strategy = trainer, state, trainer.strategy
        self._optimizers = list(trainer.optimizers)
        if is_a(trainer.accelerator, "XLAAccelerator"):
            raise Refusal("XLA", "its ranks do not share a torch.distributed group")
        if (
            state.options.skip_errors
            and not module.automatic_optimization
            and state.origin is not Origin.LAUNCHER
        ):
            raise Refusal("skip_errors under manual optimization", "training_step may have stepped already")
        if _internals.count_guards(trainer) > 1:
            raise Refusal("a Trainer twice", "give it one NanGuard")
        self.attachment = attachment = Attachment(
            state,
            [strategy.model],
            _internals.proxied_optimizers(trainer),
            advice="Return it from configure_optimizers",
            obstacle=None if module.automatic_optimization else "optimization is manual",
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            averages=_internals.averaged_models(trainer),
        )
        attachment.patches.wrap(strategy, "training_step", self._training_step)
        if not module.automatic_optimization:
            attachment.patches.wrap(strategy, "backward", self._backward)
        attachment.patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        _internals.hold_schedulers(trainer, attachment.patches, self._has_skipped)
        self._logs = LightningLogs(trainer, has_log_dir=bool(state.options.log_dir))
        self._logs.main_folder = main_folder
        state.log.backend = self._logs
        self._logged = _internals.LoggedValues(trainer)
        self._manual_batch: tuple[Any, ...] | None = None
        self.code_after_the_hook = _internals.CodeAfterTheHook(trainer)
        self._counters = state.counters
        self._before_batch = _Progress(*_progress(self._counters))._replace(steps=-1)
        self._shown: tuple[Any, dict[str, Tensor]] = (
            None,
            {},
        )  # the counts that seldom change, and their tensors
        self._show_counts()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the Trainer holds it, and a copy of the Trainer must not

    def is_outdated(self) -> bool:
        """Return whether the fit has ended, or the optimizers have been swapped, as some schedules do."""
        has_ended = not (self.attachment.is_open or self.attachment.has_stepped_aside)
        return has_ended or not are_same(self._trainer.optimizers, self._optimizers)

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _internals.count_guards(self._trainer):
            self.close()
            return original(*args, **kwargs)
        if self.module.automatic_optimization:
            return self.attachment.call(original, args, kwargs, replay=self._replay)
        self._manual_batch = args
        self.attachment.before_forward(self._replay, args)
        try:
            return original(*args, **kwargs)
        finally:
            self._manual_batch = None

    def _replay(self, *args: Any, **kwargs: Any) -> Any:
        """Run the step for a diagnosis, with its logging muted. Only shards need the strategy's wrapper."""
        with ExitStack() as stack:
            for name in ("log", "log_dict", "print"):
                stack.enter_context(replaced(self.module, name, lambda *args, **kwargs: None))
            if self.attachment.training.is_sharded:
                return self._trainer.strategy.training_step(*args, **kwargs)
            stack.enter_context(self._trainer.precision_plugin.train_step_context())
            return self.module.training_step(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._manual_batch is not None:  # again, as an earlier optimizer's step has let go of it
            self.attachment.note_batch(self._replay, self._manual_batch)
        return original(loss, *args, **kwargs)

    def _has_skipped(self) -> bool:
        now, before = self._counters, self._before_batch
        return now.skipped_steps != before.skipped_steps or now.rollbacks != before.rollbacks

    def before_batch(self) -> None:
        if self._counters.steps != self._before_batch.steps:
            self._restore_logged()
            self._logged.save()
            self._before_batch = _Progress(*_progress(self._counters))
        self._logs.begin_batch()

    def after_batch(self) -> None:
        if _internals.is_forward_only(self._trainer) and self.attachment.is_open:
            self.attachment.undo_non_finite_forward()
        if (steps := self._counters.steps) != self._before_batch.steps:
            self._restore_logged()
            if self._logs.is_due(steps):
                self._state.log.publish()
            self._show_counts()

    def before_monitors(self) -> None:
        """Clean the logged values again, as hooks that ran after the guard's may have logged the bad loss."""
        self._restore_logged(monitored_too=True)

    def _restore_logged(self, monitored_too: bool = False) -> None:
        """Take a bad step's NaN out of the module's metrics and out of what ``self.log`` has summed."""
        now, before = self._counters, self._before_batch
        if now.bad_steps != before.bad_steps or now.rollbacks != before.rollbacks:
            for more in self.attachment.buffers.more:  # again, as a later hook may have fed them the NaN
                more.restore()
            if names := self._logged.drop_nonfinite(monitored_too):
                self._state.log.warn(
                    "metrics",
                    f"a bad step left a NaN in the logged metric {', '.join(names)}, which can end the run. "
                    "Update it only `if loss.isfinite():`, or pass EarlyStopping(check_finite=False)",
                )

    def _show_counts(self) -> None:
        """Make new tensors only for the counts that have changed, which in a healthy run is one."""
        counters, (key, metrics) = self._counters, self._shown
        if (now := (_all_but_steps(counters), counters.skipped_steps and counters.consecutive)) != key:
            self._shown = _, metrics = now, _internals.as_metrics(self._state.log.counts())
        metrics["nanguard/steps"] = torch.scalar_tensor(counters.steps, dtype=torch.int64, device="cpu")
        if counters.skipped_steps:
            metrics["nanguard/skip_rate"] = torch.scalar_tensor(
                counters.skip_rate, dtype=torch.float32, device="cpu"
            )
        _internals.show(self._trainer, metrics, counters.skipped_steps)

    def before_saving(self) -> None:
        self.attachment.before_saving(together=True)

    def _save_checkpoint(self, original: Callable[..., Any], filepath: Any, *args: Any, **kwargs: Any) -> Any:
        self._state.events.before_save()  # before the guard's state is taken, which names the backup
        result = original(filepath, *args, **kwargs)
        self._state.events.after_save(str(filepath))
        return result

    def close(self) -> None:
        if self._state.log.backend is self._logs or self.attachment.is_open:
            self.attachment.close()
            self._show_counts()
            self._state.log.finish()
            self._state.log.backend = LogBackend()
