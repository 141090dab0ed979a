"""From what each rank saw in a suspect step to one finding that all share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanguard._incident import Counts, kinds, total
from nanguard._measure.kernels import survey
from nanguard._measure.ranks import Shard, merge_counts
from nanguard._setup import Setup

_FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass
class Evidence:
    """One rank's view of one optimizer's step."""

    pieces: list[tuple[str, Shard, Counts]] = field(default_factory=list)
    squares: dict[tuple[Shard, bool], float] = field(default_factory=dict)  # by shard and "is float64"
    gradients: int = 0
    loss: Counts = field(default_factory=Counts)
    error: str | None = None
    first_bad_backward: int | None = None


@dataclass
class Finding:
    """What is wrong with a step. The same on every rank."""

    reasons: set[str] = field(default_factory=set)
    parameters: dict[str, Counts] = field(default_factory=dict)
    gradients: int = 0
    loss: tuple[str, ...] = ()
    error: str | None = None
    ranks: tuple[int, ...] = ()
    routine: bool = False  # a GradScaler overflow that is the scaler's business

    def absorb(self, earlier: Finding | None) -> None:
        """Add what an earlier backward of the same step showed and has had zeroed."""
        if earlier is None:
            return
        self.reasons |= earlier.reasons
        self.loss, self.error = earlier.loss or self.loss, earlier.error or self.error
        self.ranks = tuple(sorted({*self.ranks, *earlier.ranks}))
        if not earlier.routine:  # a routine overflow was left in place, and has been counted again
            self.parameters = add_counts(earlier.parameters, self.parameters)
        else:
            self.parameters = earlier.parameters | self.parameters


def add_counts(first: Mapping[str, Counts], second: Mapping[str, Counts]) -> dict[str, Counts]:
    return {name: first.get(name, Counts()) + second.get(name, Counts()) for name in {**first, **second}}


def overflows(squares: Iterable[tuple[bool, float]]) -> bool:
    """Whether the norm would be Inf: torch sums squares in float32, or in float64 for float64."""
    sums = [0.0, 0.0]
    for is_double, value in squares:
        sums[is_double] += value
    return sums[False] > _FLOAT32_MAX or math.isinf(sums[True])


def is_double(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def collect(setup: Setup, pairs: Sequence[tuple[Tensor, Tensor]], scale: float) -> Evidence:
    evidence = Evidence(gradients=len(pairs))
    surveyed = survey([gradient for _, gradient in pairs], squares=True)
    for (parameter, gradient), (counts, squares) in zip(pairs, surveyed, strict=True):
        shard = setup.shard(gradient, is_gradient=True)
        key = shard, is_double(gradient)
        evidence.squares[key] = evidence.squares.get(key, 0.0) + squares / scale**2
        if total(counts):
            evidence.pieces.append((setup.names[id(parameter)], shard, counts))
    return evidence


def agree(views: Mapping[int, Evidence], check_loss: bool) -> tuple[Finding, float]:
    """The finding, which has no reasons if the step is clean after all, and the gradients' norm."""
    squares: dict[tuple[Shard, bool], float] = {}
    for view in views.values():
        for key, value in view.squares.items():
            squares[key] = max(value, squares.get(key, 0.0))
    parameters = merge_counts(piece for view in views.values() for piece in view.pieces)
    finding = Finding(
        parameters=parameters,
        gradients=max(len(parameters), *(view.gradients for view in views.values())),
        loss=kinds(*(view.loss for view in views.values())),
        error=next((view.error for view in views.values() if view.error), None),
        ranks=_at_fault(views),
    )
    holds = {
        "loss": check_loss and finding.loss and not finding.error,
        "gradients": parameters,
        "grad_norm": overflows((double, value) for (_, double), value in squares.items()),
        "exception": finding.error,
    }
    finding.reasons = {reason for reason, held in holds.items() if held}
    return finding, math.sqrt(sum(squares.values()))


def _at_fault(views: Mapping[int, Evidence]) -> tuple[int, ...]:
    if len(views) == 1:
        return tuple(views)
    backwards = {rank: v.first_bad_backward for rank, v in views.items() if v.first_bad_backward is not None}
    first = min(backwards.values(), default=None)
    ranks = {rank for rank, backward in backwards.items() if backward == first}
    ranks |= {rank for rank, view in views.items() if total(view.loss)}
    if not ranks:  # made after the reduction: it shows only if the copies of one shard differ
        damaged = {rank for rank, view in views.items() if view.pieces}
        replicated = all(shard is None for view in views.values() for _, shard, _ in view.pieces)
        ranks = damaged if replicated and len(damaged) < len(views) else set()
    return tuple(sorted(ranks))
