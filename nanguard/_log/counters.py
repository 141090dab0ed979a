"""Holds the counters and the run's history, and gives them the form in which checkpoints store them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from nanguard._core.policy import Decision, Rewinds
from nanguard._core.reports import StepReport
from nanguard._extensions.backup import CheckpointBackup
from nanguard._extensions.repair.state import Repairs
from nanguard._extensions.spikes import Norms

STATE_VERSION = 1
_FIRST = ("steps", "bad_steps", "skipped_steps", "zeroed_steps", "scaler_overflows", "rollbacks")
# These were added to version 1 later, and are stored unless they are 0.
ADDED = ("dropped_batches", "spikes", "bad_transitions", "replaced_rows")
COUNTERS = (*_FIRST, *ADDED)
_MOST_CHARTS = 32  # of parameters, and of causes


class Counters:
    """The guard's counts, as plain integers, so that a clean step costs an addition.

    They are equal on all ranks.

    The integers are the metrics that the manual lists.

    Attributes:
        in_a_row: How many steps were skipped in a row just now, by optimizer.
        offenders: The bad steps of each parameter.
        causes: The bad steps of each cause.
        norms: The recent gradient norms of each optimizer, with ``skip_spikes`` or ``rewind``.
        rewinds: The rewinds so far.
        repairs: The repairs so far.
        backup: The checkpoint from before a streak of bad steps.
    """

    def __init__(self) -> None:
        self.steps = self.bad_steps = self.skipped_steps = self.zeroed_steps = 0
        self.scaler_overflows = self.rollbacks = self.dropped_batches = self.spikes = 0
        self.bad_transitions = self.replaced_rows = 0
        self.in_a_row: dict[int, int] = {}
        self.offenders: dict[str, int] = {}
        self.causes: dict[str, int] = {}
        self.norms: dict[int, Norms] = defaultdict(Norms)
        self.rewinds = Rewinds()
        self.repairs = Repairs()
        self.backup = CheckpointBackup()
        self._loaded_at: int | None = None  # a history that was loaded for the coming run is not a stale one

    def begin_run(self) -> None:
        """Go on counting, but forget what was learnt of an earlier run's model."""
        self.in_a_row.clear()
        self.backup = CheckpointBackup()
        if self._loaded_at != self.steps:
            self.norms, self.rewinds, self.repairs = defaultdict(Norms), Rewinds(), Repairs()

    @property
    def consecutive(self) -> int:
        return max(self.in_a_row.values(), default=0)

    @property
    def skip_rate(self) -> float:
        return self.skipped_steps / self.steps if self.steps else 0.0

    def count(self, index: int, report: StepReport, decision: Decision) -> None:
        """Count what was done about a step that was not clean, or about a failed audit."""
        self.scaler_overflows += decision.update == "leave_to_scaler"
        self.rollbacks += decision.action == "rolled_back"
        if report.reasons and decision.action:
            self._count_bad_step(index, report, decision)
        if decision.rewinds:
            self.rewinds = decision.rewinds
            self.in_a_row.clear()

    def _count_bad_step(self, index: int, report: StepReport, decision: Decision) -> None:
        self.bad_steps += 1
        self.spikes += "spike" in report.reasons
        self.zeroed_steps += decision.action == "zeroed"
        self.dropped_batches += report.dropped if decision.update == "apply" else 0
        if decision.action in ("skipped", "rolled_back"):
            self.skipped_steps += 1
            self.in_a_row[index] = self.in_a_row.get(index, 0) + 1
        for name in report.parameters:
            if name in self.offenders or len(self.offenders) < _MOST_CHARTS:
                self.offenders[name] = self.offenders.get(name, 0) + 1

    def count_cause(self, label: str) -> None:
        label = label if label in self.causes or len(self.causes) < _MOST_CHARTS else "other"
        self.causes[label] = self.causes.get(label, 0) + 1

    def values(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in (*COUNTERS, "skip_rate", "consecutive")}

    def state_dict(self) -> dict[str, Any]:
        """Return only dicts, lists, strings and numbers, which load anywhere, with ``weights_only`` too."""
        norms = {str(index): each.state_dict() for index, each in self.norms.items() if each.recent}
        return {
            "version": STATE_VERSION,
            **{key: getattr(self, key) for key in COUNTERS if key in _FIRST or getattr(self, key)},
            "consecutive": [self.in_a_row.get(i, 0) for i in range(max(self.in_a_row, default=-1) + 1)],
            "parameters": dict(self.offenders),
            **({"causes": dict(self.causes)} if self.causes else {}),
            **({"norms": norms} if norms else {}),
            **({"rewinds": asdict(self.rewinds)} if self.rewinds.latest is not None else {}),
            **({"repairs": self.repairs.state_dict()} if self.repairs else {}),
            **self.backup.state_dict(is_in_streak=self.consecutive > 0),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what ``state_dict`` returned. If that is damaged, raise and change nothing."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise ValueError(
                f"nanguard: the stored guard state has format version {version!r}, and this release reads "
                f"version {STATE_VERSION}. If a newer release wrote it, upgrade nanguard."
            )
        try:
            counters = {key: int(state[key] if key in _FIRST else state.get(key, 0)) for key in COUNTERS}
            in_a_row = dict(enumerate(map(int, state["consecutive"])))
            offenders = {str(name): int(steps) for name, steps in state["parameters"].items()}
            causes = {str(label): int(steps) for label, steps in state.get("causes", {}).items()}
            norms = {int(index): Norms.of(each) for index, each in state.get("norms", {}).items()}
            rewinds = _rewinds_of(state["rewinds"]) if "rewinds" in state else Rewinds()
            repairs = Repairs.of(state["repairs"]) if "repairs" in state else Repairs()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"nanguard: the stored guard state is damaged ({error!r})") from error
        vars(self).update(counters, in_a_row=in_a_row, offenders=offenders, causes=causes, repairs=repairs)
        self.backup.load_state_dict(state)
        self.norms, self.rewinds, self._loaded_at = defaultdict(Norms, norms), rewinds, self.steps


def _rewinds_of(state: Mapping[str, Any]) -> Rewinds:
    rewinds = Rewinds(float(state["lr_factor"]), int(state["fruitless"]), int(state["latest"]))
    if not 0 < rewinds.lr_factor <= 1:
        raise ValueError(f"lr_factor must be above 0 and at most 1, not {rewinds.lr_factor}")
    return rewinds
