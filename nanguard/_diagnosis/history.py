"""What diagnosis remembers of a run: its budget for replays, its usual batch and its first weights.

The growth of the weights tells a run that has diverged from one that met bad data. A 1000-fold growth with an
overflow needs no proof. A 2-fold one, or 10-fold for a log, root or division, needs a clean replay with the
weights scaled back. A 10-fold one with three overflows in a row is a guess. An outlier, which is an input ten
times as large as in the first clean step, speaks against all of these.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from nanguard._core.kernels import count_nonfinite, local, read, values
from nanguard._core.training import Training
from nanguard._diagnosis.batch import BatchAnomaly, find_anomalies, inputs
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.float16 import Float32Modules
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.tensors import has_nonfinite
from nanguard._diagnosis.trace.provenance import Source
from nanguard._incident import Cause, Proved

STEPS_PER_RUN = 600  # training steps that pay for one traced run
_SAVINGS = 32  # traced runs that can be saved up, and that a run starts with
_MOST_SYMPTOMS = 256
EARLY_STEPS = 1000  # after these, weights may have grown in a healthy run
Work = Literal["replay", "batch check"]  # the second needs far less memory

# Growth of a parameter's norm, as a multiple of its first:
DIVERGED = 1000  # enough to blame the weights with no further proof
WORTH_MENTIONING = 10
WORTH_A_REPLAY = 2  # enough to try a replay with the weights shrunk back
_LARGEST_SANE_WEIGHT = 100  # a run may have been resumed after it diverged
_ADVICE = "lower the learning rate, warm it up or clip gradients, and resume from an earlier checkpoint"
_REWIND = ". With rewind=True the guard goes back and lowers the rate by itself"
_START_ADVICE = (
    "check how they were initialised or loaded: torch.empty and torch.Tensor(...) leave what the memory "
    f"held. If training made them so, {_ADVICE}"
)
_STATE_ADVICE = (
    "second moments are lost like this when a checkpoint stores the optimizer's state in float16: save it in "
    "float32, or resume with a new optimizer. The learning rate is not at fault"
)
_LARGEST_ADAM_STEP = 100  # times the learning rate. With the usual betas a healthy state stays below 8


class Budget:
    """Limits the replays and traced steps of a run. It counts steps and not seconds, so that runs repeat.

    Training steps earn replays. A symptom that keeps coming back may spend only what has been earned, and a
    new one may go into debt.
    """

    def __init__(self) -> None:
        self._balance = float(_SAVINGS)
        self._step = 0
        self._symptoms: set[Hashable] = set()
        self._cool_until: dict[Work, int] = {}

    def advance_to(self, step: int) -> None:
        """Add what the steps up to this one have earned."""
        earned = max(step - self._step, 0) / STEPS_PER_RUN
        self._balance, self._step = min(self._balance + earned, _SAVINGS), step

    def allows(self, symptom: Hashable) -> bool:
        """Return whether a symptom may be replayed, and remember that it has been seen."""
        if symptom not in self._symptoms and self._balance > -4 * _SAVINGS:
            if len(self._symptoms) >= _MOST_SYMPTOMS:
                self._symptoms.clear()
            self._symptoms.add(symptom)
            return True
        return self._balance >= 1

    def cool_down(self, work: Work) -> None:
        """Suspend work that ran out of memory, as each further try would flush the allocator's cache."""
        self._cool_until[work] = self._step + STEPS_PER_RUN

    def is_cooling_down(self, work: Work) -> bool:
        return self._step < self._cool_until.get(work, 0)

    def is_ample(self) -> bool:
        """Return whether there is enough left to search for the rows of a source that was reported before."""
        return self._balance > _SAVINGS / 2

    def refill(self) -> None:
        """Restore the savings, as the replays so far have led to a repair, which saves steps."""
        self._balance = float(_SAVINGS)

    def spend(self, runs: int) -> None:
        self._balance -= runs


