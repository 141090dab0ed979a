"""Frees a bad step's gradients while it is explained, so that a replay fits where the step did."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from nanguard._core import clipping
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.training import Training
from nanguard._diagnosis._internals.dispatch import own_memory


@contextmanager
def gradients_released(training: Training, optimizer: GuardedOptimizer | None) -> Iterator[None]:
    """Run the block without the gradients of an optimizer, which the caller must zero afterwards.

    They come back as the same tensors, since the loop may hold them, but at other addresses. So those that
    no backward was seen to write stay, as a CUDA graph may have. So do DDP's buckets and DeepSpeed's buffers.
    """
    with ExitStack() as stack:
        if optimizer and optimizer.step.backwards and not training.engine:
            # Another optimizer or guard may hold them too, and must see them first.
            clipping.check_before_changing(optimizer.gradients(), but=optimizer)
            for parameter, gradient in optimizer.pairs():
                if parameter.grad is gradient:
                    _release(stack, parameter, gradient)
        yield


def _release(stack: ExitStack, parameter: Tensor, gradient: Tensor) -> None:
    if (found := own_memory(gradient)) is None:
        return
    attribute, memory = found
    like, device = torch.empty_like(memory, device="meta"), memory.device

    @stack.callback
    def put_back() -> None:
        parameter.grad = None  # that of a rerun
        try:
            zeros = torch.zeros_like(like, device=device)
        except RuntimeError:  # the remains of a replay that ran out of memory are in the way
            gc.collect()
            zeros = torch.zeros_like(like, device=device)
        setattr(gradient, attribute, zeros)
        parameter.grad = gradient

    parameter.grad = None
    setattr(gradient, attribute, memory.new_empty(0))
