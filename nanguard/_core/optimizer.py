"""Wraps each optimizer's step, and leaves the call out when the verdict says so.

Zeroing the gradients is no skip, as momentum and weight decay still act. ``grad = None`` crashes some
optimizers, and does not stop others.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from nanguard._core import step
from nanguard._core.guard import Origin, is_guarded, open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer, parameters_of, unwrap_optimizer
from nanguard._core.policy import Update
from nanguard._core.replaying import is_replaying
from nanguard._core.training import layers_of
from nanguard._incident import Refusal
from nanguard._patches import before_any_step, eager_hook
from nanguard._torch.autograd import is_capturing, may_be_compiled
from nanguard._torch.optim import is_called_by_a_scaler, mark_as_stepped, takes_hooks
from nanguard._torch.tensors import version

if TYPE_CHECKING:
    from nanguard._core.attachment import Attachment


class Skipped(BaseException):
    """Leaves an optimizer's ``step`` from inside its closure."""


class OptimizerHooks:
    """Asks for a verdict in ``optimizer.step``, ``scaler.step`` or ``engine.step``, whichever comes first.

    It also hears of ``zero_grad``, and warns of optimizers that update the model without a guard.

    Attributes:
        is_stepping: Whether an update that has been judged is running.
        judge: Returns the verdict on an optimizer's step, before the update.
        finish: Ends that step, given the verdict.
    """

    def __init__(self, attachment: Attachment, advice: str) -> None:
        """``advice`` says how to bring another optimizer under the guard."""
        self._attachment, self._advice = attachment, advice
        self.is_stepping = False
        self._unguarded: weakref.WeakSet[Any] = weakref.WeakSet()
        # The same methods with compiling turned off, for a loop that compiles its whole step.
        self.judge = torch.compiler.disable(self._judge)
        self.finish = torch.compiler.disable(self._finish)
        self._discard_eagerly = torch.compiler.disable(self._discard)

    def install(self) -> None:
        patches, training = self._attachment.patches, self._attachment.training
        patches.on_undo(weakref.finalize(self, before_any_step.add(self._any_step)))
        if training.engine:
            patches.wrap(training.engine.engine, "step", self._engine_step)
            return
        for each in training.optimizers:
            patches.wrap(each.optimizer, "step", partial(self._step, each))
            # Sharded gradients do not show that they were zeroed, so the model's method is wrapped too.
            is_sharded = training.is_sharded and len(training.models) == 1 and not each.outside
            for owner in (each.optimizer, each.proxy, training.models[0] if is_sharded else None):
                if hasattr(owner, "zero_grad"):
                    patches.wrap(owner, "zero_grad", partial(self._zero_grad, each))
            if takes_hooks(each.optimizer):
                patches.on_undo(each.optimizer.register_step_pre_hook(eager_hook(self._own_step)).remove)
        self.use_scaler(training.scaler)

    def use_scaler(self, scaler: Any) -> bool:
        """Set the scaler of the gradients at hand. Return whether its step has only now been wrapped."""
        attachment = self._attachment
        if attachment.training.engine:  # which keeps its own
            return False
        attachment.training.scaler = scaler
        if is_new := attachment.loss_scales.add(scaler):
            attachment.patches.wrap(scaler, "step", partial(self._scaler_step, scaler))
        return is_new

    # The three ways into a step

    def _step(
        self, guarded: GuardedOptimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for ``optimizer.step``, and call it only if the verdict is to apply the update."""
        if self.is_stepping:
            return original(*args, **kwargs)
        if args and callable(args[0]):
            return self._step_with(guarded, args[0], lambda closure: original(closure, *args[1:], **kwargs))
        if given := kwargs.get("closure"):
            return self._step_with(guarded, given, lambda each: original(*args, **kwargs | {"closure": each}))
        is_eager = not may_be_compiled()  # if so, the time to turn compiling off can be saved
        update, result = (self._judge if is_eager else self.judge)(guarded), None
        if update == "apply":
            self.is_stepping = True
            try:
                result = original(*args, **kwargs)
            finally:
                self.is_stepping = False
        (self._finish if is_eager else self.finish)(guarded, update)
        return result

    def _step_with(self, guarded: GuardedOptimizer, closure: Any, run_step: Callable[[Any], Any]) -> Any:
        """Judge a step from inside its closure, as there are no gradients until the optimizer calls that.

        Lightning takes this path: its closure runs ``training_step``, backward, ``on_before_optimizer_step``
        and the clipping. To skip the update, an exception leaves the optimizer's ``step``.
        """
        attachment, optimizer = self._attachment, guarded.optimizer
        if not guarded.evaluates_once:  # noqa: SIM102
            if ran := attachment.events.step_with_closure(guarded, closure, run_step):
                return ran[0]
        before = _weights_version(optimizer)
        update = loss = None

        def guarded_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal update, loss
            if update is not None or _weights_version(optimizer) != before:
                guarded.evaluates_once = False  # unlike before. It is too late for this step to be undone
                attachment.audits.request()
            loss = self.call(partial(closure, *args, **kwargs), is_stepping=False)
            update = update or self.judge(guarded)
            if update != "apply":
                raise Skipped
            return loss

        try:
            result = self.call(run_step, guarded_closure)
        except Skipped:
            result = loss
        if update is None:
            self.refuse_unevaluated(guarded)
        self.finish(guarded, update)
        return result

    def refuse_unevaluated(self, guarded: GuardedOptimizer) -> None:
        self._attachment.refuse(
            Refusal(type(guarded.optimizer).__name__, "its step never evaluated the closure")
        )

    def _scaler_step(
        self, scaler: Any, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Judge the step here, because a scaler that finds an overflow never calls the optimizer."""
        training, inner = self._attachment.training, unwrap_optimizer(optimizer)
        guarded = next((each for each in training.optimizers if each.optimizer is inner), None)
        if guarded is None or self.is_stepping:
            return original(optimizer, *args, **kwargs)
        training.scaler, guarded.scaler_key = scaler, optimizer
        update = self.judge(guarded)
        result = None if update == "skip" else self.call(partial(original, optimizer, *args, **kwargs))
        self.finish(guarded, update)
        return result

    def _engine_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for DeepSpeed's ``engine.step``, which must run even on a skip, to clear the gradients."""
        training, run_step = self._attachment.training, partial(original, *args, **kwargs)
        engine, (guarded,) = training.engine, training.optimizers
        assert engine is not None
        if not engine.engine.is_gradient_accumulation_boundary():
            return run_step()
        update = self.judge(guarded)
        engine.mark(skipped=False)
        steered: AbstractContextManager[None] = nullcontext()  # a routine overflow is the engine's to find
        if update == "skip":
            steered = engine.skipping()
        elif engine.offloads and self._attachment.state.decision.gradients == "clamp":
            steered = engine.with_mended_gradients()
        with steered:
            result = self.call(run_step)
        self.finish(guarded, update)
        if self._attachment.state.decision.update == "skip":
            engine.mark(skipped=True)
        return result

    def call(self, function: Callable[..., Any], *args: Any, is_stepping: bool = True) -> Any:
        """Call a function with ``is_stepping`` set, so that a step within it is not judged again."""
        before, self.is_stepping = self.is_stepping, is_stepping
        try:
            return function(*args)
        finally:
            self.is_stepping = before

    # Before and after the update

    def _judge(self, guarded: GuardedOptimizer) -> Update:
        """Refuse a step that cannot be guarded, and return the verdict on any other."""
        attachment = self._attachment
        if not attachment.is_open:  # it has stepped aside within this very step
            return "apply"
        try:
            if is_capturing():
                reason = "a replay of the graph would run no check. Step outside"
                raise Refusal("a step inside a CUDA graph", reason)
            if is_called_by_a_scaler():
                raise Refusal(
                    "a GradScaler that it was not given",
                    "its routine overflows would pass for faults. Pass it as protect(..., scaler=scaler), "
                    "or leave loss scaling to the framework",
                )
            attachment.backwards.before_step()
            return step.judge(attachment, guarded)
        except Refusal as refusal:
            attachment.refuse(refusal)
            return "apply"

    def _finish(self, guarded: GuardedOptimizer, update: Update) -> None:
        if self._attachment.is_open:
            if update != "apply":
                mark_as_stepped(guarded.optimizer)
            step.finish(self._attachment, guarded)

    # Zeroing, and steps that go past the guard

    def _zero_grad(
        self, guarded: GuardedOptimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        pending = guarded.step
        if (pending.backwards or pending.checked or pending.found) and not is_replaying():
            self._discard_eagerly(guarded)
        return original(*args, **kwargs)

    def _discard(self, guarded: GuardedOptimizer) -> None:
        self._attachment.discard(guarded)

    def _own_step(self, optimizer: Any, *_: Any) -> None:
        """Warn if one of our optimizers steps without having come through the wrapper."""
        if not self.is_stepping:
            state = self._attachment.state
            is_launched = state.origin is Origin.LAUNCHER
            state.log.warn(
                "bypassed",
                f"this {type(optimizer).__name__} is stepped past the guard, so its updates are not guarded. "
                "Something took optimizer.step before the guard was added, or replaced it. "
                + ("Call optimizer.step() in the loop" if is_launched else "Add the guard first"),
            )

    def _any_step(self, optimizer: Any, *_: Any) -> None:
        """Warn once of any other optimizer that updates one of the model's parameters."""
        if self.is_stepping or optimizer in self._unguarded or any(map(is_guarded, layers_of(optimizer))):
            return
        if any(each.optimizer_hooks.is_stepping for each in open_attachments()):
            return  # it is inside another guard's
        self._unguarded.add(optimizer)
        names, kind = self._attachment.training.names, type(optimizer).__name__
        if name := next(filter(None, (names.get(id(p)) for p in parameters_of(optimizer))), None):
            message = f"this {kind} updates {name}, and is not guarded. {self._advice}"
            self._attachment.state.log.warn(("unguarded", kind), message)


def _weights_version(optimizer: Any) -> int:
    for group in optimizer.param_groups:
        if group["params"]:
            return version(group["params"][0])
    return 0
