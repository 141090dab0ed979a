"""Sends the guard's logs to an Accelerate script's trackers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nanguard._api import GuardState, LogBackend

LAUNCHERS_FOLDER = "nanguard_logs"


class AcceleratorLogs(LogBackend):
    """The logs of one Accelerator.

    Trackers hear from the guard only at the script's own steps, because W&B drops rows that arrive out of
    order.
    """

    def __init__(self, accelerator: Any, state: GuardState, from_launcher: bool) -> None:
        self._accelerator = weakref.ref(accelerator)
        self._state = weakref.proxy(state)  # whose on_incident may hold the model
        self._fallback = LAUNCHERS_FOLDER if from_launcher else None
        self._folder = accelerator.logging_dir
        self._latest: tuple[int | None, int] | None = None  # the script's step, and the guard's count then
        self._counts_updates = False  # whether the script's step does, and not epochs or tokens
        self._ended = False

    def _trackers(self, tensorboard: bool) -> list[Any]:
        trackers = () if self._ended else getattr(self._accelerator(), "trackers", ())
        return [tracker for tracker in trackers if (tracker.name == "tensorboard") == tensorboard]

    def log_dir(self) -> str | None:
        self._folder = getattr(self._accelerator(), "logging_dir", self._folder)
        return str(self._folder) if self._folder else self._fallback

    def events_dir(self) -> str | None:
        return self.log_dir()

    def tensorboard_writers(self) -> list[Any]:
        return [tracker.tracker for tracker in self._trackers(tensorboard=True)]

    def step(self, steps: int) -> int:
        if self._latest is None or self._latest[0] is None:
            return super().step(steps)
        theirs, ours = self._latest[0], self._latest[1]
        return theirs + (steps - ours if self._counts_updates else 0)

    def step_in_messages(self, steps: int) -> int:
        return self.step(steps) if self._counts_updates else super().step(steps)

    def _note_step(self, theirs: int | None) -> None:
        """Learn whether the script's step counts updates, and not epochs or tokens."""
        ours, (theirs_before, ours_before) = self._state.counters.steps, self._latest or (None, 0)
        if theirs is None:
            self._counts_updates = False
        elif theirs_before is None:
            self._counts_updates = ours - theirs in (0, 1)
        elif ours != ours_before:  # a resumed script may be ahead by any number
            self._counts_updates = ours - theirs in (0, 1) or theirs - theirs_before == ours - ours_before
        self._latest = theirs, ours

    def before_stop(self) -> None:
        self._log_last_counts()

    def sets_the_pace(self) -> bool:
        return self._latest is not None

    def log(
        self, original: Callable[..., Any], values: Any, step: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for ``accelerator.log``, and add the guard's scalars to the script's."""
        state = self._state
        self._note_step(None if step is None else int(step))
        if not state.log.is_main:
            return original(values, step, *args, **kwargs)
        state.log.publish(to_framework=False)
        try:
            return original({**values, **state.log.scalars()}, step, *args, **kwargs)
        except Exception as error:  # if the fault is in the script's own values, it is raised again here
            state.log.warn(
                "trackers", f"a tracker refused the guard's metrics: {type(error).__name__}: {error}"
            )
            return original(values, step, *args, **kwargs)

    def _log_last_counts(self) -> None:
        state = self._state
        step, steps = self._latest or (self.step(state.counters.steps), 0)
        for tracker in (
            self._trackers(tensorboard=False) if state.log.is_main and steps != state.counters.steps else ()
        ):
            with state.log.surviving("write to a tracker"):
                tracker.log(state.log.scalars(), step=step)

    def end_training(self, original: Callable[[], Any]) -> Any:
        self._log_last_counts()
        self._state.log.finish()
        self._ended = True
        return original()
