"""Which rank's own gradients went bad, noted before the reduction mixes them."""

from __future__ import annotations

from collections import deque

from torch import Tensor, nn

from nanguard._measure.kernels import joint_magnitude, local, read
from nanguard._patches import Patches
from nanguard._torch import autograd
from nanguard._torch.distributed import fsdp2_leaves
from nanguard._torch.tensors import is_view
from nanguard._training import Setup

_OVERFLOWS = 2.0**64  # the square of a larger norm is beyond float32
_MOST_KEPT = 1 << 14
_MOST_WAITING = 1 << 25  # elements of gradients that may be kept alive for the sake of a shared launch


class LocalGradients:
    """Keeps a scalar for each backward on the device, and reads them only after a bad step."""

    def __init__(self, setup: Setup, patches: Patches) -> None:
        self._setup, self._patches = setup, patches
        self._hooked: set[int] = set()
        self._waiting: list[Tensor] = []
        self._elements = 0
        self._backward = autograd.NO_BACKWARD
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
        engine = self._setup.engine  # which takes a gradient away as soon as it is accumulated
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                self._patches.on_gradient(
                    leaf, self._note if engine else self._note_leaf, accumulated=not engine
                )

    def _note_leaf(self, leaf: Tensor, compiled: bool = False) -> None:
        if leaf.grad is not None:
            self._note(leaf.grad)

    def _note(self, gradient: Tensor, compiled: bool = False) -> None:
        backward, setup = autograd.current_backward(), self._setup
        if backward == autograd.NO_BACKWARD:
            return
        if backward != self._backward:
            self._backward = backward
            autograd.when_backward_ends(self._finish)  # ahead of the callback in which DDP writes the means
        self._waiting.append(gradient.detach() if gradient.requires_grad else gradient)
        # DeepSpeed and FSDP 1 may reduce a gradient in place during backward, as DDP does a bucket's view.
        is_urgent = setup.engine or setup.fsdp1 or is_view(gradient)
        if setup.fsdp2 or any(ddp.gradient_as_bucket_view for ddp in setup.ddp):  # which would free it
            self._elements += local(gradient).numel()
        if is_urgent or self._elements > _MOST_WAITING:
            self._probe()

    def _probe(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        if waiting:
            self._sizes.append((self.backwards, joint_magnitude(waiting)))

    def _finish(self) -> None:
        self._probe()
        self.backwards += 1

    def forget(self, before: int) -> None:
        while self._sizes and self._sizes[0][0] < before:
            self._sizes.popleft()

    def first_bad_backward(self, since: int) -> int | None:
        """From the next backward on, a rank's gradients may hold what it was sent by others."""
        kept = [(backward - since, scalar) for backward, scalar in self._sizes if backward >= since]
        sizes = read([scalar for _, scalar in kept])
        return min(
            (at for (at, _), size in zip(kept, sizes, strict=True) if not size < _OVERFLOWS), default=None
        )
