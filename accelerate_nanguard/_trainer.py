"""Adds what the transformers Trainer needs beyond its Accelerator. It hooks the model only in training."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from accelerate_nanguard import _internals
from accelerate_nanguard._hooks import AcceleratorHooks
from accelerate_nanguard._trainer_evaluation import Evaluations
from accelerate_nanguard._trainer_logs import LoggedLosses, TrainerLogs, push_without_records
from nanguard._api import Refusal, replaced


def _itself(plugin: Any) -> Any:
    return plugin


class TrainerGuard(TrainerCallback):
    """Wraps a Trainer's loss, logs and saves, and joins its callbacks. The Trainer keeps it alive.

    It may be made before the Trainer's ``__init__`` is over.
    """

    def __init__(self, hooks: AcceleratorHooks, plugin: Any) -> None:
        self._trainer = trainer = hooks.trainer
        self._hooks, self._state, self._plugin = hooks, hooks.state, plugin
        self._resumed_from: str | None = None
        self._logs: TrainerLogs | None = None
        self._losses: LoggedLosses | None = None  # while it trains
        self._audited = False
        self._evaluations = Evaluations(trainer, hooks.state)
        hooks.advice = "Pass it to trainer.accelerator.prepare, in a callback's on_train_begin"
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
            "prediction_step": self._prediction_step,
            "log": self._log,  # keys added in on_log would reach no integration
            "save_model": self._save_model,
            "push_to_hub": push_without_records,
            _internals.EVALUATE_IN_TRAINING: self._evaluations.in_training,
            _internals.AFTER_STEP: self._after_step,
            _internals.SAVE_CHECKPOINT: self._save_checkpoint,
            _internals.PUSH_CHECKPOINT: self._push_checkpoint,
            _internals.RESUME: self._resume,
        }
        for name, wrapper in wrappers.items():
            hooks.patches.wrap(trainer, name, wrapper)
        hooks.patches.on_undo(self._leave_callbacks)
        self._join_callbacks()

    def __reduce__(self) -> tuple[Any, ...]:
        """Become a copy of the plugin, which attaches itself, in a copy of the Trainer such as Ray makes."""
        return _itself, (self._plugin,)

    def _join_callbacks(self) -> None:
        """Join the callbacks in a new list, as the Trainer may be going through the old one."""
        handler = getattr(self._trainer, "callback_handler", None)
        if handler and self not in handler.callbacks:
            handler.callbacks = [*handler.callbacks, self]

    def _leave_callbacks(self) -> None:
        if handler := getattr(self._trainer, "callback_handler", None):
            handler.callbacks = [each for each in handler.callbacks if each not in (self, self._plugin)]

    # A run's beginning and end

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._join_callbacks()
        try:
            output = original(*args, **kwargs)
        except Exception as error:
            if attachment := self._hooks.attachment:
                attachment.explain_crash(error)
            raise
        finally:  # an error skips on_train_end
            self._end()
        if isinstance(output, TrainOutput) and "train_loss" in (output.metrics or ()):
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def _resume(self, original: Callable[..., Any], checkpoint: str | None) -> Any:
        self._resumed_from = checkpoint
        return original(checkpoint)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self in self._trainer.callback_handler.callbacks:  # else an earlier callback has taken it off
            self.begin(self._resumed_from)

    def begin(self, resumed_from: str | None) -> None:
        """Attach to what the Trainer has prepared, and load the counts if it has resumed."""
        trainer, hooks = self._trainer, self._hooks
        if trainer.accelerator is not hooks.accelerator:  # each trial of a search has its own
            hooks.move_to(trainer.accelerator)
        self._log_to_trainer()
        hooks.unprepared_models = [trainer.model_wrapped]  # a second train() does not prepare it again
        hooks.begin_run()
        if hooks.attachment is None and not hooks.is_refused:
            with self._state.refusing():
                raise Refusal(
                    "this Trainer",
                    "its optimizer is not prepared. Pass it to accelerator.prepare before on_train_begin",
                )
        if resumed_from is not None:
            self._state.read_state(resumed_from)
            self._state.events.after_save(str(resumed_from))
        self._losses = LoggedLosses(self._state, trainer.args.world_size)

    def _log_to_trainer(self) -> TrainerLogs:
        self._logs = TrainerLogs(self._trainer, self._state, writes_events=self._hooks.runs.from_launcher)
        self._state.log.backend = self._logs
        return self._logs

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._logs:
            self._logs.global_step, self._logs.epochs_done = state.global_step + 1, state.epoch

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if attachment := self._hooks.attachment:
            attachment.end_training(together=True)
        self._end()

    def _end(self) -> None:
        self._losses = self._resumed_from = None
        if self._logs:
            self._logs.is_training = False
        self._hooks.end_run()

    # Steps and logs

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attachment = self._hooks.attachment
        return attachment.call(original, args, kwargs) if attachment else original(*args, **kwargs)

    def _prediction_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._logs is None:  # it has not trained
            self._log_to_trainer().is_training = False
        return self._evaluations.step(original, *args, **kwargs)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._state.events.begin_validation()

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if self._losses:
            self._losses.note_batch(loss)
        return loss

    def _after_step(self, original: Callable[..., Any], tr_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (losses := self._losses) is None:
            return original(tr_loss, *args, **kwargs)
        losses.after_step(tr_loss)
        result = original(tr_loss, *args, **kwargs)
        losses.remember(tr_loss)
        return result

    def _log(self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "loss" not in logs and "train_loss" not in logs:  # an evaluation
            return original(logs, *args, **kwargs)
        if self._losses and {"loss", "learning_rate"} <= logs.keys():
            self._losses.correct_step_log(logs)
        elif self._losses and {"train_loss", "train_runtime"} <= logs.keys():
            self._losses.correct_final_log(logs)
        self._state.log.publish()
        scalars = self._state.log.scalars(in_detail=False)  # as the Trainer prints each of its logs
        if "grad_norm" in logs:
            scalars.pop("nanguard/grad_norm", None)
        logs.update(scalars)
        try:
            return original(logs, *args, **kwargs)
        finally:
            for key in scalars:  # the Trainer goes on to return this dict
                logs.pop(key, None)

    # Saving

    def _save_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (attachment := self._hooks.attachment) and not self._audited:
            attachment.audit(together=attachment.training.is_sharded)
        return original(*args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if attachment := self._hooks.attachment:
            attachment.before_saving(together=True)
        with replaced(self, "_audited", True):
            result = original(*args, **kwargs)
        name = f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        folder = os.path.join(_internals.run_folder(self._trainer), name)
        if not self._trainer.args.push_to_hub:
            self._write_state(folder)
        self._state.events.after_save(folder)
        return result

    def _push_checkpoint(self, original: Callable[..., Any], folder: str) -> Any:
        self._write_state(folder)  # before the upload, which runs in the background
        return push_without_records(original, folder)

    def _write_state(self, folder: str) -> None:
        if self._trainer.args.should_save and os.path.isdir(folder):
            self._state.write_state(folder)
