"""Follows non-finite values from op to op, whoever shows it the ops.

Blaming the first op with a non-finite result would blame every attention mask. Instead each result
inherits the births of the inputs that made it non-finite, and only what reaches the loss, a gradient
or an exception counts.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nanguard._diagnosis.lineage import Birth, Births, Lineage, faults, is_bad, key_of
from nanguard._diagnosis.sites import Site, Stack, read_stack
from nanguard._incident import Phase, kinds
from nanguard._measure.kernels import count, local
from nanguard._names import join
from nanguard._setup import Setup
from nanguard._torch.modules import own_buffers, own_parameters
from nanguard._tree import tensors_in

SELECTING = frozenset({"where", "masked_fill", "to_copy", "copy", "clone", "fill"})
FROM_PYTHON = frozenset({"lift_fresh", "tensor", "as_tensor", "asarray", "new_tensor"})
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "foreach_copy"})
_SCALING = frozenset({"mul", "div", "pow"})  # with these, an Inf literal is arithmetic and no mask


@dataclass(frozen=True)
class Op:
    name: str
    elementwise: bool


@dataclass
class Source:
    births: Births
    bad: Tensor | None  # which elements, for elementwise ops
    has_nan: bool


class Follower:
    def __init__(self, setup: Setup, heal: Collection[Birth] = ()) -> None:
        self.lineage = Lineage()
        self.born: set[Birth] = set()
        self.discarded_by_where: set[Site] = set()
        self.made: dict[int | None, Site] = {}  # the traced storages, and where the blank ones were asked for
        self._setup, self._heal = setup, heal
        self._module_names = {id(module): name for name, module in setup.modules}
        self._inputs: list[tuple[torch.Size, int, Births]] = []

    def locate(self, op: Op) -> tuple[Phase, str | None, Site]:
        return "forward", op.name, self.stack().site

    def stack(self) -> Stack:
        return read_stack(self._module_names)

    def label_inputs(self, inputs: Iterable[tuple[str, Tensor]]) -> None:
        for path, tensor in inputs:
            if is_bad(tensor) and not self.lineage.of(tensor):
                birth = Birth("input", input=path, kinds=kinds(count(tensor)))
                self._bear(tensor, birth, None, frozenset())
                self._inputs.append((tensor.shape, _address(tensor), self.lineage.of(tensor)))

    def label_weight(self, tensor: Tensor) -> None:
        for birth in faults(self.births_of(tensor)):
            self._bear(tensor, birth, None, frozenset())

    def note_made(self, op: Op, outputs: Iterable[Tensor]) -> None:
        site = self.stack().site if "empty" in op.name else Site()
        self.made.update(dict.fromkeys(map(key_of, outputs), site))

    def births_of(self, tensor: Tensor) -> Births:
        if not is_bad(tensor):
            return frozenset()
        return self.lineage.of(tensor) or self._untraced(tensor)

    def births_in(self, value: Any) -> Births:
        return frozenset().union(*map(self.births_of, tensors_in(value)))

    def _untraced(self, tensor: Tensor) -> Births:
        """A value that no traced op made."""
        found, key = kinds(count(tensor)), key_of(tensor)
        for _, address, births in self._inputs:
            if address and address == _address(tensor):  # made from a numpy array of the batch
                return births
        if key in self.made:
            return frozenset({Birth(site=self.made[key], unseen=True, kinds=found)})
        for prefix, module in self._setup.modules:
            for name, held in (
                *vars(module).items(),
                *own_parameters(module).items(),
                *own_buffers(module).items(),
            ):
                if isinstance(held, Tensor) and not is_lazy(held) and key_of(held) == key:
                    site, where, is_mask = Site(module=prefix or None), join(prefix, name), "NaN" not in found
                    return frozenset({Birth(site=site, stored_in=where, deliberate=is_mask, kinds=found)})
        return frozenset({Birth(deliberate=found == ("-Inf",), kinds=found)})

    def _source(self, op: Op, tensor: Tensor) -> Source | None:
        births = self.births_of(tensor)
        if not births:
            return None
        by_element = op.elementwise and tensor.layout is torch.strided
        return Source(births, ~local(tensor).isfinite() if by_element else None, bool(count(tensor).nan))

    def before_write(self, op: Op, targets: Iterable[Tensor], kwargs: Any) -> dict[int, Source | None]:
        is_read = op.name not in _OVERWRITING and "out" not in kwargs
        return {id(target): self._source(op, target) if is_read else None for target in targets}

    def observe(
        self, op: Op, args: Any, kwargs: Any, outputs: list[Tensor], overwritten: Mapping[int, Source | None]
    ) -> None:
        bad = [output for output in {id(each): each for each in outputs}.values() if is_bad(output)]
        if not bad:
            if op.name == "where":
                self.discarded_by_where.update(birth.site for birth in self.births_in(args))
            return
        if "attention" in op.name and "backward" not in op.name and bad[0] is not outputs[0]:
            for output in bad:  # fused kernels pad their logsumexp, with Inf or with what the memory held
                self.lineage.mark(output, {Birth(deliberate=True)})
            return
        read = [] if op.name == "lift_fresh" else list(tensors_in((args, kwargs)))
        from_python = op.name in FROM_PYTHON and not read
        for shape, _, births in self._inputs if from_python else ():
            if shape == bad[0].shape:  # a numpy array of the batch
                self.lineage.mark(bad[0], births)
                return
        found = (overwritten[id(t)] if id(t) in overwritten else self._source(op, t) for t in read)
        sources = [source for source in found if source]
        literals = [x for x in (*args, *kwargs.values()) if isinstance(x, float) and not math.isfinite(x)]
        over_nothing = any(not tensor.numel() for tensor in read[:1])
        for output in bad:
            self._inherit(op, local(output), sources, bool(literals) or from_python, over_nothing)

    def _inherit(self, op: Op, output: Tensor, sources: list[Source], has_literal: bool, empty: bool) -> None:
        fresh, is_fresh = None, not sources
        if sources and output.layout is torch.strided and all(source.bad is not None for source in sources):
            bad = ~output.isfinite()
            masks = [source.bad.to(output.device) for source in sources if source.bad is not None]
            sources = [source for source, mask in zip(sources, masks, strict=True) if (mask & bad).any()]
            fresh = bad
            for mask in masks:
                fresh = fresh & ~mask
            is_fresh = bool(fresh.any())
        inherited = frozenset().union(*(source.births for source in sources))
        found = kinds(count(output))
        made_nan = "NaN" in found and not any(source.has_nan for source in sources)
        from_mask = made_nan and bool(inherited) and not faults(inherited)
        if not (is_fresh or from_mask):
            self.lineage.mark(output, inherited)
            return
        if is_fresh and fresh is not None and not from_mask:
            found = kinds(count(output[fresh]))
        deliberate = has_literal and "NaN" not in found and op.name not in _SCALING
        birth = Birth(
            *self.locate(op),
            deliberate=deliberate,
            kinds=found,
            dtype=output.dtype,
            from_mask=from_mask,
            over_nothing=empty,
        )
        self._bear(output, birth, None if from_mask else fresh, inherited)

    def _bear(self, tensor: Tensor, birth: Birth, elements: Tensor | None, inherited: Births) -> None:
        if birth in self._heal:
            healed = tensor.detach().nan_to_num(1.0, 1.0, -1.0)
            tensor.data.copy_(healed if elements is None else torch.where(elements, healed, tensor.detach()))
            self.lineage.mark(tensor, inherited)
        else:
            self.born.add(birth)
            self.lineage.mark(tensor, inherited | {birth})


def _address(tensor: Tensor) -> int:
    return local(tensor).data_ptr() if tensor.is_cpu and tensor.layout is torch.strided else 0
