"""From a finding and a decision to the incident that people read."""

from __future__ import annotations

from nanguard._incident import REASONS, Cause, Incident, kinds, listed, plural
from nanguard._measure.reports import StepReport
from nanguard._policy import Decision

_VERBS = {"raised": "stopped at", "rolled_back": "rolled back at", "dropped": "dropped bad batches from"}


def incident_of(
    step: int, report: StepReport, decision: Decision, cause: Cause | None, headline: str
) -> Incident:
    assert decision.action is not None
    failure = report.audit_failure
    reasons = report.reasons | (failure.reasons if failure else set())
    return Incident(
        step=step,
        action=decision.action,
        reasons=tuple(reason for reason in REASONS if reason in reasons),
        parameters=failure.parameters if failure else report.parameters,
        ranks=tuple(failure.by_rank) if failure else report.ranks,
        cause=cause,
        _headline=headline,
    )


def headline(step: int, so_far: str, report: StepReport, decision: Decision, several_ranks: bool) -> str:
    """``step`` is the number to show, and ``so_far`` says how many steps have been bad."""
    assert decision.action is not None
    verb = _VERBS.get(decision.action, decision.action)
    if not report.reasons:
        verb = "stopped before" if report.is_new_state and decision.action == "raised" else verb
        return f"{verb} step {step}: {report.audit_failure}{decision.remark}"
    parts = _symptoms(report)
    if several_ranks and report.ranks:
        parts.append(f"from {plural('rank', report.ranks)}")
    if report.is_discarded:
        parts.append("the guard zeroed that, and the loop then cleared those gradients")
    if report.audit_failure:
        parts.append(f"an audit then found {report.audit_failure}")
    return f"{verb} step {step} ({so_far} so far): {'; '.join(parts)}{decision.remark}"


def _symptoms(report: StepReport) -> list[str]:
    parts = [report.error] if report.error else []
    if "loss" in report.reasons:
        parts.append(f"{listed(report.loss)} loss")
    if report.parameters:
        what = listed(kinds(*report.parameters.values())) or "before the loop's own clipping, Inf"
        first = next(iter(report.parameters))
        parts.append(f"{what} in {len(report.parameters)} of {report.gradients} gradients, first {first}")
    elif "gradients" in report.reasons:
        parts.append("the GradScaler found a NaN or an Inf")
    if "grad_norm" in report.reasons:
        parts.append("the gradient norm overflows")
    if "spike" in report.reasons and report.norm and report.usual:
        times = f"{report.norm / report.usual:.3g} times the usual {report.usual:.3g}"
        parts.append(f"a spike: the gradient norm is {report.norm:.3g}, {times}")
    if "rewind" in report.reasons:
        parts.append("its gradients may be those of other weights, as a rewind was being tried")
    return parts
