"""Follows non-finite values through every op of a forward and a backward.

Blaming the first op with a non-finite result would blame every attention mask. Instead each result
inherits the births of the inputs that made it non-finite, and only what reaches the loss, a gradient
or an exception counts.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

from nanguard._diagnosis.lineage import Birth, Births, Lineage, faults, is_bad, key_of
from nanguard._diagnosis.sites import Site, read_stack
from nanguard._incident import Phase, kinds
from nanguard._measure.kernels import count
from nanguard._names import join
from nanguard._setup import Setup
from nanguard._tree import tensors_in

_SELECTING = frozenset({"where", "masked_fill", "to_copy", "copy", "clone", "fill"})
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "foreach_copy"})
_SCALING = frozenset({"mul", "div", "pow"})  # with these, an Inf literal is arithmetic and no mask


@dataclass(frozen=True)
class Op:
    name: str
    elementwise: bool
    makes_values: bool
    is_collective: bool
    written: tuple[tuple[int, str], ...]

    def writes_to(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]
        return list(tensors_in(targets))


@cache
def describe(func: Any) -> Op:
    name = func.overloadpacket.__name__.strip("_")
    is_collective = "c10d" in func.namespace
    arguments = func._schema.arguments
    # BatchNorm's schema does not admit that it writes to its statistics.
    statistics = ("running_mean", "running_var") if "batch_norm" in name and "backward" not in name else ()
    written = tuple(
        (at, each.name)
        for at, each in enumerate(arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in statistics
    )
    moves_nothing = func.is_view and name != "lift_fresh"
    uninitialised = "empty" in name or name in ("resize", "resize_as", "set", "record_stream")
    elementwise = torch.Tag.pointwise in func.tags or name in _SELECTING
    return Op(
        name, elementwise, not (moves_nothing or uninitialised or is_collective), is_collective, written
    )


@dataclass
class _Source:
    births: Births
    bad: Tensor | None  # which elements, for elementwise ops
    has_nan: bool


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would silently run eagerly, and round differently

    def __init__(self, setup: Setup, heal: Collection[Birth] = ()) -> None:
        super().__init__()
        self.lineage = Lineage()
        self.born: set[Birth] = set()
        self.discarded_by_where: set[Site] = set()
        self.at_gradients: Births = frozenset()
        self.at_exception: Births = frozenset()
        self.ops = 0
        self.failed = False
        self._setup, self._heal = setup, heal
        self._module_names = {id(module): name for name, module in setup.modules}
        self._makers: dict[int, tuple[str, Site]] = {}  # the forward op behind each autograd node
        self._inputs_by_shape: dict[torch.Size, Births] = {}
        self._next_node = torch.autograd._get_sequence_nr()
        self._thread = threading.get_ident()  # each thread numbers its nodes by itself
        self._previous = ("", Site())

    def label_inputs(self, inputs: Iterable[tuple[str, Tensor]]) -> None:
        for path, tensor in inputs:
            if is_bad(tensor) and not self.lineage.of(tensor):
                birth = Birth("input", input=path, kinds=kinds(count(tensor)))
                self._bear(tensor, birth, None, frozenset())
                self._inputs_by_shape[tensor.shape] = self.lineage.of(tensor)

    def births_of(self, tensor: Tensor) -> Births:
        if not is_bad(tensor):
            return frozenset()
        return self.lineage.of(tensor) or frozenset({self._from_outside(tensor)})

    def _from_outside(self, tensor: Tensor) -> Birth:
        """A value that no traced op made."""
        found = kinds(count(tensor))
        for prefix, module in self._setup.modules:
            for name, held in (*module._buffers.items(), *module._parameters.items(), *vars(module).items()):
                if isinstance(held, Tensor) and not is_lazy(held) and key_of(held) == key_of(tensor):
                    site, where = Site(module=prefix or None), join(prefix, name)
                    return Birth(site=site, stored_in=where, deliberate="NaN" not in found, kinds=found)
        return Birth(deliberate=found == ("-Inf",), kinds=found)

    def before_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For subclasses."""

    def after_op(self, op: Op, result: Any) -> None:
        """For subclasses."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        self.ops += 1
        op = describe(func)
        self._safely(self._follow_graph, op, args, kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor comes back here as ops on its local part
        self.before_op(op, args, kwargs)
        overwritten = (
            self._safely(self._about_to_be_written, op, args, kwargs)
            if op.written and op.makes_values
            else {}
        )
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            self.at_exception = self._safely(self._births_in, (args, kwargs)) or frozenset()
            raise
        self.after_op(op, result)
        if op.makes_values:
            self._safely(self._observe, op, args, kwargs, result, overwritten)
        elif op.is_collective:
            self._safely(self._pass_on, args, result)
        return result

    def _safely(self, method: Any, *args: Any) -> Any:
        """The op may belong to a real step, which a failure of the tracing must not end."""
        if not self.failed:
            try:
                return method(*args)
            except Exception:
                self.failed = True
        return None

    def _pass_on(self, args: Any, result: Any) -> None:
        """A collective's result cannot be read yet, so it takes its inputs' births unseen."""
        if births := frozenset().union(*map(self.lineage.of, tensors_in(args))):
            for output in tensors_in(result):
                self.lineage.mark(output, births)

    def _births_in(self, value: Any) -> Births:
        return frozenset().union(*map(self.births_of, tensors_in(value)))

    def _follow_graph(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Autograd numbers its nodes, and makes an op's node just before the op runs."""
        node = torch._C._current_autograd_node()
        if node is not None:
            if type(node).__name__ == "AccumulateGrad" and not self.at_gradients and op.name != "set":
                reads = args[1:] if op.name in _OVERWRITING else args
                is_gradient = op.makes_values or op.name == "detach"
                self.at_gradients = self._births_in(reads) if is_gradient else frozenset()
            if not torch.is_grad_enabled() or threading.get_ident() != self._thread:
                return
        following = torch.autograd._get_sequence_nr()
        if following <= self._next_node:
            return
        stack = read_stack(self._module_names)
        # Nodes that are not this op's were made after the previous one ran, as by a write to a view.
        self._makers.update(dict.fromkeys(range(self._next_node, following), self._previous))
        self._next_node = following
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            self._makers[following - 1] = self._previous = op.name, stack.site
        elif stack.caller:
            self._makers[following - 1] = self._previous = "", stack.caller

    def _source(self, op: Op, tensor: Tensor) -> _Source | None:
        births = self.births_of(tensor)
        if not births:
            return None
        by_element = op.elementwise and tensor.layout is torch.strided
        return _Source(births, ~tensor.isfinite() if by_element else None, bool(count(tensor).nan))

    def _about_to_be_written(self, op: Op, args: Any, kwargs: Any) -> dict[int, _Source | None]:
        is_read = op.name not in _OVERWRITING and "out" not in kwargs
        return {id(t): self._source(op, t) if is_read else None for t in op.writes_to(args, kwargs)}

    def _observe(self, op: Op, args: Any, kwargs: Any, result: Any, overwritten: Mapping[int, Any]) -> None:
        outputs = {id(t): t for t in (*tensors_in(result), *op.writes_to(args, kwargs))}.values()
        bad = [output for output in outputs if is_bad(output)]
        if not bad:
            if op.name == "where":
                self.discarded_by_where.update(birth.site for birth in self._births_in(args))
            return
        if op.name == "lift_fresh" and result.shape in self._inputs_by_shape:  # a numpy array of the batch
            self.lineage.mark(result, self._inputs_by_shape[result.shape])
            return
        read = () if op.name == "lift_fresh" else tensors_in((args, kwargs))
        found = (overwritten[id(t)] if id(t) in overwritten else self._source(op, t) for t in read)
        sources = [source for source in found if source]
        literals = [x for x in (*args, *kwargs.values()) if isinstance(x, float) and not math.isfinite(x)]
        for output in bad:
            self._inherit(op, output, sources, bool(literals) or op.name == "lift_fresh")

    def _inherit(self, op: Op, output: Tensor, sources: list[_Source], has_literal: bool) -> None:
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
        phase, name, site = self._locate(op)
        deliberate = has_literal and "NaN" not in found and op.name not in _SCALING
        birth = Birth(
            phase, name, site, deliberate=deliberate, kinds=found, dtype=output.dtype, from_mask=from_mask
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

    def _locate(self, op: Op) -> tuple[Phase, str | None, Site]:
        stack = read_stack(self._module_names)
        node = torch._C._current_autograd_node()
        if node is None or stack.recomputing:
            return "forward", op.name, stack.site
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        if stack.site.file and stack.caller is None:  # a hook of the user's
            return "backward", op.name, stack.site
        name, site = self._makers.get(node._sequence_nr(), ("", Site()))
        return "backward", node.name().removesuffix("Backward") if is_custom else name or None, site
