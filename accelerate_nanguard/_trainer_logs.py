"""Where a Trainer's logs go."""

from __future__ import annotations

import weakref
from typing import Any

from transformers import Trainer

from accelerate_nanguard import _internals
from accelerate_nanguard._trackers import tell_trackers
from nanguard._adapter import Destination, Logbook, is_a

_TRACKERS = {"WandbCallback": "wandb", "MLflowCallback": "mlflow"}


class TrainerLogs(Destination):
    """Of one ``train()``."""

    def __init__(self, trainer: Any, logbook: Logbook, writes_events: bool) -> None:
        self._trainer = weakref.ref(trainer)
        self._logbook = weakref.proxy(logbook)  # whose on_incident may hold the model
        self._folder = _internals.run_folder(trainer)
        self._writes_events = writes_events
        self._logs_by_step: bool = trainer.args.logging_strategy == "steps"
        self.global_step: int = trainer.state.global_step  # as it will be once the current step is done
        self.is_training = True  # afterwards, a log would make the integrations open new runs

    def _callbacks(self) -> list[Any]:
        trainer = self._trainer()
        return trainer.callback_handler.callbacks if trainer else []

    def folder(self) -> str | None:
        return self._folder

    def events_folder(self) -> str | None:
        return self._folder if self._writes_events else None

    def boards(self) -> list[Any]:
        return [writer for each in self._callbacks() if (writer := getattr(each, "tb_writer", None))]

    def tell(self, text: str) -> None:
        callbacks = self._callbacks()
        tell_trackers(
            [name for kind, name in _TRACKERS.items() if any(is_a(c, kind) for c in callbacks)], text
        )

    def before_stop(self) -> None:
        if self.is_training and (trainer := self._trainer()):
            # Not a subclass's log, which may wait for ranks that are not stopping.
            Trainer.log(trainer, self._logbook.scalars(per_parameter=False))

    def step(self, steps: int) -> int:
        return self.global_step

    def steps_done(self, steps: int) -> int:
        return self.global_step

    def sets_the_pace(self) -> bool:
        return self._logs_by_step
