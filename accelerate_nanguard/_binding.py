"""Ties the core to one Accelerator, and to whatever that has prepared so far."""

from __future__ import annotations

import json
import operator
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accelerate_nanguard import _internals
from accelerate_nanguard._logs import AcceleratorLogs
from nanguard._guard import Core
from nanguard._hooks.gate import Gate
from nanguard._hooks.patches import Patches, WeakHook
from nanguard._incident import refusal
from nanguard._record.recorder import Recorder
from nanguard._setup import Setup

STATE_FILE = "nanguard_state.json"
_PREPARE_IT = "Pass it to accelerator.prepare"
_bindings: weakref.WeakSet[Binding] = weakref.WeakSet()


def binding_of(accelerator: Any) -> Binding | None:
    return next((binding for binding in _bindings if binding.accelerator is accelerator), None)


class Binding:
    def __init__(self, accelerator: Any, ledger: Recorder, is_launchers: bool) -> None:
        _internals.refuse_unsupported(accelerator)
        self.accelerator, self.ledger, self.is_launchers = accelerator, ledger, is_launchers
        self._core: weakref.ref[Core] | None = None
        self.unprepared_models: list[nn.Module] = []
        self.before_prepare: Callable[[], None] | None = None
        self._guarded: list[Any] = []
        self._preparing = False
        self._until_prepared: Patches | None = None
        self.patches = patches = Patches()
        ledger.destination = self._logs = AcceleratorLogs(accelerator, ledger, is_launchers)
        wrappers: dict[Callable[..., Any], tuple[str, ...]] = {
            self._prepare: ("prepare", "prepare_model", "prepare_optimizer", "prepare_scheduler"),
            self._backward: ("backward",),
            self._clip_norm: ("clip_grad_norm_",),
            self._clip: ("clip_grad_value_",),
            self._save_state: ("save_state",),
            self._save: ("save_model", "save"),
            self._free_memory: ("free_memory",),
            self._logs.log: ("log",),
            self._logs.end_training: ("end_training",),
        }
        for wrapper, names in wrappers.items():
            for name in names:
                patches.wrap(accelerator, name, wrapper)
        # Not register_for_checkpointing: guarded and unguarded checkpoints would refuse each other.
        patches.on_undo(accelerator.register_save_state_pre_hook(WeakHook(self._on_save)).remove)
        patches.on_undo(accelerator.register_load_state_pre_hook(WeakHook(self._on_load)).remove)
        _bindings.add(self)

    @property
    def core(self) -> Core | None:
        """The optimizers keep it alive, so it goes when they do, and no sooner."""
        return self._core() if self._core else None

    def remove(self) -> None:
        _bindings.discard(self)
        self._release()
        self.patches.undo()
        self.ledger.finish()

    def _release(self) -> None:
        for patches in (self.core and self.core.patches, self._until_prepared):
            if patches:
                patches.undo()
        self._core = self._until_prepared = None
        self._guarded = []

    def _free_memory(self, original: Callable[..., Any], *objects: Any) -> Any:
        self.unprepared_models, self._guarded = [], []
        return original(*objects)

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._preparing:
            return original(*args, **kwargs)
        if action := self.before_prepare:
            self.before_prepare = None
            action()
        self._preparing = True
        try:
            prepared = original(*args, **kwargs)
        finally:
            self._preparing = False
        self.sync()
        return prepared

    def sync(self) -> None:
        """Guard what is prepared now."""
        models, optimizers, schedulers = _internals.prepared(self.accelerator)
        models += [model for model in self.unprepared_models if model not in models]
        wanted = [*models, *optimizers, *schedulers]
        if not optimizers or (
            len(wanted) == len(self._guarded) and all(map(operator.is_, wanted, self._guarded))
        ):
            return
        self._release()
        _internals.refuse_unsupported(self.accelerator)
        setup = Setup(models, optimizers, scaler=self.accelerator.scaler, schedulers=schedulers)
        core = Core(self.ledger, setup, trips_on_clipping=True)
        Gate(core).refuse_other_optimizers(_PREPARE_IT)
        core.follow_forwards()
        for optimizer in optimizers:
            _internals.report_skips(optimizer, core)
        self._core, self._guarded = weakref.ref(core), wanted

    def _backward(self, original: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        if self.core is not None:
            with self.core.backward_of(loss):
                return original(loss, **kwargs)
        if self._until_prepared is None and not self.is_launchers:  # the launcher says so at the end
            self._until_prepared = Patches()
            self._until_prepared.on_undo(
                register_optimizer_step_pre_hook(WeakHook(self._unprepared_step)).remove
            )
        return original(loss, **kwargs)

    def _unprepared_step(self, optimizer: Any, *_: Any) -> None:
        self._release()
        raise refusal(f"this {type(optimizer).__name__}", f"no optimizer has been prepared. {_PREPARE_IT}")

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.core is not None:
            self.core.look_once()
        return original(*args, **kwargs)

    def _clip_norm(
        self, original: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        norm = self._clip(original, parameters, max_norm, norm_type)
        if self.core and self.core.inspector.norm is None and norm_type == 2 and type(norm) is Tensor:
            self.core.inspector.norm = partial(
                float, norm
            )  # of shards, the guard would need a collective for it
        return norm

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.core is not None:
            self.core.audit()
        return original(*args, **kwargs)

    def _save_state(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Not a pre-hook, which runs only after old checkpoints have been rotated out."""
        if self.core is not None:
            # Every rank has to save a sharded state. Any other is often saved by the main process alone.
            self.core.audit(together=self.core.setup.is_sharded)
        return original(*args, **kwargs)

    def _on_save(self, models: Any, weights: Any, folder: str) -> None:
        each_node = self.accelerator.project_configuration.save_on_each_node
        if self.accelerator.is_local_main_process if each_node else self.accelerator.is_main_process:
            self.write_state(folder)

    def _on_load(self, models: Any, folder: str) -> None:
        self.read_state(folder)

    def write_state(self, folder: str | Path) -> None:
        Path(folder, STATE_FILE).write_text(json.dumps(self.ledger.tally.state_dict()))

    def read_state(self, folder: str | Path) -> None:
        path = Path(folder, STATE_FILE)
        if path.exists():
            try:
                self.ledger.tally.load_state_dict(json.loads(path.read_bytes()))
            except ValueError as error:
                raise ValueError(
                    f"{path}: {error}. Delete that file to resume with fresh counters."
                ) from error
