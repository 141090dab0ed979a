"""What each rank reports of a suspect step, and the one report that all ranks then share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from nanguard._core.audit import AuditFailure, NonFiniteTensor
from nanguard._core.ranks import Ranks, Shard, merge_counts
from nanguard._incident import Counts, kinds, total

_FLOAT32_MAX = torch.finfo(torch.float32).max
Zeroing = Literal["keep", "clamp", "zero"]  # no element, the non-finite elements, or all of them
_NON_FINITE = frozenset({"loss", "gradients", "grad_norm", "exception"})
_T = TypeVar("_T")
_Table = dict[str, tuple[int, ...]]  # the fields of ``Counts`` by name, which are far quicker to send


@dataclass(frozen=True)
class RankReport:
    """What one rank has seen of one optimizer's step.

    Attributes:
        bad_gradients: The non-finite elements of each bad gradient, by parameter name and shard.
        squares: The sum of squares of the finite elements, by shard and by whether they are float64.
        gradients: How many gradients there are.
        was_clamped: Whether the check before clipping has zeroed those elements.
        is_before_clipping: Whether they were counted before a clip that then spread them.
        norm: This rank's share of their norm before clipping.
        scaler_overflowed: Whether the GradScaler found a NaN or an Inf when it unscaled them.
        loss: The non-finite elements of the step's losses.
        error: The error of a forward, if a loss only stood in for that forward's.
        dropped_batches: How many backwards had a non-finite loss, and got zero weight.
        bad_batches: How many had a non-finite loss, and did not.
        good_batches: How many had a finite loss.
        first_bad_backward: The first after which this rank's own gradients were bad, before any reduction.
        discarded: The report of earlier gradients that the guard changed and the loop then cleared.
        new_state: The audit of a state that is new on this rank: the first, a loaded or a resized one.
        details: What extensions have added, by name.
    """

    bad_gradients: Mapping[tuple[str, Shard], Counts] = field(default_factory=dict)
    squares: Mapping[tuple[Shard, bool], float] = field(default_factory=dict)
    gradients: int = 0
    was_clamped: bool = False
    is_before_clipping: bool = False
    norm: float = 0.0
    scaler_overflowed: bool = False
    loss: Counts = field(default_factory=Counts)
    error: str | None = None
    dropped_batches: int = 0
    bad_batches: int = 0
    good_batches: int = 0
    first_bad_backward: int | None = None
    discarded: RankReport | None = None
    new_state: Sequence[NonFiniteTensor] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def after(self, earlier: RankReport | None) -> RankReport:
        """Combine this count of the gradients with what an earlier check found in them."""
        if earlier is None:
            return self
        bad = dict(earlier.bad_gradients)
        if earlier.was_clamped or not bad:  # otherwise clipping has only spread what is counted already
            bad |= {key: counts + bad.get(key, Counts()) for key, counts in self.bad_gradients.items()}
        squares, gradients = _largest_squares([earlier, self]), max(self.gradients, earlier.gradients)
        return replace(
            self, bad_gradients=bad, squares=squares, gradients=gradients, was_clamped=earlier.was_clamped
        )


@dataclass(frozen=True)
class StepReport:
    """What is wrong with a step, if anything. It is the same on every rank, and the policy decides by it.

    Attributes:
        norm: The norm of the finite gradient elements, unscaled and before clipping, if it is known.
        reasons: Why the step is bad, as in ``Incident.reasons``. It is empty for a clean step.
        parameters: The non-finite elements of each bad gradient.
        gradients: How many gradients there are.
        loss: The kinds of non-finite value in the losses.
        error: The error of a forward, if a loss only stood in for that forward's.
        ranks: The ranks at fault, where that is known.
        first_bad_backward: The earliest backward that spoilt a rank's own gradients, where that is known.
        dropped: How many batches were dropped. It is 0 unless they are all the bad ones, and others are left.
        good_batches: How many batches had a finite loss, if the step's other batches had not.
        bad_batches: How many had a non-finite loss, and were not dropped.
        is_discarded: Whether the fault was in gradients that the loop has cleared since.
        audit_failure: What an audit found.
        is_new_state: Whether a rank has a new state. ``audit_failure`` is then what that state held.
        findings: What extensions have found wrong, in words for the message.
        details: What they have added, by name. What the ranks added comes as a mapping by rank.
    """

    norm: float | None = None
    reasons: frozenset[str] = frozenset()
    parameters: Mapping[str, Counts] = field(default_factory=dict)
    gradients: int = 0
    loss: tuple[str, ...] = ()
    error: str | None = None
    ranks: tuple[int, ...] = ()
    first_bad_backward: int | None = None
    dropped: int = 0
    good_batches: int = 0
    bad_batches: int = 0
    is_discarded: bool = False
    audit_failure: AuditFailure | None = None
    is_new_state: bool = False
    findings: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_bad_though_finite(self) -> bool:
        """Whether an extension has found a fault of its own, which no zeroing would undo."""
        return bool(self.reasons - _NON_FINITE or self.findings)

    def with_reason(self, reason: str, finding: str, **details: Any) -> StepReport:
        findings, details = (*self.findings, finding), {**self.details, **details}
        return replace(self, reasons=self.reasons | {reason}, findings=findings, details=details)


def overflows(squares: Iterable[tuple[bool, float]]) -> bool:
    """Return whether the norm would be Inf. torch sums squares in float32, or in float64 for float64."""
    sums = [0.0, 0.0]
    for is_double, value in squares:
        sums[is_double] += value
    return sums[False] > _FLOAT32_MAX or math.isinf(sums[True])


def is_double(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def exchange(ranks: Ranks, own: RankReport) -> dict[int, RankReport]:
    """Return every rank's report, in a short form that ``agree`` merges alike. Every rank must call it.

    One NaN spreads to most gradients on all ranks, and to send and merge a thousand such lists takes seconds.
    So the first report with bad gradients gets the counts of all. The others keep one empty count for each
    of their shards, which still tells whose gradients were bad.
    """
    if ranks.size == 1:
        return {ranks.rank: own}
    tables: dict[Shard, _Table] = {}
    for (name, shard), counts in own.bad_gradients.items():
        tables.setdefault(shard, {})[name] = counts.nan, counts.posinf, counts.neginf
    brief = {(next(iter(table)), shard): Counts() for shard, table in tables.items()}
    by_rank = ranks.gather(replace(own, bad_gradients=brief))
    if bad := [rank for rank, each in _counted(by_rank).items() if each.bad_gradients]:
        # The shards' keys stay out of this, as they would make every rank's item differ.
        sent = ranks.gather(([name for name, _ in own.bad_gradients], list(tables.values())))
        copies: dict[Shard, list[_Table]] = {}
        for rank in bad:
            for (_, shard), table in zip(by_rank[rank].bad_gradients, sent[rank][1], strict=True):
                copies.setdefault(shard, []).append(table)
        names = dict.fromkeys(chain.from_iterable(_distinct(sent[rank][0] for rank in bad)))
        totals, first = _add_up(names, copies.values()), by_rank[bad[0]]
        by_rank[bad[0]] = replace(first, bad_gradients={**totals, **first.bad_gradients} | totals)
    return by_rank


def _add_up(names: Iterable[str], shards: Iterable[list[_Table]]) -> dict[tuple[str, Shard], Counts]:
    """Do as ``merge_counts``, given each shard's copies, but go through a table that ranks share once."""
    shards = list(map(_distinct, shards))
    times = Counter(tuple(map(id, copies)) for copies in shards)
    rows: dict[str, list[tuple[int, ...]]] = {name: [] for name in names}
    for key, (worst, *others) in {tuple(map(id, copies)): copies for copies in shards}.items():
        for table in others:
            worst = worst | {name: max(worst.get(name, row), row, key=sum) for name, row in table.items()}
        repeats = times[key]
        for name, row in worst.items():
            rows[name].append(row if repeats == 1 else tuple(repeats * each for each in row))
    return {(name, None): Counts(*map(sum, zip(*each, strict=True))) for name, each in rows.items()}


