"""Gives zero weight to a backward whose loss is non-finite, for ``policy="drop"``."""

from __future__ import annotations

import torch
from torch import nn

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Arguments, Extension, Forward
from nanguard._core.gradients import count_losses
from nanguard._core.guarded_optimizer import Backward, parameters_of
from nanguard._incident import total
from nanguard._patches import Patches


class BatchDropper(Extension):
    """Drops each micro-batch whose loss is non-finite, and undoes what its forward did to the buffers.

    The backward still runs, as the other ranks wait for its reductions. Only what it adds is zero.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._training, self._backwards = attachment.training, attachment.backwards
        self._buffers = attachment.new_module_state()  # whose steps are micro-batches
        self._module_ids, self._count = self._training.module_ids, 0
        self._hooks = Patches()

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        if forward.kind != "evaluation":
            self._buffers.before_forward()

    def before_backward(self, backward: Backward) -> None:
        self._count, backward.is_dropped = self._backwards.count, bool(total(count_losses([backward])[0]))
        if backward.is_dropped:
            # An optimizer may have been given a parameter since they were last looked up.
            stepped = (each for optimizer in self._training.optimizers for each in parameters_of(optimizer))
            for leaf in {id(each): each for each in (*self._training.leaves(), *stepped)}.values():
                if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                    self._hooks.on_undo(leaf.register_hook(torch.zeros_like).remove)

    def after_backward(self, backward: Backward) -> None:
        self._hooks.undo()
        if self._backwards.count != self._count:  # or it was another model's
            if backward.is_dropped:
                self._buffers.restore(None, only_non_finite=False)
            self._buffers.after_step(None)

    def model_changed(self) -> None:
        if self._module_ids != self._training.module_ids:
            self._module_ids = self._training.module_ids
            self._buffers.follow_new_modules()

    def state_replaced(self) -> None:
        self._buffers.reset()
