"""Scan and agree: looks at losses and gradients, and holds each optimizer's finding until its step."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nanguard._hooks.patches import Patches
from nanguard._incident import Counts, refusal
from nanguard._measure.evidence import Evidence, Finding, agree, collect
from nanguard._measure.kernels import SAFE, clamp_, probe, stack, survey, zero_
from nanguard._measure.origin import Origin
from nanguard._measure.ranks import merge_counts, world_size
from nanguard._options import Options
from nanguard._restore.loss_scale import Scaler
from nanguard._setup import Setup

_NO_GRADIENT, _CLEAN, _SUSPECT = range(3)
_MOST_LOSSES = 4096
Stamp = list[tuple[int, int]]


@dataclass(eq=False)
class Window:
    """What is known of one optimizer's coming step."""

    index: int
    optimizer: Any
    losses: list[Tensor] = field(default_factory=list)
    error: str | None = None
    finding: Finding | None = None
    mended_alone: Evidence | None = None  # what "zero" clamped under no_sync, not yet shared
    stamp: Stamp | None = None  # of the gradients as last judged
    after_backward: Stamp | None = None
    watchers: Patches = field(default_factory=Patches)

    def clear(self) -> None:
        self.losses.clear()
        self.error = self.finding = self.mended_alone = None
        self.watchers.undo()


def _stamp(pairs: list[tuple[Tensor, Tensor]]) -> Stamp:
    return [(id(gradient), gradient._version) for _, gradient in pairs]


