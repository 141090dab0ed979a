"""Sends the guard's logs to a Trainer's loggers. ``self.log`` would drop the very step that was skipped."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any
from urllib.parse import quote

from lightning_nanguard import _internals
from nanguard._api import LogBackend, is_a


class _Board:
    """Makes a TensorBoardLogger serve as a writer. Scalars go through the logger, which may add a prefix."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._logger.log_metrics({tag: value}, step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger.experiment, name)


class LightningLogs(LogBackend):
    """The logs of one Lightning Trainer."""

    is_own_loop = False

    def __init__(self, trainer: Any, has_log_dir: bool) -> None:
        self._trainer, self._has_log_dir = weakref.ref(trainer), has_log_dir
        self._began = datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
        self.main_folder: str | None = None  # for the ranks that have no loggers
        self.begin_batch()

    def _loggers(self) -> list[Any]:
        trainer = self._trainer()
        return trainer.loggers if trainer and trainer.is_global_zero else []

    def begin_batch(self) -> None:
        trainer = self._trainer()
        assert trainer is not None
        self._step, self._every = _internals.logging_step(trainer), trainer.log_every_n_steps

    def is_due(self, steps: int) -> bool:
        return bool(
            self._every and (self._step + 1) % self._every == 0 and (self._loggers() or self._has_log_dir)
        )

    def log_dir(self) -> str | None:
        """Return the loggers' folder. ``trainer.log_dir`` will not do, because it is a broadcast."""
        trainer, loggers = self._trainer(), self._loggers()
        if own := next(filter(None, (logger.log_dir for logger in loggers)), None):
            return str(own)
        if trainer is None or not loggers:
            return self.main_folder
        # A tracker's save_dir is shared by all its runs, and may be a store that admits nothing foreign.
        getattr(loggers[0], "experiment", None)  # which starts the run, and so gives it its version
        name, version = loggers[0].name, loggers[0].version
        parts = (name or "default", self._began if version in (None, "") else version)
        return os.path.join(trainer.default_root_dir, "nanguard_logs", *(quote(str(p), " ") for p in parts))

    def tensorboard_writers(self) -> list[Any]:
        return [_Board(logger) for logger in self._loggers() if is_a(logger, "TensorBoardLogger")]

    def loggers(self) -> list[Callable[[Mapping[str, float], int], Any]]:
        return [logger.log_metrics for logger in self._loggers() if not is_a(logger, "TensorBoardLogger")]

    def mlflow_run(self) -> tuple[Any, str] | None:
        runs = ((each.experiment, each.run_id) for each in self._loggers() if is_a(each, "MLFlowLogger"))
        return next(runs, None)

    def epoch(self) -> int | None:
        return getattr(self._trainer(), "current_epoch", None)

    def step(self, steps: int) -> int:
        return self._step

    def sets_the_pace(self) -> bool:
        return True
