"""Record: counters, incidents, the log file and TensorBoard. No failure here reaches training."""

from __future__ import annotations

import atexit
import math
import os
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nanguard import _log_file
from nanguard._incident import Incident
from nanguard._options import Options
from nanguard._record.console import Console
from nanguard._record.counters import Counters

REGULARLY = 50  # steps between TensorBoard points, where the framework sets no pace
_MOST_INCIDENTS = 100
_TEXT_TAG = "nanguard/incidents"
_unfinished: dict[Recorder, None] = {}


def finish_all() -> None:
    """A plain loop never says that it has ended, so this runs when the process does."""
    for ledger in list(_unfinished):
        ledger.finish()


class Destination:
    """Where a framework keeps its logs. This base is the plain loop, which keeps none."""

    def folder(self) -> str | None:
        return None

    def events_folder(self) -> str | None:
        """Where to write events if ``boards`` is empty and ``log_dir`` is not given."""
        return None

    def boards(self) -> list[Any]:
        """The framework's TensorBoard writers."""
        return []

    def loggers(self) -> list[Callable[[Mapping[str, float], int], Any]]:
        """Other loggers that can take scalars at any time."""
        return []

    def step(self, steps: int) -> int:
        """The framework's number for the latest of the guard's ``steps``."""
        return max(steps - 1, 0)

    def sets_the_pace(self) -> bool:
        """Whether the adapter publishes at the framework's own interval."""
        return False


class Recorder:
    """It outlives a ``fit``, and it holds no model."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.tally = Counters()
        self.console = Console(self.tally)
        self.incidents: deque[Incident] = deque(maxlen=_MOST_INCIDENTS)
        self.destination = Destination()
        self.is_main = False
        self.step_was_skipped = False
        self.norm: Callable[[], float] | None = None
        self._log_dir = None if options.log_dir is None else os.path.expanduser(options.log_dir)
        self._writer: Any = None
        self._written_to: str | None = None
        self._published: tuple[int, int] | None = None

    def open(self) -> None:
        if not _unfinished:
            atexit.unregister(finish_all)
            atexit.register(finish_all)
        _unfinished[self] = None

    def warn(self, topic: Any, message: str) -> None:
        if self.is_main:
            self.console.once(topic, message)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.console.once(
                what, f"could not {what}, and training goes on: {type(error).__name__}: {error}"
            )

    def record(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if self.is_main:
            self.console.incident(incident)
            with self.surviving("write the incident log"):
                self._append(incident)
            # Indented, TensorBoard's Markdown leaves names and source lines as they are.
            self.publish(text=textwrap.indent(str(incident), "    "))
        if self.options.on_incident:
            with self.surviving("call on_incident"):
                self.options.on_incident(incident)

    def _append(self, incident: Incident) -> None:
        folder = self._log_dir or self.destination.folder()
        if folder is not None:
            _log_file.append(folder, incident)
            self._written_to = folder

    def scalars(self) -> dict[str, float]:
        scalars = {f"nanguard/{key}": value for key, value in self.tally.values().items()}
        if self.norm and math.isfinite(norm := self.norm()):
            scalars["nanguard/grad_norm"] = norm
        return scalars | {f"nanguard_parameters/{name}": n for name, n in self.tally.offenders.items()}

    def is_due(self, steps: int) -> bool:
        """Whether the guard's own logging interval ends with this many steps."""
        # The first step too: an interpreter that is exiting cannot start a writer's thread.
        if (steps % REGULARLY and steps > 1) or not self.is_main or self.destination.sets_the_pace():
            return False
        with self.surviving("open a TensorBoard writer"):
            return bool(self._events_folder() or self.destination.boards())
        return False

    def _events_folder(self) -> str | None:
        return self._log_dir or (None if self.destination.boards() else self.destination.events_folder())

    def publish(self, text: str | None = None, step: int | None = None, to_framework: bool = True) -> None:
        """Send the scalars out. ``to_framework`` is false where the adapter has added them to a log call."""
        if not self.is_main:
            return
        step = self.destination.step(self.tally.steps) if step is None else step
        if text is None and self._published == (step, self.tally.steps):
            return
        self._published = step, self.tally.steps
        scalars, boards = self.scalars(), []
        with self.surviving("open a TensorBoard writer"):
            theirs = self.destination.boards()
            boards += theirs if to_framework else []
            folder = self._events_folder()
            if folder and os.path.abspath(folder) not in (os.path.abspath(b.get_logdir()) for b in theirs):
                boards.append(self._own_writer(folder))
        for board in boards:
            with self.surviving("write TensorBoard events"):
                for tag, value in scalars.items():
                    board.add_scalar(tag, value, step)
                if text is not None:
                    board.add_text(_TEXT_TAG, text, step)
                if text is not None or board is self._writer:
                    board.flush()
        for log in self.destination.loggers() if to_framework else ():
            with self.surviving("write to a logger"):
                log(scalars, step)

    def _own_writer(self, folder: str) -> Any:
        if self._writer is None:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise ImportError('run pip install "nanguard[tensorboard]"') from error
            self._writer = SummaryWriter(folder, filename_suffix=".nanguard")
        return self._writer

    def finish(self) -> None:
        """The end of a run: the last counts, and a summary if anything happened."""
        _unfinished.pop(self, None)
        if self.is_main:
            if self.tally.steps and (self._published or (0, 0))[1] != self.tally.steps:
                self.publish()
            with self.surviving("write TensorBoard events"):
                writer, self._writer = self._writer, None
                if writer is not None:
                    writer.close()
                for board in self.destination.boards():
                    board.flush()
            self.console.summary(self._written_to)
