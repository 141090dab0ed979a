"""Finds weights, buffers and optimizer state that were finite and no longer are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nanguard._core.kernels import count_nonfinite, flat_indices, local
from nanguard._core.ranks import Shard, merge_counts
from nanguard._core.training import Training, layers_of
from nanguard._incident import Counts, kinds, listed, total
from nanguard._torch.distributed import global_rank
from nanguard._tree import tensors_in

if TYPE_CHECKING:
    from nanguard._core.buffers import ModuleState
    from nanguard._core.guard import GuardState
    from nanguard._core.guarded_optimizer import GuardedOptimizer

# Running moments are never Inf by design, whichever optimizer keeps them.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "sum", "row_var", "col_var", "variance", "exp_avg_sq_row", "exp_avg_sq_col"}
)
_INF = frozenset({"+Inf", "-Inf"})
_NOUNS = {"weights": "weights", "buffers": "buffers", "optimizer_state": "optimizer state"}
NamedBuffers = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class NonFiniteTensor:
    """One tensor on one rank that has failed an audit.

    Attributes:
        reason: "weights", "buffers" or "optimizer_state".
        name: The name of the parameter or buffer.
        label: The name of the tensor itself, such as ``exp_avg of head.weight``.
        shard: Which part of it this rank holds.
        counts: Its non-finite elements.
        trainable: Whether an optimizer writes to it.
    """

    reason: str
    name: str
    label: str
    shard: Shard
    counts: Counts
    trainable: bool


@dataclass(frozen=True)
class AuditFailure:
    """The tensors that have failed an audit, by rank. ``str()`` names them."""

    by_rank: Mapping[int, Sequence[NonFiniteTensor]]  # without the ranks that have passed

    @staticmethod
    def of(by_rank: Mapping[int, Sequence[NonFiniteTensor]]) -> AuditFailure | None:
        hurt = {rank: tensors for rank, tensors in by_rank.items() if tensors}
        return AuditFailure(hurt) if hurt else None

    @property
    def tensors(self) -> list[NonFiniteTensor]:
        return [tensor for tensors in self.by_rank.values() for tensor in tensors]

    @property
    def reasons(self) -> set[str]:
        return {tensor.reason for tensor in self.tensors}

    @property
    def parameters(self) -> dict[str, Counts]:
        return merge_counts((w.name, (w.label, w.shard), w.counts) for w in self.tensors)

    def __str__(self) -> str:
        parts = []
        for reason, noun in _NOUNS.items():
            if found := [tensor for tensor in self.tensors if tensor.reason == reason]:
                labels = dict.fromkeys(tensor.label for tensor in found)
                parts.append(f"{listed(kinds(*(w.counts for w in found)))} in {noun} ({listed(labels, 3)})")
        return "; ".join(parts)


@dataclass(frozen=True)
class _Item:
    """One tensor to audit.

    Attributes:
        reason: As in ``NonFiniteTensor``.
        name: The name of the parameter or buffer.
        tensor: The tensor.
        key: Items with one key may hold the same kinds of non-finite value.
        slot: For optimizer state, its key in that state.
        trainable: Whether an optimizer writes to it.
    """

    reason: str
    name: str
    tensor: Tensor
    key: Hashable
    slot: str = ""
    trainable: bool = False


class StateStatus(Enum):
    """How far the guard has got with the first state, or with one that was loaded."""

    UNSEEN = auto()  # its non-finite values, other than in trained tensors, will be taken as meant
    LOADED = auto()  # it has yet to be audited
    AUDITED_HERE = auto()  # the other ranks will hear of the result at the next step
    KNOWN = auto()  # to all ranks


class Audits:
    """Audits the training state, and remembers which tensors are non-finite on purpose, such as masks.

    Attributes:
        status: That of the state that the run goes on from.
    """

    def __init__(self, training: Training, buffers: ModuleState, state: GuardState) -> None:
        self._training, self._buffers, self._options, self._log = training, buffers, state.options, state.log
        self._allowed: dict[Hashable, frozenset[str]] = {}
        self.status = StateStatus.UNSEEN
        self._in_new_state: list[NonFiniteTensor] | None = None  # until the other ranks have heard of it
        self._has_updated = self._is_requested = False
        self._updates: Counter[GuardedOptimizer] = Counter()  # since the latest audit that was due

    # When to audit

    def request(self) -> None:
        """Have the update that has just run audited, whatever the interval."""
        self._is_requested = True

    def count_update(self, optimizer: GuardedOptimizer) -> bool:
        """Count an update, and return whether an audit is due. Each optimizer's first one is.

        Each has its own count, or a loop with an optimizer for each parameter would be audited at every step.
        """
        self._has_updated, every = True, self._options.audit_every
        self._updates[optimizer] += 1
        is_due = every and (self._updates[optimizer] >= every or not optimizer.has_passed_audit)
        if not (is_due or self._is_requested):
            return False
        self._is_requested = False
        self._updates.clear()
        return True

    def run(self, together: bool) -> AuditFailure | None:
        """Audit the state as it is now. With ``together``, every rank must call it."""
        if self.status is StateStatus.UNSEEN:
            self.check_new_state()
        tensors = self._non_finite(self._count(self._buffers.named_buffers()))
        if not together:
            return AuditFailure.of({global_rank(): tensors})
        ranks = self._training.ranks
        return AuditFailure.of(ranks.gather(tensors)) if ranks.sum([len(tensors)])[0] else None

    # A state that is new

    def note_load(self) -> None:
        """Note a new state. After the first update, that must not make a tensor's new NaN acceptable."""
        is_first = not self._has_updated or self.status is StateStatus.UNSEEN
        self.status = StateStatus.UNSEEN if is_first else StateStatus.LOADED

    def forget_load(self) -> None:
        """Take that back, as the loads have only led to the run's own state again."""
        if self.status is StateStatus.LOADED:
            self.status = StateStatus.KNOWN if self._in_new_state is None else StateStatus.AUDITED_HERE

    def check_new_state(self) -> None:
        """Audit it on this rank, with the buffers as they were before the step."""
        if self.status in (StateStatus.UNSEEN, StateStatus.LOADED):
            buffers = {self._buffers.name(slot): saved.value for slot, saved in self._buffers.before_step()}
            counted = self._count(buffers)
            if self.status is StateStatus.UNSEEN:
                self._take_as_meant(counted, buffers)
            self._in_new_state, self.status = self._non_finite(counted), StateStatus.AUDITED_HERE

    def hand_over_new_state(self) -> list[NonFiniteTensor] | None:
        """Return what that audit has found, for the other ranks, or ``None`` if no state is new."""
        found, self._in_new_state, self.status = self._in_new_state, None, StateStatus.KNOWN
        return found

    # Looking

    def _items(self, buffers: NamedBuffers) -> Iterator[_Item]:
        """Yield the weights, the buffers, the averages of the weights and the optimizers' state."""
        training = self._training
        for parameter in training.parameters:
            name = training.names[id(parameter)]
            yield _Item("weights", name, parameter, name, trainable=parameter.requires_grad)
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                yield _Item("buffers", name, buffer, (name, local(buffer).shape))
        for average in training.averages:
            for name, tensor in average.state_dict().items():
                if isinstance(tensor, Tensor) and not self._options.exempts(name.removeprefix("module.")):
                    yield _Item("weights", f"average.{name}", tensor, f"average.{name}")
        for guarded in training.optimizers:
            number, optimizer = guarded.number, guarded.optimizer
            states = {id(s): s for layer in layers_of(optimizer) if (s := getattr(layer, "state", None))}
            for parameter, slots in (entry for state in states.values() for entry in state.items()):
                name = training.names.get(id(parameter), f"optimizer[{number}]")
                for slot, value in slots.items() if isinstance(slots, Mapping) else [(parameter, slots)]:
                    slot = slot if isinstance(slot, str) else "state"
                    for tensor in tensors_in(value):
                        # To read bitsandbytes' paged state would pull all of it off the device.
                        if not getattr(tensor, "is_paged", False):
                            yield _Item("optimizer_state", name, tensor, (number, slot), slot, trainable=True)

    def _count(self, buffers: NamedBuffers) -> list[tuple[_Item, Counts]]:
        items = [item for item in self._items(buffers) if not self._options.exempts(item.name)]
        counted = count_nonfinite([item.tensor for item in items])
        return [(item, counts) for item, (counts, _) in zip(items, counted, strict=True)]

    def _take_as_meant(self, counted: list[tuple[_Item, Counts]], buffers: NamedBuffers) -> None:
        """Accept the non-finite values that the state holds now, but for those in trained tensors."""
        self._allowed = {}
        names = [*self._training.names.values(), *buffers, *self._training.other_names]
        for glob in self._options.exempt:
            if not any(map(replace(self._options, exempt=[glob]).exempts, names)):
                warning = f"exempt: {glob!r} matches no parameter or buffer. The names begin with "
                self._log.warn(("exempt", glob), warning + listed(names, 3))
        for item, counts in counted:
            if item.trainable:
                if counts.neginf and not item.slot:
                    self._allowed[item.key] = frozenset({"-Inf"})
                continue
            self._allowed[item.key] = frozenset(kinds(counts))
            is_buffer = item.reason == "buffers"
            if counts.nan or (counts.posinf and not is_buffer):
                indices = listed(flat_indices(item.tensor, nan_only=is_buffer), 32)
                is_shard = local(item.tensor) is not item.tensor
                warning = (
                    f"{'buffer' if is_buffer else 'frozen parameter'} {item.name}, of shape "
                    f"{tuple(item.tensor.shape)}, holds {'NaN' if is_buffer else listed(kinds(counts))} "
                    f"before the first step, at flat indices [{indices}]"
                )
                if is_shard:  # which the main rank does not see
                    self._log.console.once(warning, f"{warning} of this rank's shard")
                else:
                    self._log.warn(warning, warning)

    def _non_finite(self, counted: list[tuple[_Item, Counts]]) -> list[NonFiniteTensor]:
        first_seen: dict[Hashable, frozenset[str]] = {}
        for item, counts in counted:
            if item.key not in self._allowed:
                may_be_inf = item.slot not in _MOMENTS if item.slot else not item.trainable
                by_design = _INF.intersection(kinds(counts)) if may_be_inf else frozenset()
                first_seen[item.key] = first_seen.get(item.key, frozenset()) | by_design
        self._allowed.update(first_seen)
        tensors = []
        for item, counts in counted:
            if total(counts) and set(kinds(counts)) - self._allowed[item.key] - _mask_in(item):
                label = f"{item.slot} of {item.name}" if item.slot else item.name
                shard = None if item.reason == "buffers" else self._training.shard(item.tensor)
                tensors.append(NonFiniteTensor(item.reason, item.name, label, shard, counts, item.trainable))
        return tensors


def _mask_in(item: _Item) -> set[str]:
    """Allow -Inf, which may be a mask that is written late, except where an overflow would give it."""
    could_overflow = item.trainable and item.tensor.dtype is torch.float16
    return set() if item.slot in _MOMENTS or could_overflow else {"-Inf"}
