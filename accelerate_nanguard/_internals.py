"""Holds every use of the private parts of Accelerate and of the transformers Trainer."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nanguard._api import Attachment, GuardState, Patches, Refusal, alive, is_a

# The Trainer's methods that have no public counterpart.
SAVE_CHECKPOINT = "_save_checkpoint"
PUSH_CHECKPOINT = "_push_from_checkpoint"
RESUME = "_load_optimizer_and_scheduler"
EVALUATE_IN_TRAINING = "_evaluate"
AFTER_STEP = "_maybe_log_save_evaluate"


def refuse_unsupported(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.name) in ("XLA", "MEGATRON_LM"):
        raise Refusal(kind, "it reduces and steps where the guard cannot intervene. Train without the guard")
    in_backward = "it updates the weights during backward, before a step can be judged"
    if accelerator.has_lomo_optimizer:
        raise Refusal("LOMO", f'{in_backward}. Use one that steps afterwards, such as optim="adafactor"')
    if any(is_a(_innermost(each), "LayerWiseDummyOptimizer") for each in accelerator._optimizers):
        raise Refusal(
            "a layerwise optimizer",
            f'{in_backward}. Leave "_layerwise" out of its name, as in optim="galore_adamw", '
            "and load the model anew, as this one now has that optimizer's hooks",
        )


def _innermost(optimizer: Any) -> Any:
    return _innermost(optimizer.optimizer) if is_a(optimizer, "AcceleratedOptimizer") else optimizer


def follow_loaders(accelerator: Any, state: GuardState) -> Callable[[], None]:
    """Follow each prepared loader as it begins to iterate, and return the function that stops this.

    Loaders report to the gradient state, as does one from ``skip_first_batches``. That state belongs to the
    process, so it must not keep the guard alive.
    """
    patches, alive_state = Patches(), weakref.ref(state)

    def add(original: Callable[[Any], None], loader: Any) -> None:
        original(loader)
        if guard := alive_state():
            guard.events.follow_loader(loader)

    patches.wrap(accelerator.gradient_state, "_add_dataloader", add)
    return weakref.finalize(state, patches.undo)


def prepared(accelerator: Any) -> tuple[list[Any], list[Any], list[Any]]:
    return list(accelerator._models), list(accelerator._optimizers), list(accelerator._schedulers)


def report_skips(optimizer: Any, attachment: Attachment, state: GuardState) -> None:
    """Make a skip look native, which holds prepared schedulers and the Trainer's."""
    if attachment.training.engine:
        vars(optimizer)["__has_overflow__"] = True  # the wrapper then reports the engine's own flag
        return

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if optimizer.gradient_state.sync_gradients:  # without a scaler, nothing else clears the flag
            optimizer._is_overflow = state.decision.update == "skip" or (
                optimizer.scaler is not None and optimizer._is_overflow
            )
        return result

    attachment.patches.wrap(optimizer, "step", step)
    attachment.patches.on_undo(lambda: setattr(optimizer, "_is_overflow", False))


def run_folder(trainer: Any) -> str:
    """Return ``output_dir``, or the folder of the search's current trial."""
    return str(trainer._get_output_dir(trial=getattr(trainer, "_trial", None)))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def trainer_being_built() -> Any:
    """Find on the stack the Trainer that is making an Accelerator now, with no import of transformers."""
    frames = (each for each in _callers() if each.f_code.co_name == "create_accelerator_and_postprocess")
    return next((self for frame in frames if is_a(self := frame.f_locals.get("self"), "Trainer")), None)


def trainer_calling_back() -> tuple[Any, str | None]:
    """Find on the stack the Trainer, which callbacks are not told, and the checkpoint it resumed from."""
    for frame in _callers():
        if frame.f_code.co_varnames[:1] == ("self",) and is_a(frame.f_locals.get("self"), "Trainer"):
            return frame.f_locals["self"], frame.f_locals.get("resume_from_checkpoint")
    raise Refusal("from this list of callbacks", "no Trainer called it. Use NanGuardPlugin().attach(trainer)")


def trainer_of(accelerator: Any) -> Any:
    """Search the process for an Accelerator's Trainer, as the Accelerator does not know it."""
    if (kind := getattr(sys.modules.get("transformers.trainer"), "Trainer", None)) is None:
        return None
    return next((each for each in alive(kind) if vars(each).get("accelerator") is accelerator), None)
