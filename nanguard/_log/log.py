"""Sends counts and incidents to the console, the incident log, TensorBoard and the framework's loggers.

No failure in here reaches training: a full disk or a failing logger costs one warning.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from nanguard._incident import Cause, Incident, counted, warn
from nanguard._log import incident_log, sigterm
from nanguard._log.backends import LogBackend
from nanguard._log.console import Console
from nanguard._log.counters import Counters
from nanguard._log.summary import Summary
from nanguard._log.trackers import Trackers
from nanguard._options import Options
from nanguard._torch.distributed import global_rank, world_size

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

    from nanguard._log.boards import Boards

_MOST_INCIDENTS = 100
_RECENT = 100  # the steps of "recent_skip_rate"
_TEXT_TAG, _LATEST, _SUMMARY = "nanguard/incidents", "nanguard/incident", "nanguard/summary"
_ALERTS = {"repaired": "nanguard has changed a remedy", "raised": "nanguard has stopped the run"}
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
        summary: The causes and the remedies so far.
        incidents: The latest incidents.
        backend: Where the framework keeps its logs.
        norm: The latest step's gradient norm, if it was clean and the norm is known.
        captures: How many captures have been tried, whether or not the disk had room.
        wants_norm: Whether an extension wants the coming step's norm.
        label: Tells this guard's counts from those of others, under the launcher.
        script_has_guard: Whether advice may mention ``guard``, which a launched script does not have.
        script_checks_skips: Whether the script has read ``guard.step_was_skipped``.
        fallback_folder: Takes the incident log under the launcher, if nothing else names a place.
    """

    def __init__(self, options: Options, script_has_guard: bool) -> None:
        self.counters = Counters()
        self.console = Console(self.counters)
        self.summary = Summary(self.counters, options.diagnose)
        self.incidents: deque[Incident] = deque(maxlen=_MOST_INCIDENTS)
        self.backend = LogBackend()
        self.norm: float | None = None
        self.captures = 0
        self.wants_norm = False
        self.label = ""
        self.script_has_guard, self.script_checks_skips = script_has_guard, False
        self.fallback_folder: str | None = None
        self._options = weakref.ref(options)
        self._log_dir = None if options.log_dir is None else os.path.expanduser(options.log_dir)
        # ``counts`` has these only with their option, or once they are above 0.
        self._is_on = {
            "dropped_batches": options.policy == "drop",
            "spikes": options.skip_spikes,
            "bad_transitions": False,
            "replaced_rows": options.repair is True,
            "undone_steps": False,
        }
        self._logged = {"skipped_steps", "skip_rate"}  # the others join once they are not 0
        self._skipped: deque[int] = deque(maxlen=_RECENT)
        self._trackers = Trackers()
        self._summarised = 0  # how many incidents the latest summary has covered
        self._steps_written = 0
        self._has_patience, self._has_raised = bool(options.patience), False
        self._is_main: bool | None = None
        self._written_to: str | None = None
        self._published: tuple[int, int] | None = None  # the framework's step, and the guard's count then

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

    def report(self, incident: Incident, notes: Sequence[str] = ()) -> None:
        """Print and log an incident, and pass it to ``on_incident``. Each of the notes is printed once."""
        self.incidents.append(incident)
        vars(incident)["epoch"] = self.backend.epoch()  # it is frozen, but nobody has seen it yet
        if incident.action in ("skipped", "rolled_back") and incident.step not in self._skipped:
            self._skipped.append(incident.step)
        if self.is_main or incident.action == "noted":  # of which no other rank hears
            group, records = self.summary.add(incident)
            is_news = self.console.incident(incident, group, records, self.label, notes)
            self._write(incident)
            if self.is_main:
                is_first = group and group.actions.total() == 1
                first = {f"nanguard/cause_{group.number}": str(incident)} if group and is_first else {}
                self.publish({_TEXT_TAG: str(incident), **first})
                if is_news:  # as seldom, since it may call a server
                    self._tell_trackers({_LATEST: str(incident), **first}, _ALERTS.get(incident.action))
        if incident.action == "raised":
            self._has_raised = True
            with self.surviving("tell the trackers of the stop"):
                self.backend.before_stop()
        if (options := self._options()) and options.on_incident:
            with self.surviving("call on_incident"):
                options.on_incident(incident)

    def _tell_trackers(self, texts: dict[str, str], alert: str | None = None) -> None:
        """Send texts to W&B and MLflow, with the summary so far. An alert carries the first of them."""
        texts, trackers = {**texts, _SUMMARY: texts.get(_SUMMARY) or self._summary_text()}, self._trackers
        with self.surviving("write to W&B"):
            trackers.to_wandb(texts, _LATEST if _LATEST in texts else None)
            if alert:
                trackers.alert(alert, next(iter(texts.values())), is_error=alert != _ALERTS["repaired"])
        with self.surviving("write to MLflow"):
            trackers.find_mlflow_run()
            trackers.mlflow_run = self.backend.mlflow_run() or trackers.mlflow_run
            trackers.to_mlflow(texts)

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
        when = "" if stage == "inference" else f", after {counted(self.backend.steps_done(steps), 'step')}"
        where = f", on rank {rank}" if world_size() > 1 else ""
        headline = f"noted in {stage}{when}: {what}{where}{remark}"
        headline = self.labelled(headline) if stage == "training" else headline
        about: dict[str, Any] = {"reasons": (reason,), "ranks": (rank,), "cause": cause}
        self.report(Incident(step=steps, action="noted", **about, _headline=headline, _stage=stage))

    def append(self, incident: Incident) -> None:
        """Record replaced rows in the incident log and the summary alone, from this rank."""
        vars(incident).update(epoch=self.backend.epoch(), _shown_step=self.shown(incident.step))
        self.summary.add_records(incident)
        self._write(incident)

    def _write(self, incident: Incident) -> None:
        with self.surviving("write the incident log"):
            if (folder := self.folder()) is not None:
                incident_log.append(folder, incident)
                self._written_to = folder
        if self.is_main and self.summary.incidents == self._summarised + 1:  # a summary is owed from now on
            with self.surviving("prepare for a SIGTERM"):
                sigterm.call_at_sigterm(self._at_sigterm)
            atexit.register(self._keep_up)  # later than W&B's handler, so that it runs before that one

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
        counters, prefix = self.counters, f"nanguard/{self.label}" if self.label else "nanguard"
        recent = sum(counters.steps - _RECENT <= step < counters.steps for step in self._skipped)
        values = counters.values() | counters.gauges
        values["recent_skip_rate"] = recent and recent / min(counters.steps, _RECENT)
        values["remedies"] = len(self.summary.remedies)
        values["validation_faults"] = self.summary.noted["validation"]
        self._logged.update(key for key, value in values.items() if value)
        scalars = {f"{prefix}/{key}": value for key, value in values.items() if key in self._logged}
        if self.norm is not None and math.isfinite(self.norm):
            scalars[f"{prefix}/grad_norm"] = self.norm
        if in_detail:
            offenders = (each for each in counters.offenders.items() if each[0] in counters.singled_out)
            scalars |= {f"nanguard_parameters/{name}": n for name, n in offenders}
            scalars |= {f"nanguard_causes/{label}": n for label, n in counters.causes.items()}
        return scalars

    def publish_if_due(self) -> None:
        if self.backend.is_due(self.counters.steps) and not self.backend.sets_the_pace():
            self.publish()

    def publish(self, texts: dict[str, str] | None = None, to_framework: bool = True) -> None:
        """Write the scalars, and texts by tag. ``to_framework`` is false where an adapter logs the former."""
        step = self.backend.step(self.counters.steps)
        if not self.is_main or (not texts and self._published == (step, self.counters.steps)):
            return
        self._published = step, self.counters.steps
        if self.counters.bad_steps or self.summary.incidents:
            self._keep_up(is_forced=False)
        writers, loggers = self._tensorboard_writers(to_framework), self.backend.loggers() * to_framework
        scalars = self.scalars() if writers or loggers else {}
        self._to_tensorboard(writers, scalars, texts or {}, step)
        for log in loggers:
            with self.surviving("write to a logger"):
                log(scalars, step)

    def _keep_up(self, is_forced: bool = True) -> None:
        """Update what must be there if the run is killed, or its W&B run is finished before the guard."""
        self._write_steps(is_forced)
        if self.summary.incidents != self._summarised:
            with self.surviving("write to W&B"):
                self._trackers.update_wandb(_SUMMARY, self._summary_text)

    def _write_steps(self, is_forced: bool) -> None:
        """Note the count of steps for ``nanguard report``, whenever it has grown by a twentieth."""
        counters = self.counters
        if is_forced or not self._steps_written <= counters.steps <= 1.05 * self._steps_written:
            self._steps_written = counters.steps
            lost = max(counters.lost_in_run, counters.skipped_steps) + counters.undone_steps
            with self.surviving("write the incident log"):
                if folder := self._written_to or self.folder():
                    incident_log.write_steps(folder, counters.steps, min(lost, counters.steps))

    @cached_property
    def _boards(self) -> Boards:
        from nanguard._log.boards import Boards  # which a run without TensorBoard does not need

        return Boards()

    def _to_tensorboard(
        self, writers: list[Any], scalars: dict[str, float], texts: dict[str, str], step: int
    ) -> None:
        texts = self._boards.with_earlier(texts, step) if writers else {}
        for writer in writers:
            with self.surviving("write TensorBoard events"):
                self._boards.write(writer, scalars, texts, step, self.backend.uploads_events)

    def _tensorboard_writers(self, to_framework: bool) -> list[Any]:
        """Return the framework's writers, and the guard's own if none of those writes where it should."""
        writers = []
        with self.surviving("open a TensorBoard writer"):
            theirs = self.backend.tensorboard_writers()
            writers += theirs if to_framework else []
            folder = self._log_dir or (None if theirs else self.backend.events_dir())
            if folder and os.path.abspath(folder) not in (os.path.abspath(w.get_logdir()) for w in theirs):
                writers.append(self._boards.file_in(folder))
        return writers

    # A run's beginning and end

    def begin_run(self) -> None:
        self._has_raised = False
        self._trackers.mlflow_run = None
        if "_boards" in vars(self):
            self._boards.forget_layouts()

    def finish_with(self, run: object) -> None:
        """Finish when ``run`` is freed or the process exits, as a plain loop never says that it has ended."""
        self._forget_run()
        _unfinished[self] = weakref.finalize(run, self.finish)

    def _forget_run(self) -> None:
        if finalizer := _unfinished.pop(self, None):
            finalizer.detach()

    def finish(self) -> None:
        """Write the last counts, and print a summary if anything has happened since the last one."""
        self._forget_run()
        sigterm.cancel(self._at_sigterm)
        atexit.unregister(self._keep_up)
        is_lost = self._has_patience and self.counters.has_lost_the_run and not self._has_raised
        (lost_runs.add if is_lost else lost_runs.discard)(id(self))
        if not self.is_main:
            return
        if self.counters.steps and (self._published or (0, 0))[1] != self.counters.steps:
            self.publish()
        if text := self._summarise(". The model has hardly learnt" * is_lost, is_lost):
            writers = self._tensorboard_writers(to_framework=True)
            self._to_tensorboard(writers, {}, {_SUMMARY: text}, self.backend.step(self.counters.steps))
        with self.surviving("write TensorBoard events"):
            for writer in self.backend.tensorboard_writers():
                writer.flush()

    def _at_sigterm(self) -> None:
        """It runs beside the training thread, so it leaves that thread's writers and loggers alone."""
        self._summarise(". Ended by SIGTERM", is_lost=False)

    def _summary_text(self, ending: str = "") -> str:
        return self.summary.text(self.label, self._written_to, ending)

    def _summarise(self, ending: str, is_lost: bool) -> str:
        """Print and return the summary, if there is anything new for it."""
        text = self._summary_text(ending) if self.summary.incidents != self._summarised else ""
        self._summarised = self.summary.incidents
        if text:
            warn("%s", text, level=logging.ERROR if is_lost else logging.WARNING)
        if text or self.counters.bad_steps:
            self._write_steps(is_forced=True)
        if text:
            self._tell_trackers({_SUMMARY: text}, "nanguard: the model has hardly learnt" * is_lost)
        return text
