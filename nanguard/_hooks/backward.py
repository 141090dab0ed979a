"""Notices where each backward begins and ends, and which losses it starts from. It asks no other rank.

A framework tells the guard of its backward. A plain loop does not, and torch has no hook around backward, so
the function through which every backward enters the autograd engine is wrapped. A hook on each parameter
would do as well, but costs a small model a tenth of its step.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis import is_replaying
from nanguard._measure.gradients import BackwardRecord
from nanguard._measure.kernels import magnitudes, read
from nanguard._patches import SharedPatch
from nanguard._supervisor import Supervisor
from nanguard._torch import autograd
from nanguard._torch.tensors import Stamp, stamp

_MOST_UNSEEN_UPDATES = 3
_listening: dict[int, weakref.ref[BackwardHooks]] = {}  # the hooks of every guard in the process


def _around_engine(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell every guard of a backward. It also runs for ``autograd.grad``, which accumulates nothing."""
    is_compiled = autograd.may_be_compiled()
    entered = (_enter_uncompiled if is_compiled else _enter)(args, kwargs)
    try:
        return original(*args, **kwargs)
    finally:
        for hooks in entered:
            (_leave_uncompiled if is_compiled else BackwardHooks.leave)(hooks, is_compiled)


def _enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[BackwardHooks]:
    """Return the hooks that follow a backward with these arguments."""
    entered = []
    for reference in () if is_replaying() or autograd.is_staging() else list(_listening.values()):
        if (hooks := reference()) and hooks.enter(kwargs.get("accumulate_grad", True), args):
            entered.append(hooks)
    return entered


# A loop may compile its whole step, and dynamo mistranslates the guard's code.
_enter_uncompiled = torch.compiler.disable(_enter)
_leave_uncompiled = torch.compiler.disable(lambda hooks, is_compiled: hooks.leave(is_compiled))
_engine_patch = SharedPatch(lambda patches: patches.wrap_global(*autograd.engine_entry(), _around_engine))


