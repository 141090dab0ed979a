"""Where an algorithm's logs go."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.logger import HumanOutputFormat, TensorBoardOutputFormat

from nanguard._adapter import Destination, Logbook


class AlgorithmLogs(Destination):
    """The counts are recorded, and the algorithm dumps them with its own."""

    def __init__(self, model: Any, logbook: Logbook) -> None:
        self._model, self._logger = weakref.ref(model), model.logger
        self._logbook = weakref.proxy(logbook)  # whose on_incident may hold the model
        self._has_log_dir = bool(logbook.options.log_dir)
        self._timestep = 0

    def record(self) -> None:
        self._record(self._logbook.scalars())

    def _record(self, scalars: Mapping[str, float], step: int = 0) -> None:
        for key, value in scalars.items():
            # Not the counts by parameter: the console table cuts names short, and raises if two then agree.
            if key.startswith("nanguard/"):
                self._logger.record(key, value)

    def folder(self) -> str | None:
        """A logger that writes no file has a folder too, a temporary one."""
        formats = self._logger.output_formats
        writes = any(not isinstance(each, HumanOutputFormat) or each.own_file for each in formats)
        folder: str | None = self._logger.get_dir() if writes else None
        return folder

    def boards(self) -> list[Any]:
        return [
            each.writer for each in self._logger.output_formats if isinstance(each, TensorBoardOutputFormat)
        ]

    def loggers(self) -> list[Callable[[Mapping[str, float], int], Any]]:
        return [self._record]

    def step(self, steps: int) -> int:
        self._timestep = getattr(self._model(), "num_timesteps", self._timestep)
        return self._timestep

    def step_in_messages(self, steps: int) -> int:
        """One timestep has many updates."""
        return super().step(steps)

    def sets_the_pace(self) -> bool:
        return not self._has_log_dir
