"""A TensorBoard event file. torch's ``SummaryWriter`` would need a thread, which a plain loop never ends."""

from __future__ import annotations

import itertools
import os
import socket
import time
from typing import Any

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
