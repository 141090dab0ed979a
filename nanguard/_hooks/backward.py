"""Learns where each backward begins and ends, and which losses it carries. No rank is asked here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import is_replaying
from nanguard._measure.gradients import BackwardRecord
from nanguard._measure.kernels import magnitudes, read
from nanguard._patches import Patches
from nanguard._supervisor import Supervisor
from nanguard._torch import autograd
from nanguard._torch.tensors import Stamp, stamp

_UNSEEN_UPDATES = 3


def _when_backward_ends(method: Callable[[bool], None], compiled: bool) -> None:
    """Within a compiled function, dynamo would trace the callback, and it mistranslates some of ours."""
    autograd.when_backward_ends(partial(torch.compiler.disable(method) if compiled else method, compiled))


class BackwardHooks:
    """A framework announces its backwards. Any other is noticed by a hook on a loss or a parameter."""

    def __init__(self, supervisor: Supervisor, hooks_parameters: bool) -> None:
        self._supervisor, self._setup, self._tracker = supervisor, supervisor.setup, supervisor.tracker
        self._hooks_parameters = hooks_parameters and supervisor.setup.engine is None
        self._hooked: list[Tensor] | None = None
        self._hooks, self._deferred = Patches(), Patches()
        self._running: tuple[BackwardRecord, list[Stamp]] | None = None
        self._queued: int | None = autograd.NO_BACKWARD  # whose end is awaited; None if a framework tells
        self._weights_seen: set[float] | None = set()  # until the first step
        self.count = 0
        self.come_with_losses = not self._hooks_parameters  # or a launcher will hand them in
        supervisor.patches.on_undo(self._hooks.undo)
        self.follow_parameters()

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def follow_parameters(self) -> None:
        if self._hooked is not self._setup.parameters and self._hooks_parameters:
            self._hooked = self._setup.parameters
            self._hooks.undo()
            for leaf in self._setup.leaves():
                self._hooks.on_gradient(leaf, self.arrive, accumulated=False)

    @contextmanager
    def announced(self, loss: Tensor, is_watched: bool) -> Iterator[None]:
        self.finish()
        self._begin()
        self._queued = None
        try:
            self.note_loss(loss, is_watched=is_watched)
            yield
        finally:
            self.finish()

    def expect(self, loss: Tensor) -> None:
        """Unlike an announced backward, it is followed to its end as under ``protect``."""
        pending, self.come_with_losses = [loss.detach()], True

        def take_note(*_: Any) -> None:
            if pending:  # once: the graph may be kept for another backward
                self.arrive()
                self.note_loss(pending.pop(), is_watched=False)

        if loss.grad_fn is not None:
            loss.grad_fn.register_prehook(take_note)

    def arrive(self, _: Any = None, compiled: bool = False) -> None:
        """Called from within a backward, before it has added to any gradient."""
        task = autograd.current_backward()
        if task != self._queued and self._queued is not None and task != autograd.NO_BACKWARD:
            if is_replaying():
                return
            self._queued = task
            self._begin()
            _when_backward_ends(self._engine_is_done, compiled)

    def _begin(self) -> None:
        if self._running is None and not autograd.is_capturing():
            self.count += 1
            before = []
            for step in self._tracker.steps:
                if (step.held or step.left) and self._tracker.is_zeroed(step):
                    self._supervisor.discard(step.index)
                gradients = self._setup.gradients(step.index)
                before.append(stamp(gradients) if gradients else {})
            self._running = BackwardRecord(), before

    def note_loss(self, loss: Tensor, error: str | None = None, is_watched: bool = True) -> None:
        supervisor = self._supervisor
        if self._running is None:  # the watched function has run backward itself
            backwards = [step.backwards[-1] for step in self._tracker.steps if step.backwards]
        else:
            backwards = [self._running[0]]
            if supervisor.dropper and not backwards[0].is_dropped:
                backwards[0].is_dropped = supervisor.dropper.drops(loss)
        for backward in backwards:
            backward.losses.append(loss.detach().clone())  # a CUDA graph writes every loss to one place
            backward.error, backward.is_watched = backward.error or error, backward.is_watched or is_watched
        if supervisor.diagnoser:
            supervisor.diagnoser.note_loss(loss)

    def _engine_is_done(self, compiled: bool) -> None:
        enclosing = autograd.current_node()
        following = [node for node, _ in enclosing.next_functions if node] if enclosing else []
        if following:  # reentrant checkpointing runs a backward within a backward: wait for the outer one
            self._queued = autograd.NO_BACKWARD
            for node in following:
                self._deferred.on_undo(node.register_prehook(self.arrive).remove)
        elif self._setup.is_sharded or self._setup.ranks.size > 1:
            _when_backward_ends(self._end, compiled)  # behind DDP's and FSDP's callbacks
        else:
            self._end(compiled)

    def _end(self, compiled: bool) -> None:
        """Under ``protect`` the loop may clip by hand next, and so hide an Inf."""
        if not self._hooks_parameters or (self._setup.is_sharded and self._setup.is_reducing()):
            self.finish()
        # "zero" mends each backward before the next adds to it. Compiled clipping passes the tripwire unseen.
        elif compiled or self._supervisor.options.policy == "zero":
            self._supervisor.preclip_check.look_at(self.finish())
        else:
            self.finish(glances=self._setup.scaler is None)  # which sees an Inf by itself

    def finish(self, glances: bool = False) -> list[int]:
        """Returns the optimizers that the backward reached. It also ends one that has failed."""
        running, self._running, self._queued = self._running, None, autograd.NO_BACKWARD
        if running is None:
            return []
        self._deferred.undo()
        if dropper := self._supervisor.dropper:
            dropper.after_backward(running[0].is_dropped)
        if self._weights_seen is not None:
            self._warn_of_unseen_updates()
        return self._tracker.hand_out(*running, glances)

    def before_step(self) -> None:
        self._weights_seen = None
        if self._queued != autograd.NO_BACKWARD or self._running:
            self.finish()

    def _warn_of_unseen_updates(self) -> None:
        if self._weights_seen is not None and not self._setup.is_sharded:
            weights = [parameter for parameter, _ in self._setup.pairs(0)[-1:]]
            self._weights_seen.update(size for size in read(magnitudes(weights)[0]) if size == size)
            if len(self._weights_seen) > _UNSEEN_UPDATES:
                self._weights_seen = None
                self._supervisor.recorder.warn(
                    "unseen",
                    "the weights are updated, but not by the optimizer's step(), so the run is not guarded",
                )
