"""``policy="drop"``: gives zero weight to a backward whose loss is non-finite."""

from __future__ import annotations

import torch
from torch import Tensor

from nanguard._incident import total
from nanguard._measure.kernels import survey
from nanguard._options import Options
from nanguard._patches import Patches
from nanguard._restore.buffers import Buffers
from nanguard._setup import Setup


class Dropper:
    """The backward still runs, as the other ranks wait for its reductions. Only what it adds is zero."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup = setup
        self.buffers = Buffers(setup, options, optimizers=1)  # whose steps are micro-batches
        self._hooks = Patches()

    def drops(self, loss: Tensor) -> bool:
        """Call it before the loss's backward reaches a parameter."""
        if not total(survey([loss])[0][0]):
            return False
        for leaf in self._setup.leaves():
            if leaf.requires_grad:
                self._hooks.on_undo(leaf.register_hook(torch.zeros_like).remove)
        return True

    def after_backward(self, was_dropped: bool) -> None:
        self._hooks.undo()
        if was_dropped:
            self.buffers.restore(0, only_spoiled=False)
        self.buffers.after_step(0)
