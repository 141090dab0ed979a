"""Turns a step's report and the decision about it into the words that people read."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

import torch

from nanguard._core.policy import Decision
from nanguard._core.reports import StepReport
from nanguard._core.training import Training
from nanguard._incident import REASONS, VERBS, Cause, Incident, counted, kinds, listed, plural
from nanguard._torch.modules import is_a

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment
    from nanguard._core.guarded_optimizer import GuardedOptimizer
    from nanguard._log.log import Log

_DIVIDE_BY_EPS = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad")
_SMALLEST_EPS = 3e-8  # a smaller one rounds to 0 in float16


def incident_of(
    log: Log,
    step: int,
    report: StepReport,
    decision: Decision,
    cause: Cause | None,
    headline: str,
    capture: str | None = None,
) -> Incident:
    """Return the incident for a verdict. ``step`` is the guard's own number for the step."""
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
        capture=capture,
        _headline=headline,
        _shown_step=log.shown(step),
    )


def headline(attachment: Attachment, step: int, report: StepReport, decision: Decision) -> str:
    """Return the first line of an incident that has been counted."""
    log, counters = attachment.state.log, attachment.state.counters
    so_far, several_ranks = f"{counters.bad_steps} of {counters.steps}", attachment.training.ranks.size > 1
    return log.labelled(_headline(log.shown(step), so_far, report, decision, several_ranks))


def _headline(step: int, so_far: str, report: StepReport, decision: Decision, several_ranks: bool) -> str:
    assert decision.action is not None
    verb = VERBS.get(decision.action, decision.action)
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


def notes(attachment: Attachment, optimizer: GuardedOptimizer, report: StepReport, action: str) -> list[str]:
    """List what a bad step has done to those parts of the loop that the guard cannot reach."""
    log, found = attachment.state.log, []
    if report.loss and log.backend.is_own_loop:
        value = "NaN" if "NaN" in report.loss else "infinite"
        found.append(f"a running total such as `total += loss.item()` is {value} now: add only finite losses")
    # Every scheduler that counts steps writes "initial_lr". Manual optimization is Lightning's one obstacle.
    has_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
    is_held = attachment.training.schedulers if log.backend.is_own_loop else not attachment.obstacle
    if action == "skipped" and has_scheduler and not (is_held or log.script_checks_skips):
        advice = ": to hold it, check guard.step_was_skipped" * log.script_has_guard
        found.append(f"your scheduler still advances after a skip{advice}")
    return found


def cause_label(incident: Incident) -> str:
    """Name an incident's cause for a chart's tag, in the characters that every tracker takes."""
    cause = incident.cause or Cause()
    if cause.phase == "input":
        label = f"input {cause.input}"
    elif cause.op:
        label = f"{cause.op} in {cause.phase}" + (
            f" at {os.path.basename(cause.file)} line {cause.line}" if cause.file else ""
        )
    else:
        label = " and ".join(incident.reasons) + " of unknown cause" * (cause.phase is None)
    return " ".join(re.sub(r"[^A-Za-z0-9_.-]+", " ", label).split())[:120]


def about_eps(training: Training) -> str | None:
    """Return a warning if an optimizer would divide by 0, as its eps is too small for float16 weights."""
    for optimizer in (layer for layer in training.layers() if is_a(layer, *_DIVIDE_BY_EPS)):
        for group in optimizer.param_groups:
            half = [each for each in group["params"] if each.dtype is torch.float16 and each.requires_grad]
            # A fused kernel computes in float32, where eps holds.
            if half and group.get("eps", 1) < _SMALLEST_EPS and not group.get("fused"):
                name = training.name_of(half[0])
                return (
                    f"{type(optimizer).__name__} trains float16 weights, such as {name}, "
                    f"and its eps={group['eps']:g} is 0 in float16, so a small gradient will make them NaN. "
                    "Keep the weights in float32 and use torch.autocast, or use bfloat16, or set eps=1e-4"
                )
    return None


def _symptoms(report: StepReport) -> list[str]:
    """List what was wrong with a step, as the parts of a headline."""
    parts = [report.error] if report.error else []
    if "loss" in report.reasons:
        parts.append(f"{listed(report.loss)} loss")
    if report.parameters:
        what = listed(kinds(*report.parameters.values())) or "before the loop's own clipping, Inf"
        first = next(iter(report.parameters))
        share = f"{len(report.parameters)} of {counted(report.gradients, 'gradient')}"
        parts.append(f"{what} in {share}, first {first}")
    elif "gradients" in report.reasons:
        parts.append("the GradScaler found a NaN or an Inf")
    if "grad_norm" in report.reasons:
        parts.append("the gradient norm overflows")
    return [*parts, *report.findings]
