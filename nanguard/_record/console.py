"""What is printed: enough to notice, and little however long the run."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from nanguard._incident import Cause, Incident, printable, warn
from nanguard._record.counters import Counters

_BAD_STEPS, _WITHIN = 10, 100
_MOST_NOVELTIES = 16


def identity(cause: Cause | None) -> Hashable:
    return cause and (cause.phase, cause.file, cause.line, cause.input)


class RateAlarm:
    """It sounds ever more seldom, but at once for another cause, or when most steps have become bad."""

    def __init__(self) -> None:
        self._steps: deque[int] = deque(maxlen=_BAD_STEPS)
        self._explained: Incident | None = None  # diagnosis passes over repeats, so this may be an older one
        self._sounded_for: set[Hashable] = set()
        self._next, self._gap = 0, _WITHIN

    def hear(self, incident: Incident) -> str | None:
        self._steps.append(incident.step)
        earlier = self._explained
        if incident.cause and (incident.cause.phase or not (earlier and _is_alike(earlier, incident))):
            self._explained = incident
        span = incident.step - self._steps[0] + 1
        if len(self._steps) < _BAD_STEPS or not 0 < span <= _WITHIN:
            return None
        cause = self._explained.cause if self._explained else None
        novelty = identity(cause), span < 2 * _BAD_STEPS
        is_novel = novelty not in self._sounded_for and len(self._sounded_for) < _MOST_NOVELTIES
        if incident.step >= self._next:
            self._next, self._gap = incident.step + self._gap, self._gap * 4
        elif not is_novel:
            return None
        self._sounded_for.add(novelty)
        return (
            f"nanguard: HIGH {'SKIP' if incident.action == 'skipped' else 'BAD STEP'} RATE: "
            f"{_BAD_STEPS} of the last {span} steps were bad ({_BAD_STEPS / span:.0%}). "
            "The run is alive, but it is not learning from that data"
            + (f". The latest cause found:\n{cause}" if cause else "")
        )


def _is_alike(first: Incident, second: Incident) -> bool:
    return first.reasons == second.reasons and first.parameters.keys() == second.parameters.keys()


_ALWAYS_SHOWN = 5
_MOST_CAUSES = 16
_FIRST_SKIP = "  note    only the optimizer step was skipped. "
_WITH_A_GUARD = "Check guard.step_was_skipped before you step your own scheduler or EMA"
_WITHOUT_A_GUARD = "A scheduler or EMA that the script steps by itself has still advanced"


class Console:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.label, self.script_has_guard = "", True
        self._incidents = self._summarised = self._notes = 0
        self._said: set[Hashable] = set()
        self._causes: set[Hashable] = set()
        self._alarm = RateAlarm()

    def _is_first(self, topic: Hashable) -> bool:
        return topic not in self._said and not self._said.add(topic)  # type: ignore[func-returns-value]

    def once(self, topic: Hashable, message: str) -> None:
        if self._is_first(topic):
            warn("nanguard: %s", printable(message))

    def incident(self, incident: Incident) -> bool:
        """Show the first few, then ever fewer, and each cause that is new. Returns whether it is seen."""
        self._incidents = n = self._incidents + 1
        self._notes += incident.action == "noted"
        if incident.action == "raised":  # the error says it
            return True
        key = incident.action, identity(incident.cause)
        is_new = key not in self._causes and len(self._causes) < _MOST_CAUSES
        if is_new:
            self._causes.add(key)
        if is_shown := is_new or n <= _ALWAYS_SHOWN or n & (n - 1) == 0:
            lines = [str(incident)]
            if incident.action == "skipped" and self._is_first("skip"):
                lines.append(_FIRST_SKIP + (_WITH_A_GUARD if self.script_has_guard else _WITHOUT_A_GUARD))
            if n == _ALWAYS_SHOWN:
                lines.append("  note    from here on, only new causes and a few repeats are shown")
            warn("%s", "\n".join(lines))
        if incident.action in ("skipped", "zeroed") and (alarm := self._alarm.hear(incident)):
            warn("%s", alarm)
        return is_shown

    def summary(self, folder: str | None) -> None:
        if self._incidents == self._summarised:
            return
        self._summarised, counters = self._incidents, self._counters
        parts = {
            "skipped": counters.skipped_steps,
            "zeroed": counters.zeroed_steps,
            "batches dropped": counters.dropped_batches,
            "rolled back": counters.rollbacks,
            "bad transitions from environments": counters.bad_transitions,
        }
        done = ", ".join(f"{n} {what}" for what, n in parts.items() if n)
        done = f" ({done or 'stopped'})" if self._incidents > self._notes else ""
        done += f"; non-finite validation results: {self._notes}" if self._notes else ""
        where = f". For the causes: nanguard report {printable(folder)}" if folder else ""
        warn(
            "nanguard: summary: %s%d of %d steps were bad%s%s",
            f"{printable(self.label)}: " if self.label else "",
            counters.bad_steps,
            counters.steps,
            done,
            where,
        )
