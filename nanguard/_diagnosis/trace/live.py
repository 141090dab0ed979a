"""Traces a few real steps, for faults that cannot be replayed.

A real step must stay bitwise the same, which it would not under a dispatch mode. So this tracer works above
the dispatcher: a function mode shows it each call of a torch function, and a hook each autograd node.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._core.kernels import count, local
from nanguard._core.replaying import is_replaying
from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import unobserved
from nanguard._diagnosis._internals.function_mode import Listener, OnResult, name_of, written_by
from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.errors import NOT_EXPLAINED
from nanguard._diagnosis.tensors import has_nonfinite, is_ordinary, key_of
from nanguard._diagnosis.trace.provenance import (
    SELECTING,
    NanTracker,
    Op,
    Site,
    Source,
    Sources,
    faults,
    rows_of,
)
from nanguard._incident import kinds
from nanguard._patches import Patches, WeakHook, before_any_forward
from nanguard._torch import report_if_missing
from nanguard._torch.autograd import (
    current_node,
    is_custom_node,
    is_staging,
    leaf_of,
    next_node_number,
    node_number,
    recomputes,
)
from nanguard._tree import tensors_in

_KEY = "nanguard"
_OPERATORS = {"truediv": "div", "rdiv": "div", "true_divide": "div", "divide": "div"} | {
    side + name: name.removeprefix("true")
    for side in "ri"
    for name in ("add", "sub", "mul", "truediv", "pow")
}
_NO_VALUES = frozenset({"get", "set", "backward", "grad", "resize", "resize_as", "requires_grad", "detach"})

STEPS = 16
_MOST_CALLS = 200_000  # a loop that stops stepping must not stay traced
_armed: weakref.WeakSet[LiveTracing] = weakref.WeakSet()


@dataclass
class _Node:
    """What is known of an autograd node. It is stored in the node's ``metadata``.

    Attributes:
        op: The forward call that made the node.
        site: Where that call was.
        forward: The sources in the operands and results of that call.
        arrived: The sources in the gradients that the node has been sent.
    """

    op: Op
    site: Site
    forward: Sources = frozenset()
    arrived: Sources = frozenset()


@lru_cache(maxsize=1024)
def _describe(name: str) -> Op:
    """Return the op that a torch function's name stands for."""
    bare = _OPERATORS.get(name.strip("_"), name.strip("_"))
    packet = getattr(torch.ops.aten, bare, None)
    overload = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
    return Op(bare, bare in SELECTING or torch.Tag.pointwise in getattr(overload, "tags", ()))


