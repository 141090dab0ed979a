"""Sends the guard's logs to a Trainer's, corrects the losses in those, and keeps the guard's off the Hub."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter, sub
from typing import Any

import transformers.trainer
from torch import Tensor
from transformers import Trainer

from accelerate_nanguard import _internals
from nanguard._api import GuardState, LogBackend, Patches

_counts = attrgetter("steps", "bad_steps", "skipped_steps", "dropped_batches")


class TrainerLogs(LogBackend):
    """The logs of one ``train()``."""

    uploads_events = True
    is_own_loop = False

    def __init__(self, trainer: Any, state: GuardState, writes_events: bool) -> None:
        self._trainer = weakref.ref(trainer)
        self._state = weakref.proxy(state)  # whose on_incident may hold the model
        self._folder = _internals.run_folder(trainer)
        self._writes_events = writes_events
        self._logs_by_step: bool = trainer.args.logging_strategy == "steps"
        self.global_step: int = trainer.state.global_step  # as it will be once the current step is done
        self.epochs_done: float | None = None  # when the latest step began
        self.is_training = True  # afterwards, a log would make the integrations open new runs

    def _callbacks(self) -> list[Any]:
        trainer = self._trainer()
        return trainer.callback_handler.callbacks if trainer else []

    def log_dir(self) -> str | None:
        return self._folder

    def events_dir(self) -> str | None:
        return self._folder if self._writes_events else None

    def tensorboard_writers(self) -> list[Any]:
        return [writer for each in self._callbacks() if (writer := getattr(each, "tb_writer", None))]

    def epoch(self) -> int | None:
        return None if self.epochs_done is None else int(self.epochs_done)

    def before_stop(self) -> None:
        if self.is_training and (trainer := self._trainer()):
            # Not a subclass's log, which may wait for ranks that are not stopping.
            Trainer.log(trainer, self._state.log.scalars(in_detail=False))

    def step(self, steps: int) -> int:
        return self.global_step

    def steps_done(self, steps: int) -> int:
        return self.global_step

    def sets_the_pace(self) -> bool:
        return self._logs_by_step


@dataclass
class _Span:
    """A span of steps over which the Trainer takes a mean, and how many of them were left out."""

    steps: int = 0
    left_out: float = 0  # a dropped batch is a fraction of a step

    def correct(self, logs: dict[str, Any], key: str) -> None:
        if 0 < self.left_out < self.steps:
            logs[key] *= self.steps / (self.steps - self.left_out)
        elif self.left_out:
            del logs[key]


class LoggedLosses:
    """Takes bad steps out of the losses that one ``train()`` logs.

    It goes by the counters, so all ranks agree.

    By itself the Trainer fills in for a NaN with a share of the sum so far, which is 0 right after a log.
    With ``logging_nan_inf_filter`` off, the NaN stays in that sum for the rest of the run.
    """

    def __init__(self, state: GuardState, ranks: int) -> None:
        self._counters, self._ranks = state.counters, ranks
        self._counts = _counts(self._counters)
        self._batches: list[Tensor] = []  # the losses of the step in progress
        self._sum_before: Tensor | float = 0.0
        self._since_log, self._run = _Span(), _Span()
        self._was_skipped = False

    def note_batch(self, loss: Tensor) -> None:
        self._batches.append(loss)

    def after_step(self, running_sum: Tensor) -> None:
        """Correct the Trainer's sum in place. This is also called at an epoch's end, with no new step."""
        before, self._counts = self._counts, _counts(self._counters)
        batches, self._batches = self._batches, []
        steps, bad_steps, skipped_steps, dropped = map(sub, self._counts, before)
        if not steps:
            return
        left_out = 0.0
        if bad_steps:
            running_sum.zero_().add_(self._sum_before)
            left_out = 1
            if batches and dropped:
                running_sum.add_(sum(loss.nan_to_num(0, 0, 0) for loss in batches))
                left_out = min(dropped / (len(batches) * self._ranks), 1)
        for span in (self._since_log, self._run):
            span.steps += 1
            span.left_out += left_out
        self._was_skipped = bool(skipped_steps)

    def remember(self, running_sum: Tensor) -> None:
        """Remember the sum once the Trainer has logged, which may have emptied it."""
        self._sum_before = running_sum.clone()

    def correct_step_log(self, logs: dict[str, Any]) -> None:
        self._since_log.correct(logs, "loss")
        self._since_log = _Span()
        if self._was_skipped:
            logs.pop("grad_norm", None)  # of gradients that the guard had zeroed

    def correct_final_log(self, logs: dict[str, Any]) -> None:
        if self._run.left_out:
            self._run.correct(logs, "train_loss")
            logs.setdefault("train_loss", float("nan"))  # scripts count on this key
        self._run = _Span()


_RECORDS = [
    "*nanguard/incidents.jsonl",
    "*nanguard/steps.json",
    "*nanguard_captures/*",
    "*events.out.tfevents.*.nanguard",
    "*before-bad-steps*",  # the backup, whole or partial
]


def _upload_folder(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(
        *args, **kwargs | {"ignore_patterns": [*(kwargs.get("ignore_patterns") or ()), *_RECORDS]}
    )


def push_without_records(push: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Push to the Hub without the guard's files, which hold the user's source, data and optimizer state.

    The Trainer uploads all of ``output_dir``, and has no setting for what to leave out.
    """
    module, patches = transformers.trainer, Patches()
    # transformers 4 imports the function, and 5 keeps a client.
    patches.wrap(
        module if hasattr(module, "upload_folder") else module.hf_api(), "upload_folder", _upload_folder
    )
    try:
        return push(*args, **kwargs)
    finally:
        patches.undo()
