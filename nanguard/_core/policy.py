"""Decides what to do about a step, by a pure function of its report, the options and the run's history."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import Literal

from nanguard._core.reports import StepReport, Zeroing
from nanguard._incident import Action, counted
from nanguard._log.counters import NEARLY_ALL
from nanguard._options import Options

FRUITLESS_ROLLBACKS, FRUITLESS_REWINDS = 4, 6
_RECURS_WITHIN = 1000  # steps after a rewind. A run that fails again later than that keeps its rate
LOWEST_SCALE = 2.0**-16  # an overflow that outlasts this loss scale is not a matter of scale
_NEAR_FLOAT16_MAX = 1e3


# What becomes of the optimizer's update. A routine overflow is left for the GradScaler to skip.
Update = Literal["apply", "skip", "leave_to_scaler"]
# What a test of older weights finds at fault. "open" means that the test goes on.
AtFault = Literal["open", "data", "weights"] | None


@dataclass(frozen=True)
class Rewinds:
    """What a run remembers of its rewinds, also over a resume.

    Attributes:
        lr_factor: The factor by which they have lowered the learning rate.
        fruitless: How many there have been since the run last got far enough to save a later state.
        latest: The step of the latest.
    """

    lr_factor: float = 1.0
    fruitless: int = 0
    latest: int | None = None


@dataclass(frozen=True)
class History:
    """What the policy may know of earlier steps.

    Attributes:
        step: The number of this step.
        in_a_row: How many of this optimizer's latest steps were lost in a row.
        lately_lost: How many were lost among the last ``2 * patience``, this one left aside.
        trusts_finite_gradients: Whether a step is to be applied if only its loss is non-finite.
        fruitless_rollbacks: How many rollbacks there have been since a state was last saved.
        has_passed_audit: Whether the state has passed an audit after any update.
        has_saved_state: Whether there is a state to go back to.
        loss_scale: The GradScaler's scale, or ``None`` without one.
        scaling_failed: Whether the scale has been down to the lowest in vain, since the latest update.
        older_step: The step to which a rewind would lead, or ``None`` without ``rewind``.
        rewinds: The rewinds so far.
        at_fault: What a test of older weights has to say of this step.
    """

    step: int = 0
    in_a_row: int = 0
    lately_lost: int = 0
    trusts_finite_gradients: bool = False
    fruitless_rollbacks: int = 0
    has_passed_audit: bool = False
    has_saved_state: bool = False
    loss_scale: float | None = None
    scaling_failed: bool = False
    older_step: int | None = None
    rewinds: Rewinds = Rewinds()
    at_fault: AtFault = None


@dataclass(frozen=True)
class Decision:
    """What to do about a step.

    Attributes:
        update: What becomes of the update.
        action: The incident's action, or ``None`` if there is no incident.
        gradients: Which gradient elements to zero.
        buffers: Which buffers to restore.
        is_lost: Whether the weights learn nothing from the step: it is skipped, or all of it is zeroed.
        lowest_scale: How far a GradScaler may back off.
        remark: What to add to the message.
        rewinds: If the action is a rewind, the record of rewinds with this one in it.
    """

    update: Update = "apply"
    action: Action | None = None
    gradients: Zeroing = "keep"
    buffers: Literal["keep", "non-finite", "all"] = "keep"
    is_lost: bool = False
    lowest_scale: float = 0.0
    remark: str = ""
    rewinds: Rewinds | None = None


CLEAN = Decision()
_SKIP = Decision("skip", "skipped", gradients="zero", buffers="all", is_lost=True)
_RAISE = replace(_SKIP, action="raised")


def decide(report: StepReport, options: Options, history: History) -> Decision:
    """Decide about the gradients first, and then about a failed audit, which overrides that."""
    decision = _about_the_gradients(report, options, history) if report.reasons else CLEAN
    if report.audit_failure is None or decision.action in ("raised", "rolled_back"):
        return decision
    stop = replace(decision, update="skip", action="raised")
    if report.is_new_state and not history.has_saved_state:
        return stop
    if report.reasons or report.is_new_state:  # the step's gradients have not been applied
        stop = replace(stop, gradients="zero")
    if options.rollback_every and history.fruitless_rollbacks < FRUITLESS_ROLLBACKS:
        return replace(stop, action="rolled_back", remark="")
    if history.older_step is not None:
        return _rewind(stop, history, "")
    if options.rollback_every:
        return replace(
            stop, remark=f". {history.fruitless_rollbacks} rollbacks in a row have made no progress"
        )
    # An update that fails at once would fail again after every rollback.
    remark = ". Resume from a clean checkpoint; rollback_every would have undone this"
    return replace(stop, remark=remark * history.has_passed_audit)


def _rewind(stop: Decision, history: History, why: str) -> Decision:
    """Turn a stop into a rewind, at a lower rate if the last one did not help for long."""
    factor, fruitless, latest = astuple(history.rewinds)
    if fruitless >= FRUITLESS_REWINDS:
        lowest = f"even at {factor:.3g} times the learning rate"
        return replace(stop, remark=f"{why}. {fruitless} rewinds in a row have made no progress, {lowest}")
    if fruitless or (latest is not None and history.step - latest <= _RECURS_WITHIN):
        factor /= 2 if fruitless < 3 else 4
    remark = f"{why}. The run goes on from the state before step {history.older_step}"
    remark += f", at {factor:.3g} times the learning rate" if factor != 1 else ""
    rewinds = Rewinds(factor, fruitless + 1, history.step)
    return replace(stop, action="rolled_back", remark=remark, rewinds=rewinds)


def _about_the_gradients(report: StepReport, options: Options, history: History) -> Decision:
    """Decide about a step that has reasons. The first of these rules that applies wins."""
    if history.at_fault == "weights":
        return _rewind(_RAISE, history, ". The weights are at fault, as older ones do well on this data")
    if report.reasons == {"rewind"}:  # it ran on older weights, for a test
        return _SKIP
    faults = report.reasons - {"loss", "exception"} if report.dropped else report.reasons
    if not faults:  # the bad batches had no weight, and the rest of the step is finite
        return Decision(action="dropped", buffers="non-finite")
    # Under a GradScaler, bad gradients from a finite loss are a routine overflow while the scale can fall.
    has_finite_loss = report.dropped or not (report.loss or report.error)
    may_be_routine = "gradients" in faults and has_finite_loss and not report.is_discarded
    if history.loss_scale is not None and may_be_routine:
        may_go_below_one = _looks_like_overflow(report, history.loss_scale) and not history.scaling_failed
        lowest = LOWEST_SCALE if may_go_below_one else 1.0
        if history.loss_scale > lowest:
            action: Action | None = "dropped" if report.dropped else None
            return Decision("leave_to_scaler", action, buffers="non-finite", lowest_scale=lowest)
    if options.policy == "raise":
        return _RAISE
    if not report.is_bad_though_finite:
        if report.is_discarded:  # the gradients that are there now are finite
            return Decision(action="zeroed", buffers="non-finite")
        if options.policy == "zero" and not faults & {"grad_norm", "exception"}:
            zeroed = Decision(
                action="zeroed", gradients="clamp", buffers="non-finite", is_lost=not report.norm
            )
            return _within_patience(zeroed, options, history) if zeroed.is_lost else zeroed
        if faults == {"loss"} and report.norm and history.trusts_finite_gradients:
            return Decision(action="applied", buffers="non-finite")
    remark = ". Older weights do no better on this data, so there is no rewind" * (history.at_fault == "data")
    return _within_patience(replace(_SKIP, remark=remark), options, history)


def _within_patience(lost: Decision, options: Options, history: History) -> Decision:
    """Lose the step, or raise if the run has stopped learning. That waits for a test of older weights."""
    patience, in_a_row, lately = options.patience, history.in_a_row + 1, history.lately_lost + 1
    if not patience or history.at_fault == "open":
        return lost
    if in_a_row >= patience:
        why = f"{counted(in_a_row, 'bad step')} in a row"
    elif lately >= NEARLY_ALL * 2 * patience:
        why = f"{lately} of the last {2 * patience} steps"
    else:
        return lost
    return replace(_RAISE, remark=f"{lost.remark}. That is {why} (patience={patience})")


def _looks_like_overflow(report: StepReport, scale: float) -> bool:
    """Tell an overflow from a lone NaN among small values.

    An overflow leaves an Inf, large values, or nothing finite.
    """
    if any(counts.posinf or counts.neginf for counts in report.parameters.values()):
        return True
    return not report.norm or report.norm * scale > _NEAR_FLOAT16_MAX
