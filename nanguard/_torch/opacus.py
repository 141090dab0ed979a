"""Opacus builds ``.grad`` inside its step, from per-sample gradients that it keeps on the parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from nanguard._torch.modules import is_a
from nanguard._tree import tensors_in


def is_private(optimizer: Any) -> bool:
    return is_a(optimizer, "DPOptimizer")


def gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each parameter with its per-sample gradients. Ghost clipping has only ``.grad``."""
    return [
        (parameter, gradient)
        for parameter in parameters
        for gradient in list(tensors_in(getattr(parameter, "grad_sample", None)))
        or tensors_in(parameter.grad)
    ]


def pass_over(optimizer: Any) -> None:
    """Use up the skipped step's place in a logical batch, or later ones would end in the wrong places."""
    optimizer._is_last_step_skipped = optimizer._check_skip_next_step()
