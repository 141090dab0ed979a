"""Every use of Accelerate's private parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard._guard import Core
from nanguard._incident import refusal


def refuse_unsupported(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.name) in ("XLA", "MEGATRON_LM"):
        raise refusal(kind, "it reduces and steps where the guard cannot intervene")
    if accelerator.has_lomo_optimizer:
        raise refusal("LOMO", "it updates the weights during backward")


def prepared(accelerator: Any) -> tuple[list[Any], list[Any], list[Any]]:
    return list(accelerator._models), list(accelerator._optimizers), list(accelerator._schedulers)


def report_skips(optimizer: Any, core: Core) -> None:
    """Make a skip look native, which holds prepared schedulers and the Trainer's."""
    if core.setup.engine:
        vars(optimizer)["__has_overflow__"] = True  # the wrapper then reports the engine's own flag
        core.setup.engine.mark(skipped=False)
        return

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if optimizer.gradient_state.sync_gradients:  # without a scaler, nothing else clears the flag
            optimizer._is_overflow = core.withheld or (
                optimizer.scaler is not None and optimizer._is_overflow
            )
        return result

    core.patches.wrap(optimizer, "step", step)
    core.patches.on_undo(lambda: setattr(optimizer, "_is_overflow", False))
