"""Chooses a remedy when skipping is itself what harms a run, and takes it back if it does not help.

Everything here goes by what the ranks have agreed on, so all of them choose alike.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import nn

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guard import GuardState, open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.policy import History
from nanguard._core.reports import StepReport
from nanguard._incident import Cause, Incident, proved
from nanguard._patches import Patches

if TYPE_CHECKING:
    from nanguard._extensions.repair.repairer import Repairer

Remedy = Literal["apply", "float32", "rows", "drop"]  # in the order in which they are tried
_SKIPS, _WITHIN = 10, 100  # so many skipped steps, within so many, are too many
_LOWER = 0.9  # a remedy has helped if it has brought the share of skipped steps below this part of it
_REPAIRS: dict[Remedy, str] = {"float32": "float32_modules", "rows": "fields"}  # with their stored keys
_NAMES = {
    "apply": "applying the steps whose gradients are finite",
    "float32": "running modules in float32",
    "rows": "replacing rows",
    "drop": "dropping batches",
}
_ANNOUNCEMENTS = {
    "apply": "a step whose loss is non-finite is now applied if its gradients are finite. To fix it for "
    "good, find the term of the loss that is non-finite, such as a mean over no rows",
    "drop": "a micro-batch or a rank whose loss is non-finite is now left out, and the rest of its step is "
    "applied. To fix it for good, correct or remove the records of those batches",
}


def _fitting(report: StepReport, cause: Cause | None) -> set[Remedy]:
    """Return the remedies that would have saved a step."""
    facts = proved(cause) if cause else None
    fits: dict[Remedy, object] = {
        "apply": report.reasons == {"loss"} and report.norm,
        "float32": facts and facts.float32_modules,
        "rows": facts and facts.rows and not facts.float32_modules and cause and cause.samples,
        "drop": report.reasons & {"loss", "exception"} and report.bad_batches and report.good_batches,
    }
    return {remedy for remedy, does_fit in fits.items() if does_fit}


def _record_losses(attachment: Attachment) -> None:
    """Have diagnosis record a loss that the loop does not watch, which shows if rows belong together."""
    for each in attachment.events.extensions:
        if diagnoser := getattr(each, "diagnoser", None):
            diagnoser.tapes.enable()


class Remedies(Extension):
    """The remedies of one guard. Until it takes one, it hears only of bad steps.

    Attributes:
        taken: Those in force. One that has yet to prove itself has the share of skipped steps before it.
    """

    def __init__(
        self,
        state: GuardState,
        make_repairer: Callable[[], Repairer] | None,
        make_dropper: Callable[[Attachment], Extension] | None,
    ) -> None:
        """The two functions import what they make. Without one, its remedies are not used."""
        self._state, self._make_repairer, self._make_dropper = state, make_repairer, make_dropper
        self._is_eager = state.options.repair is True
        self._repairer: Repairer | None = None
        self._models: weakref.WeakKeyDictionary[Patches, list[weakref.ref[nn.Module]]]
        self._models = weakref.WeakKeyDictionary()  # those in use, for a repairer that is made later
        self.taken: dict[Remedy, float | None] = {}
        self._failed: set[Remedy] = set()
        self._skips: deque[tuple[int, set[Remedy]]] = deque(maxlen=_SKIPS)  # since the latest change
        self._changed_at = 0
        self._overflow: Cause | None = None  # the latest since that change for which float32 was proved
        self._bad_batches: deque[tuple[int, float]] = deque(maxlen=_WITHIN)  # their share, of each bad step

    def use_models(self, models: Sequence[nn.Module], patches: Patches) -> None:
        if patches not in self._models:
            patches.on_undo(partial(self._forget_models, weakref.ref(patches)))
        self._models[patches] = list(map(weakref.ref, models))
        if self._is_eager:  # which learns how the loop reads its loaders from the start
            self._need_repairer()

    def _forget_models(self, reference: weakref.ref[Patches]) -> None:
        if patches := reference():
            self._models.pop(patches, None)

    def attach(self, attachment: Attachment) -> None:
        attachment.events.add(listener := _BadSteps(self, attachment))
        listener.use_dropper(self._make_dropper if "drop" in self.taken else None)
        if self._is_eager:
            self._need_repairer()
            _record_losses(attachment)

    def begin_run(self) -> None:
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        lists = {"taken": list(self.taken), "failed": sorted(self._failed)}
        return {"remedies": lists if self.taken or self._failed else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = state.get("remedies", {"taken": [], "failed": []})
        if not {*stored["taken"], *stored["failed"]} <= set(get_args(Remedy)):
            raise ValueError(f"the remedies must be among {get_args(Remedy)}")
        self.taken, self._failed = dict.fromkeys(stored["taken"]), set(stored["failed"])
        if "repairs" in state and not self._repairer and (repairer := self._need_repairer()):
            repairer.load_state_dict(state)
        for remedy, key in _REPAIRS.items():  # an earlier release stored these alone
            if state.get("repairs", {}).get(key):
                self.taken.setdefault(remedy)
        self._bad_batches.clear()
        self._note_change(self._state.counters.steps)

    def _listeners(self) -> list[_BadSteps]:
        ours = (each for each in open_attachments() if each.state is self._state)
        return [
            each for attachment in ours for each in attachment.events.extensions if type(each) is _BadSteps
        ]

    def _need_repairer(self) -> Repairer | None:
        """Return the repairer, and on the first call tell it of all that it would have heard so far."""
        if self._repairer is None and self._make_repairer:
            self._repairer = repairer = self._make_repairer()
            self._state.events.add(repairer)
            for patches, references in list(self._models.items()):
                repairer.use_models([model for each in references if (model := each()) is not None], patches)
            for listener in self._listeners():
                repairer.attach(listener.attachment)
        return self._repairer

    def _note_change(self, step: int) -> None:
        self._skips.clear()
        self._changed_at, self._overflow = step, None
        self._tell_summary()
        for listener in self._listeners():
            listener.use_dropper(self._make_dropper if "drop" in self.taken else None)

    def _tell_summary(self) -> None:
        summary = self._state.log.summary
        summary.remedies = [_NAMES[each] for each in self.taken]
        summary.taken_back = [_NAMES[each] for each in sorted(self._failed)]

    # After a bad step

    def consider(self, attachment: Attachment, report: StepReport, incident: Incident) -> None:
        """Extend the remedies that are in force, judge those on trial, and take another if one is due."""
        if incident.cause and incident.cause.phase:
            self._overflow = incident.cause if proved(incident.cause).float32_modules else self._overflow
        elif self._overflow:  # the budget for replays may have run out since
            incident = replace(incident, cause=self._overflow)
        fits, skips = _fitting(report, incident.cause) - self._failed, self._skips
        if is_skipped := incident.action == "skipped":
            skips.append((incident.step, fits))
        if "rows" in fits and sum(incident.step - step < _WITHIN for step, _ in skips) >= _SKIPS - 1:
            _record_losses(attachment)  # for the step at which they may be replaced
        steps, left_out = self._share_of_bad_batches(report, incident.step)
        if left_out > 0.5 and "drop" in self.taken and 2 * steps >= _WITHIN:
            self._take_back("drop", incident, "leaves out more than half of them")
        are_enough = is_skipped and len(skips) == _SKIPS
        share = _SKIPS / (incident.step - skips[0][0] + 1) if are_enough else 0.0
        usual = {each for each in fits if 2 * sum(each in fitted for _, fitted in skips) >= len(skips)}
        ineffective = self._judge_trials(incident.step) if are_enough else []
        for remedy in (each for each in ineffective if each in usual):  # its own fault is still there
            self._take_back(remedy, incident)
        is_due = self._is_eager or share >= _SKIPS / _WITHIN
        for remedy in (each for each in get_args(Remedy) if each in fits - self._failed):
            is_new = remedy not in self.taken
            if remedy in _ANNOUNCEMENTS:  # which is taken whole, and for no single step unless the user asks
                is_wanted = is_new and is_due and is_skipped and (self._is_eager or remedy in usual)
                is_wanted &= remedy != "drop" or left_out <= 0.5
            else:
                is_wanted = is_due or not is_new
            if is_wanted and (what := self._take(remedy, attachment, report, incident)):
                self._announce(incident, what)
                if is_new:
                    self._put_on_trial(remedy, share, incident.step)
                return
        for remedy in (each for each in ineffective if each in self.taken):
            self._take_back(remedy, incident)

    def _share_of_bad_batches(self, report: StepReport, step: int) -> tuple[int, float]:
        """Return how many steps have passed since the oldest recent bad one, and the share in those."""
        bad = report.bad_batches + report.dropped
        is_all_dropped = report.loss and not bad
        self._bad_batches.append((step, 1 if is_all_dropped else bad / max(bad + report.good_batches, 1)))
        recent = [(at, share) for at, share in self._bad_batches if step - at < _WITHIN]
        steps = step - recent[0][0] + 1
        return steps, sum(share for _, share in recent) / steps

    def _put_on_trial(self, remedy: Remedy, share: float, step: int) -> None:
        """With ``repair=True`` no share is known yet, and harmful records take two epochs to be found."""
        self.taken[remedy] = (None if remedy == "rows" else 1.0) if self._is_eager else share
        self._note_change(step)

    def _judge_trials(self, step: int) -> list[Remedy]:
        """Keep for good each remedy that has lowered the share of skipped steps, and return the others."""
        share = _SKIPS / max(step - self._changed_at, _SKIPS)
        for remedy, before in self.taken.items():
            self.taken[remedy] = None if before and share < _LOWER * before else before
        return [remedy for remedy, before in self.taken.items() if before]

    def _take(self, remedy: Remedy, attachment: Attachment, report: StepReport, incident: Incident) -> str:
        """Make ready a remedy, or more of one, and say what is new. That is "" if nothing is."""
        if remedy in _ANNOUNCEMENTS:
            return _ANNOUNCEMENTS[remedy] if remedy == "apply" or self._make_dropper else ""
        repairer = self._need_repairer()
        return repairer.repair(attachment, report, incident, takes_records=self._is_eager) if repairer else ""

    def _take_back(self, remedy: Remedy, incident: Incident, why: str = "has not saved steps") -> None:
        del self.taken[remedy]
        self._failed.add(remedy)
        self._tell_summary()
        if self._repairer and remedy in _REPAIRS:
            self._repairer.take_back(is_float32=remedy == "float32")
        for listener in self._listeners() if remedy == "drop" else ():
            listener.use_dropper(None)
        self._announce(incident, f"{_NAMES[remedy]} {why}, and is taken back")

    def _announce(self, incident: Incident, what: str) -> None:
        log = self._state.log
        headline = log.labelled(f"repaired after step {log.shown(incident.step)}: {what}")
        about: dict[str, Any] = {"step": incident.step, "ranks": incident.ranks, "cause": incident.cause}
        log.report(Incident(action="repaired", **about, _headline=headline))


class _BadSteps(Extension):
    """Tells ``Remedies`` of one run's bad steps, and the policy of the remedies."""

    def __init__(self, remedies: Remedies, attachment: Attachment) -> None:
        self._remedies, self.attachment = remedies, attachment
        self._dropper: Extension | None = None

    def use_dropper(self, make: Callable[[Attachment], Extension] | None) -> None:
        if make and not self._dropper:
            self._dropper = make(self.attachment)
            self.attachment.events.add(self._dropper)
        elif self._dropper and not make:
            self.attachment.events.remove(self._dropper)
            self._dropper = None

    def history(self, history: History, report: StepReport) -> History:
        return replace(history, trusts_finite_gradients="apply" in self._remedies.taken)

    def after_incident(self, optimizer: GuardedOptimizer, report: StepReport, incident: Incident) -> None:
        self._remedies.consider(self.attachment, report, incident)
