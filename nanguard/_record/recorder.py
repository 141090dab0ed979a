"""Counters, incidents, the log file and TensorBoard. No failure here reaches training."""

from __future__ import annotations

import math
import os
import textwrap
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from nanguard._incident import Incident
from nanguard._options import Options
from nanguard._policy import CLEAN, Decision
from nanguard._ranks import global_rank
from nanguard._record import incident_log
from nanguard._record.backends import EventFile, LogBackend
from nanguard._record.console import Console
from nanguard._record.counters import Counters

_MOST_INCIDENTS = 100
_TEXT_TAG = "nanguard/incidents"
_unfinished: dict[Recorder, weakref.finalize[..., Any]] = {}


def finish_all() -> None:
    for recorder in list(_unfinished):
        recorder.finish()


class Recorder:
    """It outlives a run, so it holds nothing of the user's: no model, and not ``on_incident``."""

    def __init__(self, options: Options) -> None:
        self._options = weakref.ref(options)  # on_incident may hold the model
        self.counters = Counters()
        self.console = Console(self.counters)
        self.incidents: deque[Incident] = deque(maxlen=_MOST_INCIDENTS)
        self.backend = LogBackend()
        self.label = ""  # tells this guard's counts from those of others in the process
        self.launchers_folder: str | None = None  # the last resort for the log, under a launcher
        self._is_main: bool | None = None
        self.decision: Decision = CLEAN  # about the latest step
        self.norm: float | None = None  # of its gradients
        self.captures = 0  # tried, whether or not the disk had room
        self._log_dir = None if options.log_dir is None else os.path.expanduser(options.log_dir)
        self._is_on = {"dropped_batches": options.policy == "drop", "spikes": options.skip_spikes}
        self._is_on["bad_transitions"] = False  # only an environment has any
        self._rewinds = options.rewind
        self.compares_norms = options.skip_spikes or options.rewind
        self._events: EventFile | None = None
        self._written_to: str | None = None
        self._published: tuple[int, int] | None = None

    @property
    def is_main(self) -> bool:
        """Whether this rank prints and writes. The first step finds the group whose lowest rank does."""
        return global_rank() == 0 if self._is_main is None else self._is_main

    @is_main.setter
    def is_main(self, is_main: bool) -> None:
        self._is_main = is_main

    def wants_norm(self) -> bool:
        return self.compares_norms or self.backend.is_due(self.counters.steps + 1)

    def finish_with(self, run: object) -> None:
        """A plain loop never says that it has ended. It has when ``run`` is freed, or the process exits."""
        self._forget_run()
        _unfinished[self] = weakref.finalize(run, self.finish)

    def _forget_run(self) -> None:
        if finalizer := _unfinished.pop(self, None):
            finalizer.detach()

    def warn(self, topic: Hashable, message: str) -> None:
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

    def note_checkpoint(self, path: str, backup_folder: str | None = None) -> None:
        """Note a checkpoint that was written or resumed from. Its backup goes beside it by default."""
        if self.is_main:
            folder = os.path.dirname(path.rstrip("/")) if backup_folder is None else backup_folder
            with self.surviving("remove the backup of an older checkpoint"):
                self.counters.backup.note_checkpoint(path, folder, is_in_streak=self.counters.consecutive > 0)

    def back_up_checkpoint(self) -> None:
        """During a streak of bad steps, copy the last checkpoint from before it. Call it before any save."""
        if self.is_main and self.counters.consecutive:
            with self.surviving("copy the checkpoint from before these bad steps"):
                self.counters.backup.make()

    def backup_for_error(self) -> str | None:
        """Return the path of a checkpoint from before the streak that ends the run, if there is one."""
        self.back_up_checkpoint()
        with self.surviving("find the checkpoint from before these bad steps"):
            return self.counters.backup.keep_for_good() if self.is_main else None
        return None

    def shown(self, step: int) -> int:
        """The number by which messages call the guard's latest ``step``."""
        return self.backend.step_in_messages(step + 1)

    def report(self, incident: Incident) -> None:
        """Print and log an incident, and pass it to ``on_incident``."""
        self._record(incident)
        if (options := self._options()) and options.on_incident:
            with self.surviving("call on_incident"):
                options.on_incident(incident)

    def _record(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if self.is_main or incident.action == "noted":  # of which no other rank hears
            if self.console.incident(incident):  # as seldom, since each may be a call to a server
                with self.surviving("tell a tracker the cause"):
                    self.backend.tell(str(incident))
            with self.surviving("write the incident log"):
                if (folder := self.folder()) is not None:
                    incident_log.append(folder, incident)
                    self._written_to = folder
            # Indented, TensorBoard's Markdown leaves names and source lines as they are.
            self.publish(text=textwrap.indent(str(incident), "    "))
        if incident.action == "raised":
            with self.surviving("tell the trackers of the stop"):
                self.backend.before_stop()

    def folder(self) -> str | None:
        return self._log_dir or self.backend.folder() or self.launchers_folder

    def counts(self) -> dict[str, float]:
        """Without the counters of options that are off."""
        values = self.counters.values().items()
        counts = {key: value for key, value in values if value or self._is_on.get(key, True)}
        if self._rewinds:
            counts["lr_factor"] = self.counters.rewinds.lr_factor
        return counts

    def scalars(self, per_parameter: bool = True) -> dict[str, float]:
        prefix = f"nanguard/{self.label}" if self.label else "nanguard"
        scalars = {f"{prefix}/{key}": value for key, value in self.counts().items()}
        if self.norm is not None and math.isfinite(self.norm):
            scalars[f"{prefix}/grad_norm"] = self.norm
        offenders = self.counters.offenders if per_parameter else {}
        return scalars | {f"nanguard_parameters/{name}": n for name, n in offenders.items()}

    def publish_if_due(self) -> None:
        backend = self.backend
        if backend.is_due(self.counters.steps) and not backend.sets_the_pace():
            self.publish()

    def publish(self, text: str | None = None, to_framework: bool = True) -> None:
        """Send the scalars out. ``to_framework`` is false where the adapter has added them to a log call."""
        step = self.backend.step(self.counters.steps)
        if not self.is_main or (text is None and self._published == (step, self.counters.steps)):
            return
        self._published = step, self.counters.steps
        scalars, boards = self.scalars(), []
        with self.surviving("open a TensorBoard writer"):
            theirs = self.backend.boards()
            boards += theirs if to_framework else []
            folder = self._log_dir or (None if theirs else self.backend.events_folder())
            if folder and os.path.abspath(folder) not in (os.path.abspath(b.get_logdir()) for b in theirs):
                if self._events is None or self._events.folder != folder:
                    self._events = EventFile(folder)
                boards.append(self._events)
        for board in boards:
            with self.surviving("write TensorBoard events"):
                for tag, value in scalars.items():
                    board.add_scalar(tag, value, step)
                if text is not None:
                    board.add_text(_TEXT_TAG, text, step)
                if text is not None or board is self._events:
                    board.flush()
        for log in self.backend.loggers() if to_framework else ():
            with self.surviving("write to a logger"):
                log(scalars, step)

    def finish(self) -> None:
        """The end of a run: the last counts, and a summary if anything happened."""
        self._forget_run()
        if self.is_main:
            if self.counters.steps and (self._published or (0, 0))[1] != self.counters.steps:
                self.publish()
            with self.surviving("write TensorBoard events"):
                for board in self.backend.boards():
                    board.flush()
            self.console.summary(self._written_to)