@dataclass
class KnownSource:
    """What further replays have shown about a source, so that its repeat needs none of them.

    Attributes:
        rows: How its guilty rows were found: ``"read"`` off the tensor in which it appeared, the same
            but ``"unconfirmed"``, by ``"bisection"``, or not at all, as it takes the ``"whole batch"``.
            ``None`` before any search.
        drawn: The inputs that no loader delivered and that it goes away without, once that was tried.
        plain_attention: For a fused attention kernel, what a replay without it has shown.
        by_growth: Whether it goes away with smaller weights, by the growth at which that was tried.
        float32: The modules that fix it, if it is a float16 overflow that some do.
    """

    rows: Literal["read", "unconfirmed", "bisection", "whole batch"] | None = None
    drawn: list[str] | None = None
    plain_attention: str | None = None
    by_growth: dict[int, bool] = field(default_factory=dict)
    float32: Float32Modules | None = None


@dataclass
class RunHistory:
    """What diagnosis remembers from one step to the next.

    Attributes:
        streams: The slow random streams that the step is known to draw from, whose state each call saves.
        loaders: The loaders that are followed, with their recent batches.
        steps: How many steps have ended.
        bad_in_a_row: How many bad steps there have been since the last clean one.
        budget: How many replays may still be run.
        first_norms: The norm of each trained parameter before the first step, by its id.
        usual_anomalies: Those of the first clean step, such as NaN padding. ``None`` until there is one.
        usual_sizes: The largest magnitude in each input of that step, by its path.
        explained: The sources that have been reported, with what is known of each.
        chosen: For each group of sources that has met in a step, the one that did the harm.
        harmful_inputs: The paths of the inputs whose non-finite values a replay has shown to do harm, each
            with that replay's ``halvings``.
        bad_weights: The non-finite weight or buffer that was behind a symptom, by the symptom's identity.
        not_repeated: How many faults did not come back on replay, by rank. It is the same on all ranks.
        lost_moments: A parameter whose second moments were lost from the optimizer before the first step.
        rerun_obstacle: What went wrong when all ranks ran a step again, after which they do so no more.
        rewinds: Whether the run has ``rewind=True``, so that no hint should offer it.
    """

    streams: set[str]
    loaders: Loaders
    steps: int = 0
    bad_in_a_row: int = 0
    budget: Budget = field(default_factory=Budget)
    first_norms: dict[int, float] = field(default_factory=dict)
    usual_anomalies: set[BatchAnomaly] | None = None
    usual_sizes: dict[str, float] = field(default_factory=dict)
    explained: dict[Source | None, KnownSource] = field(default_factory=dict)
    chosen: dict[frozenset[Source], Source | None] = field(default_factory=dict)
    harmful_inputs: dict[str, Collection[tuple[int, bool]]] = field(default_factory=dict)
    bad_weights: dict[Hashable, Source] = field(default_factory=dict)
    not_repeated: Counter[int] = field(default_factory=Counter)
    lost_moments: str | None = None
    rerun_obstacle: str | None = None
    rewinds: bool = False

    def note_start(self, training: Training) -> None:
        """Note the state of the weights and of the optimizer before the first step."""
        self.first_norms = weight_norms(training)
        with suppress(Exception):  # an optimizer whose state is of another kind
            self.lost_moments = _lost_moments(training)

    def growth(self, training: Training) -> Growth:
        """Return how the weights have grown, and whether the optimizer's state is to blame for it."""
        growth = replace(weight_growth(self.first_norms, training), offers_rewind=not self.rewinds)
        has_updated = self.steps >= max(self.bad_in_a_row, 1)
        growth = replace(growth, is_by_training=growth.seen > 1 and has_updated)
        if growth.most < WORTH_A_REPLAY:
            return growth
        lost = self.lost_moments if self.steps < EARLY_STEPS else None
        with suppress(Exception):
            lost = lost or _lost_moments(training)
        return replace(growth, lost_moments=lost)

    def learn_from(self, clean_calls: Sequence[Call]) -> None:
        """Note what the inputs of a clean step are like, so that the same is not blamed in a bad one."""
        self.usual_anomalies = set()
        with suppress(Exception):  # a batch that cannot be read
            self.usual_anomalies = set(find_anomalies(clean_calls))
            self.usual_sizes = input_sizes(clean_calls)


