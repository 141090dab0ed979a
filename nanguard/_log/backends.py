"""Says where a framework keeps its logs, and writes TensorBoard events where it keeps none."""

from __future__ import annotations

import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

REGULARLY = 50  # steps between TensorBoard points, where the framework sets no pace


def layout(causes: Iterable[str]) -> dict[str, Any]:
    """Return the charts of TensorBoard's "Custom Scalars" tab, which shows the latest layout of each run.

    Those charts have no legend, so each cause gets one of its own, with its label in the title.
    """

    def chart(pattern: str) -> list[Any]:
        # A logger may add a prefix. The Hugging Face Trainer repeats the guard's scalars under "train/".
        return ["Multiline", [f"(?!train/).*{pattern}$"]]

    overview = {
        "Share of the steps that were skipped": chart("nanguard/(.*/)?skip_rate"),  # or a launcher's label
        "Gradient norm before clipping": chart("nanguard/(.*/)?grad_norm"),
    }
    for label in causes:  # tensorboardX writes "_" for a space
        overview[f"Bad steps: {label}"] = chart("nanguard_causes/" + re.sub(r"\W", ".", label))
    return {
        "nanguard: what is going wrong": overview,
        "nanguard: where": {"Bad steps by parameter": chart("nanguard_parameters/.*")},
    }


class LogBackend:
    """The logs of one framework. This base class serves a plain loop, which keeps none.

    The recorder outlives a run, so a subclass must not keep a model alive.
    """

    uploads_events = False  # whether the framework may publish its TensorBoard files with the model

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

    def write_text(self, text: str) -> None:
        """Hand an incident's message to the trackers that can keep text."""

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


_numbers = itertools.count()


class EventFile:
    """A TensorBoard event file, with the part of ``SummaryWriter`` that the guard uses.

    torch's ``SummaryWriter`` starts a thread, which a plain loop would never end.
    """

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

    def add_custom_scalars(self, layout: Mapping[str, Any]) -> None:
        self._add(summary=self._summary.custom_scalars(layout))

    def flush(self) -> None:
        self._records.flush()
