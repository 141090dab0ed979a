"""Counts what is in the gradients and losses of a suspect step, on this rank alone, and zeroes gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from nanguard._core.guarded_optimizer import Backward, GuardedOptimizer, Pairs, PendingStep
from nanguard._core.kernels import (
    SAFE,
    are_zeroed,
    count_nonfinite,
    read,
    zero_all_,
    zero_nonfinite_elements_,
)
from nanguard._core.ranks import Shard
from nanguard._core.reports import RankReport, StepReport, Zeroing, is_double
from nanguard._core.training import Training
from nanguard._incident import Counts, total
from nanguard._torch.tensors import stamp


def report(training: Training, optimizer: GuardedOptimizer) -> RankReport:
    """Return all that this rank knows of a suspect step."""
    step = optimizer.step
    return replace(
        with_losses(step, count(training, optimizer, optimizer.pairs())),
        is_before_clipping=bool(step.found and step.found.bad_gradients and not step.found.was_clamped),
        norm=step.norm or 0.0,
        scaler_overflowed=any(read(optimizer.overflow_flags())),
        discarded=step.discarded,
    )


def count(training: Training, optimizer: GuardedOptimizer, pairs: Pairs) -> RankReport:
    """Count the NaN, +Inf and -Inf elements of each gradient, and add what earlier checks found."""
    if any(id(parameter) not in training.names for parameter, _ in pairs):
        training.refresh()
    scale = 1.0 if (held := optimizer.scale_in_gradients()) is None else float(held) or 1.0
    bad: dict[tuple[str, Shard], Counts] = {}
    squares: dict[tuple[Shard, bool], float] = {}
    counted = count_nonfinite([gradient for _, gradient in pairs], squares=True)
    for (parameter, gradient), (counts, square) in zip(pairs, counted, strict=True):
        shard = training.shard(gradient, is_gradient=True)
        kind = shard, is_double(gradient)
        squares[kind] = squares.get(kind, 0.0) + square / scale**2
        if total(counts):
            key = training.name_of(parameter), shard
            bad[key] = bad.get(key, Counts()) + counts
    return RankReport(bad, squares, len(pairs)).after(optimizer.step.found)


def with_losses(step: PendingStep, counted: RankReport) -> RankReport:
    """Add the step's losses to a report of its gradients."""
    backwards = [backward for backward in step.backwards if backward.losses]
    losses = count_losses(backwards)
    bad = [backward for backward, loss in zip(backwards, losses, strict=True) if total(loss)]
    dropped = sum(backward.is_dropped for backward in bad)
    return replace(
        counted,
        loss=sum(losses, Counts()),
        error=next((backward.error for backward in backwards if backward.error), None),
        dropped_batches=dropped,
        bad_batches=len(bad) - dropped,
        good_batches=len(backwards) - len(bad),
    )


def count_losses(backwards: Sequence[Backward]) -> list[Counts]:
    """Count the non-finite losses of each backward.

    An Inf does not count if the loss scale may have made it. That is so in half precision, and in float32
    once the scale has grown huge, as it does when nothing else overflows.
    """
    counted = iter(count_nonfinite([loss for backward in backwards for loss in backward.losses]))
    found = [Counts()] * len(backwards)
    for at, backward in enumerate(backwards):
        for loss, (counts, _) in zip(backward.losses, counted, strict=False):
            if total(counts) and backward.scale() > max(1.0, torch.finfo(loss.dtype).max / SAFE):
                counts = Counts(nan=counts.nan)
            found[at] += counts
    return found


def is_zeroed(training: Training, optimizer: GuardedOptimizer, at_update: bool = False) -> bool:
    """Return whether the loop has zeroed the gradients by hand since something was noted of them."""
    step = optimizer.step
    is_noted = step.found or (step.after_backward and any(each.losses for each in step.backwards))
    if training.is_sharded or not is_noted:  # a sharded gradient that is being made is None too
        return False
    gradients = optimizer.gradients()
    # At the update, zeros may also be what the loop's own clipping has made of a bad gradient.
    is_edited = not at_update and stamp(gradients) != step.after_backward
    return not gradients or (is_edited and are_zeroed(gradients))


def zero(training: Training, pairs: Pairs, report: StepReport, which: Zeroing) -> None:
    """Zero all the gradients, or only their non-finite elements."""
    if which == "zero":
        zero_all_([gradient for _, gradient in pairs])
    else:
        bad = [gradient for parameter, gradient in pairs if training.name_of(parameter) in report.parameters]
        zero_nonfinite_elements_(bad)
