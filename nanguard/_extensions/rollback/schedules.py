"""Saves and restores the optimizers' settings, such as the learning rate, and their schedulers.

A rollback takes back what the optimizer and its schedulers did to the settings. It must not take back what
the loop did by hand, such as lowering the rate, so this module tells the two apart at every step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from nanguard._core.training import Training, alive, layers_of
from nanguard._extensions.rollback.host_copy import HostCopy
from nanguard._patches import Patches
from nanguard._torch.tensors import version

Group = dict[str, Any]  # one of an optimizer's ``param_groups``
_ABSENT = object()
_MOMENTUM = ("momentum", "betas")  # what cyclic schedulers set beside the rate


@dataclass
class SavedSchedule:
    """The settings of every parameter group, and the state of every scheduler, at one moment."""

    settings: list[tuple[Group, dict[str, HostCopy]]]  # each group, and its values by name
    schedulers: list[tuple[Any, HostCopy]]  # each scheduler, and its state_dict

    def restore(self) -> None:
        for scheduler, state in self.schedulers:
            scheduler.load_state_dict(state.restore())
        for group, settings in self.settings:
            for name in _settings(group).keys() - settings.keys():
                del group[name]
            group.update({name: value.restore() for name, value in settings.items()})

    def adopt(self, changed: Group, name: str) -> None:
        """Make a setting's present value the one that is restored."""
        for group, settings in self.settings:
            if group is changed and name in group:
                settings[name] = HostCopy(group[name])
            elif group is changed:
                settings.pop(name, None)


class Schedules:
    """Knows the schedulers, and what each group's settings were after the latest update."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._schedulers = list(training.schedulers)
        self._has_searched = False
        self._unexplained = 0  # steps with a change that no known scheduler made, since one was last found
        self.note_update()

    def _groups(self) -> list[Group]:
        return [group for layer in self._training.layers() for group in layer.param_groups]

    def save(self) -> SavedSchedule:
        if not self._has_searched:
            self._find_schedulers()
        return SavedSchedule(
            [
                (group, {name: HostCopy(x) for name, x in _settings(group).items()})
                for group in self._groups()
            ],
            [(scheduler, HostCopy(scheduler.state_dict())) for scheduler in self._schedulers],
        )

    def note_update(self) -> None:
        """Remember the settings as an update or a rollback has left them."""
        self._after_update = [(group, _marks(group)) for group in self._groups()]
        self._epochs = [getattr(each, "last_epoch", None) for each in self._schedulers]

    def set_by_hand(self) -> list[tuple[Group, str]] | None:
        """List the settings that the loop has changed since the latest update.

        ``None`` means that there is a new group or scheduler, which no saved schedule would fit.
        """
        if list(map(id, self._groups())) != [id(group) for group, _ in self._after_update]:
            return None
        epochs = zip(self._schedulers, self._epochs, strict=False)
        stepped = [each for each, epoch in epochs if getattr(each, "last_epoch", None) != epoch]
        changes = []
        for group, before in self._after_update:
            now = _marks(group)
            changed = (name for name in now | before if now.get(name, _ABSENT) != before.get(name, _ABSENT))
            changes += [(group, name) for name in changed if not _is_scheduled(group, name, stepped)]
        self._unexplained += bool(changes)
        # A schedule that is written by hand changes the rate at every step, and must not cost a search each.
        if changes and self._unexplained.bit_count() == 1 and self._find_schedulers():
            return None
        return changes

    def _find_schedulers(self) -> bool:
        """Search the process, as an optimizer does not know its schedulers. Return whether one is new."""
        ours = set(map(id, self._groups()))
        new = [
            scheduler
            for scheduler in alive(LRScheduler)
            if ours.intersection(map(id, getattr(getattr(scheduler, "optimizer", None), "param_groups", ())))
            and scheduler not in self._schedulers
        ]
        self._schedulers += new
        self._has_searched, self._unexplained = True, 0 if new else self._unexplained
        return bool(new)


def _settings(group: Group) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _marks(group: Group) -> dict[str, Any]:
    return {name: _mark(value) for name, value in group.items() if name != "params"}


def _mark(value: Any) -> Any:
    """Return something that changes when a setting does, and that is compared with no device read."""
    if isinstance(value, Tensor):
        return id(value), version(value)
    if isinstance(value, tuple):
        return tuple(map(_mark, value))
    return value if isinstance(value, int | float | str) else id(value)


def _is_scheduled(group: Group, name: str, stepped: list[Any]) -> bool:
    """Return whether one of the schedulers that have just stepped gave a setting its present value."""
    if name in _MOMENTUM:
        return any(getattr(each, "cycle_momentum", False) for each in stepped)
    rate = group.get("lr")
    if isinstance(rate, Tensor):  # on torch 2.6, SequentialLR makes it one tensor with initial_lr
        return bool(stepped) and group.get(name) is rate
    # A scheduler's state holds the rates that it set last. Not every class has get_last_lr.
    return name == "lr" and any(rate in vars(each).get("_last_lr", [rate]) for each in stepped)


class LoweredRate:
    """Lowers the learning rate for the length of one update, so that no scheduler sees or undoes it."""

    def __init__(self, training: Training, patches: Patches) -> None:
        self._lowered: list[tuple[dict[str, Any], Any, Any]] = []  # each group, its rate, and the lower one
        patches.on_undo(self.put_back)
        if training.engine:  # whose own step goes on to the scheduler's
            patches.wrap(training.engine.optimizer, "step", self._step)

    def lower(self, optimizer: Any, factor: float) -> None:
        self.put_back()  # the latest update may have raised
        layers = layers_of(optimizer)
        for group in {id(group): group for layer in layers for group in layer.param_groups}.values():
            if (rate := group.get("lr")) is not None:
                group["lr"] = rate * factor
                self._lowered.append((group, rate, group["lr"]))

    def put_back(self) -> None:
        while self._lowered:
            group, rate, lowered = self._lowered.pop()
            if group["lr"] is lowered:
                group["lr"] = rate

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self.put_back()
