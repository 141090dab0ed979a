"""Keeps the NaN that a bad step has left in a script's running loss from lowering the learning rate.

After ``total += loss.item()`` the total is NaN, and ``ReduceLROnPlateau`` takes that for no progress. The
class is patched, from the first bad loss on: an optimizer does not know its schedulers, and a patch on one
of them would end up in its ``state_dict``.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guard import open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer, unwrap_optimizer
from nanguard._core.reports import StepReport
from nanguard._incident import Incident
from nanguard._patches import SharedPatch


def _step(original: Callable[..., None], scheduler: Any, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
    listeners = (each for guard in open_attachments() for each in guard.events.extensions)
    if not any(each.holds(scheduler, metrics) for each in listeners if type(each) is Plateau):
        original(scheduler, metrics, *args, **kwargs)


_patch = SharedPatch(lambda patches: patches.wrap_global(ReduceLROnPlateau, "step", _step))


class Plateau(Extension):
    """Counts the bad losses of one run, and says which non-finite values its schedulers are to pass over."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._bad_losses = attachment, 0
        # How many there had been when each scheduler was last given a finite value.
        self._accounted_for: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def after_incident(self, optimizer: GuardedOptimizer, report: StepReport, incident: Incident) -> None:
        if report.loss:
            self._bad_losses += 1
            if self._bad_losses == 1:
                _patch.use(self._attachment.patches)

    def holds(self, scheduler: Any, value: Any) -> bool:
        optimizer = unwrap_optimizer(scheduler.optimizer)
        if not any(each.optimizer is optimizer for each in self._attachment.training.optimizers):
            return False
        if math.isfinite(value):
            self._accounted_for[scheduler] = self._bad_losses
        if self._accounted_for.get(scheduler, 0) == self._bad_losses:
            return False
        self._attachment.state.log.warn(
            "plateau",
            f"{type(scheduler).__name__} was given {float(value)} after a bad step, and has passed over it. "
            "For it to see such epochs, add a loss to your total only if it is finite",
        )
        return True
