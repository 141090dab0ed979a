"""Notices where each backward begins and ends, and takes its loss. It asks no other rank.

torch has no hook around backward, so the function through which every backward enters the autograd engine is
wrapped. The loss is the scalar that it starts from. A hook on each parameter would show the backward as well,
but costs a small model a tenth of its step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanguard._core import clipping, gradients
from nanguard._core.guard import open_attachments
from nanguard._core.guarded_optimizer import Backward
from nanguard._core.kernels import magnitudes, read
from nanguard._core.replaying import is_replaying
from nanguard._patches import Patches
from nanguard._torch import autograd
from nanguard._torch.optim import has_clip_helpers
from nanguard._torch.tensors import Stamp, stamp

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment

_MOST_BACKWARDS = 1024  # that are remembered of one step
_MOST_UNSEEN_UPDATES = 3


def install(patches: Patches) -> None:
    # A loop may compile its whole step, and dynamo mistranslates the guard's code.
    uncompiled = (
        torch.compiler.disable(_enter),
        torch.compiler.disable(lambda hooks, *args: hooks.leave(*args)),
    )
    patches.wrap_global(*autograd.engine_entry(), partial(_around_engine, uncompiled))


def _around_engine(uncompiled: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell every guard of a backward. It also runs for ``autograd.grad``, which accumulates nothing."""
    is_compiled = autograd.may_be_compiled()
    enter, leave = uncompiled if is_compiled else (_enter, BackwardHooks.leave)
    entered = enter(args, kwargs)
    try:
        return original(*args, **kwargs)
    finally:
        for hooks in entered:
            leave(hooks, is_compiled)


def _enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[BackwardHooks]:
    """Return the hooks that follow a backward with these arguments."""
    entered = []
    for attachment in () if is_replaying() or autograd.is_staging() else open_attachments():
        if attachment.backwards.enter(args[0] if args else (), kwargs.get("accumulate_grad", True)):
            entered.append(attachment.backwards)
    return entered


class BackwardHooks:
    """Makes a record of each backward, and gives it to the steps whose gradients it has changed.

    Attributes:
        count: How many backwards have reached a guarded gradient.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._training = attachment, attachment.training
        self.count = 0
        self._is_inside = False  # of a backward
        self._running: tuple[Backward, list[Stamp]] | None = None  # with each optimizer's gradients before it
        self._thread: int | None = None  # the one that steps, once that is known
        self._weights_seen: set[float] | None = set()  # until the first step
        # "zero" clamps before the next backward adds. Without its helpers, a clip would not call the guard.
        self._checks_after_each = attachment.state.options.policy == "zero" or not has_clip_helpers()

    def enter(self, roots: Any, accumulates: bool) -> bool:
        """Return whether this backward is followed: one within another, or on another thread, is not."""
        if self._is_inside or self._thread not in (None, threading.get_ident()):
            return False
        if accumulates:
            self._begin([roots] if isinstance(roots, Tensor) else roots)
        self._is_inside = True
        return True

    def _begin(self, roots: Any) -> None:
        attachment, training = self._attachment, self._training
        before, losses = [], []
        for optimizer in training.optimizers:
            step = optimizer.step
            if step.unread_norm is not None:
                clipping.read_norm(attachment, optimizer)
            if (step.found or step.after_backward) and gradients.is_zeroed(training, optimizer):
                attachment.discard(optimizer)
            before.append(stamp(held) if (held := optimizer.gradients()) else {})
        for root in roots:
            if isinstance(root, Tensor) and root.numel() == 1:
                losses.append(root)
        backward = Backward(losses, training.scaler)
        self._running = backward, before
        for listener in attachment.events.before_backward:
            listener(backward)

    def leave(self, is_compiled: bool) -> None:
        """Give the backward to the optimizers whose gradients it has changed."""
        running, self._running, self._is_inside = self._running, None, False
        if running is None:
            return
        (backward, before), training, reached = running, self._training, []
        for optimizer, then in zip(training.optimizers, before, strict=True):
            if (now := stamp(optimizer.gradients())) != then:
                reached.append((optimizer, now))
        if not reached and training.is_sharded:  # whose gradients may appear only at the last backward
            reached = list(zip(training.optimizers, before, strict=True))
        if reached:
            self.count += 1
            # Copies, as a CUDA graph writes every loss to one place, or frees the one before.
            backward.losses = list(map(Tensor.clone, map(Tensor.detach, backward.losses)))
        for optimizer, now in reached:
            step = optimizer.step
            step.after_backward, step.checked, step.norm, step.early_check = now, {}, None, None
            step.backwards.append(backward)
            del step.backwards[:-_MOST_BACKWARDS]
        for listener in self._attachment.events.after_backward:
            listener(backward)
        if reached and self._weights_seen is not None:
            self._warn_of_unseen_updates()
        # Compiled clipping does not call the guard either.
        if (is_compiled or self._checks_after_each) and not training.is_reducing():
            clipping.check_now([optimizer for optimizer, _ in reached])

    def before_step(self) -> None:
        self._weights_seen, self._thread = None, threading.get_ident()

    def _warn_of_unseen_updates(self) -> None:
        """Warn if a weight keeps changing between backwards while the optimizer has never stepped."""
        if self._weights_seen is not None and not self._training.is_sharded:
            weights = [parameter for parameter, _ in self._training.optimizers[0].pairs()[-1:]]
            self._weights_seen.update(size for size in read(magnitudes(weights)[0]) if size == size)
            if len(self._weights_seen) > _MOST_UNSEEN_UPDATES:
                self._weights_seen = None
                self._attachment.state.log.warn(
                    "unseen",
                    "the weights are updated, but not by the optimizer's step(), so the run is not guarded",
                )