def _distinct(objects: Iterable[_T]) -> list[_T]:
    return list({id(each): each for each in objects}.values())


def _counted(by_rank: Mapping[int, RankReport]) -> Mapping[int, RankReport]:
    """Leave out the ranks that had no NaN until a clip by the shards' common norm spread it to them."""
    return {rank: each for rank, each in by_rank.items() if each.is_before_clipping} or by_rank


def agree(by_rank: Mapping[int, RankReport], check_loss: bool) -> StepReport:
    """Merge the ranks' reports. The result has no reasons if the step is clean after all."""
    report = _merge(by_rank, check_loss)
    if not report.reasons and any(each.discarded for each in by_rank.values()):
        earlier = _merge({rank: each.discarded or RankReport() for rank, each in by_rank.items()}, check_loss)
        report = replace(earlier, norm=report.norm, is_discarded=True)
    details: dict[str, dict[int, Any]] = {}
    for rank, each in by_rank.items():
        for name, value in each.details.items():
            details.setdefault(name, {})[rank] = value
    report = replace(report, details=details)
    if all(each.new_state is None for each in by_rank.values()):
        return report
    return replace(
        report,
        audit_failure=AuditFailure.of({rank: each.new_state or () for rank, each in by_rank.items()}),
        is_new_state=True,
    )


