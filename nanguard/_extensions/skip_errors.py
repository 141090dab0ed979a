"""Turns an error that a NaN has caused in a watched function into a bad step, for ``skip_errors``.

On several ranks the others go on to backward and wait there. So the failing rank makes the collectives that
its forward left out, and then reduces gradients of zero. Where that cannot be done, the option is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nanguard._core.attachment import Attachment
from nanguard._core.extension import Arguments, Extension, Fault, FaultKind, Forward
from nanguard._core.guarded_optimizer import Backward, GuardedOptimizer
from nanguard._core.replaying import is_replaying
from nanguard._core.training import Training
from nanguard._incident import Refusal, describe_error
from nanguard._patches import Patches
from nanguard._torch.distributed import (
    DDP_AFTER_FORWARD,
    DDP_BEFORE_FORWARD,
    collectives_so_far,
    make_up_forwards,
)
from nanguard._torch.frames import is_value_check


class SkipErrors(Extension):
    """Hands the loop a NaN loss in place of the one that a watched function failed to return."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._stand_in = StandInLoss(attachment.training, attachment.patches)
        self._has_watched = False
        self._failed: Forward | None = None  # the latest call that has raised
        self._running: Backward | None = None

    def before_forward(self, forward: Forward, arguments: Arguments) -> None:
        if forward.kind == "watched":
            self._has_watched, self._failed = True, None
            self._attempt(self._stand_in.before_call)

    def after_forward(self, forward: Forward, result: Any) -> None:
        if forward.kind == "watched" and forward is not self._failed:
            self._attempt(partial(self._stand_in.after_call, forward.function))

    def on_error(self, forward: Forward, error: BaseException) -> Tensor | None:
        """Catch torch's own checks for NaN, and any error that a replay has proved a NaN to be behind."""
        fault = Fault(FaultKind.ERROR, error=error, forwards=[forward], is_decisive=True)
        if forward.kind != "watched" or not (is_value_check(error) or self._attachment.events.explain(fault)):
            return None
        self._attachment.refresh()  # a parameter that the loop has just added needs a gradient too
        self._failed, loss, text = forward, self._stand_in.make(forward.function), describe_error(error)

        def name_the_error(_: Tensor) -> None:
            if self._running:
                self._running.error = self._running.error or text

        loss.register_hook(name_the_error)
        return loss

    def before_backward(self, backward: Backward) -> None:
        self._running = backward

    def after_backward(self, backward: Backward) -> None:
        self._running = None

    def before_check(self, optimizer: GuardedOptimizer) -> None:
        if not self._has_watched:
            self._attempt(self._refuse_unwatched)

    def _refuse_unwatched(self) -> None:
        guard = (
            "guard" if self._attachment.state.log.script_has_guard else "nanguard.protect(model, optimizer)"
        )
        how = f"f = {guard}.watch(f)"
        raise Refusal("skip_errors with nothing watched", f"wrap the function that computes the loss: {how}")

    def _attempt(self, action: Callable[[], None]) -> None:
        """Run an action that may refuse the option. Under a launcher, the guard then goes on without it."""
        try:
            action()
        except Refusal:
            with self._attachment.state.refusing(only_the_option=True):
                raise
            self._attachment.events.remove(self)


class _ZeroGradients(torch.autograd.Function):
    """A NaN loss whose backward gives each parameter a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, nan: Tensor, sparse: set[int], *parameters: Tensor) -> Tensor:
        ctx.sparse, ctx.parameters = sparse, parameters
        return nan.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        zeros = ((id(each), torch.zeros_like(each)) for each in ctx.parameters)
        return None, None, *(zero.to_sparse(1) if key in ctx.sparse else zero for key, zero in zeros)


def _refusal(what: str) -> Refusal:
    return Refusal(f"skip_errors with {what}", "a rank whose batch has raised could not rejoin the others")


class StandInLoss:
    """Follows each watched call through DDP, and makes the loss for one that has raised."""

    def __init__(self, training: Training, patches: Patches) -> None:
        self._training, self._patches = training, patches
        self._ddp: Any = None
        self._begun = self._ended = 0  # DDP's forwards in the call that is running
        self._usual: dict[Hashable, int] = {}  # how many the latest whole call of each function made
        self._collectives = 0  # the count before that call, plus those that DDP has made in it

    def before_call(self) -> None:
        """Raise ``Refusal`` for a model whose ranks could not be kept in step."""
        training = self._training
        if collectives_so_far() is None:
            return
        if self._ddp is None and training.ranks.size > 1:
            if training.is_sharded:
                raise _refusal("a sharded model (FSDP or DeepSpeed)")
            if any(isinstance(module, nn.SyncBatchNorm) for _, module in training.modules):
                raise _refusal("SyncBatchNorm")
            if len(training.ddp) > 1 or any(each.static_graph for each in training.ddp):
                raise _refusal("several DDP models, or DDP's static_graph")
            for self._ddp in training.ddp:
                self._patches.wrap(
                    self._ddp, DDP_BEFORE_FORWARD, torch.compiler.disable(self._before_forward)
                )
                self._patches.wrap(self._ddp, DDP_AFTER_FORWARD, torch.compiler.disable(self._after_forward))
        self._begun = self._ended = 0
        self._collectives = self._count()

    def _count(self) -> int:
        return collectives_so_far(self._ddp.process_group if self._ddp else None) or 0

    def _before_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_replaying():
            return original(*args, **kwargs)
        self._begun += torch.is_grad_enabled()
        return self._not_counting(original, *args, **kwargs)

    def _after_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_replaying():
            return original(*args, **kwargs)
        self._ended += torch.is_grad_enabled()
        return self._not_counting(original, *args, **kwargs)

    def _not_counting(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._count()
        result = function(*args, **kwargs)
        self._collectives += self._count() - before
        return result

    def after_call(self, function: Callable[..., Any]) -> None:
        """Learn from a call that has returned. Raise ``Refusal`` if it ran a collective of its own."""
        if collectives_so_far() is not None and self._training.ranks.size > 1:
            self._usual[_identity(function)] = self._begun
            if self._count() != self._collectives:
                raise _refusal("a watched function that runs a collective")

    def make(self, function: Callable[..., Any]) -> Tensor:
        """Return the loss of a call that has raised. The loop goes on to read or clip the gradients."""
        training = self._training
        nan = torch.full((), torch.nan, device=training.device, requires_grad=True)
        embeddings = (
            each for _, each in training.modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        )
        sparse = {id(each.weight) for each in embeddings if each.sparse}
        masters = training.unreached  # which get their gradients from the model's
        trained = [p for p in training.parameters if p.requires_grad and not (is_lazy(p) or id(p) in masters)]
        loss: Tensor = _ZeroGradients.apply(nan, sparse, *trained)
        usual = self._usual.get(_identity(function), 1)
        if self._ddp is not None and (usual or self._begun):
            missing = usual - self._begun
            make_up_forwards(self._ddp, loss, missing, is_inside=self._begun > self._ended)
        return loss


def _identity(function: Callable[..., Any]) -> Hashable:
    """Return what a function is known by from step to step, as a bound method is a new object each time."""
    return getattr(function, "__code__", None) or id(function)
