"""Guards the optimizers that move the weights between evaluations of their closure, such as LBFGS and SAM.

No one verdict before the update can vouch for such a step. So the weights and the optimizer's state are
copied first, and put back if the step ends non-finite. A NaN on the way is no fault, as a line search may
back away from it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension, Fault
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.policy import Decision
from nanguard._core.reports import StepReport
from nanguard._core.training import layers_of
from nanguard._incident import Cause

if TYPE_CHECKING:
    from nanguard._extensions.closures.step import Step


class Closures(Extension):
    """Runs the steps of such optimizers, and the first step of any that is not known to be ordinary."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._running: Step | None = None
        for guarded in attachment.training.optimizers:
            layers = list(layers_of(guarded.optimizer))
            if any(isinstance(each, torch.optim.LBFGS) for each in layers):
                guarded.evaluates_once = False
            elif all(_has_torchs_step(each) for each in layers):
                guarded.evaluates_once = True

    def step_with_closure(
        self, optimizer: GuardedOptimizer, closure: Callable[..., Any], run_step: Callable[[Any], Any]
    ) -> tuple[Any]:
        from nanguard._extensions.closures.step import Step  # which most runs never need

        self._running = Step(self._attachment, optimizer, closure)
        try:
            return (self._running.run(run_step),)
        finally:
            self._running = None

    def explain(self, fault: Fault) -> Cause | None:
        """Answer for a step that no evaluation shows to be bad, in which a replay would find nothing."""
        return fault.report.details.get("cause_of_undone") if fault.report else None

    def act(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        if self._running and self._running.optimizer is optimizer and decision.update != "apply":
            self._running.before.restore()


def _has_torchs_step(optimizer: Any) -> bool:
    step = getattr(type(optimizer), "step", None)
    return getattr(step, "__module__", "").startswith("torch.optim.")
