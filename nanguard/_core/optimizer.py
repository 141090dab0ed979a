"""Wraps each optimizer's step, and leaves the call out when the supervisor says so.

Zeroing the gradients is no skip, as momentum and weight decay still act. ``grad = None`` crashes some
optimizers, and does not stop others.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nanguard._core.backward import BackwardHooks
from nanguard._core.forward import ForwardHooks
from nanguard._core.policy import Update
from nanguard._core.replaying import is_replaying
from nanguard._core.step import Supervisor
from nanguard._core.training import layers_of, parameters_of, unwrap_optimizer
from nanguard._incident import Refusal
from nanguard._patches import before_any_step, eager_hook
from nanguard._torch.autograd import is_capturing, may_be_compiled
from nanguard._torch.optim import is_called_by_a_scaler, mark_as_stepped, takes_hooks
from nanguard._torch.tensors import version

_hooks_by_optimizer: weakref.WeakKeyDictionary[Any, weakref.ref[OptimizerHooks]] = weakref.WeakKeyDictionary()


def is_guarded(optimizer: Any) -> bool:
    return unwrap_optimizer(optimizer) in _hooks_by_optimizer


class _Skipped(BaseException):
    """Leaves an optimizer's ``step`` from inside its closure."""


def _weights_version(optimizer: Any) -> int:
    return next((version(group["params"][0]) for group in optimizer.param_groups if group["params"]), 0)


