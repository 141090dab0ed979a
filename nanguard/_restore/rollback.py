"""The last clean state, kept in host memory."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from nanguard._measure.kernels import local
from nanguard._restore.buffers import Key, put_back
from nanguard._restore.copies import Saved, refill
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


class Rollback:
    """Saves in two parts, because schedulers, the scaler and averages move only after the update."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._layers = [layer for optimizer in setup.optimizers for layer in layers_of(optimizer)]
        self._schedulers = list(setup.schedulers)
        self._searches = 0
        self.forget()

    def forget(self) -> None:
        self._weights: list[_Held] = []
        self._states: list[tuple[Any, Any]] = []
        self._followers_due = False

    def save(self, buffers: Iterable[tuple[Key, Saved]]) -> None:
        setup = self._setup
        self.forget()  # before the new copy is made
        weights = [*setup.parameters, *(p for layer in self._layers for p in parameters_of(layer))]
        weights += setup.engine.master_weights() if setup.engine else []
        self._weights = [_Held(weight) for weight in {id(w): w for w in weights}.values()]
        states = {
            id(layer.state): layer for layer in self._layers if isinstance(getattr(layer, "state", 0), dict)
        }
        self._states = [(layer, _hold(layer.state)) for layer in states.values()]
        self._buffers = [(key, _on_host(saved)) for key, saved in buffers]
        self._followers_due = True

    def save_followers(self) -> None:
        if not self._followers_due:
            return
        self._followers_due = False
        self._find_schedulers()
        groups = [group for layer in self._layers for group in layer.param_groups]
        self._groups = [(group, _hold(_settings(group))) for group in groups]
        stateful = [*self._schedulers, *filter(None, [self._setup.scaler])]
        self._followers = [(each, _hold(each.state_dict())) for each in stateful]
        averaged = (
            t for average in self._setup.averages for t in (*average.parameters(), *average.buffers())
        )
        self._averages = [_Held(tensor) for tensor in averaged]

    def _find_schedulers(self) -> None:
        """An optimizer does not know its schedulers, and a plain loop does not tell the guard."""
        if self._searches < _SEARCHES:
            self._searches += 1
            ours = {id(layer.param_groups) for layer in self._layers}
            for scheduler in alive(LRScheduler):
                groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
                if id(groups) in ours and scheduler not in self._schedulers:
                    self._schedulers.append(scheduler)

    @torch.no_grad()
    def restore(self) -> None:
        for held in (*self._weights, *self._averages):
            held.put_back()
        for layer, state in self._states:
            layer.state.clear()
            layer.state.update(_release(state))
        put_back(self._buffers)
        for follower, state in self._followers:
            follower.load_state_dict(_release(state))
        for group, settings in self._groups:
            for name in _settings(group).keys() - settings.keys():
                del group[name]
            group.update(_release(settings))
        if self._setup.engine:
            self._setup.engine.drop_gathered_weights()


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _on_host(saved: Saved) -> Saved:
    value = saved.value
    if value is None or value.layout is not torch.strided or torch.nn.parameter.is_lazy(value):
        return Saved(saved.tensor)
    return Saved(saved.tensor, local(value).detach().to("cpu", copy=True))
