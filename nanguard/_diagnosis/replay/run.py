"""Runs a call again under the tracer, and tells which sources of non-finite values reach the symptom."""

from __future__ import annotations

import gc
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanguard._core.buffers import ModuleState
from nanguard._core.kernels import count_nonfinite
from nanguard._core.reports import is_double, overflows
from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import intercepted, unobserved
from nanguard._diagnosis.batch import Arguments, inputs, named_tensors, row_count
from nanguard._diagnosis.calls import Call, fresh_copy
from nanguard._diagnosis.errors import NeedsOtherRanks, ReplayAborted, is_about_nan, is_out_of_memory
from nanguard._diagnosis.replay.containment import ContainedTracer
from nanguard._diagnosis.replay.python_state import PythonStateSaver
from nanguard._diagnosis.replay.sandbox import in_replay, parameters_now, sandbox
from nanguard._diagnosis.tensors import has_nonfinite
from nanguard._diagnosis.trace.provenance import (
    OUTSIDE_TORCH,
    InputRange,
    Op,
    Site,
    Source,
    Sources,
    call_outermost,
    faults,
)
from nanguard._incident import total
from nanguard._torch.autograd import (
    gradient_hooks,
    is_symbolic_zero,
    leaves_behind,
    node_number,
    nodes_behind,
)
from nanguard._torch.frames import innermost, is_value_check
from nanguard._torch.tensors import drop_empty_hook_table
from nanguard._tree import batch_leaves, loss_in, rebuild_batch


@dataclass(frozen=True)
class Symptom:
    """What went wrong, which a replay has to bring back, and how far the search for its cause may go.

    Attributes:
        reasons: What was non-finite or too large, in the words of ``Incident.reasons``.
        bar: The gradient norm that a spike exceeded.
        error: The type of the error that the watched function raised.
        is_final: Whether it ends the run, so that no budget holds.
        identity: What the budget knows a repeat of this symptom by. With ``None`` the budget is not asked.
        may_blame_batch: Whether an anomaly in the batch may be named when no replay is possible.
        trusts_batch: Whether a non-finite input that clean steps did not have is named with no replay at all.
        why_replay_may_miss: Why a replay that finds nothing does not clear the batch, if there is a reason.
        is_any_result: Whether there is no training step to say which result matters. Every part of the result
            then counts, and every gradient of a scalar one.
    """

    reasons: Collection[str] = ()
    bar: float | None = None
    error: type[BaseException] | None = None
    is_final: bool = False
    identity: Hashable = None
    may_blame_batch: bool = True
    trusts_batch: bool = False
    why_replay_may_miss: str | None = None
    is_any_result: bool = False


