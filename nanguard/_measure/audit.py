"""Finds weights, buffers and optimizer state that were finite and no longer are."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nanguard._incident import Counts, kinds, listed, total
from nanguard._measure.kernels import count_nonfinite, flat_indices, local
from nanguard._options import Options
from nanguard._ranks import Shard, merge_counts
from nanguard._training import Setup, layers_of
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
    """One poisoned tensor on one rank."""

    reason: str
    name: str  # of the parameter or buffer
    label: str  # of the tensor itself
    shard: Shard
    counts: Counts
    trainable: bool


@dataclass(frozen=True)
class AuditFailure:
    """The poisoned tensors of the ranks that were asked."""

    by_rank: Mapping[int, Sequence[NonFiniteTensor]]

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
    reason: str
    name: str
    tensor: Tensor
    key: Hashable  # items with one key may hold the same kinds of non-finite value
    slot: str = ""
    trainable: bool = False


class Auditor:
    """Remembers which tensors are non-finite on purpose: masks, observers, some optimizers' state."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup, self._options = setup, options
        self._allowed: dict[Hashable, frozenset[str]] | None = None  # None until there is a baseline

    def _items(self, buffers: NamedBuffers) -> Iterator[_Item]:
        setup = self._setup
        for parameter in setup.parameters:
            name = setup.names[id(parameter)]
            yield _Item("weights", name, parameter, name, trainable=parameter.requires_grad)
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                yield _Item("buffers", name, buffer, (name, local(buffer).shape))
        for average in setup.averages:
            for name, tensor in average.state_dict().items():
                if isinstance(tensor, Tensor) and not self._options.exempts(name.removeprefix("module.")):
                    yield _Item("weights", f"average.{name}", tensor, f"average.{name}")
        for index, optimizer in enumerate(setup.optimizers):
            states = {id(s): s for layer in layers_of(optimizer) if (s := getattr(layer, "state", None))}
            for parameter, slots in (entry for state in states.values() for entry in state.items()):
                name = setup.names.get(id(parameter), f"optimizer[{index}]")
                for slot, value in slots.items() if isinstance(slots, Mapping) else [(parameter, slots)]:
                    slot = slot if isinstance(slot, str) else "state"
                    for tensor in tensors_in(value):
                        # To read bitsandbytes' paged state would pull all of it off the device.
                        if not getattr(tensor, "is_paged", False):
                            yield _Item("optimizer_state", name, tensor, (index, slot), slot, trainable=True)

    def _survey(self, buffers: NamedBuffers) -> list[tuple[_Item, Counts]]:
        items = [item for item in self._items(buffers) if not self._options.exempts(item.name)]
        surveyed = count_nonfinite([item.tensor for item in items])
        return [(item, counts) for item, (counts, _) in zip(items, surveyed, strict=True)]

    @property
    def has_baseline(self) -> bool:
        return self._allowed is not None

    def forget(self) -> None:
        self._allowed = None

    def take_baseline(self, buffers: NamedBuffers) -> tuple[list[NonFiniteTensor], list[str]]:
        """Accept the present state. Returns what is fatal in it, and what deserves a warning."""
        self._allowed = {}
        surveyed = self._survey(buffers)
        names = [*self._setup.names.values(), *buffers, *self._setup.other_names]
        warnings = [
            f"exempt: {glob!r} matches no parameter or buffer. The names begin with {listed(names, 3)}"
            for glob in self._options.exempt
            if not any(map(replace(self._options, exempt=[glob]).exempts, names))
        ]
        for item, counts in surveyed:
            if item.trainable:
                if counts.neginf and not item.slot:
                    self._allowed[item.key] = frozenset({"-Inf"})
                continue
            self._allowed[item.key] = frozenset(kinds(counts))
            is_buffer = item.reason == "buffers"
            if counts.nan or (counts.posinf and not is_buffer):
                indices = listed(flat_indices(item.tensor, nan_only=is_buffer), 32)
                warnings.append(
                    f"{'buffer' if is_buffer else 'frozen parameter'} {item.name}, of shape "
                    f"{tuple(item.tensor.shape)}, holds {'NaN' if is_buffer else listed(kinds(counts))} "
                    f"before the first step, at flat indices [{indices}]"
                    + ("" if local(item.tensor) is item.tensor else " of this rank's shard")
                )
        return self._non_finite(surveyed), warnings

    def check(self, buffers: NamedBuffers) -> list[NonFiniteTensor]:
        return self._non_finite(self._survey(buffers))

    def _non_finite(self, surveyed: list[tuple[_Item, Counts]]) -> list[NonFiniteTensor]:
        assert self._allowed is not None
        first_seen: dict[Hashable, frozenset[str]] = {}
        for item, counts in surveyed:
            if item.key not in self._allowed:
                may_be_inf = item.slot not in _MOMENTS if item.slot else not item.trainable
                by_design = _INF.intersection(kinds(counts)) if may_be_inf else frozenset()
                first_seen[item.key] = first_seen.get(item.key, frozenset()) | by_design
        self._allowed.update(first_seen)
        tensors = []
        for item, counts in surveyed:
            if total(counts) and set(kinds(counts)) - self._allowed[item.key] - _mask_in(item):
                label = f"{item.slot} of {item.name}" if item.slot else item.name
                shard = None if item.reason == "buffers" else self._setup.shard(item.tensor)
                tensors.append(NonFiniteTensor(item.reason, item.name, label, shard, counts, item.trainable))
        return tensors


def _mask_in(item: _Item) -> set[str]:
    """A mask may be written at any time. Only a float16 weight comes to -Inf by a mere update."""
    could_overflow = item.trainable and item.tensor.dtype is torch.float16
    return set() if item.slot in _MOMENTS or could_overflow else {"-Inf"}


class AuditSchedule:
    """When to audit, and when to keep the state that has passed."""

    def __init__(self, options: Options, optimizers: int) -> None:
        self._keep_every = options.rollback_every or math.inf
        self._interval = min(filter(None, (options.audit_every, options.rollback_every)), default=math.inf)
        self._unaudited = set(range(optimizers) if self._interval < math.inf else ())  # until a first update
        self._since_audit, self._since_kept = 0.0, options.rollback_every or 0
        self.fruitless_rollbacks = 0

    def request(self) -> None:
        """Have the coming update audited, whatever the interval."""
        self._since_audit = math.inf

    def count_update(self, index: int) -> bool:
        """Returns whether an audit is due."""
        self._since_audit += 1
        self._since_kept += 1
        return (
            self._since_audit >= self._interval
            or self._since_kept >= self._keep_every
            or index in self._unaudited
        )

    def count_pass(self, index: int) -> bool:
        """Returns whether to keep this state."""
        self._unaudited.discard(index)
        self._since_audit = 0
        if keeps := self._since_kept >= self._keep_every:
            self._since_kept = self.fruitless_rollbacks = 0
        return keeps

    def count_rollback(self, is_rewind: bool) -> None:
        self._since_audit = self._since_kept = 0
        self.fruitless_rollbacks = 0 if is_rewind else self.fruitless_rollbacks + 1
