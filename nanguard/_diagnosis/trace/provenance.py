"""Tracks where each non-finite value came from: the op, the user's line, and the tensors that it reached.

To blame the first op with a non-finite result would blame every attention mask. Instead each result inherits
the sources of the operands that made it non-finite, and only a source that reaches the loss, a gradient or an
exception counts.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy

from nanguard._core.kernels import count, local
from nanguard._core.training import Training
from nanguard._diagnosis.tensors import (
    count_bad,
    has_nonfinite,
    is_additive_mask,
    is_ordinary,
    key_of,
    rows_in,
    storage_of,
    wholly_nan_rows,
)
from nanguard._incident import Phase, kinds
from nanguard._owners import owner_of
from nanguard._torch.autograd import is_symbolic_zero, next_node_number, storage_id
from nanguard._torch.frames import Role, per_code, role_of
from nanguard._torch.modules import join, own_buffers, own_parameters
from nanguard._tree import SCALARS, tensors_in

_order = itertools.count()

# Ops that only pick or copy elements, and so count as elementwise.
SELECTING = frozenset({"where", "masked_fill", "to_copy", "copy", "clone", "fill"})
# Ops that make a tensor of Python numbers or of a numpy array.
FROM_PYTHON = frozenset({"lift_fresh", "tensor", "as_tensor", "asarray", "new_tensor"})
# In-place ops that do not read what they overwrite.
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "foreach_copy"})
_SOFTMAX = ("softmax", "attention", "logsumexp")
_SCALING = frozenset({"mul", "div", "pow"})  # with these, an Inf literal is arithmetic and no mask


@dataclass(frozen=True)
class Site:
    """A place in the user's code. What is not known is ``None``.

    Attributes:
        file: The path of the source file.
        line: The line in it.
        function: The qualified name of the function.
        module: The name of the innermost guarded module that was running.
    """

    file: str | None = None
    line: int | None = None
    function: str | None = None
    module: str | None = None


_NOWHERE = Site()


@dataclass(frozen=True)
class Stack:
    """What the Python stack says about the op that is running.

    Attributes:
        site: The innermost line that is the user's.
        caller: The line that applied the custom autograd Function that is running, if one is.
        recomputing: Whether activation checkpointing is running a forward again.
    """

    site: Site
    caller: Site | None
    recomputing: bool


def call_outermost(function: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function, and mark the stack so that ``read_stack`` blames no line of the caller's."""
    return function(*args, **kwargs)


@per_code
def _frame_facts(frame: FrameType) -> tuple[Role | None, bool]:
    """Return a frame's role, and whether its code is the user's."""
    if frame.f_code is call_outermost.__code__:
        return Role.BACKWARD, False
    role = role_of(frame)
    return role, owner_of(frame).is_user and role in (None, Role.FUNCTION)


def read_stack(module_names: Mapping[int, str], only_site: bool = False) -> Stack:
    """Find the user's line and module on this thread's stack.

    The walk ends at the start of a backward or of a replay, since the lines beyond it are no cause. With
    ``only_site`` it ends as soon as the site is known, and the other fields mean nothing.
    """
    frame: FrameType | None = inspect.currentframe()
    line: FrameType | None = None
    caller: FrameType | None = None
    module = None
    in_function = recomputing = False
    while frame is not None:
        role, is_the_users = _frame_facts(frame)
        if is_the_users:
            line = line or frame
            if in_function and caller is None:
                caller = frame
        if role is not None:
            if role is Role.BACKWARD:
                break
            if role is Role.MODULE and module is None:
                module = module_names.get(id(frame.f_locals["self"]))
            in_function |= role is Role.FUNCTION
            recomputing |= role is Role.RECOMPUTE
        if only_site and line and module is not None:
            break
        frame = frame.f_back
    return Stack(_site(line, module), _site(caller, module) if in_function else None, recomputing)


def _site(frame: FrameType | None, module: str | None) -> Site:
    if frame is None:
        return Site(module=module or None)
    code = frame.f_code
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return Site(code.co_filename, frame.f_lineno, function, module or None)


@dataclass(frozen=True)
class InputRange:
    """The values of an input that an op had no answer for.

    Attributes:
        path: Which input it is.
        low: Its least finite value.
        high: Its greatest.
    """

    path: str
    low: float
    high: float


