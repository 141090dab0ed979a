"""Trains one run under one method."""

import math
from dataclasses import dataclass, field
from typing import Any

import rules
import torch

import nanguard

PATIENCE = 100
# A rule, or nanguard's options.
METHODS = {
    "no guard": None,
    "clip at 1": rules.Clipping,
    "6 sigma": rules.SixSigma,
    "ZClip": rules.ZClip,
    "Megatron": rules.Megatron,
    "Fabric": rules.Fabric,
    "`skip_spikes`": {"skip_spikes": True},
    "and `rewind`": {"skip_spikes": True, "rewind": True},
}


@dataclass
class Outcome:
    score: float = math.inf  # if the run was stopped, or is not finite
    losses: list = field(default_factory=list)
    skipped: list = field(default_factory=list)  # steps
    guard: Any = None


def train(run, method):
    """Under a rule too, a non-finite step is skipped, and a hundred skips in a row end the run."""
    outcome, parameters = Outcome(), list(run.model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, run.schedule)
    rule, loss_of, in_a_row = method() if callable(method) else None, run.loss, 0
    if isinstance(method, dict):
        outcome.guard = nanguard.protect(run.model, run.optimizer, diagnose=False, **method)
        loss_of = outcome.guard.watch(run.loss)
    for step, batch in enumerate(run.batches):
        run.optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        outcome.losses.append(loss.item())
        try:
            is_applied = step_by(rule, run.optimizer, parameters, loss.item(), outcome.guard)
        except nanguard.NonFiniteError:
            return outcome
        if is_applied:
            scheduler.step()
        else:
            outcome.skipped.append(step)
        in_a_row = 0 if is_applied else in_a_row + 1
        if (rule and in_a_row == PATIENCE) or (method is None and math.isnan(loss.item())):
            return outcome
    with torch.no_grad():
        outcome.score = run.score().nan_to_num(math.inf, math.inf).item()
    return outcome


def step_by(rule, optimizer, parameters, loss, guard):
    if rule:
        gradients = [each.grad for each in parameters]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).item()
        if not math.isfinite(loss + norm) or (factor := rule(loss, norm)) is None:
            return False
        torch._foreach_mul_(gradients, factor)
    optimizer.step()
    return not (guard and guard.step_was_skipped)