@dataclass(frozen=True)
class ReplayResult:
    """What one replay has shown.

    Attributes:
        sources: Those that reached the symptom. ``None`` if it did not come back, and empty if it came back
            with no non-finite value.
        discarded_by_where: The lines whose non-finite results ``torch.where`` left out.
        halvings: Each row count that the step cut in two, and whether it took every other row.
        saw_custom_code: Whether code ran that may launch a kernel that no op shows.
        saw_compiled_code: Whether a compiled function was called, which the replay ran eagerly.
        changed_state: Whether it changed Python objects. If so the real step did too, and began from other
            ones.
        drew_elsewhere: Whether it drew from a generator other than the global ones.
        streams_missed: The global streams that it drew from, and whose state at the real step was not saved.
        refused_input: The finite input that one of torch's value checks refused, if that is what it did.
    """

    sources: Sources | None
    discarded_by_where: Collection[Site]
    halvings: Collection[tuple[int, bool]]
    saw_custom_code: bool
    saw_compiled_code: bool
    changed_state: bool
    drew_elsewhere: bool
    streams_missed: set[str]
    refused_input: InputRange | None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Put Python's collector off. The snapshots would set off a full collection, as slow as the replay."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Replay:
    """Runs one call again, as often as is asked, and counts the runs for the budget.

    Attributes:
        call: The call.
        symptom: What a run has to bring back.
        runs: How often it has been run.
        ran_out_of_memory: Whether any run did.
        state_saver: Holds the Python objects that the runs have reached, as they were before the first.
    """

    def __init__(
        self,
        training: Training,
        buffers: ModuleState | None,
        call: Call,
        symptom: Symptom,
        deadline: float = math.inf,
    ) -> None:
        """A run is aborted once ``time.monotonic`` has passed ``deadline``."""
        self._training, self._buffers, self.call, self.symptom = training, buffers, call, symptom
        self._deadline = deadline
        self.runs = 0
        self.ran_out_of_memory = False
        self.state_saver = PythonStateSaver(call.device.type)

    @_without_garbage_collection()
    def run(
        self,
        trial: Arguments | None = None,
        make_finite: Collection[Source] = (),
        shrink: Mapping[int, float] | None = None,
        within: AbstractContextManager[Any] | None = None,
        autocast: torch.dtype | None = None,
        sought: Source | None = None,
        is_tracking: bool = True,
    ) -> ReplayResult:
        """Replay the call once.

        The arguments each change one thing, to learn whether the fault depends on it.

        ``trial`` replaces the batch, ``make_finite`` replaces the values of those sources as they appear, and
        ``shrink`` divides parameters, by id. ``within`` is entered around forward and backward, and
        ``autocast`` turns that on for forward. With ``sought``, only that source is asked about, so backward
        is left out if forward should have made it and has not. Without ``is_tracking`` the run is faster, and
        tells only whether ``sources`` is ``None``.
        """
        self.runs += 1
        tracer = ContainedTracer(self._training, make_finite, trial is not None, self._deadline)
        tracer.is_tracking = is_tracking or not {"buffers", "weights"}.isdisjoint(self.symptom.reasons)
        if self.state_saver.was_interrupted:
            self.state_saver = PythonStateSaver(self.call.device.type)
        saver, buffers = self.state_saver, self._buffers.before_step() if self._buffers else ()
        try:
            arguments = rebuild_batch(trial or self.call.arguments, fresh_copy)
            labelled = inputs(arguments)
            tracer.row_count = row_count(arguments)
            tracer.note_made(Op("clone", False), (tensor for _, tensor in labelled))
            tracer.label_inputs(labelled)
            given = (*arguments[0], *arguments[1].values())
            with sandbox(self._training, buffers, tracer, saver, self.call.function, given) as box:
                self._prepare_weights(tracer, shrink or {})
                with within or nullcontext():
                    sources = self._trace(tracer, saver, arguments, autocast, sought)
        except ReplayAborted:
            saver.was_interrupted = True
            raise
        except Exception as error:
            saver.was_interrupted = True
            self.ran_out_of_memory |= is_out_of_memory(error)
            raise
        if self.runs == 1:
            self.call.inner_autocast = saver.autocast
        return ReplayResult(
            sources,
            tracer.discarded_by_where,
            tracer.halvings,
            tracer.saw_custom_code,
            saver.saw_compiled_code,
            box.changed_state,
            tracer.drew_elsewhere,
            box.streams_drawn - self.call.random.slow.keys(),
            tracer.refused_input,
        )

    def _prepare_weights(self, tracer: ContainedTracer, shrink: Mapping[int, float]) -> None:
        """Shrink weights, and mark non-finite ones as sources. The sandbox restores ``.data`` afterwards."""
        for parameter in self._training.parameters:
            if id(parameter) in shrink:
                parameter.data = parameter.data / shrink[id(parameter)]
            if self.symptom.error and parameter.requires_grad and has_nonfinite(parameter):
                parameter.data = parameter.data.clone()
                tracer.label_weight(parameter)

    def _trace(
        self,
        tracer: ContainedTracer,
        state_saver: PythonStateSaver,
        arguments: Arguments,
        autocast: torch.dtype | None,
        sought: Source | None,
    ) -> Sources | None:
        """Run forward, and backward if need be, and return the value for ``ReplayResult.sources``."""
        symptom, device_type = self.symptom, self.call.device.type
        forced = torch.autocast(device_type, autocast, cache_enabled=False) if autocast else nullcontext()
        try:
            with self.call.conditions(), forced, _traced(tracer, state_saver):
                result = call_outermost(self.call.function, *arguments)
        except Exception as error:
            may_be_refused = "exception" in symptom.reasons or not (symptom.error or symptom.is_any_result)
            if may_be_refused and is_value_check(error):
                return _sources_of_refused_value(error, tracer)
            if not symptom.error or is_out_of_memory(error):
                raise
            return frozenset(tracer.all_sources) if type(error) is symptom.error else None
        if symptom.error:  # which has not come back
            return None
        is_in_forward = sought is not None and sought.phase == "forward"
        if is_in_forward and tracer.is_tracking and sought not in tracer.all_sources:
            return None
        if symptom.is_any_result:
            return self._trace_any_result(tracer, state_saver, result)
        if "buffers" in symptom.reasons or "weights" in symptom.reasons:
            return self._sources_in_the_model(tracer) or None
        return self._trace_loss(tracer, state_saver, arguments, result, is_in_forward)

    def _sources_in_the_model(self, tracer: ContainedTracer) -> Sources:
        """Return the sources of what the forward has written into the weights or the buffers."""
        buffers = self._buffers.current().values() if self._buffers else ()
        held = self._training.parameters if "weights" in self.symptom.reasons else buffers
        stored = [tensor for tensor in held if tensor is not None and has_nonfinite(tensor)]
        return frozenset(source for each in stored for source in faults(tracer.by_storage.of(each)))

    def _trace_loss(
        self,
        tracer: ContainedTracer,
        state_saver: PythonStateSaver,
        arguments: Arguments,
        result: Any,
        is_in_forward: bool,
    ) -> Sources | None:
        """Return the sources in a training call's loss, or else in its gradients.

        ``is_in_forward`` says that only a source in forward is sought, so that a finite loss settles it.
        """
        reasons, loss = self.symptom.reasons, loss_in(result)
        is_loss = loss is not None and (self.call.watched or loss.ndim == 0)
        outputs = [loss] if is_loss and loss is not None else [tensor for _, tensor in named_tensors(result)]
        if tracer.collectives.is_faked(outputs):
            raise NeedsOtherRanks("the step runs a collective on the way to its loss")
        forward = tracer.sources_in(outputs)
        counts = "loss" in reasons or not is_loss
        if faults(forward) and (counts or _is_cached(outputs)):
            return forward
        if is_in_forward and not (tracer.is_tracking or forward) and is_loss and counts:
            return None
        if "spike" in reasons and not is_loss:
            raise ReplayAborted("no function that computes the loss is watched")
        backward = self._trace_backward(
            tracer, state_saver, [each for each in outputs if each.requires_grad], arguments
        )
        if is_loss and counts and forward and not faults(backward or ()):
            return forward
        return backward

    def _trace_any_result(
        self, tracer: ContainedTracer, state_saver: PythonStateSaver, result: Any
    ) -> Sources | None:
        """Return the sources in any part of a result, or else in any gradient of its scalar loss."""
        parts = [leaf for _, leaf in batch_leaves(result)]
        forward = tracer.sources_in([part for part in parts if isinstance(part, Tensor)])
        if faults(forward):
            return forward
        if outside := list(filter(is_nonfinite_outside_torch, parts)):
            seen = tracer.all_sources | tracer.stored
            if faults(seen) or not seen or any(np.isnan(each).any() for each in outside):  # or it is a mask
                # The trace ends where a value leaves torch, so each is a suspect, and so is what came after.
                return frozenset({*faults(seen), OUTSIDE_TORCH})
        loss = loss_in(result)
        if loss is None or loss.numel() != 1:
            return None  # a mask's -Inf among logits is no fault
        backward: Sources = frozenset()
        if loss.requires_grad:
            with _traced(tracer, state_saver):
                gradients = gradients_of([loss], leaves_behind(loss) or [loss], tracer.first_node)
            backward = tracer.sources_in(gradients)
        return backward if faults(backward) else tracer.sources_of(loss) or backward or None

    def _trace_backward(
        self,
        tracer: ContainedTracer,
        state_saver: PythonStateSaver,
        outputs: list[Tensor],
        arguments: Arguments,
    ) -> Sources | None:
        """Compute the gradients, and return the sources in them if they show the symptom."""
        ends = list(parameters_now(self._training))
        if self.call.is_downstream and not self.call.watched:  # the gradient goes on, into an earlier module
            ends += [tensor for _, tensor in inputs(arguments)]
        ends = [tensor for tensor in ends if tensor.requires_grad]
        if not outputs or not ends or not {"gradients", "grad_norm", "spike"} & set(self.symptom.reasons):
            return None
        try:
            with _until_a_gradient_is_bad(tracer, ends), _traced(tracer, state_saver):
                gradients = gradients_of(outputs, ends, tracer.first_node)
        except _FaultInGradient as found:
            return found.sources
        if not gradients and self.call.watched:
            raise ReplayAborted("its loss does not lead back to the model")
        surveyed = count_nonfinite(gradients, squares=True)
        if any(total(counts) for counts, _ in surveyed):
            return tracer.sources_in(gradients)
        squares = [value for _, value in surveyed]
        if self.symptom.bar is not None:
            return frozenset() if math.sqrt(sum(squares)) > self.symptom.bar else None
        return frozenset() if overflows(zip(map(is_double, gradients), squares, strict=True)) else None


