"""Counts the steps of plain loops. A count outlives its guard, because guards are often made anew."""

from __future__ import annotations

import atexit
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any

from torch import nn

from nanguard._api import Attachment, GuardState, Options, Origin, new_state, unwrapped
from nanguard._launch.discovery import parameter_ids

_MOST_OPTIMIZERS_LISTED = 8


class Run:
    """The training of one set of parameters: one count of steps, under one guard at a time."""

    def __init__(self, state: GuardState) -> None:
        self.state = state
        self.name = ""  # such as "run 2 (Adam on Net)"; empty until its first guard is on
        self.parameters: set[int] = set()  # the ids of those that its latest optimizers hold
        self.entry_points: set[int] = set()  # the ids of the modules whose forwards its guard sees
        self.spans_ranks = False  # whether its guard agrees on each step with other ranks
        self.is_lasting = False  # whether it was suspended and then stepped again, so that it now stays on
        self.attachment: Callable[[], Attachment | None] = lambda: None  # a weak reference to its latest
        self._steps: Counter[str] = Counter()  # by optimizer, where several share the guard
        self._bad_steps: Counter[str] = Counter()
        self._counted = 0, 0

    def open_attachment(self) -> Attachment | None:
        return attachment if (attachment := self.attachment()) and attachment.is_open else None

    def count_for(self, optimizer_name: str | None) -> None:
        """Put the steps since the last call down to this optimizer, or to none."""
        steps, bad_steps = self.state.counters.steps, self.state.counters.bad_steps
        if optimizer_name:
            self._steps[optimizer_name] += steps - self._counted[0]
            self._bad_steps[optimizer_name] += bad_steps - self._counted[1]
        self._counted = steps, bad_steps

    def summarize(self, is_one_of_several: bool) -> None:
        """Write the last counts, and print the summary if there were incidents since the last one."""
        if attachment := self.open_attachment():
            attachment.settle()  # the script may have exited on seeing a NaN loss
        state, label = self.state, self.state.log.label
        if is_one_of_several and not label:
            # The first run has no label, so that a script with one run has the usual TensorBoard tags.
            if state.counters.steps:
                state.log.publish()
            state.log.label = self.name
        state.log.finish()
        state.log.label = label
        if self._bad_steps.total():
            worst = sorted(self._steps, key=lambda name: -self._bad_steps[name])[:_MOST_OPTIMIZERS_LISTED]
            counts = "; ".join(f"{name}: {self._bad_steps[name]} of {self._steps[name]}" for name in worst)
            state.log.warn(self._bad_steps.total(), f"bad steps by optimizer: {counts}")


class Runs:
    """All the runs of a process.

    A new optimizer for parameters that were trained before continues their run, as a second stage or a
    federated client does. One for other parameters starts a run of its own, as each job of a sweep does.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        # It counts nothing. It prints what belongs to no run, and follows the data loaders for all of them.
        self.common = new_state(options, Origin.LAUNCHER)
        self._by_model: weakref.WeakKeyDictionary[nn.Module, list[Run]] = weakref.WeakKeyDictionary()
        self._without_model: Run | None = None  # the latest whose optimizer holds bare tensors
        self._unfinished: list[Run] = []
        self._started = 0
        self._pid: int | None = None  # of the process that has the exit handlers

    def open(self) -> list[Run]:
        """Return the runs whose guard is on, oldest first."""
        return [run for run in self._unfinished if run.open_attachment()]

    def open_attachments(self) -> list[Attachment]:
        return [attachment for run in self._unfinished if (attachment := run.open_attachment())]

    def new(self) -> Run:
        # A loop starts to read its data before its guard is on.
        return Run(new_state(self._options, Origin.LAUNCHER, sharing=self.common))

    def continued_by(self, optimizers: Sequence[Any], owners: Sequence[nn.Module]) -> Run | None:
        """Return the latest run that trained some of these optimizers' parameters, in these models."""
        if not owners:
            return self._without_model
        earlier = [run for model in owners for run in self._by_model.get(unwrapped(model), ())]
        held = parameter_ids(optimizers)
        return next((run for run in reversed(earlier) if run.parameters & held), None)

    def resume(
        self,
        run: Run,
        attachment: Attachment,
        optimizers: Sequence[Any],
        owners: Sequence[nn.Module],
        what: str,
    ) -> None:
        """Note that a guard is on for this run. ``what`` describes its optimizers and models."""
        self._finish_at_exit()
        if not run.name:
            self._started += 1
            run.name = f"run {self._started} ({what})"
            run.state.log.label = run.name if self._started > 1 else ""
        run.attachment, run.parameters = weakref.ref(attachment), parameter_ids(optimizers)
        run.state.log.finish_with(run.state)
        run.count_for(None)
        for model in owners:
            if run not in (runs := self._by_model.setdefault(unwrapped(model), [])):
                runs.append(run)
        if not owners:
            self._without_model = run
        if run not in self._unfinished:
            self._unfinished.append(run)

    def finish_closed(self) -> None:
        """Summarize the runs that have no guard on, and let go of them."""
        for run in [each for each in self._unfinished if not each.open_attachment()]:
            self._unfinished.remove(run)
            run.summarize(self._started > 1)

    def summarize(self) -> None:
        for run in self._unfinished:
            run.summarize(self._started > 1)

    def _finish_at_exit(self) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            atexit.register(self.summarize)
            Finalize(None, self.summarize, exitpriority=0)  # a forked worker runs no atexit handler
