"""Shows a follower a real step, from where torch computes exactly as it would unobserved.

That is above the dispatcher: it sees each call of a torch function, and each autograd node through a hook.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanguard._diagnosis.follower import SELECTING, Follower, Op
from nanguard._diagnosis.lineage import Birth, Births, faults, is_bad, key_of
from nanguard._diagnosis.sites import Site
from nanguard._incident import kinds
from nanguard._measure.kernels import count, local
from nanguard._patches import WeakHook
from nanguard._setup import Setup
from nanguard._torch.autograd import current_node, is_staging
from nanguard._torch.dispatch import never_compile_alone, set_function_mode, unobserved
from nanguard._torch.frames import left_out
from nanguard._torch.replay import is_custom_node, leaf_of, next_node_number, node_number, recomputes
from nanguard._tree import tensors_in

_KEY = "nanguard"
_OPERATORS = {"truediv": "div", "rdiv": "div", "true_divide": "div", "divide": "div"} | {
    side + name: name.removeprefix("true")
    for side in "ri"
    for name in ("add", "sub", "mul", "truediv", "pow")
}
_NO_VALUES = frozenset({"get", "set", "backward", "grad", "resize", "resize_as", "requires_grad", "detach"})


@dataclass
class _Node:
    """What is known of an autograd node."""

    op: Op
    site: Site
    forward: Births = frozenset()  # in the operands and results of the call that made it
    arrived: Births = frozenset()  # in the gradients that it has been sent


@lru_cache(maxsize=1024)
def _describe(name: str) -> tuple[Op, bool]:
    """The op, and whether it writes to its first argument."""
    bare = name.strip("_")
    is_augmented = name == "__setitem__" or (bare in _OPERATORS and bare[0] == "i")
    in_place = is_augmented or (name.endswith("_") and not name.endswith("__"))
    bare = _OPERATORS.get(bare, bare)
    packet = getattr(torch.ops.aten, bare, None)
    overload = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
    return Op(bare, bare in SELECTING or torch.Tag.pointwise in getattr(overload, "tags", ())), in_place


class _Mode(TorchFunctionMode):
    """It goes with its onlooker: a run may end in the middle of a step."""

    def __init__(self, onlooker: Onlooker) -> None:
        owner = weakref.ref(onlooker)

        def handle(func: Any, args: Any, kwargs: Any) -> Any:
            return alive.run(func, args, kwargs) if (alive := owner()) else func(*args, **kwargs)

        self.handler = torch.compiler.disable(handle)
        weakref.finalize(onlooker, set_function_mode, self, False)
        never_compile_alone(_Mode.__torch_function__)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.handler(func, args, kwargs or {})


class Onlooker(Follower):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.at_gradients: Births = frozenset()
        self.calls = 0
        self.failed = False
        self._mode = _Mode(self)
        self._at_other_leaves: Births = frozenset()
        self._applied_at = Site()  # of the latest custom Function, whose own call no mode sees

    def look(self, on: bool) -> None:
        """On this thread."""
        set_function_mode(self._mode, on)

    def safely(self, method: Callable[..., Any], *args: Any) -> Any:
        """The step is a real one, which a failure of the tracing must not end."""
        if not self.failed:
            try:
                with unobserved():
                    return method(*args)
            except Exception:
                self.failed = True
        return None

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        kwargs = kwargs | left_out(func, args, kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        where = str(getattr(func, "__module__", None))
        if "distributed" in where or "c10d" in where or "fsdp" in where or not name or is_staging():
            return func(*args, **kwargs)  # a collective's result cannot be read yet
        op, in_place = _describe(name)
        if op.name in _NO_VALUES:
            if op.name in ("backward", "grad"):
                self.safely(self._adopt, tensors_in(args[:1]), None, 0)
            return func(*args, **kwargs)
        written = args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out")
        if op.name in ("batch_norm", "instance_norm") and inspect.isfunction(func):
            written = args[1:3] + tuple(map(kwargs.get, ("running_mean", "running_var")))
        targets = [] if written is None else list(tensors_in(written))
        overwritten = self.safely(self.before_write, op, targets, kwargs) if targets else {}
        first_node = next_node_number()
        result = func(*args, **kwargs)
        if targets or isinstance(result, Tensor | tuple | list):
            self.safely(
                self._after_call, op, args, kwargs, [*tensors_in(result)], targets, overwritten, first_node
            )
        return result

    def _after_call(
        self, op: Op, args: Any, kwargs: Any, results: Any, targets: Any, overwritten: Any, first_node: int
    ) -> None:
        if not (results or targets):
            return
        operands = list(tensors_in((args, kwargs)))
        shared = set(map(key_of, operands))
        made = [tensor for tensor in results if key_of(tensor) not in shared]
        self.note_made(op, made)
        if "empty" not in op.name:
            self.observe(op, args, kwargs, made + targets, overwritten)
        stack = self.stack()
        if differentiable := [tensor for tensor in (*results, *targets) if tensor.requires_grad]:
            seen = frozenset().union(*map(self.lineage.of, (*operands, *differentiable)))
            self._adopt(differentiable, _Node(op, stack.site, seen), first_node)
        self._applied_at = stack.caller or Site()

    def _adopt(self, tensors: Iterable[Tensor], maker: _Node | None, first_node: int) -> None:
        """Hook the nodes behind these tensors. Those from ``first_node`` on are the maker's."""
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting:
            node = waiting.pop()
            if node is None or leaf_of(node) is not None or _KEY in node.metadata:
                continue
            if maker and node_number(node) >= first_node:
                node.metadata[_KEY] = _Node(maker.op, maker.site, maker.forward)
            elif is_custom_node(type(node)):
                node.metadata[_KEY] = _Node(Op(node.name().removesuffix("Backward"), False), self._applied_at)
                self._applied_at = Site()
            else:
                node.metadata[_KEY] = _Node(Op("", False), Site())
            if recomputes(node):
                node.register_prehook(WeakHook(self._before_recomputing))
            node.register_hook(WeakHook(self._after_node))
            waiting += [following for following, _ in node.next_functions]

    def _before_recomputing(self, received: Any) -> None:
        self.look(True)

    def _after_node(self, produced: Any, received: Any) -> None:
        node = current_node()
        if node is not None:
            if recomputes(node):
                self.look(False)
            self.safely(self._pass_on, node, produced, received)

    def _pass_on(self, node: Any, produced: Any, received: Any) -> None:
        known: _Node = node.metadata[_KEY]
        self._adopt(tensors_in(produced), known, 0)  # with create_graph: the derivative's own nodes
        for (following, _), gradient in zip(node.next_functions, produced, strict=False):
            if following is None or gradient is None or not is_bad(gradient):
                continue
            if recomputes(node):  # its inner backward has been seen
                births = known.arrived | self._at_other_leaves
            else:
                births = self._births_at(
                    known, local(gradient), [local(each) for each in tensors_in(received)]
                )
            self.lineage.mark(gradient, births)
            if _KEY in following.metadata:
                following.metadata[_KEY].arrived |= births
            elif isinstance(leaf_of(following), nn.Parameter):
                self.at_gradients |= births
            else:
                self._at_other_leaves |= births
        if recomputes(node):
            self.at_gradients |= known.arrived

    def _births_at(self, node: _Node, gradient: Tensor, received: list[Tensor]) -> Births:
        inherits = any(map(is_bad, received))
        is_fresh = not inherits
        if inherits and node.op.elementwise and received[0].shape == gradient.shape:
            bad, was_bad = ~gradient.isfinite(), ~received[0].isfinite()
            inherits, is_fresh = bool((bad & was_bad).any()), bool((bad & ~was_bad).any())
        births = node.arrived if inherits else frozenset()
        if not is_fresh:
            return births
        if earlier := faults(node.forward):
            return births.union(earlier)
        birth = Birth(
            "backward",
            node.op.name or None,
            node.site,
            kinds=kinds(count(gradient)),
            dtype=gradient.dtype,
            from_mask=bool(node.forward),
        )
        self.born.add(birth)
        return births | {birth}
