"""Finds the rank whose own gradients went bad, by noting their size before the reduction mixes them."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import replace

from torch import Tensor, nn

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Extension
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.kernels import OVERFLOWS, joint_magnitude, local, read
from nanguard._core.reports import RankReport
from nanguard._torch import autograd
from nanguard._torch.distributed import fsdp2_leaves, world_size
from nanguard._torch.tensors import base_of

_MOST_KEPT = 1 << 14  # scalars
_MOST_WAITING = 1 << 25  # elements of gradients that may be kept alive for the sake of a shared launch


class WaitForRanks(Extension):
    """Gives way to ``LocalGradients`` once there are several ranks, as a script may start its group late."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def model_changed(self) -> None:
        if world_size() > 1:
            self._attachment.events.remove(self)
            self._attachment.events.add(LocalGradients(self._attachment))


def listener_for(attachment: Attachment) -> Extension:
    return LocalGradients(attachment) if world_size() > 1 else WaitForRanks(attachment)


class LocalGradients(Extension):
    """Notes the size of this rank's own gradients in each backward.

    It keeps a scalar for each backward on the device, and reads them only after a bad step. Only a hook on
    each parameter sees its gradient before the reduction. The hooks collect the gradients, and one launch
    measures them all when the backward ends.
    """

    def __init__(self, attachment: Attachment) -> None:
        training, patches = attachment.training, attachment.patches
        self._training, self._patches = training, patches
        self._hooked: set[int] = set()
        self._waiting: list[Tensor] = []
        self._elements = 0
        self._arrived: Counter[int] = Counter()  # elements of each bucket in this backward, by its id
        self._backward = autograd.NO_BACKWARD
        self._may_wait = False  # whether every gradient stays as it is until this backward ends
        self._sizes: deque[tuple[int, Tensor]] = deque(maxlen=_MOST_KEPT)
        self._backwards = 0  # that have ended
        self._began_at = dict.fromkeys(training.optimizers, 0)  # how many had, when each one's step began
        for module in training.fsdp2:
            patches.after_unshard(module, self._hook_unsharded)
        self.model_changed()

    def model_changed(self) -> None:
        if not self._training.fsdp2:  # which calls its shards' hooks after the reduction
            self._hook(self._training.leaves())

    def _hook_unsharded(self, module: nn.Module, _: object) -> None:
        self._hook(fsdp2_leaves(module))

    def _hook(self, leaves: list[Tensor]) -> None:
        is_deepspeed = (
            self._training.engine is not None
        )  # which takes a gradient as soon as it is accumulated
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                hook = self._note if is_deepspeed else self._note_leaf
                self._patches.on_gradient(leaf, hook, accumulated=not is_deepspeed)

    def _note_leaf(self, leaf: Tensor) -> None:
        if (gradient := leaf.grad) is not None:
            self._note(gradient)

    def _note(self, gradient: Tensor) -> None:
        backward, training = autograd.current_backward(), self._training
        if backward == autograd.NO_BACKWARD:
            return
        if backward != self._backward:
            self._backward = backward
            self._arrived.clear()
            self._may_wait = not (
                training.is_sharded or any(ddp.gradient_as_bucket_view for ddp in training.ddp)
            )
            autograd.when_backward_ends(self._finish)  # ahead of the callback in which DDP writes the means
        self._waiting.append(gradient.detach() if gradient.requires_grad else gradient)
        if (base := base_of(gradient)) is not None:
            if self._may_be_reduced(gradient, base):
                self._measure()
        elif not self._may_wait and self._cannot_wait(gradient):
            self._measure()

    def _may_be_reduced(self, view: Tensor, base: Tensor) -> bool:
        """DDP reduces a bucket in place once all its gradients have come, or sooner if some are unused."""
        ddps = self._training.ddp
        if not ddps or any(each.find_unused_parameters or each.static_graph for each in ddps):
            return True
        self._arrived[id(base)] += view.numel()
        return self._arrived[id(base)] >= base.numel()

    def _cannot_wait(self, gradient: Tensor) -> bool:
        """DeepSpeed and FSDP 1 reduce a gradient in place. The others would free it."""
        self._elements += local(gradient).numel()
        return bool(self._training.engine or self._training.fsdp1) or self._elements > _MOST_WAITING

    def _measure(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        if waiting:
            self._sizes.append((self._backwards, joint_magnitude(waiting)))

    def _finish(self) -> None:
        self._measure()
        self._backwards += 1

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        self._began_at[optimizer] = self._backwards
        oldest = min(self._began_at.values())
        while self._sizes and self._sizes[0][0] < oldest:
            self._sizes.popleft()

    gradients_cleared = after_step

    def rank_report(self, optimizer: GuardedOptimizer, report: RankReport) -> RankReport:
        """Add the step's first bad backward. After it, this rank's gradients may hold another's fault."""
        since = self._began_at[optimizer]
        kept = [(backward - since, scalar) for backward, scalar in self._sizes if backward >= since]
        sizes = read([scalar for _, scalar in kept])
        bad = (at for (at, _), size in zip(kept, sizes, strict=True) if not size < OVERFLOWS)
        return replace(report, first_bad_backward=min(bad, default=None))
