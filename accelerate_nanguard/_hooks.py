"""Attaches the guard to one Accelerator, and to whatever that has prepared so far."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accelerate_nanguard import _internals
from accelerate_nanguard._logs import AcceleratorLogs
from nanguard._api import (
    Attachment,
    GuardState,
    Origin,
    Patches,
    Refusal,
    WeakHook,
    are_same,
    before_any_step,
    is_guarded,
)

_every: weakref.WeakSet[AcceleratorHooks] = weakref.WeakSet()


def hooks_of(target: Any) -> AcceleratorHooks | None:
    """Return the guard's hooks on an Accelerator or a Trainer, if there are any."""
    found = (each for each in _every if each.accelerator is target or each.trainer is target)
    return None if target is None else next(found, None)


def launchers_hooks() -> list[AcceleratorHooks]:
    return [each for each in _every if each.runs.from_launcher]


class PluginRuns:
    """The runs that one plugin guards. It keeps none of them alive, and they do not keep the plugin alive.

    Attributes:
        state: The plugin's options and records.
        from_launcher: Whether a launcher made the plugin.
        hooked: The hooks on each Accelerator.
        attachment: Returns the latest attachment, if that is alive.
    """

    def __init__(self, state: GuardState) -> None:
        self.state, self.from_launcher = state, state.origin is Origin.LAUNCHER
        self.hooked: weakref.WeakSet[AcceleratorHooks] = weakref.WeakSet()
        self.attachment: Callable[[], Attachment | None] = lambda: None  # the latest

    def remove_all(self) -> None:
        for hooks in list(self.hooked):
            hooks.remove()
        if attachment := self.attachment():  # its optimizers have outlived their Accelerator
            attachment.close()
            self.state.log.finish()
        self.attachment = lambda: None


