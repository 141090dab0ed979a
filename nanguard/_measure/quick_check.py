"""The test that every step takes: one pass over the gradients, one read, and on several ranks one sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nanguard._measure.kernels import SAFE, magnitudes, stack
from nanguard._torch import optim
from nanguard._torch.tensors import joined, products
from nanguard._training import Setup

if TYPE_CHECKING:
    from nanguard._measure.gradients import PendingStep

SUSPECT = math.inf


class GradientSizes(NamedTuple):
    """The gradients as a backward left them. It stays on the device until the step."""

    sizes: Tensor  # one scalar for each, in the order of ``Step.left``
    are_norms: bool
    lengths: list[int] | None = None  # if ``sizes`` holds all their elements instead, as for a small model


def shares(
    setup: Setup, index: int, gradients: list[Tensor], others: Sequence[Tensor] = (), exact: bool = False
) -> tuple[Tensor, bool]:
    """Return numbers that over all ranks make up the norm, then one for each other."""
    if setup.is_small[index] and (flat := joined(gradients)) is not None:
        gradients = [flat.float()]
    is_alone, count = setup.ranks.size == 1, len(gradients)
    # A rank cannot tell whether the others are exact.
    scalars, are_norms = magnitudes([*gradients, *others], exact or not is_alone)
    if gradients and setup.meshes:
        weighted = products(list(scalars[:count]), [setup.copies(each) ** -0.5 for each in gradients])
        scalars = [*weighted, *scalars[count:]]
    vector = stack(scalars)
    vector = vector.detach() if vector.requires_grad else vector
    if gradients and not (is_alone or setup.meshes):
        vector[:count].mul_(setup.copies(gradients[0]) ** -0.5)
    return vector, are_norms


def glance_at(setup: Setup, index: int, gradients: list[Tensor]) -> GradientSizes:
    if setup.is_small[index] and (flat := joined(gradients)) is not None:
        flat = (flat.detach() if flat.requires_grad else flat).float()
        if setup.ranks.size > 1:
            flat.mul_(setup.ranks.size**-0.5)
        return GradientSizes(flat, True, list(map(Tensor.numel, gradients)))
    return GradientSizes(*shares(setup, index, gradients))


def scale_in(setup: Setup, index: int) -> Tensor | None:
    """The loss scale that an optimizer's gradients still hold."""
    found = setup.scaler
    return (
        None
        if found is None or optim.has_unscaled(found, setup.scaler_keys[index])
        else optim.scale_of(found)
    )


def overflow_flags(setup: Setup, index: int) -> list[Tensor]:
    return optim.overflow_flags(setup.scaler, setup.scaler_keys[index]) if setup.scaler else []


def screen(setup: Setup, step: PendingStep, is_suspect: bool, exact: bool) -> float | None:
    """The gradients' norm before clipping, ``None`` if unknown, or ``SUSPECT``: on all ranks alike."""
    gradients, others, glance, scale = setup.gradients(step.index), [], None, None
    for backward in step.backwards:
        others += backward.losses
        glance = backward.glance
    if setup.scaler:
        others += [flag * (2 * SAFE) for flag in overflow_flags(setup, step.index)]
        scale = scale_in(setup, step.index)
    if scale is not None:
        others.append(scale)
    elif glance is not None:
        others.append(glance.sizes)
    if is_suspect or not (gradients or others):
        return math.sqrt(setup.ranks.total(SUSPECT if is_suspect else 0.0))
    # For a small model whose norm is not wanted, or is known from the clip, one number is the whole test.
    is_quick = setup.is_small[step.index] and not exact and scale is None and (glance or step.norm)
    if is_quick and setup.ranks.size == 1 and (flat := joined(gradients + others)) is not None:
        return step.norm if torch.linalg.vector_norm(flat).item() < SAFE else SUSPECT
    vector, are_norms = shares(setup, step.index, gradients, others, exact and step.norm is None)
    count = vector.numel() - len(others)
    glanced = scale is None and glance is not None and glance.are_norms and step.norm is None
    if setup.ranks.size == 1:
        sizes = vector.tolist()
        if not sum(sizes) < SAFE:  # as a NaN is not
            return SUSPECT
        if not are_norms:
            return step.norm
        now = math.hypot(*sizes[:count]) / (1.0 if scale is None else sizes[-1] or 1.0)
        return max(now, sizes[-1] if glanced else step.norm or 0.0)
    # The same on the device, so that the ranks' sum is all that is read.
    vector = vector.float()
    is_safe, norm = (vector < SAFE).all(), torch.linalg.vector_norm(vector[:count])
    if scale is not None:
        norm = norm / vector[-1]
    elif glanced:
        norm = torch.maximum(norm, vector[-1])
    return math.sqrt(
        setup.ranks.total(norm.clamp(min=step.norm or 0.0).square().masked_fill(~is_safe, SUSPECT))
    )