class Inspector:
    def __init__(self, setup: Setup, options: Options, scaler: Scaler | None, patches: Patches) -> None:
        self._setup, self._options, self._scaler, self._patches = setup, options, scaler, patches
        self.windows = [Window(index, optimizer) for index, optimizer in enumerate(setup.optimizers)]
        self._several = len(self.windows) > 1
        self._origin: Origin | None = None
        self._losses: deque[Tensor] = deque(maxlen=_MOST_LOSSES)
        self._error: str | None = None
        self._unmended: list[Window] = []
        self._after_backward = False
        self._blind = False
        self.looked = False
        self.wants_norm = False
        self.norm: Callable[[], float] | None = None
        self.on_refresh: list[Callable[[], None]] = []
        patches.on_undo(self._clear_all)
        self._follow_origin()

    def refresh(self) -> None:
        self._setup.refresh()
        self._follow_origin()
        for listener in self.on_refresh:
            listener()

    def _follow_origin(self) -> None:
        if self._origin:
            self._origin.refresh()
        elif world_size() > 1:
            self._origin = Origin(self._setup, self._patches)

    def note_loss(self, loss: Tensor, error: str | None = None) -> None:
        """A loss is entering backward."""
        self._losses.append(loss.detach())
        self._error = self._error or error
        self._after_backward = True
        self.looked = False

    def backward_done(self) -> None:
        """Hand the losses to the optimizers whose gradients this backward reached."""
        self._after_backward = True
        self.looked = False
        self._hand_out_losses()

    def _hand_out_losses(self) -> None:
        reached = self.windows
        if self._several:
            stamps = {window: _stamp(self._setup.gradients(window.index)) for window in self.windows}
            reached = [w for w, stamp in stamps.items() if stamp and stamp != w.after_backward] or reached
            for window, stamp in stamps.items():
                window.after_backward = stamp
        for window in reached:
            window.losses += self._losses
            window.error = window.error or self._error
            window.stamp = None
        self._losses.clear()
        self._error = None

    def discard(self, window: Window) -> None:
        """The loop has thrown these gradients away, and their verdict goes with them."""
        window.clear()
        window.stamp = window.after_backward = None
        if not self._several:
            self.looked = self._after_backward = False
            self._losses.clear()
            self._error = None
            if self._origin:
                self._origin.clear()

    def forget_dropped(self, *_: Any) -> None:
        """Discard the windows whose gradients were set to ``None`` behind the optimizer's back."""
        if not self._setup.is_sharded:  # where a gradient in the making is None too
            for window in self.windows:
                pending = (window.finding or window.losses) and not window.error
                if pending and all(p.grad is None for p in self._setup.scopes[window.index]):
                    self.discard(window)

    def _clear_all(self) -> None:
        for window in self.windows:
            window.clear()

    def look(self) -> None:
        """Judge the gradients as they are now. On a clean step: one pass, one collective and one read."""
        setup = self._setup
        if setup.is_stale():
            self.refresh()
        if self._losses:
            self._hand_out_losses()
        setup.refuse_join()
        views = {window: setup.gradients(window.index) for window in self.windows}
        level = _CLEAN if any(views.values()) else _NO_GRADIENT
        if self._several:
            views = {w: pairs for w, pairs in views.items() if w.losses or _stamp(pairs) != w.stamp}
        level = self._screen(views, level)
        if level == _SUSPECT:
            self._examine(views)
        self._blind = level == _NO_GRADIENT and self._after_backward
        self._after_backward = False
        self.looked = True
        for window, pairs in views.items():
            window.losses.clear()
            window.stamp = _stamp(pairs)
        if self._origin:
            self._origin.clear()

    def _screen(self, views: dict[Window, list[tuple[Tensor, Tensor]]], level: int) -> int:
        tensors = [gradient for pairs in views.values() for _, gradient in pairs]
        gradients = len(tensors)
        for window in views:
            tensors += window.losses
            if window.error or window.mended_alone:
                level = _SUSPECT
        ranks = self._setup.ranks
        self.norm = None
        if not tensors:
            return ranks.highest(level)
        scalars, are_norms = probe(tensors)
        vector = stack(scalars)
        if vector.requires_grad:  # after backward(create_graph=True)
            vector = vector.detach()
        if are_norms and gradients and not self._setup.is_sharded:
            scale = self._scaler.frozen_scale(next(iter(views)).optimizer) if self._scaler else 1.0
            self.norm = lambda: math.hypot(*vector[:gradients].tolist()) / float(scale)
        elif self.wants_norm:
            level = _SUSPECT
        if ranks.size == 1:  # either way, a NaN fails the comparison
            return level if sum(vector.tolist()) < SAFE else _SUSPECT
        return ranks.highest(torch.where(vector.max() < SAFE, level, _SUSPECT))

    def _collect(self, window: Window, pairs: list[tuple[Tensor, Tensor]]) -> Evidence:
        scale = float(self._scaler.frozen_scale(window.optimizer)) if self._scaler else 1.0
        evidence = collect(self._setup, pairs, scale)
        if window.mended_alone:
            both = enumerate((window.mended_alone.pieces, evidence.pieces))
            shards = {name: shard for name, shard, _ in window.mended_alone.pieces + evidence.pieces}
            merged = merge_counts((name, turn, counts) for turn, pieces in both for name, _, counts in pieces)
            evidence.pieces = [(name, shards[name], counts) for name, counts in merged.items()]
        return evidence

    def _examine(self, views: dict[Window, list[tuple[Tensor, Tensor]]]) -> None:
        own = [Evidence() for _ in self.windows]
        first_bad_backward = self._origin.first_bad_backward() if self._origin else None
        for window, pairs in views.items():
            own[window.index] = evidence = self._collect(window, pairs)
            evidence.loss = sum((counts for counts, _ in survey(window.losses)), Counts())
            evidence.error, evidence.first_bad_backward = window.error, first_bad_backward
            window.mended_alone = None
        gathered = self._setup.ranks.gather(own)
        norms = []
        for window in self.windows:
            views_of_ranks = {rank: evidence[window.index] for rank, evidence in gathered.items()}
            finding, norm = agree(views_of_ranks, self._options.check_loss)
            norms.append(norm)
            if finding.reasons:
                self._hold(window, finding)
        self.norm = lambda: math.hypot(*norms)

    def _hold(self, window: Window, finding: Finding) -> None:
        earlier = window.finding
        finding.absorb(earlier)
        overflow_only = "gradients" in finding.reasons and not finding.loss and not finding.error
        if self._scaler and overflow_only and (earlier is None or earlier.routine):
            finding.routine = self._scaler.can_back_off()
        window.finding = finding
        self._unmended.append(window)
        if earlier is None and not self._setup.engine:
            self._watch_for_discard(window)

    def _watch_for_discard(self, window: Window) -> None:
        """The optimizer's ``zero_grad`` is always wrapped. The other ways matter only to a bad step."""
        scope = set(map(id, self._setup.scopes[window.index]))

        def zero_grad(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.discard(window)
            return original(*args, **kwargs)

        for model in self._setup.models:
            if scope <= set(map(id, model.parameters())):
                window.watchers.wrap(model, "zero_grad", zero_grad)
        if not self._setup.is_sharded:
            for parameter, _ in self._setup.gradients(window.index):
                window.watchers.on_gradient(parameter, self.forget_dropped, accumulated=False)

    def can_step_on(self, finding: Finding) -> bool:
        return self._options.policy == "zero" and not finding.reasons & {"grad_norm", "exception"}

    @property
    def has_unmended(self) -> bool:
        return bool(self._unmended)

    def mend(self) -> None:
        """Take what ``look`` found out of the gradients, before clipping spreads it or raises on it."""
        while self._unmended:
            window = self._unmended.pop()
            finding = window.finding
            if finding is None or finding.routine:  # the scaler has to see its overflow
                continue
            pairs = self._setup.gradients(window.index)
            for parameter, gradient in pairs:
                if not self.can_step_on(finding):
                    zero_(gradient)
                elif self._setup.names[id(parameter)] in finding.parameters:
                    clamp_(gradient)
            window.stamp = window.after_backward = _stamp(pairs)

    def mend_alone(self) -> None:
        """Apply "zero" to a backward under ``no_sync``, where no other rank can be asked."""
        if self._options.policy == "zero" and not self._scaler:
            for window in self.windows:
                pairs = self._setup.gradients(window.index)
                evidence = self._collect(window, pairs)
                if evidence.pieces:
                    window.mended_alone = evidence
                    for _, gradient in pairs:
                        clamp_(gradient)

    def needs_look(self, window: Window) -> bool:
        """Whether the gradients may have gone bad since the last look.

        Clipping writes to every gradient equally often and adds no fault. Any other edit earns a second
        look, but only on a single rank: several could not tell that they all want one.
        """
        if not self.looked:
            return True
        if self._setup.ranks.size > 1 or self._setup.is_sharded:
            return False
        now, then = _stamp(self._setup.gradients(window.index)), window.stamp or []
        if len(now) != len(then) or len(now) < 2:
            return now != then
        writes = now[0][1] - then[0][1]
        return now != [(identity, version + writes) for identity, version in then]

    def take(self, window: Window) -> Finding | None:
        """Hand over the window's finding, for its step."""
        finding = window.finding
        if self._blind and finding is None:
            raise refusal(
                "this update",
                "it follows a backward that left no gradient on the guarded parameters. "
                "Is this the model that is trained, and does something take its gradients during backward?",
            )
        window.clear()
        if self._several:
            window.stamp = window.after_backward = _stamp(self._setup.gradients(window.index))
        else:
            self.looked = False
        return finding
