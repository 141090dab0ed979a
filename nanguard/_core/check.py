"""The check that every step takes: one pass over the gradients, one read, and on several ranks one sum.

It tells only whether a step is suspect. A suspect step is then counted closely, by ``GradientTracker``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.linalg import vector_norm

from nanguard._core.kernels import SAFE, magnitudes, stack
from nanguard._core.training import Training
from nanguard._torch import optim
from nanguard._torch.tensors import joined, products

if TYPE_CHECKING:
    from nanguard._core.gradients import PendingStep

SUSPECT = math.inf  # stands for the norm of a step that needs a closer look


def norm_shares(
    training: Training,
    index: int,
    gradients: list[Tensor],
    others: Sequence[Tensor] = (),
    exact: bool = False,
) -> tuple[Tensor, bool]:
    """Return one vector of magnitudes, and whether they are norms. Nothing is read from the device.

    Those of the gradients come first. They are weighted so that their squares, summed over all ranks, give
    the squared norm, however many ranks hold a copy. Then comes one for each of ``others``.
    """
    if training.is_small[index] and (flat := joined(gradients)) is not None:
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


def scale_in(training: Training, index: int) -> Tensor | None:
    """Return the loss scale that an optimizer's gradients still hold, if any."""
    if training.scaler is None or optim.has_unscaled(training.scaler, training.scaler_keys[index]):
        return None
    return optim.scale_of(training.scaler)


def overflow_flags(training: Training, index: int) -> list[Tensor]:
    return optim.overflow_flags(training.scaler, training.scaler_keys[index]) if training.scaler else []


def quick_check(
    training: Training, step: PendingStep, is_suspect: bool, wants_norm: bool, flags: Sequence[Tensor] = ()
) -> float | None:
    """Return the gradients' norm before clipping, ``None`` if it is unknown, or ``SUSPECT``.

    Every rank must call it, and all get the same answer. ``is_suspect`` is what this rank knows already.
    ``flags`` are scalars on the device, which make the step suspect if they are large.
    """
    if is_suspect:
        return _agreed(training, SUSPECT)
    gradients = training.gradients(step.index)
    others = [*flags]  # what is read together with the gradients, and is no part of their norm
    scale = None  # the loss scale, if the gradients still hold it
    for backward in step.backwards:
        others += backward.losses
    if training.scaler:
        others += [flag * (2 * SAFE) for flag in overflow_flags(training, step.index)]
        scale = scale_in(training, step.index)
    if not (gradients or others):
        return _agreed(training, 0.0)
    # For a small model whose norm is not wanted, one number is the whole check.
    is_small = training.is_small[step.index] and scale is None and not wants_norm
    if is_small and (flat := joined(gradients + others)) is not None:
        return _agreed(training, step.norm if vector_norm(flat).item() < SAFE else SUSPECT)
    # The vector has the gradients' magnitudes, then those of the others, and last the scale.
    last = [] if scale is None else [scale]
    exact = wants_norm and step.norm is None
    vector, are_norms = norm_shares(training, step.index, gradients, others + last, exact)
    count = vector.numel() - len(others) - len(last)
    if training.ranks.size > 1 and not vector.is_cpu:
        return _agreed_on_device(training, vector.float(), count, scale is not None, step.norm or 0.0)
    sizes = vector.tolist()
    if not sum(sizes) < SAFE:  # as a NaN is not
        return _agreed(training, SUSPECT)
    if not are_norms:
        return _agreed(training, step.norm)
    now = math.hypot(*sizes[:count]) / (1.0 if scale is None else sizes[-1] or 1.0)
    return _agreed(training, max(now, step.norm or 0.0))


def _agreed(training: Training, share: float | None) -> float | None:
    """Combine this rank's share of the norm with the other ranks' shares."""
    if training.ranks.size == 1:
        return share
    return _from_squares(training.ranks.total(-math.inf if share is None else share * share))


def _from_squares(total: float) -> float | None:
    """Read the ranks' sum, in which -Inf is an unknown share. With a suspect's +Inf, that gives a NaN."""
    return None if total == -math.inf else math.sqrt(total) if total < math.inf else SUSPECT


def _agreed_on_device(
    training: Training, vector: Tensor, count: int, ends_in_scale: bool, at_least: float
) -> float | None:
    """Do the same arithmetic on the device, so that the sum over the ranks is all that is read."""
    is_safe, norm = (vector < SAFE).all(), vector_norm(vector[:count])
    if ends_in_scale:
        norm = norm / vector[-1]
    return _from_squares(
        training.ranks.total(norm.clamp(min=at_least).square().masked_fill(~is_safe, SUSPECT))
    )
