"""Tells a run that has diverged from one that met bad data, by how its weights have grown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nanguard._diagnosis.batch import inputs
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.lineage import is_bad
from nanguard._incident import Cause
from nanguard._measure.kernels import local, survey, values
from nanguard._setup import Setup

# Times the first norm:
DIVERGED = 1000  # needs no further proof
WORTH_A_WORD = 10
WORTH_A_TRIAL = 2
_LARGEST_SANE_WEIGHT = 100  # a run may have been resumed after it diverged
_ADVICE = "lower the learning rate, warm it up or clip gradients, and resume from an earlier checkpoint"


def norms(setup: Setup) -> dict[int, float]:
    """Of the finite elements that this rank holds, by the id of each trained parameter."""
    trained = [parameter for parameter in setup.parameters if parameter.requires_grad]
    held = {id(each): found for each in trained if (found := values(each)) is not None}
    surveyed = survey(list(held.values()), squares=True)
    return {key: math.sqrt(squares) for key, (_, squares) in zip(held, surveyed, strict=True)}


def input_sizes(calls: Iterable[Call]) -> dict[str, float]:
    """The largest finite magnitude in each input."""
    sizes: dict[str, float] = {}
    for path, tensor in (each for call in calls for each in inputs(call.arguments)):
        if (found := values(tensor)) is not None and found.element_size() > 1:
            finite = found.nan_to_num(0, 0, 0) if is_bad(found) else found  # a clean step makes no copy
            size = max(abs(float(each)) for each in finite.aminmax())
            sizes[path] = max(size, sizes.get(path, 0.0))
    return sizes


@dataclass(frozen=True)
class Growth:
    factors: Mapping[int, float]  # of the parameters that grew, by id
    most: float = 1.0
    seen: float = 1.0  # the same, unless the weights were huge from the start, which may be meant
    words: str = ""

    def as_cause(self, cause: Cause, keeps_hint: bool = False) -> Cause:
        then = f", and then {cause._what}" if cause.phase else ""
        hint = f"{_ADVICE}. Or: {cause.hint}" if keeps_hint and cause.hint else _ADVICE
        return replace(cause, samples=(), hint=hint, _what=f"the run has diverged: {self.words}{then}")


def since(first: Mapping[int, float], setup: Setup) -> Growth:
    """A norm that began below 1 counts from 1, as a bias begins at 0."""
    now = norms(setup)
    factors = {key: now[key] / max(first[key], 1.0) for key in now if key in first}
    if not (is_seen := max(factors.values(), default=0) >= WORTH_A_TRIAL):
        sizes = {id(parameter): local(parameter).numel() for parameter in setup.parameters}
        factors = {key: now[key] / (_LARGEST_SANE_WEIGHT * math.sqrt(sizes[key])) for key in now}
    if not (factors := {key: factor for key, factor in factors.items() if factor > 1}):
        return Growth({})
    key = max(factors, key=factors.__getitem__)
    change = f"grew from {first[key]:.2g} to" if is_seen else "is"
    words = f"the norm of {setup.names[key]} {change} {now[key]:.2g}"
    return Growth(factors, factors[key], factors[key] if is_seen else 1.0, words)