class BackwardHooks:
    """Makes a ``BackwardRecord`` of each backward, and gives it to the steps whose gradients it reached.

    Attributes:
        count: How many backwards have reached a guarded gradient.
        running: The record of the backward that is under way, with each optimizer's gradients before it.
        come_with_losses: Whether a framework or the launcher hands in the loss of each backward.
        sees_clipping: Whether torch's clip functions call the guard. If not, it checks after each backward.
    """

    def __init__(self, supervisor: Supervisor, are_announced: bool) -> None:
        """With ``are_announced``, a framework calls ``announced`` around every backward that counts."""
        self._supervisor, self._setup, self._tracker = supervisor, supervisor.setup, supervisor.tracker
        self._follows_all = not are_announced and supervisor.setup.engine is None
        self.running: tuple[BackwardRecord, list[Stamp]] | None = None
        self._is_inside = False  # of a backward, or of a framework's call that runs one
        self._thread: int | None = None  # the one that steps, once that is known
        self._weights_seen: set[float] | None = set()  # until the first step
        self.count = 0
        self.come_with_losses = not self._follows_all
        self.sees_clipping = True
        key = id(self)
        _listening[key] = weakref.ref(self, lambda _: _listening.pop(key, None))
        supervisor.patches.on_undo(lambda: _listening.pop(key, None))
        _engine_patch.use(supervisor.patches)

    # What the integrations call

    @contextmanager
    def announced(self, loss: Tensor, is_watched: bool) -> Iterator[None]:
        """Record a framework's backward, which may run the engine any number of times."""
        self.finish()
        self._begin()
        was_inside, self._is_inside = self._is_inside, True
        try:
            self.note_loss(loss, is_watched=is_watched)
            yield
        finally:
            self._is_inside = was_inside
            reached = self.finish()
        if not (self.sees_clipping or self._setup.is_reducing()):
            self._supervisor.preclip_check.check_now(reached)

    def expect(self, loss: Tensor) -> None:
        """Have a loss counted for the backward that passes through it, if one does."""
        pending, self.come_with_losses = [loss.detach()], True

        def take_note(*_: Any) -> None:
            if pending and not is_replaying():  # once: the graph may be kept for another backward
                self.arrive()
                self.note_loss(pending.pop(), is_watched=False)

        if loss.grad_fn is not None:
            loss.grad_fn.register_prehook(take_note)

    def arrive(self) -> None:
        """Begin a record from a hook on a loss, unless the backward that runs the hook has one."""
        if autograd.is_in_backward() and not is_replaying():
            self._begin()

    def note_loss(self, loss: Tensor, error: str | None = None, is_watched: bool = True) -> Tensor:
        """Add a loss to the running backward or, if a watched function ran backward itself, to the latest.

        Return the copy that is kept. A CUDA graph writes every loss to one place, or frees the one before.
        """
        supervisor, copy = self._supervisor, loss.detach().clone()
        if self.running is None:
            records = [step.backwards[-1] for step in self._tracker.steps if step.backwards]
        else:
            records = [record := self.running[0]]
            if supervisor.dropper and not record.is_dropped:
                record.is_dropped = supervisor.dropper.drops(loss)
        for record in records:
            record.losses.append(copy)
            record.error, record.is_watched = record.error or error, record.is_watched or is_watched
        if supervisor.diagnoser:
            supervisor.diagnoser.note_loss(loss)
        return copy

    # Around the engine

    def enter(self, accumulates: bool, args: tuple[Any, ...]) -> bool:
        """Return whether this backward is followed: one within another, or on another thread, is not."""
        if self._is_inside or self._thread not in (None, threading.get_ident()):
            return False
        if self.running:
            self.finish()
        self._is_inside = True
        if accumulates and self._follows_all:
            self._begin()
            if self._setup.scaler and self._supervisor.options.repair and not self.come_with_losses:
                self._note_scaled_loss(args[0] if args else ())
        return True

    def _note_scaled_loss(self, roots: Any) -> None:
        """Take the scalar that backward starts from for the loss, as the loop may have watched none.

        Without a loss, a bad step looks like a GradScaler's routine overflow until the scale has run down,
        and so would not be repaired for dozens of steps.
        """
        for root in roots if self.running and isinstance(roots, tuple) else ():
            if isinstance(root, Tensor) and root.numel() == 1 and root.dtype is torch.float32:
                self.note_loss(root, is_watched=False)

    def leave(self, is_compiled: bool) -> None:
        """End the record. The loop may clip by hand next, which would hide an Inf."""
        self._is_inside, setup = False, self._setup
        if not self._follows_all or ((setup.is_sharded or setup.ddp) and setup.is_reducing()):
            self.finish()
        elif is_compiled or not self.sees_clipping or self._supervisor.options.policy == "zero":
            # Compiled clipping does not call the guard, and "zero" clamps before the next backward adds.
            self._supervisor.preclip_check.check_now(self.finish())
        else:
            self.finish(notes_sizes=setup.scaler is None)  # a scaler sees an Inf by itself

    def _begin(self) -> None:
        if self.running is None and not autograd.is_capturing():
            before = []
            for step in self._tracker.steps:
                if (step.found or step.after_backward) and self._tracker.is_zeroed(step):
                    self._supervisor.discard(step.index)
                gradients = self._setup.gradients(step.index)
                before.append(stamp(gradients) if gradients else {})
            self.running = BackwardRecord(), before

    def finish(self, notes_sizes: bool = False) -> list[int]:
        """End the running backward, if there is one, and return the optimizers that it reached."""
        running, self.running = self.running, None
        if running is None:
            return []
        record, before = running
        reached = self._tracker.add_backward(record, before, notes_sizes)
        if (dropper := self._supervisor.dropper) and (reached or record.losses):
            dropper.after_backward(record.is_dropped)
        if reached:
            self.count += 1
            if self._weights_seen is not None:
                self._warn_of_unseen_updates()
        return reached

    def before_step(self) -> None:
        self._weights_seen, self._thread = None, threading.get_ident()
        if self.running:
            self.finish()

    def _warn_of_unseen_updates(self) -> None:
        """Warn if a weight keeps changing between backwards while the optimizer has never stepped."""
        if self._weights_seen is not None and not self._setup.is_sharded:
            weights = [parameter for parameter, _ in self._setup.pairs(0)[-1:]]
            self._weights_seen.update(size for size in read(magnitudes(weights)[0]) if size == size)
            if len(self._weights_seen) > _MOST_UNSEEN_UPDATES:
                self._weights_seen = None
                self._supervisor.recorder.warn(
                    "unseen",
                    "the weights are updated, but not by the optimizer's step(), so the run is not guarded",
                )