class LiveTracer(NanTracker):
    """Tracks non-finite values through one real step.

    Attributes:
        listener: Turns the tracing on and off.
        at_loss: The sources in the step's first non-finite loss.
        at_gradients: The sources that have reached a parameter's gradient.
        calls: How many torch functions and autograd nodes it has seen.
        found_at: That count when each source of an op appeared, by which ranks can tell whose was first.
        failed: Whether the tracing itself has raised, after which it does nothing and is not believed.
    """

    def __init__(self, training: Training, harmless: Collection[Source] = ()) -> None:
        """``harmless`` are the sources that clean steps have too."""
        super().__init__(training)
        self._harmless = harmless
        self.found_at: dict[Source, int] = {}
        self.at_loss: Sources = frozenset()
        self.at_gradients: Sources = frozenset()
        self.calls = 0
        self.failed = False
        self.listener = Listener(self, type(self).before_call)
        self._at_other_leaves: Sources = frozenset()
        self._applied_at = Site()  # of the latest custom Function, whose own call no mode sees

    def safely(self, method: Callable[..., Any], *args: Any) -> Any:
        """Run a part of the tracing, unseen by autograd and modes. A failure must not end the real step."""
        if not self.failed:
            try:
                with unobserved():
                    return method(*args)
            except Exception as error:
                report_if_missing(error, NOT_EXPLAINED)
                self.failed = True
        return None

    def note_loss(self, loss: Any) -> None:
        if not self.at_loss:
            self.at_loss = self.safely(self.sources_in, loss) or frozenset()

    def guilty_source(self) -> Source | None:
        """Return the one source that made this step bad, if the trace leaves no doubt.

        There are no trial runs to choose between sources, but those seen in clean steps are harmless.
        """
        suspects = faults(self.at_loss) or faults(self.at_gradients)
        if self.failed or any(source.unseen for source in suspects):
            return None
        suspects = [source for source in suspects if source.phase or source.stored_in]  # not other ranks'
        if len(suspects) > 1:
            suspects = [source for source in suspects if source not in self._harmless]
        # One line may fail in several modules, or in a reference model too, whose modules have no names.
        places = {(each.site.file, each.site.line or each.site, each.input) for each in suspects}
        return min(suspects, key=lambda each: each.site.module is None) if len(places) == 1 else None

    def before_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: FrameType) -> OnResult:
        """Look at a torch function that is about to run, and ask for its result if it makes values."""
        self.calls += 1
        name = name_of(func)
        where = str(getattr(func, "__module__", None))
        if not name or is_staging():
            return None
        if "distributed" in where or "c10d" in where or "fsdp" in where:
            return partial(self.safely, self._after_collective, args) if self.all_sources else None
        op = _describe(name)
        if op.name in _NO_VALUES:
            if op.name in ("backward", "grad"):
                self.safely(self._hook_nodes, tensors_in(args[:1]), None, 0)
            return None
        written = written_by(func, args, kwargs)
        targets = [] if written is None else list(tensors_in(written))
        overwritten = self.safely(self.before_write, op, targets, kwargs) if targets else {}
        first_node = self.safely(next_node_number)

        def track(result: Any) -> None:
            if targets or isinstance(result, Tensor | tuple | list):
                results = list(tensors_in(result))
                self.safely(self._after_call, op, args, kwargs, results, targets, overwritten, first_node)

        return track

    def _after_collective(self, args: Any, result: Any) -> None:
        """Pass on the sources in what this rank has sent. What it receives cannot be read yet."""
        if sent := frozenset().union(*map(self.by_storage.of, tensors_in(args))):
            for tensor in tensors_in((args, result)):
                self.by_storage.mark(tensor, sent)

    def _after_call(
        self, op: Op, args: Any, kwargs: Any, results: Any, targets: Any, overwritten: Any, first_node: int
    ) -> None:
        """Track a call's results, and hook the autograd nodes that it has made."""
        if not (results or targets):
            return
        operands = list(tensors_in((args, kwargs)))
        shared = set(map(key_of, operands))
        made = [tensor for tensor in results if key_of(tensor) not in shared]
        self.note_made(op, made)
        if "empty" not in op.name:
            self.observe(op, args, kwargs, made + targets, overwritten)
            self.found_at = dict.fromkeys(self.all_sources, self.calls) | self.found_at
        stack = self.stack()
        if differentiable := [tensor for tensor in (*results, *targets) if tensor.requires_grad]:
            seen = frozenset().union(*map(self.by_storage.of, (*operands, *differentiable)))
            self._hook_nodes(differentiable, _Node(op, stack.site, seen), first_node)
        self._applied_at = stack.caller or Site()

    def _hook_nodes(self, tensors: Iterable[Tensor], maker: _Node | None, first_node: int) -> None:
        """Hook the nodes behind these tensors. Those numbered from ``first_node`` on are ``maker``'s."""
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
        """Trace the forward that reentrant checkpointing runs inside backward, where the mode is off."""
        self.listener.listen_in_backward(True)

    def _after_node(self, produced: Any, received: Any) -> None:
        node = current_node()
        if node is not None:
            if recomputes(node):
                self.listener.listen_in_backward(False)
            self.safely(self._pass_on, node, produced, received)

    def _pass_on(self, node: Any, produced: Any, received: Any) -> None:
        """Hand the sources in a node's non-finite gradients on to the nodes and leaves that receive them."""
        known: _Node = node.metadata[_KEY]
        self.calls += 1
        self._hook_nodes(tensors_in(produced), known, 0)  # with create_graph: the derivative's own nodes
        for (following, _), gradient in zip(node.next_functions, produced, strict=False):
            if following is None or gradient is None or not has_nonfinite(gradient):
                continue
            if recomputes(node):  # its inner backward has been seen
                sources = known.arrived | self._at_other_leaves
            else:
                sources = self._sources_at(
                    known, local(gradient), [local(each) for each in tensors_in(received)]
                )
            self.by_storage.mark(gradient, sources)
            if _KEY in following.metadata:
                following.metadata[_KEY].arrived |= sources
            elif isinstance(leaf_of(following), nn.Parameter):
                self.at_gradients |= sources
            else:
                self._at_other_leaves |= sources
        if recomputes(node):
            self.at_gradients |= known.arrived

    def _sources_at(self, node: _Node, gradient: Tensor, received: list[Tensor]) -> Sources:
        """Return the sources of a gradient that a node made: those that it was sent, or the node itself."""
        inherits = any(map(has_nonfinite, received))
        is_fresh = not inherits
        if inherits and node.op.elementwise and received[0].shape == gradient.shape:
            bad, was_bad = ~gradient.isfinite(), ~received[0].isfinite()
            inherits, is_fresh = bool((bad & was_bad).any()), bool((bad & ~was_bad).any())
        sources = node.arrived if inherits else frozenset()
        if not is_fresh:
            return sources
        if earlier := faults(node.forward):
            return sources.union(earlier)
        source = Source(
            "backward",
            node.op.name or None,
            node.site,
            kinds=kinds(count(gradient)),
            dtype=gradient.dtype,
            from_mask=bool(node.forward),
            rows=rows_of(~gradient.isfinite(), self.row_count) if is_ordinary(gradient) else (),
        )
        self.found_at.setdefault(source, self.calls)
        self.all_sources.add(source)
        return sources | {source}


