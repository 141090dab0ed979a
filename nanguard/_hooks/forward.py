"""Learns of each step's start and of its batches, from a watched function or the model's own forward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nanguard._diagnosis import is_replaying, loss_in
from nanguard._hooks.backward import BackwardHooks
from nanguard._incident import Cause, Refusal
from nanguard._supervisor import Supervisor
from nanguard._torch.autograd import NO_BACKWARD, current_backward, is_staging
from nanguard._torch.frames import describe, is_value_check
from nanguard._torch.modules import is_scripted
from nanguard._training import Setup

Arguments = tuple[Any, ...]
EXPLAINED = "_nanguard_has_explained"  # an attribute of an error whose cause is among its notes
_RUNS_BACKWARD = "the watched function runs backward itself"


def _is_training() -> bool:
    return torch.is_grad_enabled() and not is_replaying() and not is_staging()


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


def _stand_in_loss(setup: Setup) -> Tensor:
    """Return the loss of a call that has raised. The loop goes on to read or clip the gradients."""
    nan = torch.full((), torch.nan, device=setup.device, requires_grad=True)
    embeddings = (each for _, each in setup.modules if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(each.weight) for each in embeddings if each.sparse}
    masters = setup.unreached  # which get their gradients from the model's
    trained = [p for p in setup.parameters if p.requires_grad and not (is_lazy(p) or id(p) in masters)]
    return _ZeroGradients.apply(nan, sparse, *trained)


class ForwardHooks:
    def __init__(self, supervisor: Supervisor, backwards: BackwardHooks) -> None:
        self._supervisor, self._backwards = supervisor, backwards
        self.in_watched_call = False
        self.has_watched = False

    def follow(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if type(module) in (nn.ModuleDict, nn.ModuleList):
                self.follow(module.children())
            elif not is_scripted(module):  # which takes no hook
                self._supervisor.patches.before_forward(module, self.note)

    def note(self, function: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> None:
        """A forward whose loss the guard will not see."""
        # In a backward, it is a checkpoint's recomputation.
        if not self.in_watched_call and _is_training() and current_backward() == NO_BACKWARD:
            self._supervisor.before_forward()
            if diagnoser := self._supervisor.diagnoser:
                diagnoser.note_call(function, args, kwargs, watched=False)

    def call(
        self,
        function: Callable[..., Any],
        args: Arguments,
        kwargs: dict[str, Any],
        replay: Callable[..., Any] | None = None,
    ) -> Any:
        """Run a watched function. ``replay`` stands in for it when a bad step is run again."""
        if self.in_watched_call or not _is_training():
            return function(*args, **kwargs)
        supervisor, diagnoser = self._supervisor, self._supervisor.diagnoser
        skips_errors = supervisor.options.skip_errors
        if skips_errors and supervisor.setup.ranks.size > 1:
            raise Refusal("skip_errors on several ranks", "a rank with a stand-in loss would hang the others")
        supervisor.before_forward()
        call = diagnoser.note_call(replay or function, args, kwargs) if diagnoser else None
        backwards, error = self._backwards.count, None
        self.in_watched_call = self.has_watched = True
        try:
            result = function(*args, **kwargs)
        except BaseException as raised:
            if not (skips_errors and is_value_check(raised)):
                self._explain(call, raised, has_run=self._backwards.count != backwards)
                raise
            error = describe(raised)
            result = _stand_in_loss(supervisor.setup)
        finally:
            self.in_watched_call = False
        if (loss := loss_in(result)) is not None:
            self._await_backward(call, loss, error, has_run=self._backwards.count != backwards)
        return result

    def explain_crash(self, error: BaseException) -> Cause | None:
        """Explain an error that ends the run and that no watched call has raised, on this rank alone."""
        diagnoser = self._supervisor.diagnoser
        return diagnoser.explain_crash(error) if diagnoser and EXPLAINED not in vars(error) else None

    def _explain(self, call: Any, error: BaseException, has_run: bool) -> None:
        if call and has_run:
            call.obstacle = _RUNS_BACKWARD
        diagnoser = self._supervisor.diagnoser
        if diagnoser and (cause := diagnoser.explain_error(call, error)):
            note = f"nanguard: a non-finite value led to this error\n{cause}"
            vars(error).setdefault("__notes__", []).append(note)  # add_note needs Python 3.11
            vars(error)[EXPLAINED] = True

    def _await_backward(self, call: Any, loss: torch.Tensor, error: str | None, has_run: bool) -> None:
        """Only a loss that reaches backward counts: the loop may be evaluating, or may drop the batch."""
        value, pending = loss.detach(), [partial(self._note_loss, call)]

        def take_note(*_: Any) -> None:
            if pending and not is_replaying():  # once, and then let go of all: the loop may keep the loss
                pending.pop()(value, error)

        if has_run:  # backward, which a replay must not
            if call:
                call.obstacle = _RUNS_BACKWARD
            take_note()
        elif loss.grad_fn is not None:
            loss.grad_fn.register_prehook(take_note)

    def _note_loss(self, call: Any, loss: torch.Tensor, error: str | None) -> None:
        self._backwards.arrive()
        self._backwards.note_loss(loss, error)
        if call and (diagnoser := self._supervisor.diagnoser):
            diagnoser.keep(call, loss)
