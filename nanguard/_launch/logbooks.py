"""The records of the guards on plain loops. They outlive the guards, which may be made anew."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

from nanguard._adapter import Attachment, Logbook, Options


class Logbooks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._writers: dict[Logbook, Callable[[], Attachment | None]] = {}  # the latest of each
        self.free()  # a loop begins to read its data before any guard is on

    def __contains__(self, logbook: Logbook) -> bool:
        return logbook in self._writers

    def open_attachments(self) -> list[Attachment]:
        return [each for writer in self._writers.values() if (each := writer()) and each.is_open]

    def free(self) -> Logbook:
        """A script that makes one optimizer after another has one count of steps, and one log."""
        in_use = self.open_attachments()
        logbook = next((each for each, writer in self._writers.items() if writer() not in in_use), None)
        if logbook is None:
            logbook = Logbook(self._options)
            self._writers[logbook] = lambda: None
        return logbook

    def give(self, logbook: Logbook, attachment: Attachment) -> None:
        self._writers[logbook] = weakref.ref(attachment)
        logbook.finish_at_exit()
        Finalize(None, logbook.finish, exitpriority=0)  # a forked worker runs no atexit handler

    def follow(self, loader: Any) -> None:
        for logbook in self._writers:
            logbook.follow(loader)