@dataclass(frozen=True)
class Source:
    """The place where a non-finite value first appeared.

    Two are equal if they are the same place, whichever replay saw them. The fields from ``kinds`` on take no
    part in that.

    Attributes:
        phase: Whether in the input, in forward or in backward. ``None`` if no traced op made the value.
        op: The op that made it. In backward, the forward op whose derivative did.
        site: Where that op was called.
        input: The path of the input that held the value.
        deliberate: Whether it is an Inf that was written as a constant, such as a mask.
        stored_in: The parameter, buffer or attribute that held the value before the step.
        unseen: Whether it appeared in memory that the step allocated, with no op writing it.
        outside_torch: Whether it appeared only in a Python float or a numpy array of the result.
        kinds: Which of NaN, +Inf and -Inf appeared.
        dtype: That of the op's result.
        from_mask: Whether it is a NaN that was made of a deliberate Inf.
        masked_row: Whether the op is a softmax of some kind, and was given a row of nothing but -Inf.
        empty_operand: Whether the op's first operand had no elements.
        rows: The rows of the batch in which it seems to have appeared. For a value in ``stored_in``, the
            rows of that tensor that are wholly NaN, unless all are.
        size: For a float16 overflow, the magnitude that the op reaches in float32, if that is known.
        outside_domain: The input that the op's operand was computed from, with no weight, and its range.
        order: Rises with the time at which sources are found.
    """

    phase: Phase | None = None
    op: str | None = None
    site: Site = field(default_factory=Site)
    input: str | None = None
    deliberate: bool = False
    stored_in: str | None = None
    unseen: bool = False
    outside_torch: bool = False
    kinds: tuple[str, ...] = field(default=(), compare=False)
    dtype: torch.dtype | None = field(default=None, compare=False)
    from_mask: bool = field(default=False, compare=False)
    masked_row: bool = field(default=False, compare=False)
    empty_operand: bool = field(default=False, compare=False)
    rows: tuple[int, ...] = field(default=(), compare=False)
    size: float | None = field(default=None, compare=False)
    outside_domain: InputRange | None = field(default=None, compare=False)
    order: int = field(default_factory=lambda: next(_order), compare=False)


Sources = frozenset[Source]
OUTSIDE_TORCH = Source(outside_torch=True)


def faults(sources: Iterable[Source]) -> list[Source]:
    """Return the sources that are not deliberate, the earliest first."""
    return sorted((source for source in sources if not source.deliberate), key=lambda source: source.order)


def rows_of(bad: Tensor, size: int) -> tuple[int, ...]:
    """Return which of a batch's ``size`` rows the true elements of a mask seem to belong to.

    The rows are taken to be along the first dimension, perhaps flattened with the next, or else along the
    first one of that size. This is a guess, which a replay has to confirm.
    """
    if size < 2 or not bad.ndim or (len(bad) % size and size not in bad.shape):
        return ()
    if len(bad) % size:
        bad = bad.movedim(bad.shape.index(size), 0)
    return rows_in(bad.reshape(size, -1))


def operands_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors among an op's arguments. For flat ones this is faster than ``tensors_in``."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) not in SCALARS:
            found += tensors_in(value)
    return found


