"""The guard for any loop: plain torch, torchrun, Fabric, stable-baselines3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nanguard._facade import Facade
from nanguard._guard import Core
from nanguard._hooks.backward import AfterBackward
from nanguard._hooks.gate import Gate
from nanguard._hooks.watch import Function, watched
from nanguard._names import is_a
from nanguard._options import takes_options
from nanguard._setup import Setup


class Guard(Facade):
    """What ``protect`` returns."""

    _core: Core | None = None

    def _current_core(self) -> Core | None:
        return self._core

    def _attach(self, setup: Setup) -> None:
        self._core = core = Core(self._ledger, setup)
        Gate(core)
        core.follow_forwards()
        if setup.engine is None:  # DeepSpeed's gradients are whole only when it steps
            AfterBackward(core)

    def watch(self, function: Function) -> Function:
        """Show the guard the function that turns a batch into a loss, to check and to replay.

        The function must not step the optimizer. Under ``no_grad`` it is only called through.
        """
        return watched(function, self._current_core)

    def remove(self) -> None:
        """Take the guard off the model and the optimizer. The counters stay readable."""
        if self._core is not None:
            self._core.patches.undo()
            self._core = None
            self._ledger.finish()


@takes_options
def protect(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scaler: Any = None,
    process_group: Any = None,
    **options: Any,
) -> Guard:
    """Guard a training loop with no edit to it. The optimizer keeps the guard alive.

    A loop with a ``GradScaler`` must pass it. ``process_group`` defaults to the model's DDP or mesh
    group, and else to the world.
    """
    guard = Guard(options)
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not isinstance(model, nn.Module):
        raise TypeError(f"nanguard.protect: model must be a torch.nn.Module, not {type(model).__name__}")
    if not optimizers or not all(
        hasattr(each, "param_groups") and hasattr(each, "step") for each in optimizers
    ):
        raise TypeError(
            f"nanguard.protect: optimizer must be an optimizer or a list of them, not {optimizer!r}"
        )
    if scaler is None and is_a(first := optimizers[0], "_FabricOptimizer"):
        scaler = getattr(first._strategy.precision, "scaler", None)  # type: ignore[attr-defined]
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"nanguard.protect: scaler must be a GradScaler, not {type(scaler).__name__}")
    guard._attach(Setup([model], optimizers, scaler=scaler, process_group=process_group))
    return guard