def _lost_moments(training: Training) -> str | None:
    """Return a parameter for which Adam's second moments are far too small for its first ones.

    No sequence of gradients leads to such a state. Float16 does, as the square of a gradient below 2e-4 is 0
    in it. The next update is then divided by little more than eps.
    """
    ratios: dict[str, Tensor] = {}
    for optimizer in training.layers():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                first, second = (local(state.get(key)) for key in ("exp_avg", "exp_avg_sq"))
                are_plain = type(first) is Tensor and type(second) is Tensor and first.shape == second.shape
                if are_plain and second.dtype is torch.float32 and second.numel() and "eps" in group:
                    ratios[training.name_of(parameter)] = (first.abs() / (second.sqrt() + group["eps"])).max()
    found = zip(ratios, read(list(ratios.values())), strict=True)
    return next((name for name, ratio in found if _LARGEST_ADAM_STEP < ratio < math.inf), None)


def weight_norms(training: Training) -> dict[int, float]:
    """Return the norm of each trained parameter by its id, over the finite elements that this rank holds."""
    trained = [parameter for parameter in training.parameters if parameter.requires_grad]
    held = {id(each): found for each in trained if (found := values(each)) is not None}
    surveyed = count_nonfinite(list(held.values()), squares=True)
    return {key: math.sqrt(squares) for key, (_, squares) in zip(held, surveyed, strict=True)}


def input_sizes(calls: Iterable[Call]) -> dict[str, float]:
    """Return the largest finite magnitude in each input, by its path."""
    sizes: dict[str, float] = {}
    for path, tensor in (each for call in calls for each in inputs(call.arguments)):
        if (found := values(tensor)) is not None and found.element_size() > 1:
            finite = found.nan_to_num(0, 0, 0) if has_nonfinite(found) else found  # no copy in a clean step
            size = max(abs(float(each)) for each in finite.aminmax())
            sizes[path] = max(size, sizes.get(path, 0.0))
    return sizes


@dataclass(frozen=True)
class Growth:
    """How much the weights have grown since the run began.

    Attributes:
        factors: By what factor each parameter that grew has grown, by its id.
        most: The largest of these.
        seen: The same, but 1 if the weights were huge from the start, which may be intended.
        description: Words for the parameter that grew the most.
        lost_moments: A parameter whose second moments the optimizer had lost, which explains the growth.
        offers_rewind: Whether the hint should name ``rewind=True``.
        is_by_training: Whether updates that the guard has seen made them grow.
    """

    factors: Mapping[int, float]
    most: float = 1.0
    seen: float = 1.0
    description: str = ""
    lost_moments: str | None = None
    offers_rewind: bool = True
    is_by_training: bool = False

    def as_cause(self, cause: Cause, keeps_hint: bool = False) -> Cause:
        """Return a cause that blames divergence, with ``cause`` as what it led to."""
        then = f", and then {cause._what}" if cause.phase else ""
        if self.lost_moments:
            hint = _STATE_ADVICE
            what = f"the optimizer state is damaged: exp_avg_sq of {self.lost_moments} had underflowed, so "
        else:
            hint = _ADVICE + _REWIND * self.offers_rewind if self.is_by_training else _START_ADVICE
            hint += f". Or: {cause.hint}" if keeps_hint and cause.hint else ""
            what = "the run has diverged: " if self.is_by_training else "the weights are too large: "
        what += self.description + then
        return replace(cause, samples=(), hint=hint, _what=what, _kind="diverged", _proved=Proved())


def weight_growth(first: Mapping[int, float], training: Training) -> Growth:
    """Compare the weights' norms with their first. A norm below 1 counts as 1, since a bias begins at 0.

    If none has grown, they are compared with the largest sane weight, as the run may have been resumed after
    it diverged.
    """
    now = weight_norms(training)
    factors = {key: now[key] / max(first[key], 1.0) for key in now if key in first}
    if not (is_seen := max(factors.values(), default=0) >= WORTH_A_REPLAY):
        sizes = {id(parameter): local(parameter).numel() for parameter in training.parameters}
        factors = {key: now[key] / (_LARGEST_SANE_WEIGHT * math.sqrt(sizes[key])) for key in now}
    if not (factors := {key: factor for key, factor in factors.items() if factor > 1}):
        return Growth({})
    key = max(factors, key=factors.__getitem__)
    change = f"grew from {first[key]:.2g} to" if is_seen else "is"
    description = f"the norm of {training.names[key]} {change} {now[key]:.2g}"
    return Growth(factors, factors[key], factors[key] if is_seen else 1.0, description)