def _operands_read(op: Op, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """List the operands whose values an op uses. ``addmm`` and its kin ignore the first if ``beta`` is 0."""
    beta = kwargs.get("beta")
    is_dropped = "add" in op.name and isinstance(beta, int | float) and beta == 0
    if is_dropped or op.name == "lift_fresh" or op.name.endswith("_like") or op.name.startswith("new_"):
        return operands_in(args[1:], {key: each for key, each in kwargs.items() if key != "input"})
    return operands_in(args, kwargs)


def _has_masked_row(op: Op, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a softmax, or an op that holds one, was given a row of nothing but -Inf."""
    dim = kwargs.get("dim", next((each for each in args if type(each) in (int, list, tuple)), -1))
    dim = -1 if "attention" in op.name or dim is None else dim
    with suppress(IndexError, RuntimeError):  # it was no dimension of these
        return any(each.ndim and each.isneginf().all(dim).any() for each in operands_in(args, kwargs))
    return False


class SourceTable:
    """Holds the sources of each storage that has a non-finite value.

    It refers to storages weakly. Their memory is freed as usual, and their ids are not used again.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[StorageWeakRef, Sources]] = {}
        self._counts: dict[int | None, int] = {}  # of the non-finite elements in a storage, where known

    def mark(self, tensor: Tensor, sources: Iterable[Source], bad_elements: int = 0) -> None:
        """Set a tensor's sources. If it is a part of its storage, those of the rest stay."""
        storage = storage_of(tensor)
        if storage is None:
            return
        sources = frozenset(sources)
        if local(tensor).layout is torch.strided and local(tensor).nbytes < storage.nbytes():
            sources |= self.of(tensor)  # the rest of the storage is as it was
            bad_elements = 0
        self._entries[storage_id(storage)] = StorageWeakRef(storage), sources
        self._counts[storage_id(storage)] = bad_elements

    def counted(self, tensor: Tensor) -> tuple[Sources, int] | None:
        """Return an ordinary tensor's sources and its count of non-finite elements, if both are known."""
        storage = tensor.untyped_storage()
        key = storage_id(storage)
        bad_elements = self._counts.get(key)
        return (
            (self._entries[key][1], bad_elements)
            if bad_elements and tensor.nbytes == storage.nbytes()
            else None
        )

    def forget_count(self, tensor: Tensor) -> None:
        self._counts.pop(key_of(tensor), None)

    def of(self, tensor: Tensor) -> Sources:
        entry = self._entries.get(key_of(tensor) or 0)
        return entry[1] if entry else frozenset()


@dataclass(frozen=True)
class Op:
    """An op, as both tracers describe it.

    Attributes:
        name: Its name, without underscores at either end.
        elementwise: Whether each element of its result depends only on the same element of its operands.
    """

    name: str
    elementwise: bool


@dataclass
class _BadOperand:
    """An operand that holds a non-finite value.

    Attributes:
        sources: Where its non-finite values came from.
        bad: Which of its elements are non-finite, if the op is elementwise.
        has_nan: Whether any of them is a NaN.
    """

    sources: Sources
    bad: Tensor | None
    has_nan: bool


class NanTracker:
    """Follows non-finite values through the ops that a subclass shows it.

    The subclass calls ``before_write`` before an in-place op, and ``observe`` after every op.

    Attributes:
        by_storage: The sources of each non-finite tensor.
        all_sources: Every source that has been seen, whether or not it did harm.
        stored: The same for values that the modules held before the step.
        discarded_by_where: The lines whose non-finite results ``torch.where`` left out.
        made: The storages that traced ops have allocated, with the site of each uninitialised one.
        row_count: The number of rows in the batch, or 0 if it is not known.
        first_node: The number of the first autograd node that is made under the trace.
    """

    def __init__(self, training: Training, make_finite: Collection[Source] = ()) -> None:
        """The values of the sources in ``make_finite`` are replaced by finite ones as they appear."""
        self.by_storage = SourceTable()
        self.all_sources: set[Source] = set()
        self.stored: set[Source] = set()
        self.discarded_by_where: set[Site] = set()
        self.made: dict[int | None, Site] = {}
        self.row_count, self.first_node = 0, next_node_number()
        self._training, self._make_finite = training, make_finite
        self._module_names = {id(module): name for name, module in training.modules}
        self._inputs: list[tuple[torch.Size, int, Sources]] = []

    def locate(self, op: Op) -> tuple[Phase, str | None, Site]:
        """Return the phase, op name and site to blame for a value that the running op has made."""
        return "forward", op.name, self.stack().site

    def stack(self, only_site: bool = False) -> Stack:
        return read_stack(self._module_names, only_site)

    def details(self, op: Op, output: Tensor) -> dict[str, Any]:
        """Return the further fields of ``Source`` that a subclass can tell of the op that has just run."""
        return {}

    def label_inputs(self, inputs: Iterable[tuple[str, Tensor]]) -> None:
        """Make each non-finite input a source. An additive mask is a deliberate one."""
        for path, tensor in inputs:
            if has_nonfinite(tensor) and not self.by_storage.of(tensor):
                is_mask = is_additive_mask(path, tensor)
                source = Source("input", input=path, deliberate=is_mask, kinds=kinds(count(tensor)))
                self._add_source(tensor, source, None, frozenset())
                self._inputs.append((tensor.shape, _address(tensor), self.by_storage.of(tensor)))

    def label_weight(self, tensor: Tensor) -> None:
        """Make a weight that was non-finite before the step a source."""
        for source in faults(self.sources_of(tensor)):
            self._add_source(tensor, source, None, frozenset())

    def note_made(self, op: Op, outputs: Iterable[Tensor]) -> None:
        """Note storages that the step has allocated, as against those that are older than it."""
        site = self.stack().site if "empty" in op.name else _NOWHERE
        for output in outputs:
            self.made[key_of(output)] = site

    def sources_of(self, tensor: Tensor) -> Sources:
        """Return the sources of a tensor's non-finite values. A finite tensor has none."""
        if not has_nonfinite(tensor):
            return frozenset()
        return self.by_storage.of(tensor) or self._untraced(tensor)

    def sources_in(self, value: Any) -> Sources:
        return frozenset().union(*map(self.sources_of, tensors_in(value)))

    def _untraced(self, tensor: Tensor) -> Sources:
        """Return the source of a value that no traced op made: an input, a raw write or a module."""
        found, key = kinds(count(tensor)), key_of(tensor)
        for _, address, sources in self._inputs:
            if address and address == _address(tensor):  # made from a numpy array of the batch
                return sources
        if key in self.made:
            return frozenset({Source(site=self.made[key], unseen=True, kinds=found)})
        for prefix, module in self._training.modules:
            for name, held in (
                *vars(module).items(),
                *own_parameters(module).items(),
                *own_buffers(module).items(),
            ):
                if isinstance(held, Tensor) and not is_lazy(held) and key_of(held) == key:
                    site, where, is_mask = Site(module=prefix or None), join(prefix, name), "NaN" not in found
                    rows = () if is_mask else wholly_nan_rows(held)
                    rows = rows if rows and len(rows) < len(held) else ()
                    source = Source(site=site, stored_in=where, deliberate=is_mask, kinds=found, rows=rows)
                    self.stored.add(source)
                    return frozenset({source})
        return frozenset({Source(deliberate=found == ("-Inf",), kinds=found)})

    def _bad_operand(self, op: Op, tensor: Tensor) -> _BadOperand | None:
        sources = self.sources_of(tensor)
        if not sources:
            return None
        by_element = op.elementwise and tensor.layout is torch.strided
        return _BadOperand(
            sources, ~local(tensor).isfinite() if by_element else None, bool(count(tensor).nan)
        )

    def before_write(self, op: Op, targets: Iterable[Tensor], kwargs: Any) -> dict[int, _BadOperand | None]:
        """Describe the operands that an in-place op is about to overwrite, for ``observe``."""
        is_read = op.name not in _OVERWRITING and "out" not in kwargs
        overwritten = {}
        for target in targets:
            overwritten[id(target)] = self._bad_operand(op, target) if is_read else None
            self.by_storage.forget_count(target)
        return overwritten

    def observe(
        self,
        op: Op,
        args: Any,
        kwargs: Any,
        outputs: list[Tensor],
        overwritten: Mapping[int, _BadOperand | None],
    ) -> None:
        """Give each non-finite output of an op that has just run its sources."""
        outputs = outputs if len(outputs) < 2 else list({id(each): each for each in outputs}.values())
        bad = list(filter(has_nonfinite, outputs))
        if not bad:
            if op.name == "where":
                self.discarded_by_where.update(source.site for source in self.sources_in(args))
            return
        if "attention" in op.name and "backward" not in op.name and bad[0] is not outputs[0]:
            for output in bad:  # fused kernels pad their logsumexp, with Inf or with what the memory held
                self.by_storage.mark(output, {Source(deliberate=True)})
            return
        read = _operands_read(op, args, kwargs)
        if not overwritten and self._only_spreads(op, read, bad):
            return
        from_python = op.name in FROM_PYTHON and not read
        for shape, _, sources in self._inputs if from_python else ():
            if shape == bad[0].shape:  # a numpy array of the batch
                self.by_storage.mark(bad[0], sources)
                return
        found = (overwritten[id(t)] if id(t) in overwritten else self._bad_operand(op, t) for t in read)
        operands = [operand for operand in found if operand]
        literals = [x for x in (*args, *kwargs.values()) if isinstance(x, float) and not math.isfinite(x)]
        empty_operand = any(not tensor.numel() for tensor in read[:1])
        masked_row = any(word in op.name for word in _SOFTMAX) and _has_masked_row(op, args, kwargs)
        for output in bad:
            self._inherit(
                op, local(output), operands, bool(literals) or from_python, empty_operand, masked_row
            )

    def _only_spreads(self, op: Op, read: list[Tensor], bad: list[Tensor]) -> bool:
        """Mark the outputs and return true, if the op has plainly only passed one fault on.

        Once a NaN is made, nearly every later op is of this kind, so it is spared the element-by-element
        comparison of ``_inherit``. An elementwise op has made nothing new if it has as many non-finite
        elements as an operand.
        """
        inherited: Sources | None = None
        share = 0.0
        if not all(map(is_ordinary, bad)):
            return False
        for tensor in read:
            is_readable = is_ordinary(tensor) and not is_symbolic_zero(tensor)
            counted = self.by_storage.counted(tensor) if is_readable else None
            if sources := counted[0] if counted else self.sources_of(tensor):
                if not is_readable or (inherited is not None and sources != inherited):
                    return False
                inherited = sources
                share = max(share, (counted[1] if counted else count_bad(tensor)) / tensor.numel())
        if inherited is None or all(source.deliberate for source in inherited):
            return False
        counts = list(map(count_bad, bad))
        if op.elementwise and counts != [round(share * output.numel()) for output in bad]:
            return False
        for output, bad_elements in zip(bad, counts, strict=True):
            self.by_storage.mark(output, inherited, bad_elements)
        return True

    def _inherit(
        self,
        op: Op,
        output: Tensor,
        operands: list[_BadOperand],
        has_literal: bool,
        empty: bool,
        masked_row: bool,
    ) -> None:
        """Pass the operands' sources on to an output, and add the op as a source if it made new bad values.

        It did so if an element is non-finite where no operand was, or if it turned a mask's Inf into a NaN.
        """
        fresh, is_fresh = None, not operands
        if (
            operands
            and output.layout is torch.strided
            and all(operand.bad is not None for operand in operands)
        ):
            bad = ~output.isfinite()
            masks = [operand.bad.to(output.device) for operand in operands if operand.bad is not None]
            operands = [operand for operand, mask in zip(operands, masks, strict=True) if (mask & bad).any()]
            fresh = bad
            for mask in masks:
                fresh = fresh & ~mask
            is_fresh = bool(fresh.any())
        inherited = frozenset().union(*(operand.sources for operand in operands))
        found = kinds(count(output))
        made_nan = "NaN" in found and not any(operand.has_nan for operand in operands)
        from_mask = made_nan and bool(inherited) and not faults(inherited)
        if not (is_fresh or from_mask):
            self.by_storage.mark(output, inherited)
            return
        if is_fresh and fresh is not None and not from_mask:
            found = kinds(count(output[fresh]))
        deliberate = has_literal and "NaN" not in found and op.name not in _SCALING
        has_rows = not deliberate and is_ordinary(output)
        new = output.isnan() if has_rows and from_mask else fresh
        source = Source(
            *self.locate(op),
            deliberate=deliberate,
            kinds=found,
            dtype=output.dtype,
            from_mask=from_mask and (masked_row or "attention" not in op.name),  # or its scores overflowed
            masked_row=masked_row,
            empty_operand=empty,
            rows=rows_of(~output.isfinite() if new is None else new, self.row_count) if has_rows else (),
            **(self.details(op, output) if has_rows else {}),
        )
        self._add_source(output, source, None if from_mask else fresh, inherited)

    def _add_source(
        self, tensor: Tensor, source: Source, elements: Tensor | None, inherited: Sources
    ) -> None:
        """Record a new source in a tensor, or make its elements finite if the replay was asked to."""
        if source in self._make_finite:
            finite = tensor.detach().nan_to_num(1.0, 1.0, -1.0)
            tensor.data.copy_(finite if elements is None else torch.where(elements, finite, tensor.detach()))
            self.by_storage.mark(tensor, inherited)
        else:
            self.all_sources.add(source)
            self.by_storage.mark(tensor, inherited | {source})


def _address(tensor: Tensor) -> int:
    return local(tensor).data_ptr() if tensor.is_cpu and tensor.layout is torch.strided else 0
