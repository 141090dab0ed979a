"""The guard for any loop: plain torch, torchrun, Fabric."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nanguard._adapter import Attachment, BaseGuard, Watchable, is_a, takes_options


class Guard(BaseGuard):
    """What ``protect`` returns."""

    _attached: Attachment | None = None

    def _attachment(self) -> Attachment | None:
        return self._attached

    def watch(self, function: Watchable) -> Watchable:
        """Show the guard the function that turns a batch into a loss, to check and to replay.

        The function must not step the optimizer. Under ``no_grad`` it is only called through, and in eval
        mode a non-finite loss is noted. Watch a ``DataLoader`` too, to learn guilty samples' indices.
        """
        return self._watch(function)

    def remove(self) -> None:
        """Take the guard off the model and the optimizer. The counters stay readable."""
        if self._attached is not None:
            self._attached.close()
            self._attached = None
            self._logbook.unfollow()
            self._logbook.finish()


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
        scaler = getattr(vars(first)["_strategy"].precision, "scaler", None)
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"nanguard.protect: scaler must be a GradScaler, not {type(scaler).__name__}")
    guard._attached = Attachment(  # noqa: SLF001
        guard._logbook,  # noqa: SLF001
        [model],
        optimizers,
        advice="Give protect a list of all the optimizers",
        follows=[model],
        scaler=scaler,
        process_group=process_group,
    )
    return guard
