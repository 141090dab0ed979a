"""Writes scalars, messages and a layout for TensorBoard, to the framework's writers or a file of its own."""

from __future__ import annotations

import itertools
import os
import re
import socket
import textwrap
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

_numbers = itertools.count()
_MOST_TEXTS = 40  # of one tag at one step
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
        self._folder, self._event, self._summary = folder, Event, summary
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{next(_numbers)}"
        tf.io.gfile.makedirs(folder)
        self._records = RecordWriter(tf.io.gfile.GFile(os.path.join(folder, f"{name}.nanguard"), "wb"))
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def get_logdir(self) -> str:
        return self._folder

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(summary=self._summary.scalar(tag, value), step=step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(summary=self._summary.text(tag, text), step=step)

    def add_custom_scalars(self, layout: Mapping[str, Any]) -> None:
        self._add(summary=self._summary.custom_scalars(layout))

    def flush(self) -> None:
        self._records.flush()


class Boards:
    """What one guard remembers of its writing to TensorBoard."""

    def __init__(self) -> None:
        self._files: dict[str, EventFile] = {}
        self._layouts: dict[str, dict[str, Any]] = {}  # the latest in each folder
        self._step, self._texts = -1, dict[str, list[str]]()  # the messages of the latest step, by tag

    def file_in(self, folder: str) -> EventFile:
        """Return the guard's own event file in a folder."""
        if folder not in self._files:
            self._files = dict(list(self._files.items())[-1:])  # a run has two, and a sweep many runs
            self._files[folder] = EventFile(folder)
        return self._files[folder]

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def with_earlier(self, texts: Mapping[str, str], step: int) -> dict[str, str]:
        """Join each message to the earlier ones of its step, as TensorBoard keeps one text for a step."""
        earlier = self._texts if step == self._step else {}
        joined = {tag: [*earlier.get(tag, [])[: _MOST_TEXTS - 1], text] for tag, text in texts.items()}
        self._step, self._texts = step, earlier | joined
        return {tag: as_markdown("\n\n".join(parts)) for tag, parts in joined.items()}

    def write(
        self, writer: Any, scalars: Mapping[str, float], texts: Mapping[str, str], step: int, is_public: bool
    ) -> None:
        """``is_public`` says that the framework may upload its files, so that they must get no message."""
        folder, is_own = writer.get_logdir(), isinstance(writer, EventFile)
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, step)
        # Not before an incident, so that a healthy run keeps its own layout.
        if scalars and (texts or folder in self._layouts):
            charts = layout(scalars)
            if charts != self._layouts.get(folder):
                writer.add_custom_scalars(charts)
                self._layouts[folder] = charts
        if texts:
            # In a folder of its own, as TensorBoard stops following a file once a newer one is beside it.
            private = self.file_in(os.path.join(folder, "nanguard")) if is_public and not is_own else writer
            for tag, text in texts.items():
                private.add_text(tag, text, step)
            private.flush()
        if texts or is_own:
            writer.flush()
