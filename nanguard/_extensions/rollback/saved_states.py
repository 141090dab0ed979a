"""Copies of the training state in host memory, to which a rollback or a rewind returns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nanguard._core.buffers import is_rebuilt_cache, put_back
from nanguard._core.copies import Slot, TensorCopy, is_copyable
from nanguard._core.guarded_optimizer import parameters_of
from nanguard._core.kernels import local
from nanguard._core.training import Training
from nanguard._extensions.rollback.host_copy import HostCopy
from nanguard._extensions.rollback.schedules import SavedSchedule, Schedules

Buffers = Iterable[tuple[Slot, TensorCopy]]


class SavedWeights:
    """A host copy of the parameters and the buffers, which is all that a forward reads."""

    def __init__(self, training: Training, buffers: Buffers) -> None:
        self._training = training
        self._parameters = {id(parameter): HostCopy(parameter) for parameter in training.parameters}
        self._buffers = {slot: _on_host(saved) for slot, saved in buffers}

    def fit(self) -> bool:
        """Return whether the shapes are still the same. FSDP 1 leaves some gathered after a validation."""
        return all(each.fits() for each in self._parameters.values())

    @torch.no_grad()
    def restore(self) -> None:
        for module in self._training.fsdp2:
            module.reshard()  # type: ignore[operator]
        for parameter in self._parameters.values():
            parameter.restore()
        put_back((slot, saved) for slot, saved in self._buffers.items() if not is_rebuilt_cache(slot, saved))
        if self._training.engine:
            self._training.engine.drop_gathered_weights()


class SavedState:
    """A host copy of the whole training state, after so many ``updates``, and before the messages' ``step``.

    Schedulers, the loss scaler and weight averages move only after the update, so they are saved at the next
    step, by ``complete``. ``rewind_point`` is what the rewinder knows of a state that it may return to.
    """

    def __init__(
        self, training: Training, buffers: Buffers, step: int, updates: int, rewind_point: Any
    ) -> None:
        self._training, self.step, self.updates, self.rewind_point = training, step, updates, rewind_point
        self.weights = SavedWeights(training, buffers)
        self._masters = {id(each): HostCopy(each) for each in _master_weights(training)}
        self._optimizer_states = [
            (layer, {key: HostCopy(entry) for key, entry in layer.state.items()})
            for layer in _stateful(training)
        ]
        self.schedule: SavedSchedule | None = None

    def complete(self, schedule: SavedSchedule) -> None:
        training, self.schedule = self._training, schedule
        self._scaler = (training.scaler, HostCopy(training.scaler.state_dict())) if training.scaler else None
        self._averages = HostCopy([[*each.parameters(), *each.buffers()] for each in training.averages])

    @torch.no_grad()
    def restore(self) -> None:
        assert self.schedule is not None
        for copy in (*self._masters.values(), self._averages):
            copy.restore()
        self.weights.restore()
        for layer, entries in self._optimizer_states:
            layer.state.clear()
            layer.state.update((key, entry.restore()) for key, entry in entries.items())
        if self._scaler:
            self._scaler[0].load_state_dict(self._scaler[1].restore())
        self.schedule.restore()


class SavedStates:
    """The saved states, oldest first: the newest for a rollback, and up to two for a rewind."""

    def __init__(self, training: Training) -> None:
        self._training, self._schedules = training, Schedules(training)
        self.all: list[SavedState] = []

    @property
    def for_rewind(self) -> list[SavedState]:
        return [state for state in self.all if state.rewind_point is not None]

    def save(self, buffers: Buffers, step: int, updates: int, rewind_point: Any = None) -> None:
        """Add the present state. The states that it replaces are freed first, to keep the peak low."""
        self.all = self.for_rewind if rewind_point is None else self.for_rewind[-1:]
        self.all.append(SavedState(self._training, buffers, step, updates, rewind_point))

    def before_update(self) -> None:
        """Complete the newest state, and carry over to all what the loop has done to the settings."""
        by_hand = self._schedules.set_by_hand()
        for state in self.all:
            if state.schedule is None:
                state.complete(self._schedules.save())
            elif by_hand is None:
                state.schedule = self._schedules.save()
            else:
                for group, name in by_hand:
                    state.schedule.adopt(group, name)

    def after_update(self) -> None:
        self._schedules.note_update()

    def restore(self, state: SavedState) -> None:
        """Return to a state, and forget the later ones."""
        del self.all[self.all.index(state) + 1 :]
        state.restore()
        self._schedules.note_update()


def _master_weights(training: Training) -> list[Tensor]:
    """List the tensors that an inner optimizer updates in place of the model's own."""
    found = [parameter for layer in training.layers() for parameter in parameters_of(layer)]
    found += training.engine.master_weights() if training.engine else []
    return [each for each in found if id(each) not in training.names]


def _stateful(training: Training) -> Iterable[Any]:
    """List one optimizer for each ``state``, which a wrapper may share with the optimizer in it."""
    layers = (layer for layer in training.layers() if isinstance(getattr(layer, "state", None), dict))
    return {id(layer.state): layer for layer in layers}.values()


def _on_host(saved: TensorCopy) -> TensorCopy:
    value = saved.value
    if value is None or not is_copyable(value):
        return TensorCopy(saved.tensor)
    return TensorCopy(saved.tensor, local(value).detach().to("cpu", copy=True))
