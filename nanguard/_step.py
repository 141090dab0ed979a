"""All that this rank knows of one optimizer's coming update. It is made new for each."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from nanguard._measure.evidence import Evidence

MOST_BACKWARDS = 1024
Stamp = dict[int, int]  # each gradient's version, by its id


@dataclass(frozen=True)
class Glance:
    """One scalar for each gradient as a backward left it. It stays on the device until the step."""

    gradients: list[int]  # their ids
    sizes: Tensor
    are_norms: bool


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
    backwards: deque[Backward] = field(default_factory=lambda: deque(maxlen=MOST_BACKWARDS))
    left: Stamp = field(default_factory=dict)  # the gradients as the latest backward left them
    seen: Stamp = field(default_factory=dict)  # and as the latest look saw them
    norm: float | None = None  # this rank's share of their norm at that look, which is before clipping
    held: Evidence | None = None  # what looks have found
    discarded: Evidence | None = None  # what was mended in gradients that the loop then zeroed

    @property
    def is_empty(self) -> bool:
        return not (self.backwards or self.seen or self.held)

    @property
    def glance(self) -> Glance | None:
        return self.backwards[-1].glance if self.backwards else None
