"""The line that says what is guarded. It waits for training, as set-up replaces one guard by another."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from nanguard._adapter import Attachment, Logbook, Options, is_a, unwrap_optimizer, unwrapped

_FRAMEWORKS = {
    "LightningOptimizer": "Lightning",
    "AcceleratedOptimizer": "Accelerate",
    "_FabricOptimizer": "Fabric",
    "BasePolicy": "stable-baselines3",
}


def _kinds(things: Iterable[Any]) -> str:
    counts = Counter(type(each).__name__ for each in things)
    return " and ".join(name if n == 1 else f"{n} x {name}" for name, n in counts.items())


def _describe(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> str:
    trained = {unwrapped(each): None for each in models if any(p.requires_grad for p in each.parameters())}
    ways = (
        way for name, way in _FRAMEWORKS.items() if any(is_a(each, name) for each in (*optimizers, *models))
    )
    what = _kinds(map(unwrap_optimizer, optimizers)) + (f" on {_kinds(trained)}" if trained else "")
    return f"{what} ({next(ways, 'plain torch')})"


class Announcement:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        options = Options.parse(flags)
        self._flags = {name: getattr(options, name) for name in flags if name != "log_dir"}
        self._due: weakref.WeakKeyDictionary[Attachment, tuple[Logbook, str]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def add(
        self, attachment: Attachment, logbook: Logbook, models: Sequence[nn.Module], optimizers: Sequence[Any]
    ) -> None:
        text = _describe(models, optimizers)
        if unused := [name for name, value in self._flags.items() if getattr(logbook.options, name) != value]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
            text += f" with the script's own guard, which ignores {flags}"
        self._due[attachment] = logbook, text

    def make(self) -> bool:
        """Returns whether any guard has begun since the latest call."""
        due = [each for attachment, each in self._due.items() if attachment.is_open]
        self._due.clear()
        if new := [text for _, text in due if text not in self._said]:
            self._said.update(new)
            logbook, _ = due[0]
            logbook.warn(tuple(new), f"guarding {'; '.join(new)}")
        return bool(due)
