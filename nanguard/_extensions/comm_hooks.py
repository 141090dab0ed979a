"""Clears the error term that a compressing DDP hook carries on, in which a bad gradient would stay."""

from __future__ import annotations

from itertools import compress

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import count_nonfinite, zero_nonfinite_elements_
from nanguard._core.policy import Decision
from nanguard._core.reports import StepReport
from nanguard._incident import total
from nanguard._torch.distributed import comm_hook_states
from nanguard._torch.modules import is_a
from nanguard._tree import attributes, tensors_in


class CommHooks(Extension):
    """Resets those hooks on every rank, as PowerSGD's ranks have to start from the same random matrices."""

    def __init__(self, attachment: Attachment) -> None:
        self._training = attachment.training

    def act(self, optimizer: GuardedOptimizer, report: StepReport, decision: Decision) -> None:
        has_bad_gradients = report.parameters or "grad_norm" in report.reasons or "bar" in report.details
        for ddp in self._training.ddp if has_bad_gradients or decision.rewinds else ():
            for state in comm_hook_states(ddp):
                if is_a(state, "PowerSGDState"):
                    for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                        memory.clear()
                    continue
                held = [
                    t for t in tensors_in([state, attributes(state)]) if id(t) not in self._training.names
                ]
                are_bad = [total(counts) for counts, _ in count_nonfinite(held)]
                zero_nonfinite_elements_(list(compress(held, are_bad)))