def _merge(by_rank: Mapping[int, RankReport], check_loss: bool) -> StepReport:
    """Add up what the ranks have found in their gradients and losses, and name the reasons."""
    every = by_rank.values()
    squares = _largest_squares(every)
    first = _counted(by_rank).values()
    parameters = merge_counts((*key, counts) for each in first for key, counts in each.bad_gradients.items())
    loss = kinds(*(each.loss for each in every))
    error = next((each.error for each in every if each.error), None)
    dropped = sum(each.dropped_batches for each in every)
    bad, good = sum(each.bad_batches for each in every), sum(each.good_batches for each in every)
    first_bad = min((at for each in every if (at := each.first_bad_backward) is not None), default=None)
    holds = {
        "loss": loss and (check_loss or dropped) and not error,
        "gradients": parameters or any(each.scaler_overflowed for each in every),
        "grad_norm": overflows((double, value) for (_, double), value in squares.items()),
        "exception": error,
    }
    return StepReport(
        norm=max(math.sqrt(sum(squares.values())), math.hypot(*(each.norm for each in every))),
        reasons=frozenset(reason for reason, held in holds.items() if held),
        parameters=parameters,
        gradients=max(len(parameters), *(each.gradients for each in every)),
        loss=loss,
        error=error,
        ranks=_at_fault(by_rank, first_bad),
        first_bad_backward=first_bad,
        dropped=dropped if good and not bad else 0,
        good_batches=good if bad or dropped else 0,
        bad_batches=bad,
    )


def _largest_squares(reports: Iterable[RankReport]) -> dict[tuple[Shard, bool], float]:
    """Take each shard's sum of squares once, however many ranks or checks have counted it."""
    squares: dict[tuple[Shard, bool], float] = {}
    for key, value in (item for report in reports for item in report.squares.items()):
        squares[key] = max(value, squares.get(key, 0.0))
    return squares


def _at_fault(by_rank: Mapping[int, RankReport], first: int | None) -> tuple[int, ...]:
    """Return the ranks with a non-finite loss, and those whose own gradients went bad first."""
    if len(by_rank) == 1:
        return tuple(by_rank)
    ranks = {rank for rank, each in by_rank.items() if total(each.loss)}
    ranks |= {rank for rank, each in by_rank.items() if each.first_bad_backward == first is not None}
    if not ranks:  # the fault was made after the reduction, and shows only if the copies of one shard differ
        bad = {rank for rank, each in by_rank.items() if each.bad_gradients}
        are_copies = all(shard is None for each in by_rank.values() for _, shard in each.bad_gradients)
        ranks = bad if are_copies and len(bad) < len(by_rank) else set()
    return tuple(sorted(ranks))
