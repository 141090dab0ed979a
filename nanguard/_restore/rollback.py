"""Copies of the training state in host memory, to which a rollback or a rewind returns."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from nanguard._measure.kernels import local
from nanguard._restore.buffers import is_rebuilt_cache, put_back
from nanguard._restore.copies import Key, Saved, refill
from nanguard._setup import Setup, alive, layers_of, parameters_of
from nanguard._tree import rebuild

_SEARCHES = 2  # for schedulers: the loop may build one just after the first step


class _Held:
    """A tensor and a host copy of this rank's part of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.copy = local(tensor).detach().to("cpu", copy=True)

    def put_back(self) -> Tensor:
        target = local(self.tensor)
        if target.layout is torch.strided:
            refill([Saved(self.tensor, self.copy)])
        else:
            target.data = self.copy.to(target.device, copy=True)
        return self.tensor


def _hold(value: Any) -> Any:
    return rebuild(value, lambda leaf: _Held(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf))


def _release(value: Any) -> Any:
    """The held value again, sharing nothing with the copy, so that it can be restored any number of times."""
    return rebuild(value, lambda leaf: leaf.put_back() if isinstance(leaf, _Held) else copy.deepcopy(leaf))


class Weights:
    """The parameters and the buffers: all that a forward reads."""

    def __init__(self, setup: Setup, buffers: Iterable[tuple[Key, Saved]]) -> None:
        self._setup = setup
        self._parameters = [_Held(parameter) for parameter in setup.parameters]
        self._buffers = [(key, _on_host(saved)) for key, saved in buffers]

    def fit(self) -> bool:
        """They do not if one was resized, or while FSDP 1 has some gathered after a validation."""
        return all(local(each.tensor).shape == each.copy.shape for each in self._parameters)

    @torch.no_grad()
    def put_back(self) -> None:
        for module in self._setup.fsdp2:
            module.reshard()  # type: ignore[operator]
        for held in self._parameters:
            held.put_back()
        put_back((key, saved) for key, saved in self._buffers if not is_rebuilt_cache(key, saved))
        if self._setup.engine:
            self._setup.engine.drop_gathered_weights()


class State:
    """It is saved in two parts, because schedulers, the scaler and averages move only after the update."""

    def __init__(self, setup: Setup, buffers: Iterable[tuple[Key, Saved]]) -> None:
        self._setup, self._layers = setup, _layers(setup)
        self.weights = Weights(setup, buffers)
        masters = [parameter for layer in self._layers for parameter in parameters_of(layer)]
        masters += setup.engine.master_weights() if setup.engine else []
        known = set(map(id, setup.parameters))
        self._masters = [_Held(each) for each in {id(m): m for m in masters if id(m) not in known}.values()]
        states = {
            id(layer.state): layer for layer in self._layers if isinstance(getattr(layer, "state", 0), dict)
        }
        self._states = [(layer, _hold(layer.state)) for layer in states.values()]

    def save_followers(self, schedulers: Iterable[Any]) -> None:
        groups = [group for layer in self._layers for group in layer.param_groups]
        self._groups = [(group, _hold(_settings(group))) for group in groups]
        stateful = [*schedulers, *filter(None, [self._setup.scaler])]
        self._followers = [(each, _hold(each.state_dict())) for each in stateful]
        averaged = (
            t for average in self._setup.averages for t in (*average.parameters(), *average.buffers())
        )
        self._averages = [_Held(tensor) for tensor in averaged]

    @torch.no_grad()
    def restore(self) -> None:
        for held in (*self._masters, *self._averages):
            held.put_back()
        self.weights.put_back()
        for layer, state in self._states:
            layer.state.clear()
            layer.state.update(_release(state))
        for follower, state in self._followers:
            follower.load_state_dict(_release(state))
        for group, settings in self._groups:
            for name in _settings(group).keys() - settings.keys():
                del group[name]
            group.update(_release(settings))


class Saver:
    """Makes states, and completes each at the next step."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._schedulers = list(setup.schedulers)
        self._searches = 0
        self._incomplete: State | None = None

    def forget(self) -> None:
        self._incomplete = None

    def save(self, buffers: Iterable[tuple[Key, Saved]]) -> State:
        self._incomplete = State(self._setup, buffers)
        return self._incomplete

    def save_followers(self) -> None:
        state, self._incomplete = self._incomplete, None
        if state:
            self._find_schedulers()
            state.save_followers(self._schedulers)

    def _find_schedulers(self) -> None:
        """An optimizer does not know its schedulers, and a plain loop does not tell the guard."""
        if self._searches < _SEARCHES:
            self._searches += 1
            ours = {id(layer.param_groups) for layer in _layers(self._setup)}
            for scheduler in alive(LRScheduler):
                groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
                if id(groups) in ours and scheduler not in self._schedulers:
                    self._schedulers.append(scheduler)


def _layers(setup: Setup) -> list[Any]:
    return [layer for optimizer in setup.optimizers for layer in layers_of(optimizer)]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _on_host(saved: Saved) -> Saved:
    value = saved.value
    if value is None or value.layout is not torch.strided or torch.nn.parameter.is_lazy(value):
        return Saved(saved.tensor)
    return Saved(saved.tensor, local(value).detach().to("cpu", copy=True))
