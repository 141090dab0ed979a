"""Says where a framework keeps its logs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

REGULARLY = 50  # steps between TensorBoard points, where the framework sets no pace


class LogBackend:
    """The logs of one framework. This base class serves a plain loop, which keeps none.

    The recorder outlives a run, so a subclass must not keep a model alive.
    """

    uploads_events = False  # whether the framework may publish its TensorBoard files with the model
    is_own_loop = True  # whether the script has the training loop, and not a framework

    def log_dir(self) -> str | None:
        """Return the framework's log folder, which takes the incident log."""
        return None

    def events_dir(self) -> str | None:
        """Return where to write events if there is neither a TensorBoard writer nor a ``log_dir``."""
        return None

    def tensorboard_writers(self) -> list[Any]:
        """List the framework's TensorBoard writers."""
        return []

    def loggers(self) -> list[Callable[[Mapping[str, float], int], Any]]:
        """List its other loggers that can take scalars at any time."""
        return []

    def mlflow_run(self) -> tuple[Any, str] | None:
        """Return the client and the id of an MLflow run that is not ``mlflow.active_run()``."""
        return None

    def epoch(self) -> int | None:
        """Return the framework's epoch, from 0."""
        return None

    def before_stop(self) -> None:
        """Log the last counts, as the guard is about to raise and the framework will not log again."""

    def step(self, steps: int) -> int:
        """Return the framework's number for the latest of the guard's ``steps``, for the charts."""
        return max(steps - 1, 0)

    def step_in_messages(self, steps: int) -> int:
        """Return the same number, unless the charts are not drawn against steps."""
        return self.step(steps)

    def steps_done(self, steps: int) -> int:
        """Return how many steps the framework says that it has taken, which after a resume may be more."""
        return steps

    def sets_the_pace(self) -> bool:
        """Return whether the adapter publishes the scalars itself, at the framework's own interval."""
        return False

    def is_due(self, steps: int) -> bool:
        """Return whether the scalars are wanted after this many steps."""
        return (steps % REGULARLY == 0 or steps == 1) and not self.sets_the_pace()