class _FaultInGradient(BaseException):
    """Ends a backward early. It holds the sources in the first gradient that a fault has reached."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources


@contextmanager
def _until_a_gradient_is_bad(tracer: ContainedTracer, ends: list[Tensor]) -> Iterator[None]:
    """Raise ``_FaultInGradient`` in a backward once a fault has reached one of ``ends``.

    The rest of that backward would only spread it, and is the slowest part to trace.
    """

    def check(gradient: Tensor | None) -> None:
        if gradient is not None and faults(tracer.by_storage.of(gradient)):
            with unobserved():
                sources = tracer.sources_of(gradient)
            if faults(sources):
                raise _FaultInGradient(sources)

    with ExitStack() as hooks:
        for end in ends if tracer.is_tracking else ():
            if type(end) in (Tensor, nn.Parameter):
                hooks.callback(drop_empty_hook_table, end)
                hooks.callback(end.register_hook(check).remove)
        yield


def is_nonfinite_outside_torch(value: Any) -> bool:
    """Return whether a value is a Python or numpy float, or an array of them, with a NaN or an Inf."""
    is_float = isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "f"
    )
    return is_float and not np.isfinite(value).all()


def _is_cached(outputs: list[Tensor]) -> bool:
    """Return whether the loss is a leaf with a hook that runs the model's backward piece by piece.

    The cached losses of sentence-transformers work so.
    """
    return len(outputs) == 1 and outputs[0].is_leaf and bool(gradient_hooks(outputs[0]))


def reaches_older_graph(outputs: Any, first_node: float) -> bool:
    """Return whether a backward would run nodes from before the one numbered ``first_node``."""
    return any(node_number(node) < first_node for node in nodes_behind(outputs))


def gradients_of(outputs: list[Tensor], ends: list[Tensor], first_node: float = math.inf) -> list[Tensor]:
    """Return the gradients of ``outputs`` for ``ends``.

    ``backward()`` would write ``.grad`` and start DDP's reduction, so ``autograd.grad`` is used, also in
    place of the ``backward()`` in a cached loss's hook. The graph is retained if a part of it is older
    than ``first_node``, and so the loop's own.
    """
    sums: dict[int, Tensor] = {}

    def backward(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        retains = reaches_older_graph(tensors, first_node)
        found = torch.autograd.grad(tensors, ends, grad_tensors, retain_graph=retains, allow_unused=True)
        for index, each in enumerate(found):
            if each is not None and not is_symbolic_zero(each):
                sums[index] = sums[index] + each if index in sums else each

    seeds = [torch.ones_like(output) for output in outputs]
    if _is_cached(outputs):
        with in_replay(torch.autograd, "backward", backward):
            for hook in list((gradient_hooks(outputs[0]) or {}).values()):
                hook(seeds[0])
    else:
        backward(outputs, seeds)
    return list(sums.values())


@contextmanager
def _traced(tracer: ContainedTracer, state_saver: PythonStateSaver) -> Iterator[None]:
    """Run the block with every op traced and every Python call followed."""
    with intercepted(tracer.run), state_saver.following():
        yield


def _sources_of_refused_value(error: Exception, tracer: ContainedTracer) -> Sources:
    """Return the sources in the value that one of torch's checks refused.

    ``torch.distributions`` checks in Python, so its value is found only among the raising frame's locals.
    """
    traceback = innermost(error)
    refused = traceback.tb_frame.f_locals.get("value") if traceback else None
    by_distribution = isinstance(error, ValueError) and isinstance(refused, Tensor)
    return tracer.sources_in(refused) if by_distribution else tracer.at_exception


def symptom_of_error(error: BaseException, needs_proof: bool = False) -> Symptom:
    """Return the symptom for an error that a replay should raise again."""
    return Symptom(
        {"exception"} if is_value_check(error) else (),
        error=type(error),
        identity=type(error).__name__,
        is_final=needs_proof,
        may_blame_batch=not needs_proof and is_about_nan(error),
    )
