"""What the transformers Trainer needs beyond its Accelerator, and every use of its private parts."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from accelerate_nanguard._binding import Binding
from nanguard._adapter import Destination, refusal, replaced


def _spare_of(checkpoint: str) -> str:
    """Without a number, so that it is neither rotated out nor resumed from unasked."""
    return os.path.join(os.path.dirname(checkpoint), f"{PREFIX_CHECKPOINT_DIR}-before-bad-steps")


class _TrainerLogs(Destination):
    def __init__(self, trainer: Any, writes_events: bool) -> None:
        self._trainer = weakref.ref(trainer)
        self._folder = trainer.args.output_dir
        self._writes_events = writes_events
        self._logs_by_step: bool = trainer.args.logging_strategy == "steps"
        self.global_step = 0

    def folder(self) -> str | None:
        return str(self._folder)

    def events_folder(self) -> str | None:
        return self.folder() if self._writes_events else None

    def boards(self) -> list[Any]:
        trainer = self._trainer()
        callbacks = trainer.callback_handler.callbacks if trainer else ()
        return [writer for callback in callbacks if (writer := getattr(callback, "tb_writer", None))]

    def step(self, steps: int) -> int:
        return self.global_step

    def sets_the_pace(self) -> bool:
        return self._logs_by_step


class TrainerGuard(TrainerCallback):
    def __init__(self, trainer: Any, binding: Binding) -> None:
        self._trainer, self._binding, self._logbook = trainer, binding, binding.logbook
        self._logs = _TrainerLogs(trainer, writes_events=binding.is_launchers)
        self._logbook.log_to(self._logs)
        patches = binding.patches
        patches.wrap(trainer, "compute_loss", self._compute_loss)
        patches.wrap(trainer, "log", self._log)  # keys added in on_log would reach no integration
        patches.wrap(trainer, "save_model", self._save_model)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer, "_load_optimizer_and_scheduler", self._resume)
        trainer.add_callback(self)
        patches.on_undo(lambda: trainer.remove_callback(self))
        self._audited = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        binding = self._binding
        if self._trainer.accelerator is not binding.accelerator:
            raise refusal("this Trainer", "it has replaced its Accelerator since the plugin was attached")
        binding.unprepared_models = [
            self._trainer.model_wrapped
        ]  # a second train() does not prepare it again
        binding.sync()
        if binding.attachment is None:
            raise refusal("this Trainer", "its optimizer was not prepared by its Accelerator")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logs.global_step = state.global_step + 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if attachment := self._binding.attachment:
            attachment.warn_if_poisoned()
        self._logbook.finish()

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attachment = self._binding.attachment
        return attachment.call(original, args, kwargs) if attachment else original(*args, **kwargs)

    def _log(self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "loss" not in logs and "train_loss" not in logs:  # an evaluation
            return original(logs, *args, **kwargs)
        self._logbook.publish()
        scalars = self._logbook.scalars()
        logs.update(scalars)
        try:
            return original(logs, *args, **kwargs)
        finally:
            for key in scalars:  # the Trainer goes on to return this dict
                logs.pop(key, None)

    def _save_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (attachment := self._binding.attachment) and not self._audited:
            attachment.audit(together=attachment.is_sharded)
        return original(*args, **kwargs)

    def _save_checkpoint(
        self, original: Callable[..., Any], model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        if attachment := self._binding.attachment:
            attachment.before_saving(_spare_of, together=True)
        with replaced(self, "_audited", True):
            result = original(model, trial, *args, **kwargs)
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        folder = os.path.join(trainer._get_output_dir(trial=trial), name)
        if trainer.args.should_save and os.path.isdir(folder):
            self._binding.write_state(folder)
        if attachment:
            attachment.after_saving(folder)
        return result

    def _resume(self, original: Callable[..., Any], checkpoint: str | None) -> Any:
        self._logbook.begin_run()
        if checkpoint is not None:
            self._binding.read_state(checkpoint)
            if attachment := self._binding.attachment:
                attachment.after_saving(checkpoint)
        return original(checkpoint)
