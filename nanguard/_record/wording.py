"""From a finding and a decision to the incident that people read."""

from __future__ import annotations

from nanguard._incident import REASONS, Cause, Incident, kinds, listed, plural
from nanguard._measure.reports import StepReport
from nanguard._policy import Decision

_VERBS = {"raised": "stopped at", "rolled_back": "rolled back at", "dropped": "dropped bad batches from"}


def incident_of(
    step: int, finding: StepReport, decision: Decision, cause: Cause | None, headline: str
) -> Incident:
    assert decision.action is not None
    damage = finding.damage
    reasons = finding.reasons | (damage.reasons if damage else set())
    return Incident(
        step=step,
        action=decision.action,
        reasons=tuple(reason for reason in REASONS if reason in reasons),
        parameters=damage.parameters if damage else finding.parameters,
        ranks=tuple(damage.by_rank) if damage else finding.ranks,
        cause=cause,
        _headline=headline,
    )


def headline(step: int, so_far: str, finding: StepReport, decision: Decision, several_ranks: bool) -> str:
    """``step`` is the number to show, and ``so_far`` says how many steps have been bad."""
    assert decision.action is not None
    verb = _VERBS.get(decision.action, decision.action)
    if not finding.reasons:
        verb = "stopped before" if finding.is_new_state and decision.action == "raised" else verb
        return f"{verb} step {step}: {finding.damage}{decision.remark}"
    parts = _symptoms(finding)
    if several_ranks and finding.ranks:
        parts.append(f"from {plural('rank', finding.ranks)}")
    if finding.is_discarded:
        parts.append("the guard zeroed that, and the loop then cleared those gradients")
    if finding.damage:
        parts.append(f"an audit then found {finding.damage}")
    return f"{verb} step {step} ({so_far} so far): {'; '.join(parts)}{decision.remark}"


def _symptoms(finding: StepReport) -> list[str]:
    parts = [finding.error] if finding.error else []
    if "loss" in finding.reasons:
        parts.append(f"{listed(finding.loss)} loss")
    if finding.parameters:
        what = listed(kinds(*finding.parameters.values())) or "before the loop's own clipping, Inf"
        first = next(iter(finding.parameters))
        parts.append(f"{what} in {len(finding.parameters)} of {finding.gradients} gradients, first {first}")
    elif "gradients" in finding.reasons:
        parts.append("the GradScaler found a NaN or an Inf")
    if "grad_norm" in finding.reasons:
        parts.append("the gradient norm overflows")
    if "spike" in finding.reasons and finding.norm and finding.usual:
        times = f"{finding.norm / finding.usual:.3g} times the usual {finding.usual:.3g}"
        parts.append(f"a spike: the gradient norm is {finding.norm:.3g}, {times}")
    if "rewind" in finding.reasons:
        parts.append("its gradients may be those of other weights, as a rewind was being tried")
    return parts
