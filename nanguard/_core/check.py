"""The check that every step takes: one pass over the gradients, one read, and on several ranks one sum.

It tells only whether a step is suspect. A suspect step is then counted closely, in ``gradients.py``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor
from torch.linalg import vector_norm

from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import SAFE, magnitudes, stack
from nanguard._core.ranks import Check
from nanguard._core.training import Training
from nanguard._torch.tensors import joined, products


def check_step(training: Training, optimizer: GuardedOptimizer, is_suspect: bool, wants_norm: bool) -> Check:
    """Return whether the step is suspect on any rank, and if not, its gradients' norm before clipping.

    Every rank must call it. ``is_suspect`` is what this rank knows already. Without ``wants_norm``, the norm
    is known only if it comes at no cost.
    """
    ranks, step = training.ranks, optimizer.step
    if is_suspect:
        return ranks.combine(Check(True, None, step.tally))
    gradients = optimizer.gradients()
    # What is read together with the gradients, and is no part of their norm.
    others = [*step.flags] if step.unread_norm is None else [step.unread_norm, *step.flags]
    for backward in step.backwards:
        others += backward.losses
    scale = None  # the loss scale, if the gradients still hold it
    if training.scaler:
        others += [flag * (2 * SAFE) for flag in optimizer.overflow_flags()]
        scale = optimizer.scale_in_gradients()
    if not (gradients or others):
        return ranks.combine(Check(False, 0.0, step.tally))

    # For a small model whose norm is not wanted, one number is the whole check.
    if optimizer.is_small and scale is None and not wants_norm:  # noqa: SIM102
        if (flat := joined(gradients + others)) is not None:
            return ranks.combine(Check(not vector_norm(flat).item() < SAFE, step.norm, step.tally))

    # The vector has the gradients' magnitudes, then those of the others, and last the scale.
    others += [] if scale is None else [scale]
    vector, are_norms = norm_shares(training, optimizer, gradients, others, wants_norm and step.norm is None)
    count = vector.numel() - len(others)
    if ranks.size > 1 and not vector.is_cpu:  # so that the sum over the ranks is all that is read
        vector = vector.float()
        norm = vector_norm(vector[:count])
        norm = norm if scale is None else norm / vector[-1]
        if step.unread_norm is not None:
            norm = norm.maximum(vector[count] / ranks.root_of_size)
        return ranks.combine_on_device((vector < SAFE).all(), norm.clamp(min=step.norm or 0.0), step.tally)
    sizes = vector.tolist()
    if not sum(sizes) < SAFE:  # as a NaN is not
        return ranks.combine(Check(True, None, step.tally))
    now = math.hypot(*sizes[:count]) / (1.0 if scale is None else sizes[-1] or 1.0)
    if step.unread_norm is not None:
        now = max(now, sizes[count] / ranks.root_of_size)
    return ranks.combine(Check(False, max(now, step.norm or 0.0) if are_norms else step.norm, step.tally))


def norm_shares(
    training: Training,
    optimizer: GuardedOptimizer,
    gradients: list[Tensor],
    others: Sequence[Tensor],
    exact: bool,
) -> tuple[Tensor, bool]:
    """Return one vector of magnitudes, and whether they are norms. Nothing is read from the device.

    Those of the gradients come first. They are weighted so that their squares, summed over all ranks, give
    the squared norm, however many ranks hold a copy. Then comes one for each of ``others``. A magnitude may
    be the largest element, where that is faster to find, unless ``exact`` asks for norms.
    """
    if optimizer.is_small and (flat := joined(gradients)) is not None:
        gradients = [flat.float()]
    is_alone, count = training.ranks.size == 1, len(gradients)
    # A rank cannot tell whether the others' magnitudes are norms, so on several ranks all must be.
    scalars, are_norms = magnitudes([*gradients, *others], exact or not is_alone)
    if gradients and training.meshes:
        weighted = products(list(scalars[:count]), [training.copies(each) ** -0.5 for each in gradients])
        scalars = [*weighted, *scalars[count:]]
    vector = stack(scalars)
    vector = vector.detach() if vector.requires_grad else vector
    if gradients and not (is_alone or training.meshes):
        vector[:count].mul_(training.copies(gradients[0]) ** -0.5)
    return vector, are_norms
