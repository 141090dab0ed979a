"""Defines ``protect``, the guard for a loop of your own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nanguard._api.guard import Guard
from nanguard._core.attachment import Attachment
from nanguard._core.guard import Origin
from nanguard._options import takes_options
from nanguard._torch.modules import is_a


@takes_options
def protect(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scaler: Any = None,
    process_group: Any = None,
    **options: Any,
) -> Guard:
    """Guard a plain torch or Fabric loop: from now on, ``optimizer.step()`` skips a bad step on all ranks.

    Call it once, before the loop. A scheduler or EMA that the loop steps by itself still advances after a
    skip, unless the loop checks ``guard.step_was_skipped``.

    Args:
        model: The model, with or without its DDP or FSDP wrapper. Put several in an ``nn.ModuleDict``.
        optimizer: The optimizer, or a list of all that train the model.
        scaler: The loop's ``GradScaler``, which must be passed if there is one. Fabric's is found.
        process_group: The ranks that must agree. By default the model's DDP or mesh group, else the world.
        **options: The options that every integration takes, such as ``log_dir`` and ``policy``.

    Returns:
        The guard. You need not keep it, as the optimizer does.

    Raises:
        RuntimeError: If this set-up cannot be guarded. The message gives the reason.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer)
        >>> model(torch.tensor([[1.0, torch.nan]])).mean().backward()
        >>> optimizer.step()
        >>> guard.step_was_skipped, bool(model.weight.isfinite().all())
        (True, True)
    """
    guard = Guard(options, Origin.PROTECT)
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
        guard._state,  # noqa: SLF001
        [model],
        optimizers,
        advice="Give protect a list of all the optimizers",
        follows=[model],
        scaler=scaler,
        process_group=process_group,
    )
    return guard
