"""The path of a step, from top to bottom: check, agree, decide, act, record.

The wrapper around ``optimizer.step`` calls ``judge`` before the update, and ``finish`` after it. Every rank
must call both. All get the same verdict, and if the run has to stop, all raise.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from nanguard._core import clipping, gradients, wording
from nanguard._core.audit import AuditFailure, StateStatus
from nanguard._core.check import check_step
from nanguard._core.extension import Fault, FaultKind
from nanguard._core.guarded_optimizer import GuardedOptimizer, PendingStep
from nanguard._core.policy import CLEAN, Decision, History, Update, decide
from nanguard._core.ranks import Check
from nanguard._core.reports import StepReport, agree, exchange
from nanguard._incident import Cause, Incident, NonFiniteError, Refusal, listed
from nanguard._torch import optim
from nanguard._torch.distributed import is_joining
from nanguard._torch.tensors import stamp

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment


def judge(attachment: Attachment, optimizer: GuardedOptimizer) -> Update:
    """Return whether an optimizer's update may be applied, and carry out the rest of that verdict."""
    state, events = attachment.state, attachment.events
    check = optimizer.check = optimizer.step.early_check or _check(attachment, optimizer)
    if check.is_suspect or events.review or attachment.training.scaler:
        _judge_closely(attachment, optimizer, check)
    else:  # nearly every step ends here
        state.counters.steps += 1
        state.log.norm, state.decision, optimizer.step = check.norm, CLEAN, PendingStep()
    update = state.decision.update
    for listener in events.before_update:
        listener(optimizer, update == "apply")
    return update


def _judge_closely(attachment: Attachment, optimizer: GuardedOptimizer, check: Check) -> None:
    state, events = attachment.state, attachment.events

    # Agree. From here on, all ranks have the same report.
    report = _count_and_agree(attachment, optimizer) if check.is_suspect else StepReport(check.norm)
    for review in events.review:
        report = review(optimizer, report, _decide(attachment, optimizer, report).update)

    # Decide. The buffers go back first, or the audit would find this step's NaN in them.
    decision = _decide(attachment, optimizer, report)
    if decision.buffers != "keep":
        _restore_buffers(attachment, optimizer, decision)
    if decision.action not in (None, "applied") and report.audit_failure is None and not decision.rewinds:
        # Non-finite weights make every step bad, and skipping would hide that until patience ran out.
        report = replace(report, audit_failure=attachment.find_non_finite(together=True))
        decision = _decide(attachment, optimizer, report)

    # Count.
    number = state.counters.steps
    if report.reasons or decision.action != "raised":  # a stop for the state alone is no step
        state.counters.steps += 1
    state.log.norm = None if report.reasons else report.norm
    state.count(optimizer, report, decision)
    if decision.action is None or _repeats_an_incident(attachment, optimizer, decision):
        _act(attachment, optimizer, report, decision)
        return

    # Explain. That needs the step's weights and batches, so it comes before the action.
    headline = wording.headline(attachment, number, report, decision)
    is_final = decision.action == "raised"
    if events.explain and not is_final:  # the search may take a while
        state.log.announce(headline)
    zeroed = optimizer if decision.gradients == "zero" else None
    fault = Fault(FaultKind.STEP, number, report, is_decisive=is_final, zeroed=zeroed)
    cause, capture = events.explain(fault), events.capture(fault)

    # Act, and record.
    _act(attachment, optimizer, report, decision)
    incident = _record(attachment, optimizer, fault, decision, headline, cause, capture)
    events.after_incident(optimizer, report, incident)


def _repeats_an_incident(attachment: Attachment, optimizer: GuardedOptimizer, decision: Decision) -> bool:
    """Return whether it is skipped for a backward that has another optimizer's incident already.

    Several ranks might not agree on that, and would then not all explain the step.
    """
    backwards = optimizer.step.backwards
    is_repeat = bool(backwards) and all(each.is_judged for each in backwards)
    return is_repeat and decision.action == "skipped" and attachment.training.ranks.size == 1


def finish(attachment: Attachment, optimizer: GuardedOptimizer) -> None:
    """End an optimizer's step, whether or not it was applied, and audit the state if that is due."""
    decision, recent = attachment.state.decision, optimizer.recent
    is_applied = decision.update == "apply"
    for listener in attachment.events.after_update:
        listener(optimizer, is_applied)
    recent.steps += 1
    if is_applied and not decision.is_lost:
        recent.lost_in_a_row = 0
    if not (is_applied and attachment.audits.count_update(optimizer)):
        _end_step(attachment, optimizer)
    elif failure := attachment.find_non_finite(together=True):
        act_on_failed_audit(attachment, optimizer, failure, FaultKind.UPDATE)
    else:
        optimizer.has_passed_audit = True
        attachment.buffers.find_new_state()
        _end_step(attachment, optimizer)
        attachment.events.after_audit(optimizer)


def check_early(attachment: Attachment, optimizer: GuardedOptimizer) -> None:
    """Take the step's check now, because none of the user's code runs between here and the update.

    Every rank must call it. If the step is clean, nothing reads its gradients again: clipping cannot make
    non-finite values out of finite gradients whose norm is finite.
    """
    if (check := _check(attachment, optimizer)).is_suspect:
        clipping.check_now([optimizer])
    else:
        optimizer.step.early_check, optimizer.step.checked = check, stamp(optimizer.gradients())


# Check and agree


