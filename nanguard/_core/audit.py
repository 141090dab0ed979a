"""Finds weights, buffers and optimizer state that were finite and no longer are."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nanguard._core.kernels import count_nonfinite, flat_indices, local
from nanguard._core.ranks import Shard, merge_counts
from nanguard._core.training import Training, layers_of
from nanguard._incident import Counts, kinds, listed, total
from nanguard._options import Options
from nanguard._tree import tensors_in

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


class Auditor:
    """Audits the training state, and remembers which tensors are non-finite on purpose, such as masks.

    Attributes:
        has_baseline: Whether it has seen the state that it compares with. Clear it to start from another.
    """

    def __init__(self, training: Training, options: Options) -> None:
        self._training, self._options = training, options
        self._allowed: dict[Hashable, frozenset[str]] = {}
        self.has_baseline = False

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
        for index, optimizer in enumerate(training.optimizers):
            states = {id(s): s for layer in layers_of(optimizer) if (s := getattr(layer, "state", None))}
            for parameter, slots in (entry for state in states.values() for entry in state.items()):
                name = training.names.get(id(parameter), f"optimizer[{index}]")
                for slot, value in slots.items() if isinstance(slots, Mapping) else [(parameter, slots)]:
                    slot = slot if isinstance(slot, str) else "state"
                    for tensor in tensors_in(value):
                        # To read bitsandbytes' paged state would pull all of it off the device.
                        if not getattr(tensor, "is_paged", False):
                            yield _Item("optimizer_state", name, tensor, (index, slot), slot, trainable=True)

    def _count(self, buffers: NamedBuffers) -> list[tuple[_Item, Counts]]:
        items = [item for item in self._items(buffers) if not self._options.exempts(item.name)]
        counted = count_nonfinite([item.tensor for item in items])
        return [(item, counts) for item, (counts, _) in zip(items, counted, strict=True)]

    def take_baseline(self, buffers: NamedBuffers) -> tuple[list[NonFiniteTensor], list[tuple[str, bool]]]:
        """Accept the non-finite values that the state holds now, but for those in trained tensors.

        Return those, and the warnings about the rest, each with whether it is about this rank's shard alone.
        """
        self._allowed, self.has_baseline = {}, True
        counted = self._count(buffers)
        names = [*self._training.names.values(), *buffers, *self._training.other_names]
        warnings = [
            (
                f"exempt: {glob!r} matches no parameter or buffer. The names begin with {listed(names, 3)}",
                False,
            )
            for glob in self._options.exempt
            if not any(map(replace(self._options, exempt=[glob]).exempts, names))
        ]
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
                warnings.append((warning + " of this rank's shard" * is_shard, is_shard))
        return self._non_finite(counted), warnings

    def check(self, buffers: NamedBuffers) -> list[NonFiniteTensor]:
        """List the tensors that hold a kind of non-finite value that they are not meant to."""
        return self._non_finite(self._count(buffers))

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


class AuditSchedule:
    """Says when to audit, and when to save the state that has passed.

    Attributes:
        fruitless_rollbacks: How many rollbacks there have been since a state was last saved.
        has_passed: Whether the state has passed an audit after any update.
    """

    def __init__(self, options: Options, optimizers: int) -> None:
        self._keep_every = options.rollback_every or math.inf
        self._interval = min(filter(None, (options.audit_every, options.rollback_every)), default=math.inf)
        self._unaudited = set(range(optimizers) if self._interval < math.inf else ())  # until a first update
        self._since_audit, self._since_kept = 0.0, options.rollback_every or 0
        self.fruitless_rollbacks = 0
        self.has_passed = False

    def request(self) -> None:
        """Have the coming update audited, whatever the interval."""
        self._since_audit = math.inf

    def count_update(self, index: int) -> bool:
        """Count an update, and return whether an audit is due."""
        self._since_audit += 1
        self._since_kept += 1
        return (
            self._since_audit >= self._interval
            or self._since_kept >= self._keep_every
            or index in self._unaudited
        )

    def count_pass(self, index: int) -> bool:
        """Count an audit that has passed, and return whether to save this state for a rollback."""
        self._unaudited.discard(index)
        self._since_audit, self.has_passed = 0, True
        if keeps := self._since_kept >= self._keep_every:
            self._since_kept = self.fruitless_rollbacks = 0
        return keeps

    def count_rollback(self, is_rewind: bool) -> None:
        self._since_audit = self._since_kept = 0
        self.fruitless_rollbacks = 0 if is_rewind else self.fruitless_rollbacks + 1
