"""Computes the statistics of raw batches in one pass, as a torchmetrics metric."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric


class FiniteStats(Metric):
    """A torchmetrics ``Metric`` for the min, max, mean and std of each dimension, over finite elements only.

    It works in float64. On a device that has none, such as Apple's MPS, it computes on the CPU, and its
    results are there too.

    Args:
        shape: The shape of the statistics. A batch ends in these dimensions, and all before them are rows.
            Where there are several, a 1 pools that axis too: ``(3, 1, 1)`` takes ``(batch, 3, H, W)``. It is
            not inferred, because a rank that sees no batch must still take part in the sync.
        **kwargs: Passed to ``torchmetrics.Metric``.

    Raises:
        ValueError: If ``shape`` is not positive integers.

    Examples:
        >>> import torch
        >>> from nanguard.stats import FiniteStats
        >>> metric = FiniteStats(2)
        >>> metric.update(torch.tensor([[1.0, torch.nan], [3.0, 5.0]]))
        >>> stats = metric.compute()
        >>> stats["mean"].tolist(), stats["nonfinite"].tolist()
        ([2.0, 5.0], [0, 1])
    """

    is_differentiable = False
    full_state_update = False

    moments: Tensor  # For each dimension: finite count, mean, squared deviations, min, max, non-finite count.
    rows: Tensor

    def __init__(self, shape: int | Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise ValueError(f"shape must be positive integers, such as 7 or (3, 1, 1), got {shape!r}")
        self._shape = tuple(int(size) for size in sizes)
        zeros = torch.zeros(self._shape, dtype=torch.float64, device="cpu")
        empty = _pack(zeros, zeros, zeros, zeros + math.inf, zeros - math.inf, zeros)
        # One state, as torchmetrics reduces each on its own and a variance merges only along with its mean.
        rows = torch.tensor(0)
        self.add_state("moments", empty.to(rows.device), dist_reduce_fx=_merge_all)
        self.add_state("rows", rows, dist_reduce_fx="sum")

    def update(self, batch: Any) -> None:
        """Add a batch to the statistics.

        Args:
            batch: A tensor on any device, an array or a list, whose last dimensions are ``shape``.

        Raises:
            ValueError: If the batch has another shape, or is complex.
        """
        values = self._as_rows(batch)
        self.rows = self.rows + len(values)
        if values.numel() == 0:
            return
        axes = [0, *(axis + 1 for axis, size in enumerate(self._shape) if size == 1)]
        finite = values.isfinite()
        seen = finite.sum(axes, keepdim=True).double()
        low = values.where(finite, math.inf).amin(axes, keepdim=True)
        high = values.where(finite, -math.inf).amax(axes, keepdim=True)
        # Clamped so that rounding cannot give a constant dimension a std of 1e-17.
        mean = (
            (values.where(finite, 0.0).sum(axes, keepdim=True) / seen).clamp(low, high).where(seen > 0, 0.0)
        )
        squares = (values - mean).where(finite, 0.0).square().sum(axes, keepdim=True)
        left_out = values.numel() // seen.numel() - seen
        update = _pack(seen, mean, squares, low, high, left_out).squeeze(1)
        self.moments = _merge(self.moments.to(values.device), update).to(self.moments.device)

    def compute(self) -> dict[str, Tensor]:
        """Compute the statistics of all the batches so far, on all ranks.

        Returns:
            ``min``, ``max``, ``mean`` and the population ``std``, which are NaN in a dimension with no finite
            element. ``count`` is the number of rows, and ``nonfinite`` counts what each dimension left out.
        """
        device = _float64_device(self.moments.device)
        seen, mean, squares, low, high, left_out = self.moments.to(device).view(torch.float64)
        stats = {"min": low, "max": high, "mean": mean, "std": (squares / seen).sqrt()}
        stats = {name: values.where(seen > 0, math.nan) for name, values in stats.items()}
        return stats | {"count": self.rows.to(device, copy=True), "nonfinite": left_out.long()}

    def _as_rows(self, batch: Any) -> Tensor:
        """Validate a batch, and return it in float64 with one leading axis of rows."""
        # np.array copies, so that read-only and reversed arrays work, and keeps Python floats in float64.
        values = batch.detach() if isinstance(batch, Tensor) else torch.from_numpy(np.array(batch))
        if values.is_complex():
            raise ValueError(f"FiniteStats takes real numbers, got {values.dtype}")
        if self._shape == (1,) and values.ndim <= 1:
            values = values.reshape(-1, 1)
        lead = values.ndim - len(self._shape)
        if lead < 0 or not all(
            got == size or (size == 1 and len(self._shape) > 1)
            for got, size in zip(values.shape[lead:], self._shape, strict=True)
        ):
            raise ValueError(f"a batch must end in the shape {self._shape}, got {tuple(values.shape)}")
        values = values.reshape(math.prod(values.shape[:lead]), *values.shape[lead:])
        return values.to(_float64_device(self.moments.device)).double()


def _float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU if the device has no float64, as Apple's MPS has not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def _pack(*fields: Tensor) -> Tensor:
    # Kept as the bits of float64, so that `model.to(torch.bfloat16)` on the owning module cannot round them.
    return torch.stack(fields).view(torch.int64)


def _merge(first: Tensor, second: Tensor) -> Tensor:
    """Merge two packed states by Chan's parallel update."""
    seen_a, mean_a, squares_a, low_a, high_a, left_out_a = first.view(torch.float64)
    seen_b, mean_b, squares_b, low_b, high_b, left_out_b = second.view(torch.float64)
    seen = seen_a + seen_b
    share = seen_b / seen.clamp(min=1)
    delta = mean_b - mean_a
    return _pack(
        seen,
        mean_a + delta * share,
        squares_a + squares_b + (delta * share) * (delta * seen_a),
        torch.minimum(low_a, low_b),
        torch.maximum(high_a, high_b),
        left_out_a + left_out_b,
    )


def _merge_all(stacked: Tensor) -> Tensor:
    return functools.reduce(_merge, stacked.to(_float64_device(stacked.device))).to(stacked.device)
