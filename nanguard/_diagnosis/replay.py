"""Runs a call again under the tracer, and says which births reached the symptom."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments, inputs, leaves, loss_in
from nanguard._diagnosis.call import Call, fresh_copy
from nanguard._diagnosis.containment import ContainedTracer
from nanguard._diagnosis.follower import Op
from nanguard._diagnosis.keeper import Keeper
from nanguard._diagnosis.lineage import Birth, Births, faults, is_bad
from nanguard._diagnosis.sandbox import in_replay, parameters_now, sandbox
from nanguard._diagnosis.sites import Site
from nanguard._diagnosis.unsafe import Unsafe, is_out_of_memory
from nanguard._measure.evidence import is_double, overflows
from nanguard._measure.kernels import survey
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup
from nanguard._torch.dispatch import intercepted
from nanguard._torch.replay import gradient_hooks, is_symbolic_zero
from nanguard._torch.value_checks import innermost, is_value_check
from nanguard._tree import rebuild_batch


@dataclass(frozen=True)
class Symptom:
    """What a replay has to bring back."""

    reasons: Collection[str] = ()
    bar: float | None = None  # the gradient norm that a spike exceeded
    error: type[BaseException] | None = None  # raised by the watched function
    is_final: bool = False  # it ends the run, so no budget holds


@dataclass(frozen=True)
class Outcome:
    births: Births | None  # None if the fault did not come back; empty if no value was non-finite
    discarded_by_where: Collection[Site]
    cuts: Collection[tuple[int, bool]]
    saw_custom_code: bool
    saw_compiled_code: bool
    changed_state: bool  # so the real step had left it otherwise than it found it
    drew_elsewhere: bool
    streams_missed: set[str]  # drawn from, though their state at the real step was not taken


def run_forward_of_replay(call: Call, arguments: Arguments) -> Any:
    """``sites`` stops reading the stack at this function."""
    return call.function(*arguments[0], **arguments[1])


class Replay:
    def __init__(self, setup: Setup, buffers: Buffers, call: Call, symptom: Symptom) -> None:
        self._setup, self._buffers, self.call, self.symptom = setup, buffers, call, symptom
        self.runs = 0
        self.ran_out_of_memory = False

    def run(
        self,
        trial: Arguments | None = None,
        heal: Collection[Birth] = (),
        shrink: Mapping[int, float] | None = None,
    ) -> Outcome:
        """To learn what matters, ``heal`` makes births finite and ``shrink`` divides parameters, by id."""
        self.runs += 1
        tracer = ContainedTracer(self._setup, heal, is_trial=trial is not None)
        try:
            arguments = rebuild_batch(trial or self.call.arguments, fresh_copy)
            labelled = inputs(arguments)
            tracer.note_made(Op("clone", False), (tensor for _, tensor in labelled))
            tracer.label_inputs(labelled)
            roots = (self.call.function, *arguments[0], *arguments[1].values())
            with sandbox(self._setup, self._buffers.before_step(0), tracer, roots) as box:
                self._prepare_weights(tracer, shrink or {})
                births = self._trace(tracer, box.keeper, arguments)
        except Exception as error:
            self.ran_out_of_memory |= is_out_of_memory(error)
            raise
        return Outcome(
            births,
            tracer.discarded_by_where,
            tracer.cuts,
            tracer.saw_custom_code,
            box.keeper.saw_compiled_code,
            box.changed_state,
            tracer.drew_elsewhere,
            box.streams_drawn - self.call.random.slow.keys(),
        )

    def _prepare_weights(self, tracer: ContainedTracer, shrink: Mapping[int, float]) -> None:
        """Through ``.data``, which the sandbox puts back."""
        for parameter in self._setup.parameters:
            if id(parameter) in shrink:
                parameter.data = parameter.data / shrink[id(parameter)]
            if self.symptom.error and parameter.requires_grad and is_bad(parameter):
                parameter.data = parameter.data.clone()
                tracer.label_weight(parameter)

    def _trace(self, tracer: ContainedTracer, keeper: Keeper, arguments: Arguments) -> Births | None:
        reasons, expected = self.symptom.reasons, self.symptom.error
        try:
            with self.call.conditions(), _traced(tracer, keeper):
                result = run_forward_of_replay(self.call, arguments)
        except Exception as error:
            if is_value_check(error) and ("exception" in reasons or not expected):
                return _refused_by(error, tracer)
            if not expected or is_out_of_memory(error):
                raise
            return frozenset(tracer.born) if type(error) is expected else None
        if expected:
            return None
        if "buffers" in reasons or "weights" in reasons:
            held = self._setup.parameters if "weights" in reasons else self._buffers.current().values()
            stored = [tensor for tensor in held if tensor is not None and is_bad(tensor)]
            return frozenset(birth for each in stored for birth in faults(tracer.lineage.of(each))) or None

        loss = loss_in(result)
        is_loss = loss is not None and (self.call.watched or loss.ndim == 0)
        outputs = [loss] if is_loss and loss is not None else [tensor for _, tensor in leaves(result)]
        if tracer.peers.is_made_up(outputs):
            raise Unsafe("the step runs a collective on the way to its loss")
        forward = tracer.births_in(outputs)
        counts = "loss" in reasons or not is_loss
        if faults(forward) and (counts or _is_cached(outputs)):
            return forward
        if "spike" in reasons and not is_loss:
            raise Unsafe("no function that computes the loss is watched")
        backward = self._trace_backward(
            tracer, keeper, [each for each in outputs if each.requires_grad], arguments
        )
        if is_loss and counts and forward and not faults(backward or ()):
            return forward
        return backward

    def _trace_backward(
        self, tracer: ContainedTracer, keeper: Keeper, outputs: list[Tensor], arguments: Arguments
    ) -> Births | None:
        ends = list(parameters_now(self._setup))
        if self.call.is_downstream and not self.call.watched:  # the gradient goes on, into an earlier module
            ends += [tensor for _, tensor in inputs(arguments)]
        ends = [tensor for tensor in ends if tensor.requires_grad]
        if not outputs or not ends or not {"gradients", "grad_norm", "spike"} & set(self.symptom.reasons):
            return None
        with _traced(tracer, keeper):
            gradients = _gradients(outputs, ends)
        if not gradients and self.call.watched:
            raise Unsafe("its loss does not lead back to the model")
        if any(map(is_bad, gradients)):
            return tracer.births_in(gradients)
        squares = [value for _, value in survey(gradients, squares=True)]
        if self.symptom.bar is not None:
            return frozenset() if math.sqrt(sum(squares)) > self.symptom.bar else None
        return frozenset() if overflows(zip(map(is_double, gradients), squares, strict=True)) else None


def _is_cached(outputs: list[Tensor]) -> bool:
    """Such a loss is a leaf, with a hook that runs the model's backward piece by piece."""
    return len(outputs) == 1 and outputs[0].is_leaf and bool(gradient_hooks(outputs[0]))


def _gradients(outputs: list[Tensor], ends: list[Tensor]) -> list[Tensor]:
    """Not by backward(), which would write .grad and wake DDP. A part of the graph may be the loop's own."""
    sums: dict[int, Tensor] = {}

    def backward(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        found = torch.autograd.grad(tensors, ends, grad_tensors, retain_graph=True, allow_unused=True)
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
def _traced(tracer: ContainedTracer, keeper: Keeper) -> Iterator[None]:
    with intercepted(tracer.run), keeper.following():
        yield


def _refused_by(error: Exception, tracer: ContainedTracer) -> Births:
    traceback = innermost(error)
    refused = traceback.tb_frame.f_locals.get("value") if traceback else None
    by_distribution = isinstance(error, ValueError) and isinstance(refused, Tensor)
    return tracer.births_in(refused) if by_distribution else tracer.at_exception
