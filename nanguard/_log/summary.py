"""Groups a guard's incidents by cause, and words the summary of a run."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from nanguard._incident import (
    Cause,
    Incident,
    counted,
    named_records,
    plural,
    printable,
    proved,
    row,
    without_places,
)
from nanguard._log.counters import Counters
from nanguard._torch.distributed import world_size

MOST_CAUSES = 16
_MOST_RECORDS, _CAUSES_SHOWN = 1000, 5
_DIAGNOSE = "run with diagnose=True to learn the cause"
_NOTED = {
    "validation": "non-finite validation results",
    "training": "non-finite forwards that no step followed",
    "inference": "non-finite results in inference",
}
# For each dataset's name and checksum, the index and the id of each record.
Records = dict[tuple[str, str], set[tuple[int | None, str | int | None]]]


@dataclass(eq=False)
class Group:
    """The incidents of one cause.

    Attributes:
        number: Its place among the causes, from 1.
        first: The first of them.
        actions: How often each action was taken.
        ranks: The ranks at fault.
        records: The records that they name.
    """

    number: int
    first: Incident
    actions: Counter[str] = field(default_factory=Counter)
    ranks: set[int] = field(default_factory=set)
    records: Records = field(default_factory=dict)

    @property
    def place(self) -> str:
        cause = self.first.cause
        return f"{os.path.basename(cause.file)}:{cause.line}" if cause and cause.file else ""

    @property
    def title(self) -> str:
        """What all these incidents have in common, in a few words."""
        if (cause := self.first.cause) is None:
            return f"not diagnosed ({', '.join(self.first.reasons)})"
        return without_places(cause._what) + f" at {self.place}" * bool(self.place)

    def add_records(self, cause: Cause | None) -> str:
        """Remember the records that a cause names, and word those that are new."""
        new: Records = {}
        for each in (cause, *cause._more) if cause else ():
            size, dataset = len(each.indices or each.ids), (each._dataset, vars(each)["_digest"])
            ids = each.ids if len(each.ids) == size else [None] * size
            named = set(zip(each.indices or [None] * size, ids, strict=True))
            known = self.records.get(dataset, set())
            if (named := named - known) and len(known) < _MOST_RECORDS:
                self.records[dataset] = known | named
                new[dataset] = new.get(dataset, set()) | named
        return _word_records(new)

    def __str__(self) -> str:
        stage, times = self.first._stage, self.actions.total()
        text = self.title + f", in {stage}" * (stage != "training")
        text += f", on {plural('rank', tuple(sorted(self.ranks)))}" * bool(self.ranks and world_size() > 1)
        text += f" ({times} times)" * (times > 1)
        return text + f": {_word_records(self.records)}" * bool(self.records)


def _word_records(records: Records) -> str:
    parts = []
    for (dataset, _), named in list(records.items()):
        ordered = sorted(named, key=lambda record: (record[0] or 0, str(record[1])))
        indices = tuple(dict.fromkeys(index for index, _ in ordered if index is not None))
        ids = tuple(name for _, name in ordered if name is not None)
        parts.append(named_records([Cause(indices=indices, ids=ids, _dataset=dataset)]))
    return "; ".join(parts)


def _identity(incident: Incident) -> Hashable:
    if (cause := incident.cause) and cause.phase:
        return incident._stage, cause.phase, cause.file, cause.line, cause.input, cause.repeated is False
    return incident._stage, incident.reasons, cause and cause.module, cause is None


class Summary:
    """What has happened to one guard in this process. ``text`` may be called from another thread.

    Attributes:
        incidents: How many there have been.
        noted: How many non-finite results no step has judged, by stage.
        remedies: The names of those in force.
        taken_back: The names of those that did not help.
    """

    def __init__(self, counters: Counters, has_diagnosis: bool) -> None:
        self._counters, self._has_diagnosis = counters, has_diagnosis
        self.incidents = 0
        self.noted: Counter[str] = Counter()
        self.remedies: list[str] = []
        self.taken_back: list[str] = []
        self._groups: dict[Hashable, Group] = {}
        self._ungrouped = 0
        self._has_stopped = False

    def add(self, incident: Incident) -> tuple[Group | None, str]:
        """Count an incident, and return its group and the words for its new records.

        It has no group if it has no cause of its own, or if there are too many causes.
        """
        self.incidents += 1
        self._has_stopped |= incident.action == "raised"
        if incident.action == "noted":
            self.noted[incident._stage] += 1
        if incident.action == "repaired" or not incident.reasons:  # which repeat an earlier cause
            return None, ""
        if (group := self._group_of(incident)) is None:
            self._ungrouped += 1
            return None, ""
        group.actions[incident.action] += 1
        group.ranks.update(incident.ranks)
        return group, group.add_records(incident.cause)

    def add_records(self, incident: Incident) -> None:
        """Remember the records of rows that were replaced before they could spoil a step."""
        self.incidents += 1
        if group := self._group_of(incident):
            group.add_records(incident.cause)

    def _group_of(self, incident: Incident) -> Group | None:
        if (key := _identity(incident)) not in self._groups and len(self._groups) < MOST_CAUSES:
            self._groups[key] = Group(len(self._groups) + 1, incident)
        return self._groups.get(key)

    def text(self, label: str, folder: str | None, ending: str = "") -> str:
        """Say what was lost and why, what the guard did about it, and what to do next."""
        counters = self._counters
        groups = sorted(self._groups.values(), key=lambda each: (not each.first.cause, -each.actions.total()))
        others = self._ungrouped + sum(each.actions.total() for each in groups[_CAUSES_SHOWN:])
        undone = f"{counted(counters.undone_steps, 'update')}, by {counted(counters.rollbacks, 'rollback')}"
        factor = counters.gauges.get("lr_factor", 1)
        rows = [
            ("undone", counters.undone_steps and undone),
            *(("cause", str(group)) for group in groups[:_CAUSES_SHOWN]),
            ("cause", others and f"others, in {counted(others, 'incident')}"),
            *(("remedy", name) for name in self.remedies),
            *(("remedy", f"{name}, taken back as it did not help") for name in self.taken_back),
            ("remedy", factor != 1 and f"training at {factor:.3g} times the learning rate"),
            ("next", groups and (_next_step(groups[0]) if self._has_diagnosis else _DIAGNOSE)),
            ("details", folder and f"nanguard report {folder}"),
        ]
        headline = f"nanguard: summary: {f'{label}: ' * bool(label)}{self._totals()}{ending}"
        return "\n".join([printable(headline), *(row(name, str(text)) for name, text in rows if text)])

    def _totals(self) -> str:
        counters = self._counters
        parts = {
            "skipped": counters.skipped_steps,
            "zeroed": counters.zeroed_steps,
            f"{'batch' if counters.dropped_batches == 1 else 'batches'} dropped": counters.dropped_batches,
            "rolled back": counters.rollbacks,
            f"{'row' if counters.replaced_rows == 1 else 'rows'} replaced": counters.replaced_rows,
        }
        verb = "was" if counters.bad_steps == 1 else "were"
        text = f"{counters.bad_steps} of {counted(counters.steps, 'step')} {verb} bad"
        done = [f"{n} {what}" for what, n in parts.items() if n] + ["stopped"] * self._has_stopped
        text += f" ({', '.join(done)})" * bool(done)
        if counters.bad_transitions:
            text += f"; bad transitions from environments: {counters.bad_transitions}"
        return text + "".join(f"; {_NOTED[stage]}: {n}" for stage, n in list(self.noted.items()))


def _next_step(group: Group) -> str | None:
    """Return the one thing to do about a cause."""
    if (cause := group.first.cause) is None:
        return None
    if group.records and cause.phase == "input":
        is_one = sum(map(len, list(group.records.values()))) == 1
        return f"fix or drop {'that record' if is_one else 'those records'}"
    is_users_line = cause.file and "site-packages" not in cause.file and not proved(cause).float32_modules
    if is_users_line and cause.repeated is not False and vars(cause)["_kind"] == "found":
        return f"fix {group.place}" + ", or the records that make it fail" * bool(group.records)
    return cause.hint
