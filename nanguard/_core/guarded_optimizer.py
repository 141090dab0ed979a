"""What the guard knows of one optimizer, and of its coming step."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter, is_not, itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanguard._core.copies import BufferCopy
from nanguard._core.ranks import Check
from nanguard._log.counters import RecentSteps
from nanguard._torch import optim
from nanguard._torch.modules import is_a
from nanguard._torch.tensors import JOINABLE, Stamp, are_small

if TYPE_CHECKING:
    from nanguard._core.reports import RankReport
    from nanguard._core.training import Training

Pairs = list[tuple[Tensor, Tensor]]  # parameter and gradient
_grad, _params = attrgetter("grad"), itemgetter("params")
_is_given = partial(is_not, None)


@dataclass(slots=True, eq=False)
class Backward:
    """What is known of one backward.

    Attributes:
        losses: The scalars that it starts from, and once it has ended, copies of them.
        scaler: The scaler that may have scaled them.
        error: The error of a forward, if the loss only stands in for that forward's.
        is_dropped: Whether it has been given zero weight.
        is_judged: Whether it has been part of a bad step.
    """

    losses: list[Tensor]
    scaler: Any = None
    error: str | None = None
    is_dropped: bool = False
    is_judged: bool = False

    def scale(self) -> float:
        return (float(self.scaler.get_scale()) if self.scaler else 0.0) or 1.0


@dataclass(slots=True)
class PendingStep:
    """All that this rank knows of one optimizer's coming update. A new one is made for each update.

    Attributes:
        backwards: The backwards that have reached its gradients.
        after_backward: The gradients' versions when the latest of those ended.
        checked: Their versions at the latest check before clipping.
        norm: This rank's share of their norm at that check.
        unread_norm: The norm of the latest clip, while it is still on the device.
        found: What those checks have found.
        clipped_with: Other gradients that were clipped by the same norm, if a check has found a fault.
        discarded: What the guard clamped in gradients that the loop then cleared. It is still recorded.
        early_check: The step's check, if it was clean and none of the user's code runs after it.
        flags: Tensors that are read with the gradients, and make the step suspect if huge or non-finite.
        tally: A count that is summed over the ranks with the check. All ranks set it, or none.
    """

    backwards: list[Backward] = field(default_factory=list)
    after_backward: Stamp = field(default_factory=dict)
    checked: Stamp = field(default_factory=dict)
    norm: float | None = None
    unread_norm: Tensor | None = None
    found: RankReport | None = None
    clipped_with: Pairs = field(default_factory=list)
    discarded: RankReport | None = None
    early_check: Check | None = None
    flags: list[Tensor] = field(default_factory=list)
    tally: float | None = None


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer beneath a framework's proxy."""
    while is_a(optimizer, "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Any) -> list[Tensor]:
    """List an optimizer's parameters, each once: torch only warns about one that is listed twice."""
    return list({id(each): each for group in optimizer.param_groups for each in group["params"]}.values())


class GuardedOptimizer:
    """One optimizer under the guard.

    Attributes:
        optimizer: The optimizer itself, without a framework's proxy.
        proxy: A proxy whose ``zero_grad`` does not reach the optimizer's, or ``None``.
        number: Its place among the guard's optimizers, for names and for the stored state.
        scaler_key: The object by which a GradScaler knows it.
        step: Its coming step.
        check: The check of its latest step.
        recent: How its latest steps have gone.
        buffer_copy: The modules' buffers as they were after its latest step.
        has_passed_audit: Whether the state has passed an audit after one of its updates.
        parameter_ids: The ids of its parameters, by which a change is seen.
        outside: Its parameters that are in no model.
        is_small: Whether its gradients are so few that one copy is the fastest way to read them.
        evaluates_once: Whether its step calls a closure once, and before it moves the weights. ``None`` if
            that is not known yet.
    """

    def __init__(self, given: Any, number: int, training: Training) -> None:
        self.optimizer = self.scaler_key = optimizer = unwrap_optimizer(given)
        self.proxy = given if is_a(given, "LightningOptimizer", "_FabricOptimizer") else None
        self.number, self._training = number, training
        self.step, self.check = PendingStep(), Check(is_suspect=False)
        self.recent, self.buffer_copy, self.has_passed_audit = RecentSteps(), BufferCopy(), False
        self.parameter_ids: list[int] = []
        self.outside: list[Tensor] = []
        self.evaluates_once: bool | None = None
        self.is_small, self._distinct = False, 0
        self._is_opacus, self._is_offloaded = optim.is_opacus(optimizer), optim.is_offloaded(optimizer)
        if self._is_offloaded:
            optim.require_offload_state(optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self.optimizer.param_groups
        return groups

    def listed_ids(self) -> list[int]:
        """Return what ``parameter_ids`` would be now."""
        ids: list[int] = []
        for group in self.optimizer.param_groups:
            ids += map(id, group["params"])
        return ids

    def measure_size(self) -> None:
        parameters = parameters_of(self.optimizer)
        are_plain = all(type(p) is nn.Parameter and p.is_cpu and p.dtype in JOINABLE for p in parameters)
        is_special = self._training.is_sharded or self._is_opacus or self.outside
        self.is_small = are_plain and not is_special and are_small(parameters)
        self._distinct = len(parameters)

    def gradients(self) -> list[Tensor]:
        """List this rank's part of the gradients that the optimizer would apply, or builds its own from.

        Of those that DeepSpeed has offloaded, it lists only the norms.
        """
        training = self._training
        if training.engine and training.engine.offloads:
            return training.engine.offloaded_norms()
        if training.engine or training.unreached or self._is_opacus or self._is_offloaded:
            return [gradient for _, gradient in self.pairs()]
        groups = self.optimizer.param_groups
        parameters = groups[0]["params"] if len(groups) == 1 else [*chain(*map(_params, groups))]
        if len(parameters) != self._distinct:  # one is listed twice, or there are others now
            parameters = parameters_of(self.optimizer)
        return [*filter(_is_given, map(_grad, parameters))]

    def pairs(self) -> Pairs:
        """List the same gradients, each with its parameter."""
        training = self._training
        if training.engine and training.engine.partitions:
            return training.engine.gradients()
        parameters = parameters_of(self.optimizer)
        if self._is_offloaded:
            return optim.offloaded_gradients(self.optimizer, parameters)
        if self._is_opacus:
            return optim.per_sample_gradients(parameters)
        if training.unreached and any(id(parameter) in training.unreached for parameter in self.outside):
            parameters = training.unheld + parameters
        return [(parameter, gradient) for parameter in parameters if (gradient := parameter.grad) is not None]

    def scale_in_gradients(self) -> Tensor | None:
        """Return the loss scale that its gradients still hold, if any."""
        scaler, engine = self._training.scaler, self._training.engine
        if scaler and engine:
            return torch.full((), scaler.get_scale(), device=engine.engine.device)
        if scaler is None or optim.has_unscaled(scaler, self.scaler_key):
            return None
        return optim.scale_of(scaler)

    def overflow_flags(self) -> list[Tensor]:
        """Return what a GradScaler found when it unscaled them."""
        scaler = self._training.scaler
        return optim.overflow_flags(scaler, self.scaler_key) if scaler and not self._training.engine else []
