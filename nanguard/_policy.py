"""What to do about a step. It is decided here and nowhere else, by a function that touches nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from nanguard._incident import Action
from nanguard._measure.evidence import Finding, Mend
from nanguard._options import Options

FRUITLESS_ROLLBACKS = 4
LOWEST_SCALE = 2.0**-16  # an overflow that outlasts this loss scale is not a matter of scale
_NEAR_FLOAT16_MAX = 1e3


class Update(Enum):
    APPLY = auto()
    WITHHOLD = auto()
    LEAVE_TO_SCALER = auto()


@dataclass(frozen=True)
class History:
    in_a_row: int = 0  # this optimizer's steps that were withheld since it last updated
    fruitless_rollbacks: int = 0
    loss_scale: float | None = None  # None without a GradScaler
    scaling_failed: bool = False  # since the latest update, the scale has been down to the lowest in vain


@dataclass(frozen=True)
class Decision:
    update: Update = Update.APPLY
    action: Action | None = None  # None if there is no incident
    gradients: Mend = "keep"
    buffers: Literal["keep", "spoiled", "all"] = "keep"  # which to restore
    lowest_scale: float = 0.0  # how far the scaler may back off
    remark: str = ""  # for the message


CLEAN = Decision()
_SKIP = Decision(Update.WITHHOLD, "skipped", gradients="zero", buffers="all")
_RAISE = replace(_SKIP, action="raised")


def decide(finding: Finding, options: Options, history: History) -> Decision:
    decision = _about_the_gradients(finding, options, history) if finding.reasons else CLEAN
    if finding.damage is None or decision.action == "raised":
        return decision
    stop = replace(decision, update=Update.WITHHOLD, action="raised")
    if finding.reasons:
        stop = replace(stop, gradients="zero")
    if finding.is_new_state:
        return stop
    if not options.rollback_every:
        return replace(stop, remark=". Resume from a clean checkpoint; rollback_every would have undone this")
    if history.fruitless_rollbacks >= FRUITLESS_ROLLBACKS:
        return replace(
            stop, remark=f". {history.fruitless_rollbacks} rollbacks in a row have made no progress"
        )
    return replace(stop, action="rolled_back")


def _about_the_gradients(finding: Finding, options: Options, history: History) -> Decision:
    faults = finding.reasons - {"loss", "exception"} if finding.dropped else finding.reasons
    if not faults:
        return Decision(action="dropped")
    has_sound_loss = finding.dropped or not (finding.loss or finding.error)
    if (
        history.loss_scale is not None
        and "gradients" in faults
        and has_sound_loss
        and not finding.is_discarded
    ):
        may_go_below_one = _looks_like_overflow(finding, history.loss_scale) and not history.scaling_failed
        lowest = LOWEST_SCALE if may_go_below_one else 1.0
        if history.loss_scale > lowest:
            action: Action | None = "dropped" if finding.dropped else None
            return Decision(Update.LEAVE_TO_SCALER, action, buffers="spoiled", lowest_scale=lowest)
    if options.policy == "raise":
        return _RAISE
    if finding.is_discarded:  # the gradients that are there now are sound
        return Decision(action="zeroed", buffers="spoiled")
    if options.policy == "zero" and not faults & {"grad_norm", "exception"}:
        return Decision(action="zeroed", gradients="clamp", buffers="spoiled")
    if options.patience and (in_a_row := history.in_a_row + 1) >= options.patience:
        return replace(
            _RAISE, remark=f". That is {in_a_row} bad steps in a row (patience={options.patience})"
        )
    return _SKIP


def _looks_like_overflow(finding: Finding, scale: float) -> bool:
    """An overflow leaves an Inf, large values or nothing finite, and not a lone NaN among small ones."""
    if any(counts.posinf or counts.neginf for counts in finding.parameters.values()):
        return True
    return not finding.norm or finding.norm * scale > _NEAR_FLOAT16_MAX
