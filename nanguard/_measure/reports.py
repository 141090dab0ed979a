"""From what each rank saw in a suspect step to one finding that all share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from nanguard._incident import Counts, kinds, total
from nanguard._measure.audit import AuditFailure, NonFiniteTensor
from nanguard._measure.kernels import count_nonfinite
from nanguard._ranks import Shard, merge_counts
from nanguard._training import Pairs, Setup

_FLOAT32_MAX = torch.finfo(torch.float32).max
Mend = Literal["keep", "clamp", "zero"]
Verdict = Literal["open", "data", "weights"] | None  # of a trial of older weights: what is at fault


@dataclass(frozen=True)
class RankReport:
    """One rank's view of one optimizer's step."""

    pieces: Mapping[tuple[str, Shard], Counts] = field(default_factory=dict)  # the bad gradients
    squares: Mapping[tuple[Shard, bool], float] = field(default_factory=dict)  # by shard and "is float64"
    gradients: int = 0
    mend: Mend = "keep"  # what a look has done to the gradients
    norm: float = 0.0  # this rank's share of the norm before clipping
    scaler_overflowed: bool = False
    loss: Counts = field(default_factory=Counts)
    error: str | None = None
    dropped: int = 0  # backwards with a bad loss that got zero weight,
    spoiled: int = 0  # those that did not,
    sound: int = 0  # and those with a finite loss
    first_bad_backward: int | None = None
    discarded: RankReport | None = None
    baseline: Sequence[NonFiniteTensor] | None = None  # what is wrong with a state that is new on this rank
    was_loaded: bool = False

    def after(self, earlier: RankReport | None) -> RankReport:
        """This view of the gradients, together with what an earlier look found in them."""
        if earlier is None:
            return self
        pieces = dict(earlier.pieces)
        if earlier.mend != "keep" or not pieces:  # or clipping has spread what is counted already
            pieces |= {key: counts + pieces.get(key, Counts()) for key, counts in self.pieces.items()}
        squares, gradients = _largest([earlier, self]), max(self.gradients, earlier.gradients)
        return replace(self, pieces=pieces, squares=squares, gradients=gradients, mend=earlier.mend)


@dataclass(frozen=True)
class StepReport:
    """What is wrong with a step, if anything. The same on every rank."""

    norm: float | None = None  # of the finite gradient elements, unscaled and before clipping
    reasons: frozenset[str] = frozenset()
    parameters: Mapping[str, Counts] = field(default_factory=dict)
    gradients: int = 0
    loss: tuple[str, ...] = ()
    error: str | None = None
    ranks: tuple[int, ...] = ()
    dropped: int = 0  # batches; 0 unless they are all the bad ones, and others are left
    is_discarded: bool = False  # the fault was mended, in gradients that the loop has zeroed since
    audit_failure: AuditFailure | None = None  # what an audit found
    is_new_state: bool = False  # some rank has loaded a state; then ``failure`` is what that held
    was_loaded: bool = False
    usual: float | None = None  # with a spike: the median norm before it,
    bar: float | None = None  # and the norm that it has exceeded
    rewind_verdict: Verdict = None


def overflows(squares: Iterable[tuple[bool, float]]) -> bool:
    """Whether the norm would be Inf: torch sums squares in float32, or in float64 for float64."""
    sums = [0.0, 0.0]
    for is_double, value in squares:
        sums[is_double] += value
    return sums[False] > _FLOAT32_MAX or math.isinf(sums[True])


def is_double(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def collect(setup: Setup, pairs: Pairs, scale: float) -> RankReport:
    """Count what is in the gradients now."""
    pieces: dict[tuple[str, Shard], Counts] = {}
    squares: dict[tuple[Shard, bool], float] = {}
    surveyed = count_nonfinite([gradient for _, gradient in pairs], squares=True)
    for (parameter, gradient), (counts, square) in zip(pairs, surveyed, strict=True):
        shard = setup.shard(gradient, is_gradient=True)
        key = shard, is_double(gradient)
        squares[key] = squares.get(key, 0.0) + square / scale**2
        if total(counts):
            piece = setup.name_of(parameter), shard
            pieces[piece] = pieces.get(piece, Counts()) + counts
    return RankReport(pieces, squares, len(pairs))


def _largest(views: Iterable[RankReport]) -> dict[tuple[Shard, bool], float]:
    squares: dict[tuple[Shard, bool], float] = {}
    for key, value in (item for view in views for item in view.squares.items()):
        squares[key] = max(value, squares.get(key, 0.0))
    return squares


def agree(views: Mapping[int, RankReport], check_loss: bool) -> StepReport:
    """The finding has no reasons if the step is clean after all."""
    report = _merge(views, check_loss)
    if not report.reasons and any(view.discarded for view in views.values()):
        earlier = _merge({rank: view.discarded or RankReport() for rank, view in views.items()}, check_loss)
        report = replace(earlier, norm=report.norm, is_discarded=True)
    if all(view.baseline is None for view in views.values()):
        return report
    failure = AuditFailure.of({rank: view.baseline or () for rank, view in views.items()})
    was_loaded = any(view.was_loaded for view in views.values())
    return replace(
        StepReport(audit_failure=failure) if failure else report, is_new_state=True, was_loaded=was_loaded
    )


def _merge(views: Mapping[int, RankReport], check_loss: bool) -> StepReport:
    every = views.values()
    squares = _largest(every)
    parameters = merge_counts((*piece, counts) for view in every for piece, counts in view.pieces.items())
    loss = kinds(*(view.loss for view in every))
    error = next((view.error for view in every if view.error), None)
    dropped = sum(view.dropped for view in every)
    holds = {
        "loss": loss and (check_loss or dropped) and not error,
        "gradients": parameters or any(view.scaler_overflowed for view in every),
        "grad_norm": overflows((double, value) for (_, double), value in squares.items()),
        "exception": error,
    }
    is_salvaged = any(view.sound for view in every) and not any(view.spoiled for view in every)
    return StepReport(
        norm=max(math.sqrt(sum(squares.values())), math.hypot(*(view.norm for view in every))),
        reasons=frozenset(reason for reason, held in holds.items() if held),
        parameters=parameters,
        gradients=max(len(parameters), *(view.gradients for view in every)),
        loss=loss,
        error=error,
        ranks=_at_fault(views),
        dropped=dropped if is_salvaged else 0,
    )


def _at_fault(views: Mapping[int, RankReport]) -> tuple[int, ...]:
    if len(views) == 1:
        return tuple(views)
    backwards = {rank: v.first_bad_backward for rank, v in views.items() if v.first_bad_backward is not None}
    first = min(backwards.values(), default=None)
    ranks = {rank for rank, backward in backwards.items() if backward == first}
    ranks |= {rank for rank, view in views.items() if total(view.loss)}
    if not ranks:  # made after the reduction: it shows only if the copies of one shard differ
        damaged = {rank for rank, view in views.items() if view.pieces}
        replicated = all(shard is None for view in views.values() for _, shard in view.pieces)
        ranks = damaged if replicated and len(damaged) < len(views) else set()
    return tuple(sorted(ranks))