class AcceleratorHooks:
    """The guard's hooks on one Accelerator, which keeps it alive. It attaches anew whenever more is prepared.

    Attributes:
        advice: How to bring one more optimizer under the guard.
        unprepared_models: Models to guard although this Accelerator has not prepared them.
        is_refused: Whether a launcher's guard has left what is prepared now alone.
        patches: What a Trainer's guard has changed, which ``remove`` undoes too.
    """

    def __init__(self, accelerator: Any, runs: PluginRuns, trainer: Any = None) -> None:
        self.runs, self.state, self.trainer = runs, runs.state, trainer
        self.accelerator: Any = None
        self.advice = "Pass it to accelerator.prepare"
        self.unprepared_models: list[nn.Module] = []
        self.patches = Patches()  # a Trainer's guard adds its own
        self._on_accelerator = Patches()
        self._repairs = Patches()  # they outlast the end of a run, after which the model may be evaluated
        self._attached: weakref.ref[Attachment] | None = None
        self._guarded: list[Any] = []
        self._ended: Attachment | None = None
        self._preparing = self.is_refused = False
        self._until_prepared: Patches | None = None
        self.move_to(accelerator)
        _every.add(self)
        runs.hooked.add(self)

    def move_to(self, accelerator: Any) -> None:
        """Hook an Accelerator in place of the present one. Each trial of a Trainer's search has its own."""
        _internals.refuse_unsupported(accelerator)
        for other in {hooks_of(accelerator), hooks_of(self.trainer)}:
            if other is None or other is self:
                continue
            if self.trainer and other.trainer and other.trainer is not self.trainer:
                other.leave()  # a Trainer's deep copy shares its Accelerator, so they take turns
            elif other.runs.from_launcher:
                other.remove()  # the script's own options win
            else:
                raise Refusal("an Accelerator twice", "it has a plugin already. Call its remove() first")
        self.leave()
        self.accelerator, patches = accelerator, self._on_accelerator
        self._logs = AcceleratorLogs(accelerator, self.state, self.runs.from_launcher)
        if self.trainer is None:
            self.state.log.backend = self._logs
        patches.on_undo(_internals.follow_loaders(accelerator, self.state))
        patches.on_undo(self.state.events.stop_following)
        wrappers: dict[Callable[..., Any], tuple[str, ...]] = {
            self._prepare: ("prepare", "prepare_model", "prepare_optimizer", "prepare_scheduler"),
            self._backward: ("backward",),
            self._save_state: ("save_state",),
            self._save: ("save_model", "save"),
            self._free_memory: ("free_memory",),
            self._logs.log: ("log",),
            self._end_training: ("end_training",),
        }
        for wrapper, names in wrappers.items():
            for name in names:
                patches.wrap(accelerator, name, wrapper)
        # Not register_for_checkpointing: guarded and unguarded checkpoints would refuse each other.
        patches.on_undo(accelerator.register_save_state_pre_hook(WeakHook(self._on_save)).remove)
        patches.on_undo(accelerator.register_load_state_pre_hook(WeakHook(self._on_load)).remove)

    @property
    def attachment(self) -> Attachment | None:
        """The hooks on what is prepared.

        The optimizers keep it alive, and after ``end_run`` it can only audit.
        """
        return self._attached() if self._attached else None

    def leave(self) -> None:
        self._release()
        self._on_accelerator.undo()
        self.accelerator = None

    def remove(self) -> None:
        _every.discard(self)
        self.runs.hooked.discard(self)
        self.leave()
        self.patches.undo()
        self.state.log.finish()

    def begin_run(self) -> None:
        if self._ended:
            self._release()
        self.state.begin_run()
        self.sync()

    def end_run(self) -> None:
        """Take the hooks off what is prepared now. Saving it is still refused if it is poisoned."""
        if attachment := self.attachment:
            attachment.close()
            self._ended = attachment
        self.state.log.finish()

    def _release(self) -> None:
        if attachment := self.attachment:
            attachment.close()
        if self._until_prepared:
            self._until_prepared.undo()
        self._repairs.undo()
        self._attached = self._until_prepared = self._ended = None
        self._guarded = []

    def _free_memory(self, original: Callable[..., Any], *objects: Any) -> Any:
        if self._ended:
            self._release()
        self.unprepared_models, self._guarded = [], []
        self.state.begin_run()
        return original(*objects)

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._preparing:
            return original(*args, **kwargs)
        before = _internals.prepared(self.accelerator)[1]
        self._preparing = True
        try:
            prepared = original(*args, **kwargs)
        finally:
            self._preparing = False
        # An evaluation prepares its model and its data too, and that begins no training.
        if not (self._ended and are_same(before, _internals.prepared(self.accelerator)[1])):
            self.sync()
        return prepared

    def sync(self) -> None:
        """Guard what is prepared now."""
        models, optimizers, schedulers = _internals.prepared(self.accelerator)
        models += [model for model in self.unprepared_models if model not in models]
        wanted = [*models, *optimizers, *schedulers]
        if not optimizers or are_same(wanted, self._guarded):
            return
        self._release()
        if self.runs.from_launcher and any(map(is_guarded, optimizers)):
            return  # the script has given them to protect
        self._guarded, self.is_refused = wanted, True
        try:
            with self.state.refusing():
                self._attach(models, optimizers, schedulers)
                self.is_refused = False
        except BaseException:
            self._guarded = []
            raise

    def _attach(self, models: list[Any], optimizers: list[Any], schedulers: list[Any]) -> None:
        _internals.refuse_unsupported(self.accelerator)
        self.state.events.use_models(models, self._repairs)
        attachment = Attachment(
            self.state,
            models,
            optimizers,
            advice=self.advice,
            follows=models,
            hides_validation=self.trainer is None,
            scaler=self.accelerator.scaler,
            schedulers=schedulers,
        )
        for optimizer in optimizers:
            _internals.report_skips(optimizer, attachment, self.state)
        self._attached = self.runs.attachment = weakref.ref(attachment)

    def _backward(self, original: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        if self._ended or self.attachment:
            return original(loss, **kwargs)
        if self._until_prepared is None and not self.runs.from_launcher:  # the launcher says so at the end
            self._until_prepared = Patches()
            self._until_prepared.on_undo(before_any_step.add(self._unprepared_step))
        return original(loss, **kwargs)

    def _unprepared_step(self, optimizer: Any, *_: Any) -> None:
        if not is_guarded(optimizer):
            message = f"this {type(optimizer).__name__} is not guarded, as no optimizer has been prepared"
            self.state.log.warn("unprepared", f"{message}. {self.advice}")

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if attachment := self.attachment:
            attachment.audit()
        return original(*args, **kwargs)

    def _save_state(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Audit before saving. A pre-hook would run only after old checkpoints have been rotated out."""
        if (attachment := self.attachment) is None:
            return original(*args, **kwargs)
        # Every rank has to save a sharded state. Any other is often saved by the main process alone.
        attachment.before_saving(together=attachment.training.is_sharded)
        folder = original(*args, **kwargs)
        self._note_checkpoint(folder)
        return folder

    def _note_checkpoint(self, folder: str | Path) -> None:
        """Automatic naming takes every folder beside its checkpoints for one, so the backup goes above."""
        is_automatic = self.accelerator.project_configuration.automatic_checkpoint_naming
        self.state.events.after_save(str(folder), str(self.accelerator.project_dir) if is_automatic else None)

    def _end_training(self, original: Callable[[], Any]) -> Any:
        try:
            if attachment := self.attachment:
                attachment.end_training(together=False)  # some scripts call it on the main process alone
        finally:
            result = self._logs.end_training(original)
        return result

    def _on_save(self, models: Any, weights: Any, folder: str) -> None:
        each_node = self.accelerator.project_configuration.save_on_each_node
        if self.accelerator.is_local_main_process if each_node else self.accelerator.is_main_process:
            self.state.write_state(folder)

    def _on_load(self, models: Any, folder: str) -> None:
        self.state.read_state(folder)
        self._note_checkpoint(folder)
