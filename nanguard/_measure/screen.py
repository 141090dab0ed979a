"""The test that every step takes: one pass over the gradients, one read, and on several ranks one sum."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nanguard._measure.kernels import SAFE, probe, stack
from nanguard._setup import Setup
from nanguard._step import Step
from nanguard._torch.tensors import products, without_autocast

SUSPECT = math.inf


def shares(
    setup: Setup, gradients: list[Tensor], others: Sequence[Tensor] = (), exact: bool = False
) -> tuple[Sequence[Tensor], bool]:
    """As ``probe``, with the gradients' scalars weighted so that over all ranks they make up the norm."""
    if setup.ranks.size == 1:
        return probe([*gradients, *others], exact)
    scalars, _ = probe([*gradients, *others], exact=True)  # a rank cannot tell whether the others are exact
    if gradients:
        copies = (
            map(setup.copies, gradients) if setup.meshes else [setup.copies(gradients[0])] * len(gradients)
        )
        weighted = products(list(scalars[: len(gradients)]), [each**-0.5 for each in copies])
        scalars = [*weighted, *scalars[len(gradients) :]]
    return scalars, True


def screen(
    setup: Setup, step: Step, scale: Tensor | None, alarms: list[Tensor], is_suspect: bool, exact: bool
) -> float | None:
    """The gradients' norm before clipping, ``None`` if it is not known, or ``SUSPECT``: on all ranks alike.

    ``scale`` is the factor that is in the gradients. ``alarms`` make the step suspect if they are large.
    """
    gradients = [gradient for _, gradient in setup.gradients(step.index)]
    others = [loss for backward in step.backwards for loss in backward.losses] + alarms
    if scale is not None:
        others.append(scale)
    if is_suspect or not (gradients or others):
        return math.sqrt(setup.ranks.total(SUSPECT if is_suspect else 0.0))
    scalars, are_norms = shares(setup, gradients, others, exact and step.norm is None)
    vector, count, end, glance = stack(scalars), len(gradients), len(scalars), step.glance
    glanced = glance is not None and glance.are_norms and step.norm is None
    if setup.ranks.size == 1:
        if glance is not None:
            with without_autocast():
                vector = torch.cat([vector, glance.sizes.to(vector.device)])
        sizes = vector.tolist()
        if not sum(sizes) < SAFE:  # as a NaN is not
            return SUSPECT
        if not are_norms:
            return step.norm
        now = math.hypot(*sizes[:count]) / (1.0 if scale is None else sizes[end - 1] or 1.0)
        return max(now, math.hypot(*sizes[end:]) if glanced else step.norm or 0.0)
    # The same on the device, so that the ranks' sum is all that is read.
    vector = vector.detach().float()
    is_safe, norm = (vector < SAFE).all(), torch.linalg.vector_norm(vector[:count])
    if scale is not None:
        norm = norm / vector[-1]
    if glance is not None:
        earlier = torch.linalg.vector_norm(glance.sizes.to(vector.device, torch.float32))
        is_safe, norm = is_safe & (earlier < SAFE), torch.maximum(norm, earlier) if glanced else norm
    return math.sqrt(
        setup.ranks.total(norm.clamp(min=step.norm or 0.0).square().masked_fill(~is_safe, SUSPECT))
    )
