"""Tells a run that loses many of its steps, and never ``patience`` of them in a row."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from nanguard._incident import Cause, Incident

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
