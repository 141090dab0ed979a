"""Every use of Accelerate's private parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard._adapter import Attachment, Logbook, refusal


def refuse_unsupported(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.name) in ("XLA", "MEGATRON_LM"):
        raise refusal(kind, "it reduces and steps where the guard cannot intervene")
    if accelerator.has_lomo_optimizer:
        raise refusal("LOMO", "it updates the weights during backward")


def prepared(accelerator: Any) -> tuple[list[Any], list[Any], list[Any]]:
    return list(accelerator._models), list(accelerator._optimizers), list(accelerator._schedulers)


def report_skips(optimizer: Any, attachment: Attachment, logbook: Logbook) -> None:
    """Make a skip look native, which holds prepared schedulers and the Trainer's."""
    if attachment.is_deepspeed:
        vars(optimizer)["__has_overflow__"] = True  # the wrapper then reports the engine's own flag
        return

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if optimizer.gradient_state.sync_gradients:  # without a scaler, nothing else clears the flag
            optimizer._is_overflow = logbook.step_was_withheld or (
                optimizer.scaler is not None and optimizer._is_overflow
            )
        return result

    attachment.patches.wrap(optimizer, "step", step)
    attachment.patches.on_undo(lambda: setattr(optimizer, "_is_overflow", False))