def _check(attachment: Attachment, optimizer: GuardedOptimizer) -> Check:
    """Catch up with what the loop has changed, and tell whether the step is suspect on any rank."""
    state, training, audits, step = attachment.state, attachment.training, attachment.audits, optimizer.step
    if not attachment.has_stepped:
        attachment.before_first_step()
    if training.ddp and any(map(is_joining, training.ddp)):
        reason = "a rank that has joined could not agree on a step. Give all equal inputs"
        raise Refusal("DDP's join()", reason)
    has_changed = optimizer.listed_ids() != optimizer.parameter_ids or training.has_other_modules()
    if has_changed or audits.status is not StateStatus.KNOWN:
        attachment.refresh()
    if state.decision.action == "raised":  # whatever goes on after the error is another run
        state.counters.forget_recent_steps()
    step.flags = []
    for listener in attachment.events.before_check:
        listener(optimizer)
    if audits.status is not StateStatus.KNOWN:
        audits.check_new_state()
    is_suspect = bool(step.found or step.discarded) or audits.status is not StateStatus.KNOWN
    return check_step(training, optimizer, is_suspect, attachment.wants_norm())


def _count_and_agree(attachment: Attachment, optimizer: GuardedOptimizer) -> StepReport:
    """Count what is in each gradient of a suspect step, and exchange that with the other ranks."""
    training = attachment.training
    clipping.read_norm(attachment, optimizer)
    if gradients.is_zeroed(training, optimizer, at_update=True):
        attachment.discard(optimizer)
    own = replace(gradients.report(training, optimizer), new_state=attachment.audits.hand_over_new_state())
    for extend in attachment.events.rank_report:
        own = extend(optimizer, own)
    report = agree(exchange(training.ranks, own), attachment.state.options.check_loss)
    if report.audit_failure and not history_of(attachment, optimizer, report).has_saved_state:
        # The state was bad when it came, so the batch is not at fault.
        return StepReport(audit_failure=report.audit_failure, is_new_state=True)
    return report


# Decide


def _decide(attachment: Attachment, optimizer: GuardedOptimizer, report: StepReport) -> Decision:
    if not (report.reasons or report.audit_failure):
        return CLEAN
    return decide(report, attachment.state.options, history_of(attachment, optimizer, report))


def history_of(attachment: Attachment, optimizer: GuardedOptimizer, report: StepReport) -> History:
    """Return all that the policy may know of earlier steps."""
    history = replace(
        attachment.loss_scales.history(),
        step=attachment.state.counters.steps,
        in_a_row=optimizer.recent.lost_in_a_row,
        lately_lost=optimizer.recent.lost_among(2 * (attachment.state.options.patience or 0)),
        has_passed_audit=any(each.has_passed_audit for each in attachment.training.optimizers),
    )
    for extend in attachment.events.history:
        history = extend(history, report)
    return history


# Act


def _restore_buffers(attachment: Attachment, optimizer: GuardedOptimizer, decision: Decision) -> None:
    if lost := attachment.restore_buffers(optimizer, only_non_finite=decision.buffers == "non-finite"):
        log = attachment.state.log
        step = log.shown(log.counters.steps)
        log.warn("buffers", f"step {step} changed buffers that could not be undone: {listed(lost)}")


def _act(attachment: Attachment, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
    """Carry out all of a decision but the update itself, which the wrapper runs or leaves out."""
    if decision.gradients != "keep":
        pairs = optimizer.pairs() + optimizer.step.clipped_with
        # Another optimizer or guard may hold these gradients too, and must see them before they change.
        clipping.check_before_changing([gradient for _, gradient in pairs], but=optimizer)
        gradients.zero(attachment.training, pairs, report, decision.gradients)
    if loss_scale := attachment.loss_scales.current:
        loss_scale.follow(decision, optimizer.scaler_key, report.is_bad_though_finite)
    if report.reasons and decision.update != "apply":
        optim.pass_over_step(optimizer.optimizer)
    for backward in optimizer.step.backwards if report.reasons else ():
        backward.is_judged = True
    attachment.events.act(optimizer, report, decision)
    attachment.state.decision, optimizer.step = decision, PendingStep()


def act_on_failed_audit(
    attachment: Attachment, optimizer: GuardedOptimizer, failure: AuditFailure, kind: FaultKind
) -> None:
    """Go back to a saved state or raise, for an audit that came after a step's verdict."""
    report, number = StepReport(audit_failure=failure), max(attachment.state.counters.steps - 1, 0)
    decision = _decide(attachment, optimizer, report)
    attachment.state.count(optimizer, report, decision)
    headline = wording.headline(attachment, number, report, decision)
    fault = Fault(kind, number, report)
    cause = attachment.events.explain(fault)
    _act(attachment, optimizer, report, decision)
    if decision.action != "raised":
        _end_step(attachment, optimizer)
    _record(attachment, optimizer, fault, decision, headline, cause)


def _end_step(attachment: Attachment, optimizer: GuardedOptimizer) -> None:
    """Save the buffers for the next step, and log the counts if that is due."""
    attachment.buffers.after_step(optimizer)
    for listener in attachment.events.after_step:
        listener(optimizer)
    attachment.state.log.publish_if_due()


# Record


def _record(
    attachment: Attachment,
    optimizer: GuardedOptimizer,
    fault: Fault,
    decision: Decision,
    headline: str,
    cause: Cause | None,
    capture: str | None = None,
) -> Incident:
    """Print and log the incident of a verdict that all ranks share, and raise if it ends the run."""
    log, report = attachment.state.log, fault.report
    assert report is not None
    if decision.action == "raised":
        if remark := attachment.events.before_stop():
            headline += f". {remark}"
        _end_step(attachment, optimizer)
    incident = wording.incident_of(log, fault.step, report, decision, cause, headline, capture)
    if report.reasons:
        log.counters.count_cause(wording.cause_label(incident))
    log.report(incident, wording.notes(attachment, optimizer, report, incident.action))
    if decision.action != "raised":
        return incident
    if report.audit_failure:
        attachment.error = NonFiniteError(incident)
    raise NonFiniteError(incident)
