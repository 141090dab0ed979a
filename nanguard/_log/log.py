"""Sends counts and incidents to the console, the incident log, TensorBoard and the framework's loggers.

No failure in here reaches training: a full disk or a failing logger costs one warning.
"""

from __future__ import annotations

import math
import os
import textwrap
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from nanguard._incident import Cause, Incident
from nanguard._log import incident_log
from nanguard._log.backends import EventFile, LogBackend, layout
from nanguard._log.console import Console
from nanguard._log.counters import Counters
from nanguard._options import Options
from nanguard._torch.distributed import global_rank, world_size

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

_MOST_INCIDENTS = 100
_TEXT_TAG = "nanguard/incidents"
_unfinished: dict[Log, weakref.finalize[..., Any]] = {}
lost_runs: set[int] = set()  # the ids of the logs whose run was lost, and ended with no error


def finish_all() -> None:
    """Write every guard's last counts and summary now, as the end of the process would."""
    for recorder in list(_unfinished):
        recorder.finish()


class Log:
    """Holds one guard's counts and incidents, and writes them out.

    It outlives a run, so it keeps nothing of the user's alive: no model, and not ``on_incident``.

    Attributes:
        counters: The counts.
        incidents: The latest incidents.
        backend: Where the framework keeps its logs.
        norm: The latest step's gradient norm, if it was clean and the norm is known.
        captures: How many captures have been tried, whether or not the disk had room.
        wants_norm: Whether an extension wants the coming step's norm.
        label: Tells this guard's counts from those of others, under the launcher.
        script_has_guard: Whether advice may mention ``guard``, which a launched script does not have.
        fallback_folder: Takes the incident log under the launcher, if nothing else names a place.
    """

    def __init__(self, options: Options, script_has_guard: bool) -> None:
        self.counters = Counters()
        self.console = Console(self.counters)
        self.incidents: deque[Incident] = deque(maxlen=_MOST_INCIDENTS)
        self.backend = LogBackend()
        self.norm: float | None = None
        self.captures = 0
        self.wants_norm = False
        self.label = ""
        self.script_has_guard = script_has_guard
        self.fallback_folder: str | None = None
        self._options = weakref.ref(options)
        self._log_dir = None if options.log_dir is None else os.path.expanduser(options.log_dir)
        # These counters are logged only with their option, or once they are above 0.
        self._is_on = {
            "dropped_batches": options.policy == "drop",
            "spikes": options.skip_spikes,
            "bad_transitions": False,
            "replaced_rows": options.repair is True,
        }
        self._has_patience, self._has_raised = bool(options.patience), False
        self._is_main: bool | None = None
        self._events: EventFile | None = None
        self._texts: EventFile | None = None
        self._written_to: str | None = None
        self._published: tuple[int, int] | None = None  # the framework's step, and the guard's count then
        self._charted: list[str] | None = None  # the causes in the latest layout, if one has been written

    @property
    def is_main(self) -> bool:
        """Whether this rank prints and writes. The first step finds the group whose lowest rank does."""
        return global_rank() == 0 if self._is_main is None else self._is_main

    @is_main.setter
    def is_main(self, is_main: bool) -> None:
        self._is_main = is_main

    @cached_property
    def metrics(self) -> MetricCollection:
        from nanguard._log.metrics import as_metrics  # torchmetrics takes seconds to import

        return as_metrics(self.counters)

    # Messages

    def warn(self, topic: Hashable, message: str) -> None:
        """Print a warning once for each topic, from one rank."""
        if self.is_main:
            self.console.once(topic, message)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Turn an error in the block into one warning."""
        try:
            yield
        except Exception as error:
            self.console.once(
                what, f"could not {what}, and training goes on: {type(error).__name__}: {error}"
            )

    def shown(self, step: int) -> int:
        """Return the framework's number for the guard's latest ``step``, which is the one in messages."""
        return self.backend.step_in_messages(step + 1)

    def labelled(self, headline: str) -> str:
        return f"{self.label}: {headline}" if self.label else headline

    def announce(self, headline: str) -> None:
        """Print the first line of an incident whose cause is still being looked for."""
        if self.is_main:
            self.console.announce(headline)

    def report(self, incident: Incident) -> None:
        """Print and log an incident, and pass it to ``on_incident``."""
        self.incidents.append(incident)
        if self.is_main or incident.action == "noted":  # of which no other rank hears
            if self.console.incident(incident, self.script_has_guard):
                with self.surviving("tell a tracker the cause"):  # as seldom, since it may call a server
                    self.backend.write_text(str(incident))
            self.append(incident)
            # Indented, so that TensorBoard's Markdown leaves names and source lines as they are.
            self.publish(text=textwrap.indent(str(incident), "    "))
        if incident.action == "raised":
            self._has_raised = True
            with self.surviving("tell the trackers of the stop"):
                self.backend.before_stop()
        if (options := self._options()) and options.on_incident:
            with self.surviving("call on_incident"):
                options.on_incident(incident)

    def note(
        self,
        stage: Literal["training", "validation", "inference"],
        what: str,
        reason: str,
        cause: Cause | None,
        remark: str = "",
    ) -> None:
        """Report something that this rank has seen, and that no step's verdict covers."""
        steps, rank = self.counters.steps, global_rank()
        when = "" if stage == "inference" else f", after {self.backend.steps_done(steps)} steps"
        where = f", on rank {rank}" if world_size() > 1 else ""
        headline = f"noted in {stage}{when}: {what}{where}{remark}"
        headline = self.labelled(headline) if stage == "training" else headline
        about: dict[str, Any] = {"reasons": (reason,), "ranks": (rank,), "cause": cause}
        self.report(Incident(step=steps, action="noted", **about, _headline=headline, _stage=stage))

    def append(self, incident: Incident) -> None:
        """Append an incident to the incident log, from this rank."""
        with self.surviving("write the incident log"):
            if (folder := self.folder()) is not None:
                incident_log.append(folder, incident)
                self._written_to = folder

    def folder(self) -> str | None:
        """Return the folder that takes the incident log and the captures, if there is one."""
        return self._log_dir or self.backend.log_dir() or self.fallback_folder

    # Scalars

    def counts(self) -> dict[str, float]:
        """Return the counters, without those of options that are off."""
        values = self.counters.values().items()
        return {
            key: value for key, value in values if value or self._is_on.get(key, True)
        } | self.counters.gauges

    def scalars(self, in_detail: bool = True) -> dict[str, float]:
        """Return what is logged, by tag. ``in_detail`` adds the counts by parameter and by cause."""
        prefix = f"nanguard/{self.label}" if self.label else "nanguard"
        scalars = {f"{prefix}/{key}": value for key, value in self.counts().items()}
        if self.norm is not None and math.isfinite(self.norm):
            scalars[f"{prefix}/grad_norm"] = self.norm
        if in_detail:
            scalars |= {f"nanguard_parameters/{name}": n for name, n in self.counters.offenders.items()}
            scalars |= {f"nanguard_causes/{label}": n for label, n in self.counters.causes.items()}
        return scalars

    def publish_if_due(self) -> None:
        if self.backend.is_due(self.counters.steps) and not self.backend.sets_the_pace():
            self.publish()

    def publish(self, text: str | None = None, to_framework: bool = True) -> None:
        """Write the scalars. ``to_framework`` is false where the adapter has added them to a log call."""
        step = self.backend.step(self.counters.steps)
        if not self.is_main or (text is None and self._published == (step, self.counters.steps)):
            return
        self._published, scalars = (step, self.counters.steps), self.scalars()
        causes = list(self.counters.causes)
        for writer in self._tensorboard_writers(to_framework):
            with self.surviving("write TensorBoard events"):
                for tag, value in scalars.items():
                    writer.add_scalar(tag, value, step)
                if text is not None:
                    self._add_text(writer, text, step)
                    if self._charted != causes:  # not sooner, so that a healthy run keeps its own layout
                        writer.add_custom_scalars(layout(causes))
                if text is not None or writer is self._events:
                    writer.flush()
        if text is not None:
            self._charted = causes
        for log in self.backend.loggers() if to_framework else ():
            with self.surviving("write to a logger"):
                log(scalars, step)

    def _add_text(self, writer: Any, text: str, step: int) -> None:
        """Write an incident's text, which names records and source lines, to no file that gets uploaded."""
        if self.backend.uploads_events and writer is not self._events:
            # In a folder of its own, as TensorBoard stops following a file once a newer one is beside it.
            folder = os.path.join(writer.get_logdir(), "nanguard")
            if self._texts is None or self._texts.folder != folder:
                self._texts = EventFile(folder)
            writer = self._texts
        writer.add_text(_TEXT_TAG, text, step)
        writer.flush()

    def _tensorboard_writers(self, to_framework: bool) -> list[Any]:
        """Return the framework's writers, and the guard's own if none of those writes where it should."""
        writers = []
        with self.surviving("open a TensorBoard writer"):
            theirs = self.backend.tensorboard_writers()
            writers += theirs if to_framework else []
            folder = self._log_dir or (None if theirs else self.backend.events_dir())
            if folder and os.path.abspath(folder) not in (os.path.abspath(w.get_logdir()) for w in theirs):
                if self._events is None or self._events.folder != folder:
                    self._events, self._charted = EventFile(folder), None
                writers.append(self._events)
        return writers

    # A run's beginning and end

    def begin_run(self) -> None:
        self._has_raised = False
        self._charted = None

    def finish_with(self, run: object) -> None:
        """Finish when ``run`` is freed or the process exits, as a plain loop never says that it has ended."""
        self._forget_run()
        _unfinished[self] = weakref.finalize(run, self.finish)

    def _forget_run(self) -> None:
        if finalizer := _unfinished.pop(self, None):
            finalizer.detach()

    def finish(self) -> None:
        """Write the last counts, and print a summary if anything happened."""
        self._forget_run()
        is_lost = self._has_patience and self.counters.has_lost_the_run and not self._has_raised
        (lost_runs.add if is_lost else lost_runs.discard)(id(self))
        if self.is_main:
            if self.counters.steps and (self._published or (0, 0))[1] != self.counters.steps:
                self.publish()
            with self.surviving("write TensorBoard events"):
                for writer in self.backend.tensorboard_writers():
                    writer.flush()
            self.console.summary(self.label, self._written_to, is_lost)
