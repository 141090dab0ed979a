"""Finds weights, buffers and optimizer state that were finite and no longer are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from nanguard._incident import Counts, kinds, listed, total
from nanguard._measure.kernels import flat_indices, local, survey
from nanguard._measure.ranks import Shard
from nanguard._setup import Setup, layers_of
from nanguard._tree import tensors_in

# Running moments are never Inf by design, whichever optimizer keeps them.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "sum", "row_var", "col_var", "variance", "exp_avg_sq_row", "exp_avg_sq_col"}
)
_INF = frozenset({"+Inf", "-Inf"})


@dataclass(frozen=True)
class Wound:
    """One poisoned tensor on one rank."""

    reason: str
    name: str  # of the parameter or buffer
    label: str  # of the tensor itself
    shard: Shard
    counts: Counts
    trainable: bool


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

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._allowed: dict[Hashable, frozenset[str]] = {}

    def _items(self, buffers: Mapping[str, Tensor | None]) -> Iterator[_Item]:
        setup = self._setup
        for parameter in setup.parameters:
            name = setup.names[id(parameter)]
            yield _Item("weights", name, parameter, name, trainable=parameter.requires_grad)
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                yield _Item("buffers", name, buffer, (name, local(buffer).shape))
        for average in setup.averages:
            for name, tensor in average.state_dict().items():
                if isinstance(tensor, Tensor):
                    yield _Item("weights", f"average.{name}", tensor, f"average.{name}")
        for index, optimizer in enumerate(setup.optimizers):
            states = {id(s): s for layer in layers_of(optimizer) if (s := getattr(layer, "state", None))}
            for parameter, slots in (entry for state in states.values() for entry in state.items()):
                name = setup.names.get(id(parameter), f"optimizer[{index}]")
                for slot, value in slots.items() if isinstance(slots, Mapping) else [(parameter, slots)]:
                    slot = slot if isinstance(slot, str) else "state"
                    for tensor in tensors_in(value):
                        yield _Item("optimizer_state", name, tensor, (index, slot), slot, trainable=True)

    def _survey(self, buffers: Mapping[str, Tensor | None]) -> list[tuple[_Item, Counts]]:
        items = list(self._items(buffers))
        surveyed = survey([item.tensor for item in items])
        return [(item, counts) for item, (counts, _) in zip(items, surveyed, strict=True)]

    def start(self, buffers: Mapping[str, Tensor | None]) -> tuple[list[Wound], list[str]]:
        """Take the present state as the baseline. Returns what is fatal, and what deserves a warning."""
        self._allowed.clear()
        surveyed, warnings = self._survey(buffers), []
        for item, counts in surveyed:
            if item.trainable:
                continue
            self._allowed[item.key] = frozenset(kinds(counts))
            is_buffer = item.reason == "buffers"
            if counts.nan if is_buffer else total(counts):
                indices = listed(flat_indices(item.tensor, nan_only=is_buffer), 32)
                warnings.append(
                    f"{'buffer' if is_buffer else 'frozen parameter'} {item.name}, of shape "
                    f"{tuple(item.tensor.shape)}, holds {'NaN' if is_buffer else listed(kinds(counts))} "
                    f"before the first step, at flat indices [{indices}]"
                    + ("" if local(item.tensor) is item.tensor else " of this rank's shard")
                )
        return self._wounds(surveyed), warnings

    def check(self, buffers: Mapping[str, Tensor | None]) -> list[Wound]:
        return self._wounds(self._survey(buffers))

    def _wounds(self, surveyed: list[tuple[_Item, Counts]]) -> list[Wound]:
        first_seen: dict[Hashable, frozenset[str]] = {}
        for item, counts in surveyed:
            if item.key not in self._allowed:
                may_be_inf = item.slot not in _MOMENTS if item.slot else not item.trainable
                by_design = _INF.intersection(kinds(counts)) if may_be_inf else frozenset()
                first_seen[item.key] = first_seen.get(item.key, frozenset()) | by_design
        self._allowed.update(first_seen)
        wounds = []
        for item, counts in surveyed:
            if total(counts) and not self._allowed[item.key].issuperset(kinds(counts)):
                label = f"{item.slot} of {item.name}" if item.slot else item.name
                shard = None if item.reason == "buffers" else self._setup.shard(item.tensor)
                wounds.append(Wound(item.reason, item.name, label, shard, counts, item.trainable))
        return wounds
