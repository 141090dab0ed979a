"""Runs a call again under the tracer, and says which births reached the symptom."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments, inputs, leaves, loss_in, rebuild
from nanguard._diagnosis.call import Call, fresh_copy
from nanguard._diagnosis.lineage import Birth, Births, faults, is_bad
from nanguard._diagnosis.sandbox import ContainedTracer, sandbox
from nanguard._diagnosis.sites import Site
from nanguard._measure.evidence import is_double, overflows
from nanguard._measure.kernels import survey
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup
from nanguard._torch.value_checks import innermost, is_value_check


@dataclass(frozen=True)
class Outcome:
    births: Births | None  # None if the fault did not come back; empty if no value was non-finite
    discarded_by_where: Collection[Site] = ()
    drew_elsewhere: bool = False  # from a generator whose earlier state is not known


def run_forward_of_replay(call: Call, arguments: Arguments) -> Any:
    """``sites`` stops reading the stack at this function."""
    with call.conditions():
        return call.function(*arguments[0], **arguments[1])


class Replay:
    def __init__(self, setup: Setup, buffers: Buffers, call: Call, reasons: Collection[str]) -> None:
        self._setup, self._buffers, self.call, self._reasons = setup, buffers, call, reasons
        self.runs = 0

    def run(self, arguments: Arguments | None = None, heal: Collection[Birth] = ()) -> Outcome:
        """``heal`` makes those births finite, to learn whether the others suffice."""
        self.runs += 1
        arguments = rebuild(arguments or self.call.arguments, fresh_copy)
        tracer = ContainedTracer(self._setup, heal)
        labelled = inputs(arguments)
        tracer.own([tensor for _, tensor in labelled])
        tracer.label_inputs(labelled)
        with sandbox(self._setup, self._buffers.before_step(0), tracer):
            births = self._trace(tracer, arguments)
        if tracer.failed:
            raise RuntimeError("an op could not be traced")
        return Outcome(births, tracer.discarded_by_where, tracer.drew_elsewhere)

    def _trace(self, tracer: ContainedTracer, arguments: Arguments) -> Births | None:
        try:
            with tracer:
                result = run_forward_of_replay(self.call, arguments)
        except (ValueError, RuntimeError) as error:
            if not is_value_check(error):
                raise
            traceback = innermost(error)
            refused = traceback.tb_frame.f_locals.get("value") if traceback else None
            by_distribution = isinstance(error, ValueError) and isinstance(refused, Tensor)
            return (
                tracer.births_of(refused) if by_distribution and refused is not None else tracer.at_exception
            )
        if "buffers" in self._reasons:
            stored = (buffer for buffer in self._buffers.current().values() if buffer is not None)
            return frozenset(b for buffer in stored for b in faults(tracer.lineage.of(buffer))) or None

        loss = loss_in(result)
        is_loss = loss is not None and (self.call.watched or loss.ndim == 0)
        outputs = [loss] if is_loss and loss is not None else [tensor for _, tensor in leaves(result)]
        forward = frozenset().union(*map(tracer.births_of, outputs))
        counts = "loss" in self._reasons or not is_loss
        if counts and faults(forward):
            return forward
        backward = self._trace_backward(tracer, [output for output in outputs if output.requires_grad])
        if is_loss and counts and forward and not faults(backward or ()):
            return forward
        return backward

    def _trace_backward(self, tracer: ContainedTracer, outputs: list[Tensor]) -> Births | None:
        parameters = [parameter for parameter in self._setup.parameters if parameter.requires_grad]
        if not outputs or not parameters or not {"gradients", "grad_norm"} & set(self._reasons):
            return None
        seeds = [torch.ones_like(output) for output in outputs]
        with tracer:  # not backward(), which would write .grad and wake DDP
            found = torch.autograd.grad(outputs, parameters, seeds, allow_unused=True)
        gradients = [gradient for gradient in found if gradient is not None]
        if any(map(is_bad, gradients)):
            return frozenset().union(*map(tracer.births_of, gradients))
        squares = (value for _, value in survey(gradients, squares=True))
        return frozenset() if overflows(zip(map(is_double, gradients), squares, strict=True)) else None
