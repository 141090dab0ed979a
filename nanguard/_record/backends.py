"""Where a framework keeps its logs."""

from __future__ import annotations

import itertools
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

REGULARLY = 50  # steps between TensorBoard points, where the framework sets no pace


class LogBackend:
    """This base is the plain loop, which keeps none. A subclass must not keep a model alive."""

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

    def tell(self, text: str) -> None:
        """Hand an incident's message to the trackers that can keep text."""

    def before_stop(self) -> None:
        """The guard is about to raise on this rank, so the framework's next log will never come."""

    def step(self, steps: int) -> int:
        """The framework's number for the latest of the guard's ``steps``."""
        return max(steps - 1, 0)

    def step_in_messages(self, steps: int) -> int:
        """The same, unless the charts are not drawn against steps."""
        return self.step(steps)

    def steps_done(self, steps: int) -> int:
        """How many the framework says that it has taken, which after a resume may be more."""
        return steps

    def sets_the_pace(self) -> bool:
        """Whether the adapter publishes at the framework's own interval."""
        return False

    def is_due(self, steps: int) -> bool:
        """Whether the scalars are wanted after this many steps. The norm is then worth a slower read."""
        return (steps % REGULARLY == 0 or steps == 1) and not self.sets_the_pace()


_numbers = itertools.count()


class EventFile:
    """Has the part of ``SummaryWriter`` that the guard uses."""

    def __init__(self, folder: str) -> None:
        try:
            from tensorboard.compat import tf
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
            from torch.utils.tensorboard import summary
        except ImportError as error:
            raise ImportError('run pip install "nanguard[tensorboard]"') from error
        self.folder, self._event, self._summary = folder, Event, summary
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{next(_numbers)}"
        tf.io.gfile.makedirs(folder)
        self._records = RecordWriter(tf.io.gfile.GFile(os.path.join(folder, f"{name}.nanguard"), "wb"))
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(summary=self._summary.scalar(tag, value), step=step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(summary=self._summary.text(tag, text), step=step)

    def flush(self) -> None:
        self._records.flush()
