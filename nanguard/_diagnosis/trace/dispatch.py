"""Traces a replay from a dispatch mode, which sees every op of forward and backward."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import arguments_of, per_operator
from nanguard._diagnosis.errors import is_out_of_memory
from nanguard._diagnosis.tensors import key_of
from nanguard._diagnosis.trace.provenance import (
    SELECTING,
    InputRange,
    NanTracker,
    Op,
    Site,
    Source,
    Sources,
    operands_in,
)
from nanguard._incident import Phase
from nanguard._torch.autograd import current_node, is_custom_node, next_node_number, node_number
from nanguard._tree import rebuild, tensors_in

# Ops that have no finite result for some finite operands, with the operands that they need.
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt"), "above 0"),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), "between -1 and 1"),
    **dict.fromkeys(("logit", "binary_cross_entropy"), "between 0 and 1"),
    "sqrt": "of 0 or more",
    "pow": "of 0 or more, for a fractional exponent",
    "log1p": "above -1",
    "acosh": "of 1 or more",
}


@dataclass(frozen=True)
class Operator(Op):
    """What an operator's schema says about it.

    Attributes:
        namespace: Such as ``aten``, or that of a library's custom op.
        makes_values: Whether it computes elements. Views and uninitialised allocations do not.
        allocates: Whether its result is in new memory.
        arguments: The names of its arguments.
        written: The names of those that it writes to.
    """

    namespace: str
    makes_values: bool
    allocates: bool
    arguments: tuple[str, ...]
    written: tuple[str, ...]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return every argument by name. Those left to their default are ``None``."""
        return {**dict(zip_longest(self.arguments, args)), **kwargs}

    def writes_to(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors that this call of the operator will write to."""
        given = self.bind(args, kwargs) if self.written else {}
        return list(tensors_in([given.get(name) for name in self.written]))


@per_operator
def describe_operator(func: Any) -> Operator:
    """Read the schema of an operator overload."""
    name, arguments = func.overloadpacket.__name__.strip("_"), dict(arguments_of(func))
    # BatchNorm's schema does not admit that it writes to its statistics.
    statistics = ("running_mean", "running_var") if "batch_norm" in name and "backward" not in name else ()
    written = tuple(each for each, is_written in arguments.items() if is_written or each in statistics)
    moves_nothing = (func.is_view and name != "lift_fresh") or name == "unsafe_view"
    uninitialised = "empty" in name or name in ("resize", "resize_as", "set", "record_stream")
    return Operator(
        name,
        elementwise=torch.Tag.pointwise in func.tags or name in SELECTING,
        namespace=func.namespace,
        makes_values=not (moves_nothing or uninitialised),
        allocates=not (moves_nothing or written or name in ("lift_fresh", "record_stream")),
        arguments=tuple(arguments),
        written=written,
    )


def _in_float32(argument: Any) -> Any:
    """Return a float16 tensor, or that dtype itself, as float32."""
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype is torch.float16 else argument
    return torch.float32 if argument is torch.float16 else argument


class DispatchTracer(NanTracker):
    """Runs each op that a dispatch mode intercepts, and shows it to the tracker.

    A value that appears in backward is blamed on the forward op whose derivative made it. That op is found by
    the sequence number of its autograd node. Each thread numbers its nodes by itself, so backward must run on
    the thread of the forward.

    Attributes:
        at_exception: The sources in the arguments of the latest op that raised.
        is_tracking: Whether it follows non-finite values. If not, it only notes which storages are new.
        refused_input: The input that this op found to be outside its domain, if that is why it raised.
    """

    def __init__(self, training: Training, make_finite: Collection[Source] = ()) -> None:
        super().__init__(training, make_finite)
        self.at_exception: Sources = frozenset()
        self.is_tracking = True
        self.refused_input: InputRange | None = None
        self._running: Any = None  # the op that is being observed, with its arguments
        # By storage, the one input that a tensor was computed from with no weight, and that input's path.
        self._from_input: dict[int | None, tuple[str, Tensor]] = {}
        self._makers: dict[int, tuple[str, Site]] = {}  # the forward op behind each autograd node
        self._next_node = self.first_node
        self._previous = ("", Site())
        current_node()  # a torch that lacks it is warned of now, as a replay's log is muted

    def label_inputs(self, inputs: Iterable[tuple[str, Tensor]]) -> None:
        """Make each non-finite input a source, and note all of them for ``Source.outside_domain``."""
        inputs = list(inputs)
        super().label_inputs(inputs)
        self._from_input |= {key_of(tensor): (path, tensor) for path, tensor in inputs}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op, and track the non-finite values in what it makes."""
        return self.trace(describe_operator(func), func, args, kwargs)

    def trace(self, op: Operator, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do the work of ``run``, for an op that has been described. This runs for every op of a replay."""
        if not self.is_tracking:
            result = func(*args, **kwargs)
            if op.allocates:
                self.note_made(op, [result] if type(result) is Tensor else tensors_in(result))
            return result
        if (following := next_node_number()) > self._next_node:
            self._follow_graph(op, args, kwargs, following)
        targets = op.writes_to(args, kwargs) if op.written else []
        overwritten = self.before_write(op, targets, kwargs) if targets and op.makes_values else {}
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self.at_exception = self.sources_in((args, kwargs))
                self.refused_input = self._refused_input(op, args)
            raise
        if not (op.allocates or op.makes_values):
            return result
        outputs = [result] if type(result) is Tensor else list(tensors_in(result))
        if op.allocates:
            self.note_made(op, outputs)
        if op.makes_values:
            self._running = func, args, kwargs
            self.observe(op, args, kwargs, outputs + targets, overwritten)
            self._running = None
        if self._from_input and current_node() is None:
            self._follow_inputs(args, outputs)
        return result

    def _follow_inputs(self, args: tuple[Any, ...], outputs: list[Tensor]) -> None:
        """Note the outputs that were computed from one input and from constants alone."""
        origin = None
        for operand in args:
            if isinstance(operand, Tensor) and (operand.ndim or operand.requires_grad):
                found = self._from_input.get(key_of(operand))
                if found is None or (origin is not None and found is not origin):
                    origin = None
                    break
                origin = found
        for output in outputs:  # a storage's id may have been that of one which is freed
            if origin is None:
                self._from_input.pop(key_of(output), None)
            else:
                self._from_input[key_of(output)] = origin

    def _input_behind(self, operand: Any) -> InputRange | None:
        """Return the input that an operand was computed from, if there is just one."""
        if not isinstance(operand, Tensor) or (found := self._from_input.get(key_of(operand))) is None:
            return None
        path, tensor = found
        finite = tensor.detach()[tensor.isfinite()]
        return InputRange(path, float(finite.min()), float(finite.max())) if finite.numel() else None

    def _refused_input(self, op: Op, args: tuple[Any, ...]) -> InputRange | None:
        """Return the input behind the probability or target that binary cross-entropy has refused."""
        for operand in args[:2] if op.name == "binary_cross_entropy" else ():
            if ((operand < 0) | (operand > 1)).any():
                return self._input_behind(operand)
        return None

    def details(self, op: Op, output: Tensor) -> dict[str, Any]:
        """Tell which input was outside the op's domain, and how large a float16 result should have been."""
        func, args, kwargs = self._running
        found: dict[str, Any] = {}
        with suppress(RuntimeError):  # an op or an input that has no kernel for this
            if op.name in DOMAINS and current_node() is None and (op.name != "pow" or output.isnan().any()):
                found["outside_domain"] = self._input_behind(args[0])
            described = describe_operator(func)
            is_pure = described.namespace == "aten" and not described.written
            if (
                output.dtype is torch.float16
                and is_pure
                and torch.Tag.nondeterministic_seeded not in func.tags
            ):
                wide_args, wide_kwargs = rebuild((args, kwargs), _in_float32)
                wide = next(tensors_in(func(*wide_args, **wide_kwargs)))
                found["size"] = float(wide.detach().nan_to_num(0, 0, 0).abs().max())
        return found

    def _follow_graph(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], following: int) -> None:
        """Note which op and line made the autograd nodes that are numbered below ``following``.

        Autograd makes a node just before its op runs.
        """
        node, has_grad = current_node(), torch.is_grad_enabled()
        stack = self.stack(only_site=has_grad and node is None)
        # Nodes that are not this op's were made after the previous one ran, as by a write to a view.
        self._makers.update(dict.fromkeys(range(self._next_node, following), self._previous))
        self._next_node = following
        if node is not None and not stack.recomputing:  # with create_graph, blame the op that is derived
            self._makers[following - 1] = self._previous = self._maker_of(node)
        elif has_grad and any(tensor.requires_grad for tensor in operands_in(args, kwargs)):
            self._makers[following - 1] = self._previous = op.name, stack.site
        elif caller := (self.stack() if has_grad else stack).caller:
            self._makers[following - 1] = self._previous = "", caller
        elif op.name == "view" and not has_grad:  # what ``apply`` does to an input that is returned as it is
            self._makers[following - 1] = self._previous = "", stack.site

    def _maker_of(self, node: Any) -> tuple[str, Site]:
        """Return the name and site of the forward op, or of the custom Function, that made a node."""
        name, site = self._makers.get(node_number(node), ("", Site()))
        return node.name().removesuffix("Backward") if is_custom_node(type(node)) else name, site

    def locate(self, op: Op) -> tuple[Phase, str | None, Site]:
        """Return the phase, op name and site to blame for a value that the running op has made."""
        stack, node = self.stack(), current_node()
        if node is None or stack.recomputing:
            return "forward", op.name, stack.site
        if stack.site.file and stack.caller is None:  # a hook of the user's
            return "backward", op.name, stack.site
        name, site = self._maker_of(node)
        return "backward", name or None, site