class OptimizerHooks:
    """Asks for a verdict in ``optimizer.step``, ``scaler.step`` or ``engine.step``, whichever comes first.

    It also hears of ``zero_grad``, and warns of optimizers that update the model without a guard.

    Attributes:
        is_stepping: Whether an update that has been judged is running.
    """

    def __init__(
        self, supervisor: Supervisor, forwards: ForwardHooks, backwards: BackwardHooks, advice: str
    ) -> None:
        """``advice`` says how to bring another optimizer under the guard."""
        self._supervisor, self._advice = supervisor, advice
        self._forwards, self._backwards = forwards, backwards
        self._optimizers = supervisor.training.optimizers
        self.is_stepping = False
        self._unguarded: weakref.WeakSet[Any] = weakref.WeakSet()
        # The same methods with compiling turned off, for a loop that compiles its whole step.
        self._before_update_eagerly = torch.compiler.disable(self._before_update)
        self._after_update_eagerly = torch.compiler.disable(self._after_update)
        self._discard_eagerly = torch.compiler.disable(self._discard)
        patches, training = supervisor.patches, supervisor.training
        for index, optimizer in enumerate(self._optimizers):
            _hooks_by_optimizer[optimizer] = weakref.ref(self)
            patches.on_undo(partial(_hooks_by_optimizer.pop, optimizer, None))
            if training.engine:
                patches.wrap(training.engine.engine, "step", self._engine_step)
                continue
            patches.wrap(optimizer, "step", partial(self._step, index))
            for owner in (optimizer, training.proxies[index]):
                if hasattr(owner, "zero_grad"):
                    patches.wrap(owner, "zero_grad", partial(self._zero_grad, index))
            if takes_hooks(optimizer):
                patches.on_undo(optimizer.register_step_pre_hook(eager_hook(self._own_step)).remove)
        self.use_scaler(training.scaler)
        if (
            training.is_sharded and len(training.models) == 1 and not training.engine
        ):  # see GradientTracker.is_zeroed
            for index in (index for index, outside in enumerate(training.outside) if not outside):
                model = training.models[0]
                patches.wrap(model, "zero_grad", partial(self._zero_grad, index))
        patches.on_undo(weakref.finalize(self, before_any_step.add(self._any_step)))

    def use_scaler(self, scaler: Any) -> bool:
        """Set the scaler of the gradients at hand. Return whether its step has only now been wrapped."""
        supervisor = self._supervisor
        supervisor.training.scaler = scaler
        if is_new := supervisor.loss_scales.add(scaler):
            supervisor.patches.wrap(scaler, "step", partial(self._scaler_step, scaler))
        return is_new

    def _own_step(self, optimizer: Any, *_: Any) -> None:
        """Warn if one of our optimizers steps without having come through the wrapper."""
        if not self.is_stepping:
            has_guard = self._supervisor.recorder.script_has_guard
            self._supervisor.recorder.warn(
                "bypassed",
                f"this {type(optimizer).__name__} is stepped past the guard, so its updates are not guarded. "
                "Something took optimizer.step before the guard was added, or replaced it. "
                + ("Add the guard first" if has_guard else "Call optimizer.step() in the loop"),
            )

    def _any_step(self, optimizer: Any, *_: Any) -> None:
        """Warn once of any other optimizer that updates one of the model's parameters."""
        if self.is_stepping or optimizer in self._unguarded or any(map(is_guarded, layers_of(optimizer))):
            return
        if any(
            hooks.is_stepping for reference in list(_hooks_by_optimizer.values()) if (hooks := reference())
        ):
            return  # it is inside another guard's
        self._unguarded.add(optimizer)
        names, kind = self._supervisor.training.names, type(optimizer).__name__
        if name := next(filter(None, (names.get(id(p)) for p in parameters_of(optimizer))), None):
            message = f"this {kind} updates {name}, and is not guarded. {self._advice}"
            self._supervisor.recorder.warn(("unguarded", kind), message)

    def _zero_grad(self, index: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = self._supervisor.tracker.steps[index]
        if (step.backwards or step.checked or step.found or self._backwards.running) and not is_replaying():
            self._discard_eagerly(index)
        return original(*args, **kwargs)

    def _discard(self, index: int) -> None:
        self._backwards.finish()
        self._supervisor.discard(index)

    def check_early(self, index: int) -> None:
        """Check a step just before a framework clips and applies it. Every rank must call this."""
        if not is_capturing():  # which the step refuses
            self._backwards.before_step()
            self._supervisor.check_early(index)

    def _before_update(self, index: int) -> Update:
        """Refuse a step that cannot be guarded, and ask the supervisor about any other."""
        supervisor = self._supervisor
        if is_capturing():
            raise Refusal(
                "a step inside a CUDA graph", "a replay of the graph would run no check. Step outside"
            )
        if is_called_by_a_scaler():
            raise Refusal(
                "a GradScaler that it was not given",
                "its routine overflows would pass for faults. Pass it as protect(..., scaler=scaler), "
                "or leave loss scaling to the framework",
            )
        if supervisor.options.skip_errors and not self._forwards.has_watched:
            raise Refusal("skip_errors with nothing watched", self._how_to_watch())
        self._backwards.before_step()
        update = supervisor.before_update(index)
        self._forwards.before_update(is_applied=update == "apply")
        return update

    def _how_to_watch(self) -> str:
        if self._supervisor.recorder.script_has_guard:
            return "wrap the function that computes the loss: f = guard.watch(f)"
        return "wrap the function that computes the loss: f = nanguard.protect(model, optimizer).watch(f)"

    def _after_update(self, index: int, update: Update) -> None:
        if update != "apply":
            mark_as_stepped(self._optimizers[index])
        self._supervisor.after_update(index)

    def _call(self, function: Callable[..., Any], *args: Any, is_stepping: bool = True) -> Any:
        """Call a function with ``is_stepping`` set, so that a step within it is not judged again."""
        before, self.is_stepping = self.is_stepping, is_stepping
        try:
            return function(*args)
        finally:
            self.is_stepping = before

    def _step(self, index: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for ``optimizer.step``, and call it only if the verdict is to apply the update."""
        if self.is_stepping:
            return original(*args, **kwargs)
        if args and callable(args[0]):
            return self._step_with(index, args[0], lambda closure: original(closure, *args[1:], **kwargs))
        if given := kwargs.get("closure"):
            return self._step_with(
                index, given, lambda closure: original(*args, **kwargs | {"closure": closure})
            )
        is_eager = not may_be_compiled()  # if so, the time to turn compiling off can be saved
        update, result = (self._before_update if is_eager else self._before_update_eagerly)(index), None
        if update == "apply":
            self.is_stepping = True
            try:
                result = original(*args, **kwargs)
            finally:
                self.is_stepping = False
        (self._after_update if is_eager else self._after_update_eagerly)(index, update)
        return result

    def _step_with(self, index: int, closure: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
        """Judge a step from inside its closure, as there are no gradients until the optimizer calls that.

        Lightning takes this path: its closure runs ``training_step``, backward, ``on_before_optimizer_step``
        and the clipping. To skip the update, an exception leaves the optimizer's ``step``.
        """
        optimizer = self._optimizers[index]
        before = _weights_version(optimizer)
        update = loss = None

        def guarded_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal update, loss
            if update is not None or _weights_version(optimizer) != before:
                raise Refusal(
                    type(optimizer).__name__,
                    "it moves the weights before it evaluates the closure, so a step cannot be skipped",
                )
            loss = self._call(partial(closure, *args, **kwargs), is_stepping=False)
            update = self._before_update_eagerly(index)
            if update != "apply":
                raise _Skipped
            return loss

        try:
            result = self._call(step, guarded_closure)
        except _Skipped:
            result = loss
        if update is None:
            raise Refusal(type(optimizer).__name__, "its step never evaluated the closure")
        self._after_update_eagerly(index, update)
        return result

    def _scaler_step(
        self, scaler: Any, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Judge the step here, because a scaler that finds an overflow never calls the optimizer."""
        inner = unwrap_optimizer(optimizer)
        index = next((index for index, each in enumerate(self._optimizers) if each is inner), None)
        if index is None or self.is_stepping:
            return original(optimizer, *args, **kwargs)
        training = self._supervisor.training
        training.scaler, training.scaler_keys[index] = scaler, optimizer
        update = self._before_update_eagerly(index)
        result = None if update == "skip" else self._call(partial(original, optimizer, *args, **kwargs))
        self._after_update_eagerly(index, update)
        return result

    def _engine_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for DeepSpeed's ``engine.step``, which must run even on a skip, to clear the gradients."""
        engine, step = self._supervisor.training.engine, partial(original, *args, **kwargs)
        assert engine is not None
        if not engine.engine.is_gradient_accumulation_boundary():
            return step()
        update = self._before_update_eagerly(0)
        if update == "apply":
            engine.mark(skipped=False)
            result = self._call(step)
        else:
            with engine.skipping():
                result = self._call(step)
        self._after_update_eagerly(0, update)
        if self._supervisor.recorder.decision.update == "skip":
            engine.mark(skipped=True)
        return result
