"""Says where a framework keeps its logs, and writes TensorBoard events where it keeps none."""

from __future__ import annotations

import itertools
import os
import re
import socket
import textwrap
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

REGULARLY = 50  # steps between TensorBoard points, where the framework sets no pace
_COLUMNS, _INDENT = 110, " " * 10  # of a message in TensorBoard
_CHARTS = {
    "recent_skip_rate": "Share of the last 100 steps skipped",
    "grad_norm": "Gradient norm before clipping",
    "remedies": "Remedies in force",
    "replaced_rows": "Rows replaced",
    "dropped_batches": "Batches dropped",
    "undone_steps": "Updates undone by rollbacks",
    "validation_faults": "Non-finite validation results",
}


def layout(tags: Collection[str]) -> dict[str, Any]:
    """Return the charts of TensorBoard's "Custom Scalars" tab, which shows the latest layout of each run.

    A chart is there once its tag is. They have no legend, so each cause gets one, with its label as title.
    """

    def chart(pattern: str) -> list[Any]:
        # A logger may add a prefix. The Hugging Face Trainer repeats the guard's scalars under "train/".
        return ["Multiline", [f"(?!train/).*{pattern}$"]]

    keys = {"grad_norm", *(tag.rpartition("/")[2] for tag in tags if tag.startswith("nanguard/"))}
    labels = [tag.partition("/")[2] for tag in tags if tag.startswith("nanguard_causes/")]
    groups = {
        # Between the slashes goes a launcher's label.
        "nanguard: the run": {
            title: chart(f"nanguard/(.*/)?{key}") for key, title in _CHARTS.items() if key in keys
        },
        # tensorboardX writes "_" for a space.
        "nanguard: bad steps by cause": {
            label: chart("nanguard_causes/" + re.sub(r"\W", ".", label)) for label in labels
        },
    }
    if any(tag.startswith("nanguard_parameters/") for tag in tags):
        groups["nanguard: where"] = {"Bad steps by parameter": chart("nanguard_parameters/.*")}
    return {name: charts for name, charts in groups.items() if charts}


def as_markdown(text: str) -> str:
    """Make a message a code block, which keeps names and source as they are. TensorBoard wraps no line."""
    wrap = partial(textwrap.wrap, width=_COLUMNS, subsequent_indent=_INDENT, break_on_hyphens=False)
    lines = (each for line in text.split("\n") for each in _apart(line))
    return "\n".join(f"    {part}" for line in lines for part in wrap(line) or [""])


def _apart(line: str) -> list[str]:
    """Break a long row before the source code in it, so that the code stays in one piece."""
    place, _, code = line.partition(":  ")
    return [f"{place}:", f"{_INDENT}{code}"] if code and len(line) > _COLUMNS else [line]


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
