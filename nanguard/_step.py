"""All that this rank knows of one optimizer's coming update. It is made new for each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nanguard._measure.evidence import Evidence
from nanguard._torch.tensors import Stamp

MOST_BACKWARDS = 1024


class Glance(NamedTuple):
    """The gradients as a backward left them. It stays on the device until the step."""

    sizes: Tensor  # one scalar for each, in the order of ``Step.left``
    are_norms: bool
    lengths: list[int] | None = None  # if ``sizes`` holds all their elements instead, as for a small model


@dataclass(slots=True)
class Backward:
    losses: list[Tensor] = field(default_factory=list)
    error: str | None = None  # the value check that a stand-in loss replaces
    is_watched: bool = False  # then its loss counts even if it reaches no parameter
    is_dropped: bool = False
    glance: Glance | None = None


@dataclass(slots=True)
class Step:
    index: int  # of the optimizer
    began_at: int = 0  # in the count of backwards that ``Origin`` keeps
    backwards: list[Backward] = field(default_factory=list)
    left: Stamp = field(default_factory=dict)  # the gradients as the latest backward left them
    seen: Stamp = field(default_factory=dict)  # and as the latest look saw them
    norm: float | None = None  # this rank's share of their norm at that look, which is before clipping
    held: Evidence | None = None  # what looks have found
    discarded: Evidence | None = None  # what was mended in gradients that the loop then zeroed
