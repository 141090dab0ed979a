"""Notices where each backward begins and ends, and which losses it starts from. It asks no other rank.

torch has no hook around backward, so the function through which every backward enters the autograd engine is
wrapped. The loss is the scalar that it starts from. A hook on each parameter would show the backward as well,
but costs a small model a tenth of its step.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanguard._core.gradients import BackwardRecord
from nanguard._core.kernels import magnitudes, read
from nanguard._core.replaying import is_replaying
from nanguard._core.step import Supervisor
from nanguard._patches import SharedPatch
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
        sees_clipping: Whether torch's clip functions call the guard. If not, it checks after each backward.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._training, self._tracker = supervisor, supervisor.training, supervisor.tracker
        self.running: tuple[BackwardRecord, list[Stamp]] | None = None
        self._is_inside = False  # of a backward
        self._thread: int | None = None  # the one that steps, once that is known
        self._weights_seen: set[float] | None = set()  # until the first step
        self.count = 0
        self.sees_clipping = True
        key = id(self)
        _listening[key] = weakref.ref(self, lambda _: _listening.pop(key, None))
        supervisor.patches.on_undo(lambda: _listening.pop(key, None))
        _engine_patch.use(supervisor.patches)

    def enter(self, accumulates: bool, args: tuple[Any, ...]) -> bool:
        """Return whether this backward is followed: one within another, or on another thread, is not."""
        if self._is_inside or self._thread not in (None, threading.get_ident()):
            return False
        if self.running:
            self.finish()
        self._is_inside = True
        if accumulates and not autograd.is_capturing():
            self._begin(args[0] if args else ())
        return True

    def leave(self, is_compiled: bool) -> None:
        """End the record, and check at once if the next thing to change the gradients would not."""
        self._is_inside, training = False, self._training
        reached = self.finish()
        # Compiled clipping does not call the guard, and "zero" clamps before the next backward adds.
        is_due = is_compiled or not self.sees_clipping or self._supervisor.options.policy == "zero"
        if is_due and not training.is_reducing():
            self._supervisor.preclip_check.check_now(reached)

    def _begin(self, roots: Any) -> None:
        supervisor, before = self._supervisor, []
        for step in self._tracker.steps:
            if (step.found or step.after_backward) and self._tracker.is_zeroed(step):
                supervisor.discard(step.index)
            gradients = self._training.gradients(step.index)
            before.append(stamp(gradients) if gradients else {})
        record = BackwardRecord(scaler=self._training.scaler)
        self.running = record, before
        for root in [roots] if isinstance(roots, Tensor) else roots:
            if isinstance(root, Tensor) and root.numel() == 1:
                if supervisor.diagnoser:
                    supervisor.diagnoser.note_loss(root)
                record.losses.append(root)
        if supervisor.dropper:
            record.is_dropped = supervisor.dropper.drops(record)

    def finish(self) -> list[int]:
        """End the running backward, if there is one, and return the optimizers that it reached."""
        running, self.running = self.running, None
        if running is None:
            return []
        record, before = running
        reached = self._tracker.add_backward(record, before)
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
        if self._weights_seen is not None and not self._training.is_sharded:
            weights = [parameter for parameter, _ in self._training.pairs(0)[-1:]]
            self._weights_seen.update(size for size in read(magnitudes(weights)[0]) if size == size)
            if len(self._weights_seen) > _MOST_UNSEEN_UPDATES:
                self._weights_seen = None
                self._supervisor.recorder.warn(
                    "unseen",
                    "the weights are updated, but not by the optimizer's step(), so the run is not guarded",
                )
