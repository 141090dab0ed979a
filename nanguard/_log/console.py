"""Decides what is printed: enough to be noticed, and little however long the run."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Hashable

from nanguard._incident import Cause, Incident, printable, warn
from nanguard._log.counters import Counters

_ALWAYS_SHOWN = 5  # incidents
_MOST_CAUSES = 16
_BAD_STEPS, _WITHIN = 10, 100
_FIRST_SKIP = "  note    only the optimizer step was skipped. "
_WITH_A_GUARD = "Check guard.step_was_skipped before you step your own scheduler or EMA"
_WITHOUT_A_GUARD = "A scheduler or EMA that the script steps by itself has still advanced"
_NOTED = {
    "validation": "non-finite validation results",
    "training": "non-finite forwards that no step followed",
    "inference": "non-finite results in inference",
}


class Console:
    """Prints each warning once, the first incidents and ever fewer later ones, and a summary at the end."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._incidents = self._summarised = self._repairs = 0
        self._noted: Counter[str] = Counter()  # by stage
        self._said: set[Hashable] = set()
        self._causes: set[Hashable] = set()
        self._announced: str | None = None
        self._has_stopped = False
        self._alarm = _RateAlarm()

    def _is_first(self, topic: Hashable) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first

    def once(self, topic: Hashable, message: str) -> None:
        if self._is_first(topic):
            warn("nanguard: %s", printable(message))

    def announce(self, headline: str) -> None:
        """Print the next incident's first line now, if that incident is shown whatever its cause."""
        if _is_shown(self._incidents + 1):
            self._announced = f"nanguard: {printable(headline)}"
            warn("%s", self._announced)

    def incident(self, incident: Incident, script_has_guard: bool) -> bool:
        """Print an incident if its turn has come or its cause is new. Return whether the user sees it."""
        self._incidents = number = self._incidents + 1
        announced, self._announced = self._announced, None
        if incident.action == "noted":
            self._noted[incident._stage] += 1
        if incident.action == "raised":  # the error says it
            self._has_stopped = True
            return True
        key = incident.action, _identity(incident.cause)
        if is_new := key not in self._causes and len(self._causes) < _MOST_CAUSES:
            self._causes.add(key)
        if is_shown := self._changes_training(incident) or is_new or _is_shown(number):
            lines = [line for line in str(incident).split("\n") if line != announced]
            if incident.action == "skipped" and self._is_first("skip"):
                lines.append(_FIRST_SKIP + (_WITH_A_GUARD if script_has_guard else _WITHOUT_A_GUARD))
            if number == _ALWAYS_SHOWN:
                lines.append("  note    from here on, only new causes and a few repeats are shown")
            if lines:
                warn("%s", "\n".join(lines))
        if incident.action in ("skipped", "zeroed") and (alarm := self._alarm.check(incident)):
            warn("%s", alarm)
        return is_shown

    def _changes_training(self, incident: Incident) -> bool:
        """Return whether an incident has lowered the learning rate, or is one of the first few repairs."""
        if incident.action == "repaired":
            self._repairs += 1
            return _is_shown(self._repairs)
        factor = self._counters.gauges.get("lr_factor", 1)
        return incident.action == "rolled_back" and factor != 1 and self._is_first(("lr_factor", factor))

    def summary(self, label: str, folder: str | None, is_lost: bool) -> None:
        """Print the totals, unless nothing has happened since the last summary."""
        if self._incidents == self._summarised:
            return
        self._summarised, counters = self._incidents, self._counters
        parts = {
            "skipped": counters.skipped_steps,
            "zeroed": counters.zeroed_steps,
            f"{'batch' if counters.dropped_batches == 1 else 'batches'} dropped": counters.dropped_batches,
            "rolled back": counters.rollbacks,
            f"{'row' if counters.replaced_rows == 1 else 'rows'} replaced": counters.replaced_rows,
        }
        text = f"{label}: " * bool(label) + f"{counters.bad_steps} of {counters.steps} steps were bad"
        if counted := ", ".join(f"{n} {what}" for what, n in parts.items() if n):
            text += f" ({counted})"
        elif self._has_stopped:
            text += " (stopped)"
        if counters.bad_transitions:
            text += f"; bad transitions from environments: {counters.bad_transitions}"
        text += "".join(f"; {_NOTED[stage]}: {n}" for stage, n in self._noted.items())
        text += ". The model has hardly learnt" * is_lost
        text += f". For the causes: nanguard report {folder}" if folder else ""
        warn("nanguard: summary: %s", printable(text), level=logging.ERROR if is_lost else logging.WARNING)


class _RateAlarm:
    """Warns when 10 of the last 100 steps were bad, which ``patience`` misses unless they come in a row.

    The warning is repeated ever more seldom, but at once for another cause, or when most steps have gone bad.
    """

    def __init__(self) -> None:
        self._steps: deque[int] = deque(maxlen=_BAD_STEPS)
        self._explained: Incident | None = None  # diagnosis passes over repeats, so this may be an older one
        self._warned_of: set[Hashable] = set()
        self._next, self._gap = 0, _WITHIN

    def check(self, incident: Incident) -> str | None:
        """Count a bad step, and return the warning if one is due."""
        self._steps.append(incident.step)
        earlier = self._explained
        if incident.cause and (incident.cause.phase or not (earlier and _is_alike(earlier, incident))):
            self._explained = incident
        span = incident.step - self._steps[0] + 1
        if len(self._steps) < _BAD_STEPS or not 0 < span <= _WITHIN:
            return None
        cause = self._explained.cause if self._explained else None
        situation = _identity(cause), span < 2 * _BAD_STEPS
        is_new = situation not in self._warned_of and len(self._warned_of) < _MOST_CAUSES
        if incident.step >= self._next:
            self._next, self._gap = incident.step + self._gap, self._gap * 4
        elif not is_new:
            return None
        self._warned_of.add(situation)
        return (
            f"nanguard: HIGH {'SKIP' if incident.action == 'skipped' else 'BAD STEP'} RATE: "
            f"{_BAD_STEPS} of the last {span} steps were bad ({_BAD_STEPS / span:.0%}). "
            "The run is alive, but it is not learning from that data"
            + (f". The latest cause found:\n{cause}" if cause else "")
        )


def _is_shown(number: int) -> bool:
    """Show the first few incidents, and then the 8th, the 16th, the 32nd and so on."""
    return number <= _ALWAYS_SHOWN or number.bit_count() == 1


def _identity(cause: Cause | None) -> Hashable:
    return cause and (cause.phase, cause.file, cause.line, cause.input)


def _is_alike(first: Incident, second: Incident) -> bool:
    return first.reasons == second.reasons and first.parameters.keys() == second.parameters.keys()
