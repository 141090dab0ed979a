"""Finds the rank whose own gradients went bad, by noting their size before the reduction mixes them."""

from __future__ import annotations

from collections import deque

from torch import Tensor, nn

from nanguard._measure.kernels import OVERFLOWS, joint_magnitude, local, read
from nanguard._patches import Patches
from nanguard._torch import autograd
from nanguard._torch.distributed import fsdp2_leaves
from nanguard._torch.tensors import is_view
from nanguard._training import Setup

_MOST_KEPT = 1 << 14  # scalars
_MOST_WAITING = 1 << 25  # elements of gradients that may be kept alive for the sake of a shared launch


class LocalGradients:
    """Keeps a scalar for each backward on the device, and reads them only after a bad step.

    Only a hook on each parameter sees its gradient before the reduction. The hooks collect the gradients,
    and one launch measures them all when the backward ends.

    Attributes:
        backwards: How many backwards have ended.
    """

    def __init__(self, setup: Setup, patches: Patches) -> None:
        self._setup, self._patches = setup, patches
        self._hooked: set[int] = set()
        self._waiting: list[Tensor] = []
        self._elements = 0
        self._backward = autograd.NO_BACKWARD
        self._may_wait = False  # whether every gradient stays as it is until this backward ends
        self._sizes: deque[tuple[int, Tensor]] = deque(maxlen=_MOST_KEPT)
        self.backwards = 0
        for module in setup.fsdp2:
            patches.after_unshard(module, self._hook_unsharded)

    def refresh(self) -> None:
        if not self._setup.fsdp2:  # which calls its shards' hooks after the reduction
            self._hook(self._setup.leaves())

    def _hook_unsharded(self, module: nn.Module, _: object) -> None:
        self._hook(fsdp2_leaves(module))

    def _hook(self, leaves: list[Tensor]) -> None:
        is_deepspeed = self._setup.engine is not None  # which takes a gradient as soon as it is accumulated
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                hook = self._note if is_deepspeed else self._note_leaf
                self._patches.on_gradient(leaf, hook, accumulated=not is_deepspeed)

    def _note_leaf(self, leaf: Tensor) -> None:
        if (gradient := leaf.grad) is not None:
            self._note(gradient)

    def _note(self, gradient: Tensor) -> None:
        backward, setup = autograd.current_backward(), self._setup
        if backward == autograd.NO_BACKWARD:
            return
        if backward != self._backward:
            self._backward = backward
            self._may_wait = not (setup.is_sharded or any(ddp.gradient_as_bucket_view for ddp in setup.ddp))
            autograd.when_backward_ends(self._finish)  # ahead of the callback in which DDP writes the means
        self._waiting.append(gradient.detach() if gradient.requires_grad else gradient)
        if is_view(gradient) or (not self._may_wait and self._cannot_wait(gradient)):
            self._measure()

    def _cannot_wait(self, gradient: Tensor) -> bool:
        """DeepSpeed and FSDP 1 reduce a gradient in place, as DDP does a view. The others would free it."""
        self._elements += local(gradient).numel()
        return bool(self._setup.engine or self._setup.fsdp1) or self._elements > _MOST_WAITING

    def _measure(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        if waiting:
            self._sizes.append((self.backwards, joint_magnitude(waiting)))

    def _finish(self) -> None:
        self._measure()
        self.backwards += 1

    def forget(self, before: int) -> None:
        while self._sizes and self._sizes[0][0] < before:
            self._sizes.popleft()

    def first_bad_backward(self, since: int) -> int | None:
        """Return the step's first bad backward. After it, this rank's gradients may hold another's fault."""
        kept = [(backward - since, scalar) for backward, scalar in self._sizes if backward >= since]
        sizes = read([scalar for _, scalar in kept])
        bad = (at for (at, _), size in zip(kept, sizes, strict=True) if not size < OVERFLOWS)
        return min(bad, default=None)
