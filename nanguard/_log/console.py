"""Decides what is printed: each fact once, and little however long the run."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from nanguard._incident import VERBS, Incident, printable, row, warn
from nanguard._log.counters import Counters
from nanguard._log.summary import MOST_CAUSES, Group

_ALWAYS_SHOWN = 8  # lines of one kind
_BAD_STEPS, _WITHIN = 11, 100  # one more than it takes for a remedy, which makes the alarm needless


class Console:
    """Prints a cause in full the first time, and after that one line for what is new about it."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._said: set[Hashable] = set()
        self._lines: Counter[str] = Counter()  # how many of each kind have been due
        self._announced: str | None = None
        self._bad_steps: deque[tuple[int, Group | None]] = deque(maxlen=_BAD_STEPS)

    def _is_first(self, topic: Hashable) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first

    def _has_turn(self, kind: str) -> bool:
        """Show the first few lines of a kind, and then the 16th, the 32nd and so on."""
        self._lines[kind] += 1
        return self._lines[kind] <= _ALWAYS_SHOWN or self._lines[kind].bit_count() == 1

    def once(self, topic: Hashable, message: str) -> None:
        if self._is_first(topic):
            warn("nanguard: %s", printable(message))

    def announce(self, headline: str) -> None:
        """Print the first bad step's first line now. Whether a later one is news depends on its cause."""
        if self._is_first("announcement"):
            self._announced = f"nanguard: {printable(headline)}"
            warn("%s", self._announced)

    def incident(
        self, incident: Incident, group: Group | None, records: str, label: str, notes: Sequence[str]
    ) -> bool:
        """Print what is new about an incident, and return whether there was anything.

        Args:
            incident: What has happened.
            group: The incidents of its cause, this one included.
            records: The words for those of its records that no earlier incident has named.
            label: The name of the guard's run, if it has one.
            notes: Advice, each piece of which is given once.
        """
        announced, self._announced = self._announced, None
        if incident.action == "raised":  # the error says it
            return True
        news = self._news(incident, group, records, label)
        lines = [line for line in news if line != announced]
        if notes := [note for note in notes if self._is_first(note)]:
            lines += [] if news or announced else str(incident).split("\n")[:1]
            lines += [row("note", note) for note in notes]
        if lines:
            warn("%s", "\n".join(lines))
        if incident.action == "repaired":
            self._bad_steps.clear()
        elif incident.action in ("skipped", "zeroed"):
            self._check_rate(incident, group)
        return bool(news)

    def _news(self, incident: Incident, group: Group | None, records: str, label: str) -> list[str]:
        cause, action = incident.cause, incident.action
        # A step that there was no budget to explain is no news if it looks like an earlier one.
        is_explained_or_new = self._is_first((action, incident.reasons)) or cause is not None
        is_new_cause = group is not None and is_explained_or_new and self._is_first(group)
        is_crash = action == "noted" and "exception" in incident.reasons and self._has_turn("crash")
        if is_new_cause or is_crash or incident.capture:
            self._said.add((group, action))
            if cause and not self._is_first(("hint", cause.hint)):
                incident = replace(incident, cause=replace(cause, hint=None))
            return str(incident).split("\n")
        headline = str(incident).split("\n")[:1]
        if action == "rolled_back":
            is_new_rate = self._is_first(("lr_factor", self._counters.gauges.get("lr_factor")))
            return headline * (self._has_turn(action) or is_new_rate)
        if group is None:
            return headline * self._has_turn(action)
        if cause and self._is_first((group, action)):
            return headline + [row("dataset", records)] * bool(records)
        when = f"noted in {incident._stage}" if action == "noted" else ""
        step = incident.step if (shown := vars(incident)["_shown_step"]) is None else shown
        again = f"nanguard: {f'{label}: ' * bool(label)}{when or f'{VERBS.get(action, action)} step {step}'}"
        if records and self._has_turn("record"):
            rest = ". Most further records are left to the summary" * (self._lines["record"] == _ALWAYS_SHOWN)
            return [printable(f"{again}: {group.title} again: {records}{rest}")]
        if not group.records and (times := group.actions.total()) in (10, 100, 1000, 10_000, 100_000):
            return [printable(f"{again}: {group.title}, for the {times}th time")]
        return []

    def _check_rate(self, incident: Incident, group: Group | None) -> None:
        """Warn when many steps are bad, which ``patience`` misses unless nearly all are.

        The warning is given once for a cause, and once more if most steps have gone bad.
        """
        self._bad_steps.append((incident.step, group))
        span = incident.step - self._bad_steps[0][0] + 1
        if len(self._bad_steps) < _BAD_STEPS or not 0 < span <= _WITHIN:
            return
        groups = Counter(each for _, each in self._bad_steps if each and each.first.cause)
        usual = max(groups, key=groups.__getitem__, default=None)
        is_repeat = not self._is_first(("rate", usual, span < 2 * _BAD_STEPS))
        if is_repeat or (usual is None and self._lines["rate"]) or self._lines["rate"] > MOST_CAUSES:
            return
        self._lines["rate"] += 1
        lines = [
            f"nanguard: HIGH {'SKIP' if incident.action == 'skipped' else 'BAD STEP'} RATE: "
            f"{_BAD_STEPS} of the last {span} steps were bad ({_BAD_STEPS / span:.0%})"
        ]
        if usual and (cause := usual.first.cause):
            lines += [row("cause", usual.title), *[row("at", cause._where)] * bool(cause._where)]
        warn("%s", "\n".join(lines))
