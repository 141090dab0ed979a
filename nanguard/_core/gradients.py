"""Follows each optimizer's gradients from backward to the step, on this rank alone."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.check import norm_shares, overflow_flags, scale_in
from nanguard._core.kernels import (
    OVERFLOWS,
    SAFE,
    are_zeroed,
    count_nonfinite,
    joint_magnitude,
    local,
    read,
)
from nanguard._core.ranks import world_size
from nanguard._core.reports import RankReport, StepReport, count_gradients
from nanguard._core.training import Pairs, Training
from nanguard._incident import Counts, total
from nanguard._patches import Patches
from nanguard._torch import autograd
from nanguard._torch.distributed import fsdp2_leaves
from nanguard._torch.tensors import Stamp, is_view, stamp

_MOST_BACKWARDS = 1024  # that are remembered of one step
_MOST_KEPT = 1 << 14  # scalars
_MOST_WAITING = 1 << 25  # elements of gradients that may be kept alive for the sake of a shared launch


@dataclass(slots=True)
class BackwardRecord:
    """What is known of one backward.

    Attributes:
        losses: Copies of the scalars that it started from.
        scaler: The GradScaler that may have scaled them.
        error: The error that ``skip_errors`` caught, if the loss is a stand-in.
        is_dropped: Whether ``policy="drop"`` gave it zero weight.
    """

    losses: list[Tensor] = field(default_factory=list)
    scaler: Any = None
    error: str | None = None
    is_dropped: bool = False

    def scale(self) -> float:
        return float(self.scaler.get_scale()) or 1.0 if self.scaler else 1.0


def count_losses(backwards: Sequence[BackwardRecord]) -> list[Counts]:
    """Count the non-finite losses of each backward.

    An Inf does not count if the loss scale may have made it. That is so in half precision, and in float32
    once the scale has grown huge, as it does when nothing else overflows.
    """
    counted = iter(count_nonfinite([loss for backward in backwards for loss in backward.losses]))
    found = [Counts()] * len(backwards)
    for at, backward in enumerate(backwards):
        for loss, (counts, _) in zip(backward.losses, counted, strict=False):
            if backward.scaler and total(counts) and torch.finfo(loss.dtype).max / backward.scale() < SAFE:
                counts = Counts(nan=counts.nan)
            found[at] += counts
    return found


@dataclass(slots=True)
class PendingStep:
    """All that this rank knows of one optimizer's coming update. A new one is made for each update.

    Attributes:
        index: The optimizer's position in ``Training.optimizers``.
        began_at: How many backwards ``LocalGradients`` had counted before this step.
        backwards: The backwards that have reached its gradients.
        after_backward: The gradients' versions when the latest of those ended.
        checked: Their versions at the latest check before clipping.
        norm: This rank's share of their norm at that check.
        found: What those checks have found.
        clipped_with: Other gradients that were clipped by the same norm, if that check found a fault.
        discarded: What the guard clamped in gradients that the loop then cleared. It is still recorded.
        clean: The step's report, if a check with none of the user's code after it has found it clean.
    """

    index: int
    began_at: int = 0
    backwards: list[BackwardRecord] = field(default_factory=list)
    after_backward: Stamp = field(default_factory=dict)
    checked: Stamp = field(default_factory=dict)
    norm: float | None = None
    found: RankReport | None = None
    clipped_with: Pairs = field(default_factory=list)
    discarded: RankReport | None = None
    clean: StepReport | None = None


class GradientTracker:
    """Keeps each optimizer's ``PendingStep`` true to its gradients, and counts what is in suspect ones."""

    def __init__(self, training: Training, patches: Patches) -> None:
        self.training, self._patches = training, patches
        self._local: LocalGradients | None = None  # on several ranks
        self.steps = [PendingStep(index) for index in range(len(training.optimizers))]
        self._on_unreached = Patches()
        patches.on_undo(self._on_unreached.undo)
        self.refresh()

    def refresh(self) -> None:
        """Hook the parameters that are new since ``Training.refresh``."""
        self._on_unreached.undo()
        for parameter in self.training.unreached.values():
            self._on_unreached.on_gradient(parameter, self._mark_as_reached)
        if self._local is None and world_size() > 1:
            self._local = LocalGradients(self.training, self._patches)
        if self._local:
            self._local.refresh()

    def _mark_as_reached(self, parameter: Tensor) -> None:
        self.training.unreached.pop(id(parameter), None)

    def renew(self, index: int) -> None:
        """Begin an optimizer's next step."""
        if self._local is None:
            self.steps[index] = PendingStep(index)
        else:
            self.steps[index] = PendingStep(index, self._local.backwards)
            self._local.forget(before=min(step.began_at for step in self.steps))

    def discard(self, index: int) -> None:
        """Forget what was found in gradients that the loop has zeroed, unless the guard had changed them."""
        old = self.steps[index]
        self.renew(index)
        was_changed = old.found and old.found.was_clamped
        self.steps[index].discarded = (
            old.found.after(old.discarded) if old.found and was_changed else old.discarded
        )

    def is_zeroed(self, step: PendingStep, at_update: bool = False) -> bool:
        """Return whether the loop has zeroed the gradients by hand since something was noted of them."""
        is_noted = step.found or (step.after_backward and any(each.losses for each in step.backwards))
        if self.training.is_sharded or not is_noted:  # a sharded gradient that is being made is None too
            return False
        gradients = self.training.gradients(step.index)
        # At the update, zeros may also be what the loop's own clipping has made of a bad gradient.
        is_edited = not at_update and stamp(gradients) != step.after_backward
        return not gradients or (is_edited and are_zeroed(gradients))

    def add_backward(self, backward: BackwardRecord, before: Sequence[Stamp]) -> list[int]:
        """Give a finished backward to the steps whose gradients it changed, and return their indices."""
        training, found, reached = self.training, [], []
        for index, then in enumerate(before):
            found.append(now := stamp(training.gradients(index)))
            if now != then:
                reached.append(index)
        if not reached and training.is_sharded:
            reached = list(range(len(found)))
        if reached:  # copies, as a CUDA graph writes every loss to one place, or frees the one before
            backward.losses = [loss.detach().clone() for loss in backward.losses]
        for index in reached:
            step, now = self.steps[index], found[index]
            step.after_backward, step.checked, step.norm, step.clean = now, {}, None, None
            step.backwards.append(backward)
            if len(step.backwards) > _MOST_BACKWARDS:
                del step.backwards[0]
        return reached

    def is_suspect(
        self,
        step: PendingStep,
        gradients: list[Tensor],
        others: list[Tensor],
        norm: Tensor | None,
        exact: bool,
    ) -> bool:
        """Return whether the gradients need counting before they are clipped. If not, note their norm.

        ``others`` are clipped together with them. ``norm`` is their own, if the clip has computed it.
        """
        scale = scale_in(self.training, step.index)
        if norm is not None and scale is None:
            sizes = [norm.item()]
            share: float | None = sizes[0] / self.training.ranks.root_of_size
        else:
            others = others + ([] if scale is None else [scale])
            vector, are_norms = norm_shares(self.training, step.index, gradients, others, exact)
            sizes = vector.tolist()
            factor = 1.0 if scale is None else sizes[-1] or 1.0
            share = math.hypot(*sizes[: len(sizes) - len(others)]) / factor if are_norms else None
        if not sum(sizes) < SAFE:  # as a NaN is not
            return True
        if share is not None and (step.norm is None or share > step.norm):
            step.norm = share
        return False

    def count(self, step: PendingStep, pairs: Pairs) -> RankReport:
        """Count the non-finite elements of each gradient, and add what earlier checks found."""
        if any(id(parameter) not in self.training.names for parameter, _ in pairs):
            self.training.refresh()
        scale = scale_in(self.training, step.index)
        return count_gradients(self.training, pairs, 1.0 if scale is None else float(scale) or 1.0).after(
            step.found
        )

    def report(self, step: PendingStep) -> RankReport:
        """Return all that this rank knows of a suspect step."""
        pairs = self.training.pairs(step.index)
        counted = self.count(step, pairs)
        return replace(
            self.with_losses(step, counted),
            is_before_clipping=bool(step.found and step.found.bad_gradients and not step.found.was_clamped),
            norm=step.norm or 0.0,
            scaler_overflowed=any(read(overflow_flags(self.training, step.index))),
            first_bad_backward=self._local.first_bad_backward(step.began_at) if self._local else None,
            discarded=step.discarded,
        )

    def with_losses(self, step: PendingStep, report: RankReport) -> RankReport:
        """Add the step's losses to a report of its gradients."""
        backwards = [backward for backward in step.backwards if backward.losses]
        losses = count_losses(backwards)
        bad = [backward for backward, loss in zip(backwards, losses, strict=True) if total(loss)]
        dropped = sum(backward.is_dropped for backward in bad)
        return replace(
            report,
            loss=sum(losses, Counts()),
            error=next((backward.error for backward in backwards if backward.error), None),
            dropped_batches=dropped,
            bad_batches=len(bad) - dropped,
            good_batches=len(backwards) - len(bad),
        )