class LiveTracing:
    """Gives each of the next few steps a ``LiveTracer``, once it is armed.

    A tracer is on from a step's first forward with gradients until the step is judged, on the step's thread.

    Attributes:
        steps_left: How many more steps are traced. It is 0 when not armed.
        tracer: That of the step in progress, once it has begun.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._hooks = Patches()
        self._harmless: set[Source] = set()
        self._thread: int | None = None
        self._running = False
        self.steps_left = 0
        self.tracer: LiveTracer | None = None
        weakref.finalize(self, self._hooks.undo)
        for earlier in list(_armed):  # a new run is starting, so that one has most likely ended
            if earlier.is_on_its_thread():
                earlier.disarm()

    def is_on_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def arm(self) -> None:
        """Trace the next ``STEPS`` steps, unless tracing is under way."""
        if not self.steps_left:
            self.steps_left = STEPS + 1
            self._thread = threading.get_ident()
            _armed.add(self)
            self._ours = {id(module) for _, module in self._training.modules}
            # A global hook, because a loop may never call the model's own forward.
            self._hooks.on_undo(before_any_forward.add(self._before_any_forward))

    def disarm(self) -> None:
        """End the tracing, and remove its hooks."""
        self.stop()
        self._hooks.undo()
        _armed.discard(self)
        self.steps_left, self.tracer = 0, None

    def _before_any_forward(self, module: nn.Module, args: Any) -> None:
        """Start the step's trace at a guarded module's forward."""
        if not self.is_on_its_thread() or is_replaying() or current_node() is not None:
            return
        if self.tracer is not None and self.tracer.calls > _MOST_CALLS:
            self.disarm()
        elif id(module) in self._ours and torch.is_grad_enabled():
            self.start()

    def start(self) -> None:
        if self.steps_left and not self._running and self.is_on_its_thread() and current_node() is None:
            self._running = True
            try:
                self.tracer = self.tracer or LiveTracer(self._training, self._harmless)
                self.tracer.listener.turn_on()
            except Exception as error:  # it must not end the real step
                report_if_missing(error, NOT_EXPLAINED)
                self.disarm()

    def stop(self) -> None:
        if self._running and self.tracer is not None:
            self.tracer.listener.turn_off()
            self._running = False

    def note_inputs(self, arguments: Arguments) -> None:
        """Start the step's trace, with the non-finite inputs of a call as sources."""
        self.start()
        if tracer := self.tracer:
            tracer.safely(lambda: tracer.label_inputs(inputs(arguments)))

    def end_step(self, clean: bool) -> bool:
        """Drop the step's tracer, and return whether the step was traced."""
        self.stop()
        tracer, self.tracer = self.tracer, None
        if tracer is not None and clean:
            self._harmless |= tracer.all_sources
        self.steps_left -= 1
        if self.steps_left <= 0:
            self.disarm()
        return tracer is not None
