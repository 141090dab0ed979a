"""Follows each optimizer's gradients from backward to the step, on this rank alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from nanguard._incident import Counts, total
from nanguard._measure import quick_check
from nanguard._measure.kernels import SAFE, are_zeroed, count_nonfinite, magnitudes, read
from nanguard._measure.origin import LocalGradients
from nanguard._measure.reports import RankReport, collect
from nanguard._patches import Patches
from nanguard._ranks import Shard, world_size
from nanguard._torch.tensors import Stamp, stamp
from nanguard._training import Pairs, Setup

MOST_BACKWARDS = 1024


@dataclass(slots=True)
class BackwardRecord:
    losses: list[Tensor] = field(default_factory=list)
    error: str | None = None  # the value check that a stand-in loss replaces
    is_watched: bool = False  # then its loss counts even if it reaches no parameter
    is_dropped: bool = False
    glance: quick_check.GradientSizes | None = None


@dataclass(slots=True)
class PendingStep:
    index: int  # of the optimizer
    began_at: int = 0  # in the count of backwards that ``LocalGradients`` keeps
    backwards: list[BackwardRecord] = field(default_factory=list)
    left: Stamp = field(default_factory=dict)  # the gradients as the latest backward left them
    seen: Stamp = field(default_factory=dict)  # and as the latest look saw them
    norm: float | None = None  # this rank's share of their norm at that look, which is before clipping
    held: RankReport | None = None  # what looks have found
    discarded: RankReport | None = None  # what was mended in gradients that the loop then zeroed


_OVERFLOWS = 2.0**64


class GradientTracker:
    def __init__(self, setup: Setup, patches: Patches) -> None:
        self.setup, self._patches = setup, patches
        self._origin: LocalGradients | None = None
        self.steps = [PendingStep(index) for index in range(len(setup.optimizers))]
        self._on_unreached = Patches()
        patches.on_undo(self._on_unreached.undo)
        self.refresh()

    def refresh(self) -> None:
        self._on_unreached.undo()
        for parameter in self.setup.unreached.values():
            self._on_unreached.on_gradient(parameter, self._reach)
        if self._origin is None and world_size() > 1:
            self._origin = LocalGradients(self.setup, self._patches)
        if self._origin:
            self._origin.refresh()

    def _reach(self, parameter: Tensor, compiled: bool = False) -> None:
        self.setup.unreached.pop(id(parameter), None)

    def renew(self, index: int) -> None:
        self.steps[index] = PendingStep(index, self._origin.backwards if self._origin else 0)
        if self._origin:
            self._origin.forget(before=min(step.began_at for step in self.steps))

    def discard(self, index: int) -> None:
        """The gradients are gone, and so is what was found in them. A mend still has to be recorded."""
        old = self.steps[index]
        self.renew(index)
        is_mended = old.held and old.held.mend != "keep"
        self.steps[index].discarded = (
            old.held.after(old.discarded) if old.held and is_mended else old.discarded
        )

    def is_zeroed(self, step: PendingStep, at_update: bool = False) -> bool:
        """Whether the loop has zeroed the gradients by hand, since something was noted of them."""
        if self.setup.is_sharded or not (step.held or (step.left and any(b.losses for b in step.backwards))):
            return False  # a sharded gradient in the making is None too
        gradients = self.setup.gradients(step.index)
        is_blank = step.held is not None and step.held.mend == "zero"
        # At the update, zeros may also be what the loop's own clipping has made of a huge gradient.
        is_edited = not at_update and stamp(gradients) != step.left
        return not gradients or ((is_blank or is_edited) and are_zeroed(gradients))

    def hand_out(self, backward: BackwardRecord, before: Sequence[Stamp], glances: bool) -> list[int]:
        """Give a finished backward to the steps whose gradients it reached, and return those."""
        setup, found, reached = self.setup, [], []
        for index, then in enumerate(before):
            gradients = setup.gradients(index)
            found.append((gradients, now := stamp(gradients)))
            if now != then:
                reached.append(index)
        if not reached and (backward.is_watched or setup.is_sharded):
            reached = list(range(len(found)))
        for index in reached:
            step, (gradients, now) = self.steps[index], found[index]
            step.left, step.seen, step.norm = now, {}, None
            own = backward if len(reached) == 1 else replace(backward)
            if glances and gradients:
                own.glance = quick_check.glance_at(setup, index, gradients)
            step.backwards.append(own)
            del step.backwards[:-MOST_BACKWARDS]
        return reached

    def look(
        self,
        step: PendingStep,
        gradients: list[Tensor],
        along: list[Tensor],
        norm: Tensor | None,
        exact: bool,
    ) -> bool:
        """Note the gradients before they are clipped. Returns whether they deserve a closer look.

        ``along`` are clipped together with them. ``norm`` is their own, if the clip has it.
        """
        scale = quick_check.scale_in(self.setup, step.index)
        if norm is not None and scale is None:
            sizes = [norm.item()]
            share: float | None = sizes[0] / math.sqrt(self.setup.ranks.size)
        else:
            others = along + ([] if scale is None else [scale])
            vector, are_norms = quick_check.shares(self.setup, step.index, gradients, others, exact)
            sizes = vector.tolist()
            factor = 1.0 if scale is None else sizes[-1] or 1.0
            share = math.hypot(*sizes[: len(sizes) - len(others)]) / factor if are_norms else None
        if not sum(sizes) < SAFE:
            return True
        if share is not None:
            step.norm = max(share, step.norm or 0.0)
        return False

    def collect(self, step: PendingStep, pairs: Pairs) -> RankReport:
        """What is in the gradients now, and what earlier looks found."""
        if any(id(parameter) not in self.setup.names for parameter, _ in pairs):
            self.setup.refresh()
        scale = quick_check.scale_in(self.setup, step.index)
        return collect(self.setup, pairs, 1.0 if scale is None else float(scale) or 1.0).after(step.held)

    def examine(self, step: PendingStep) -> RankReport:
        """All that this rank knows of a suspect step."""
        pairs = self.setup.pairs(step.index)
        evidence = self.collect(step, pairs)
        return replace(
            self.with_losses(step, evidence),
            pieces=evidence.pieces or self._hidden(step, pairs),
            norm=step.norm or 0.0,
            scaler_overflowed=any(read(quick_check.overflow_flags(self.setup, step.index))),
            first_bad_backward=self._origin.first_bad_backward(step.began_at) if self._origin else None,
            discarded=step.discarded,
        )

    def with_losses(self, step: PendingStep, evidence: RankReport) -> RankReport:
        backwards = [backward for backward in _still_there(step) if backward.losses]
        counts = iter(count_nonfinite([loss for backward in backwards for loss in backward.losses]))
        losses = [sum((next(counts)[0] for _ in backward.losses), Counts()) for backward in backwards]
        bad = [backward for backward, loss in zip(backwards, losses, strict=True) if total(loss)]
        dropped = sum(backward.is_dropped for backward in bad)
        return replace(
            evidence,
            loss=sum(losses, Counts()),
            error=next((backward.error for backward in backwards if backward.error), None),
            dropped=dropped,
            spoiled=len(bad) - dropped,
            sound=len(backwards) - len(bad),
        )

    def _hidden(self, step: PendingStep, pairs: Pairs) -> dict[tuple[str, Shard], Counts]:
        """The gradients that backward left with an Inf, which clipping by hand has hidden since.

        A NaN outlasts any clipping, so if it is gone the loop has mended it on purpose.
        """
        if not step.backwards or (glance := step.backwards[-1].glance) is None or step.held:
            return {}
        sizes = (
            read(magnitudes(list(glance.sizes.split(glance.lengths)))[0])
            if glance.lengths
            else glance.sizes.tolist()
        )
        huge = {key for key, size in zip(step.left, sizes, strict=True) if size >= _OVERFLOWS}
        suspects = [] if any(map(math.isnan, sizes)) else [pair for pair in pairs if id(pair[1]) in huge]
        now = read(magnitudes([gradient for _, gradient in suspects])[0])
        return {
            (self.setup.name_of(parameter), self.setup.shard(gradient, is_gradient=True)): Counts()
            for (parameter, gradient), size in zip(suspects, now, strict=True)
            if 0 < size < SAFE and gradient.element_size() < 8
        }


def _still_there(step: PendingStep) -> list[BackwardRecord]:
    """The backwards since the last whose NaN a later one did not find: it was zeroed through ``.data``."""
    backwards = step.backwards
    glances = {at: backward.glance.sizes for at, backward in enumerate(backwards) if backward.glance}
    if len(glances) < 2 or step.held:
        return backwards
    *earlier, (_, is_bad_now) = zip(
        glances, [total(c) for c, _ in count_nonfinite(list(glances.values()))], strict=True
    )
    return (
        backwards
        if is_bad_now
        else backwards[max((at + 1 for at, was_bad in earlier if was_bad), default=0) :]
    )
