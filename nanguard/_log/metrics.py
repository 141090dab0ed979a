"""Presents the counters as torchmetrics. It is a module of its own because that is slow to import."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from nanguard._log.counters import Counters


class Reading(Metric):
    """A read-only view of one counter. It has nothing to sync, so one rank alone may compute it."""

    full_state_update = False

    def __init__(self, counters: Counters, key: str) -> None:
        super().__init__(sync_on_compute=False)
        self.counters, self.key = counters, key

    def _wrap_compute(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return compute  # without the cache, which only update() would clear

    def update(self) -> None:
        """Do nothing: the guard does the counting."""

    def compute(self) -> Tensor:
        value = getattr(self.counters, self.key)
        return torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu"
        )


def as_metrics(counters: Counters) -> MetricCollection:
    return MetricCollection({key: Reading(counters, key) for key in counters.values()}, compute_groups=False)
