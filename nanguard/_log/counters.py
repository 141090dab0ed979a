"""Holds the guard's counts, and gives them the form in which checkpoints store them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

_FIRST = ("steps", "bad_steps", "skipped_steps", "zeroed_steps", "scaler_overflows", "rollbacks")
# These were added to the stored state later, and are stored unless they are 0.
ADDED = ("dropped_batches", "spikes", "bad_transitions", "replaced_rows", "undone_steps")
COUNTERS = (*_FIRST, *ADDED)
NEARLY_ALL, _ENOUGH = 0.9, 10  # a run that has lost this share of its steps, and so many, is not learning
_MOST_CHARTS = 32  # of parameters, and of causes


class RecentSteps:
    """How one optimizer's latest steps have gone. A step is lost if it is skipped, or all of it is zeroed.

    Attributes:
        steps: How many it has taken.
        lost_in_a_row: How many of the latest were lost.
    """

    def __init__(self) -> None:
        self.steps = self.lost_in_a_row = 0
        self._lost: deque[int] = deque()

    def note_lost(self, remembers: int) -> None:
        """Count the step in progress as lost, and forget those that are more than ``remembers`` steps old."""
        self.lost_in_a_row += 1
        self._lost.append(self.steps)
        while self._lost and self._lost[0] <= self.steps - remembers:
            self._lost.popleft()

    def lost_among(self, latest: int) -> int:
        """Return how many were lost among so many steps, of which the one in progress is the last."""
        return sum(step > self.steps - latest for step in self._lost)

    def forget(self) -> None:
        self.lost_in_a_row = 0
        self._lost.clear()


class Counters:
    """The guard's counts, as plain integers, so that a clean step costs an addition.

    They are equal on all ranks. The integers are the metrics that the manual lists.

    Attributes:
        lost_in_run: How many steps were lost in the present run and its resumes.
        offenders: The bad steps of each parameter.
        singled_out: The parameters that were bad in a step in which others were not.
        causes: The bad steps of each cause.
        gauges: Other numbers that extensions want logged, by name.
    """

    def __init__(self) -> None:
        self.steps = self.bad_steps = self.skipped_steps = self.zeroed_steps = 0
        self.scaler_overflows = self.rollbacks = self.dropped_batches = self.spikes = 0
        self.bad_transitions = self.replaced_rows = self.undone_steps = 0
        self.lost_in_run = self._steps_before_run = 0
        self.offenders: dict[str, int] = {}
        self.singled_out: set[str] = set()
        self.causes: dict[str, int] = {}
        self.gauges: dict[str, float] = {}
        self._recent: list[RecentSteps] = []

    def recent_steps(self, number: int) -> RecentSteps:
        """Return the record of the guard's first, second or any later optimizer, counted from 0."""
        self._recent += (RecentSteps() for _ in range(number + 1 - len(self._recent)))
        return self._recent[number]

    def forget_recent_steps(self) -> None:
        for each in self._recent:
            each.forget()

    def begin_run(self) -> None:
        self.lost_in_run, self._steps_before_run = 0, self.steps

    @property
    def steps_in_run(self) -> int:
        return self.steps - self._steps_before_run

    @property
    def has_lost_the_run(self) -> bool:
        return self.lost_in_run >= max(NEARLY_ALL * self.steps_in_run, _ENOUGH)

    @property
    def consecutive(self) -> int:
        return max((each.lost_in_a_row for each in self._recent), default=0)

    @property
    def skip_rate(self) -> float:
        return self.skipped_steps / self.steps if self.steps else 0.0

    def count_parameters(self, names: Iterable[str], are_others_finite: bool) -> None:
        for name in names:
            if are_others_finite and len(self.singled_out) < _MOST_CHARTS:
                self.singled_out.add(name)
            if name in self.offenders or name in self.singled_out or len(self.offenders) < _MOST_CHARTS:
                self.offenders[name] = self.offenders.get(name, 0) + 1

    def count_cause(self, label: str) -> None:
        label = label if label in self.causes or len(self.causes) < _MOST_CHARTS else "other"
        self.causes[label] = self.causes.get(label, 0) + 1

    def values(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in (*COUNTERS, "skip_rate", "consecutive")}

    def state_dict(self) -> dict[str, Any]:
        """Return the keys of the guard's stored state. Those that are ``None`` are not stored."""
        is_implied = (self.steps_in_run, self.lost_in_run) == (self.steps, self.skipped_steps)
        return {
            **{key: getattr(self, key) for key in _FIRST},
            **{key: getattr(self, key) or None for key in ADDED},
            "consecutive": [each.lost_in_a_row for each in self._recent],
            "parameters": dict(self.offenders),
            "causes": dict(self.causes) or None,
            "run": None if is_implied else {"steps": self.steps_in_run, "lost": self.lost_in_run},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({key: int(state[key] if key in _FIRST else state.get(key, 0)) for key in COUNTERS})
        self.offenders = {str(name): int(steps) for name, steps in state["parameters"].items()}
        self.causes = {str(label): int(steps) for label, steps in state.get("causes", {}).items()}
        run = state.get("run", {"steps": self.steps, "lost": self.skipped_steps})
        self.lost_in_run, self._steps_before_run = int(run["lost"]), self.steps - int(run["steps"])
        self.forget_recent_steps()
        for number, in_a_row in enumerate(state["consecutive"]):
            self.recent_steps(number).lost_in_a_row = int(in_a_row)
