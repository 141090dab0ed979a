"""Traces a replay from a dispatch mode, which sees every op of forward and backward."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.errors import is_out_of_memory
from nanguard._diagnosis.trace.provenance import SELECTING, NanTracker, Op, Site, Source, Sources
from nanguard._incident import Phase
from nanguard._torch.autograd import current_node, is_custom_node, next_node_number, node_number
from nanguard._torch.dispatch import arguments_of
from nanguard._training import Setup
from nanguard._tree import tensors_in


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


@cache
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


class DispatchTracer(NanTracker):
    """Runs each op that a dispatch mode intercepts, and shows it to the tracker.

    A value that appears in backward is blamed on the forward op whose derivative made it. That op is found by
    the sequence number of its autograd node. Each thread numbers its nodes by itself, so backward must run on
    the thread of the forward.

    Attributes:
        at_exception: The sources in the arguments of the latest op that raised.
    """

    def __init__(self, setup: Setup, make_finite: Collection[Source] = ()) -> None:
        super().__init__(setup, make_finite)
        self.at_exception: Sources = frozenset()
        self._makers: dict[int, tuple[str, Site]] = {}  # the forward op behind each autograd node
        self._next_node = next_node_number()
        self._previous = ("", Site())

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op, and track the non-finite values in what it makes."""
        op = describe_operator(func)
        self._follow_graph(op, args, kwargs)
        targets = op.writes_to(args, kwargs)
        overwritten = self.before_write(op, targets, kwargs) if op.makes_values else {}
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self.at_exception = self.sources_in((args, kwargs))
            raise
        if op.allocates:
            self.note_made(op, tensors_in(result))
        if op.makes_values:
            self.observe(op, args, kwargs, [*tensors_in(result), *targets], overwritten)
        return result

    def _follow_graph(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note which op and line made the newest autograd nodes.

        Autograd makes a node just before its op runs.
        """
        following = next_node_number()
        if following <= self._next_node:
            return
        stack, node = self.stack(), current_node()
        # Nodes that are not this op's were made after the previous one ran, as by a write to a view.
        self._makers.update(dict.fromkeys(range(self._next_node, following), self._previous))
        self._next_node = following
        if node is not None and not stack.recomputing:  # with create_graph, blame the op that is derived
            self._makers[following - 1] = self._previous = self._maker_of(node)
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            self._makers[following - 1] = self._previous = op.name, stack.site
        elif stack.caller:
            self._makers[following - 1] = self._previous = "", stack.caller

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
