"""Picks the newest clean checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nanguard._checkpoints._grouping import Checkpoint

_ARRAYS = (".npz", ".npy", ".pkl", ".pickle")
# A scale, and a place on it. Only places on one scale can be compared.
_Position = tuple[object, Any] | None


def newest_clean(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Steps, epochs and the numbers in names rule out older ones before times do, which copying changes."""
    left = [c for c in _candidates(checkpoints) if c.status == "clean"]
    # In `epoch_2_step_100` the step may count from the start of the epoch.
    by_epoch = all(c.name.step == c.step and c.name.epoch is not None for c in left if c.step is not None)
    left = _latest(left, lambda c: None if c.step is None else ("step", (by_epoch and c.name.epoch, c.step)))
    left = _latest(left, lambda c: None if c.epoch is None else ("epoch", c.epoch))
    left = _latest(left, lambda c: (c.name.series, c.name.numbers) if c.name.numbers else None)
    # Reversed, so that a tie goes to the name that sorts last.
    return max(reversed(left), key=lambda checkpoint: checkpoint.modified, default=None)


def _candidates(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Where a run saves models, a lone optimizer or an array of results is nothing to resume from."""
    files = [file for checkpoint in checkpoints for file in checkpoint.files]
    # A file that cannot be read may be the run's only model.
    if any(file.holds_model or (file.error and file.path.suffix not in _ARRAYS) for file in files):
        return [c for c in checkpoints if any(file.holds_model for file in c.files)]
    return [c for c in checkpoints if any(file.tensors for file in c.files)]


def _latest(checkpoints: list[Checkpoint], position: Callable[[Checkpoint], _Position]) -> list[Checkpoint]:
    """Those that nothing on their own scale comes after."""
    positions = [position(checkpoint) for checkpoint in checkpoints]
    last: dict[object, Any] = {}
    for scale, place in filter(None, positions):
        if scale not in last or place > last[scale]:
            last[scale] = place
    return [c for c, at in zip(checkpoints, positions, strict=True) if at is None or at[1] == last[at[0]]]