class LocalGradients:
    """Finds the rank whose own gradients went bad, by noting their size before the reduction mixes them.

    It keeps a scalar for each backward on the device, and reads them only after a bad step. Only a hook on
    each parameter sees its gradient before the reduction. The hooks collect the gradients, and one launch
    measures them all when the backward ends.

    Attributes:
        backwards: How many backwards have ended.
    """

    def __init__(self, training: Training, patches: Patches) -> None:
        self._training, self._patches = training, patches
        self._hooked: set[int] = set()
        self._waiting: list[Tensor] = []
        self._elements = 0
        self._backward = autograd.NO_BACKWARD
        self._may_wait = False  # whether every gradient stays as it is until this backward ends
        self._sizes: deque[tuple[int, Tensor]] = deque(maxlen=_MOST_KEPT)
        self.backwards = 0
        for module in training.fsdp2:
            patches.after_unshard(module, self._hook_unsharded)

    def refresh(self) -> None:
        if not self._training.fsdp2:  # which calls its shards' hooks after the reduction
            self._hook(self._training.leaves())

    def _hook_unsharded(self, module: nn.Module, _: object) -> None:
        self._hook(fsdp2_leaves(module))

    def _hook(self, leaves: list[Tensor]) -> None:
        is_deepspeed = (
            self._training.engine is not None
        )  # which takes a gradient as soon as it is accumulated
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                hook = self._note if is_deepspeed else self._note_leaf
                self._patches.on_gradient(leaf, hook, accumulated=not is_deepspeed)

    def _note_leaf(self, leaf: Tensor) -> None:
        if (gradient := leaf.grad) is not None:
            self._note(gradient)

    def _note(self, gradient: Tensor) -> None:
        backward, training = autograd.current_backward(), self._training
        if backward == autograd.NO_BACKWARD:
            return
        if backward != self._backward:
            self._backward = backward
            self._may_wait = not (
                training.is_sharded or any(ddp.gradient_as_bucket_view for ddp in training.ddp)
            )
            autograd.when_backward_ends(self._finish)  # ahead of the callback in which DDP writes the means
        self._waiting.append(gradient.detach() if gradient.requires_grad else gradient)
        if is_view(gradient) or (not self._may_wait and self._cannot_wait(gradient)):
            self._measure()

    def _cannot_wait(self, gradient: Tensor) -> bool:
        """DeepSpeed and FSDP 1 reduce a gradient in place, as DDP does a view. The others would free it."""
        self._elements += local(gradient).numel()
        return bool(self._training.engine or self._training.fsdp1) or self._elements > _MOST_WAITING

    def _measure(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        if waiting:
            self._sizes.append((self.backwards, joint_magnitude(waiting)))

    def _finish(self) -> None:
        self._measure()
        self.backwards += 1

    def forget(self, before: int) -> None:
        while self._sizes and self._sizes[0][0] < before:
            self._sizes.popleft()

    def first_bad_backward(self, since: int) -> int | None:
        """Return the step's first bad backward. After it, this rank's gradients may hold another's fault."""
        kept = [(backward - since, scalar) for backward, scalar in self._sizes if backward >= since]
        sizes = read([scalar for _, scalar in kept])
        bad = (at for (at, _), size in zip(kept, sizes, strict=True) if not size < OVERFLOWS)
        return min(bad, default=None)
