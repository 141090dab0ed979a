"""Stands before every optimizer's update, and withholds the call when the core says so.

Zeroing the gradients is no skip, as momentum and weight decay still act, and ``grad = None`` crashes
some optimizers and does not stop others.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanguard._guard import Core, Verdict
from nanguard._hooks.patches import WeakHook
from nanguard._incident import refusal
from nanguard._inspector import Window
from nanguard._restore.loss_scale import refuse_undeclared_scaler
from nanguard._setup import parameters_of, unwrap_optimizer

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


class _Withheld(BaseException):
    """Leaves an optimizer's ``step`` from inside its closure."""


def _weights_version(window: Window) -> int:
    return next(
        (group["params"][0]._version for group in window.optimizer.param_groups if group["params"]), 0
    )


class Gate:
    ever_built = False  # in this process

    def __init__(self, core: Core) -> None:
        self._core = core
        self._inside = False
        self._unproven = set(core.inspector.windows)  # not yet seen to step without a foreign GradScaler
        patches, setup = core.patches, core.setup
        if any(optimizer in _guarded for optimizer in setup.optimizers):
            patches.undo()
            raise refusal("an optimizer twice", "it has a guard already. Call that guard's remove() first")
        for window in core.inspector.windows:
            _guarded.add(window.optimizer)
            patches.on_undo(partial(_guarded.discard, window.optimizer))
            if setup.engine:
                patches.wrap(setup.engine.engine, "step", partial(self._engine_step, window))
                continue
            patches.wrap(window.optimizer, "step", partial(self._step, window))
            for owner in (window.optimizer, setup.proxies[window.index]):
                if hasattr(owner, "zero_grad"):
                    patches.wrap(owner, "zero_grad", partial(self._zero_grad, window))
        if setup.scaler:
            patches.wrap(setup.scaler, "step", self._scaler_step)
        Gate.ever_built = True

    def refuse_other_optimizers(self, advice: str) -> None:
        """For frameworks, where people take the whole run to be guarded."""
        self._advice = advice
        self._core.patches.on_undo(register_optimizer_step_pre_hook(WeakHook(self._any_step)).remove)

    def _any_step(self, optimizer: Any, *_: Any) -> None:
        if self._inside or unwrap_optimizer(optimizer) in _guarded:
            return
        if any(id(parameter) in self._core.setup.names for parameter in parameters_of(optimizer)):
            raise refusal(f"this {type(optimizer).__name__}", f"it updates the model unseen. {self._advice}")

    def _zero_grad(self, window: Window, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._inside:
            self._core.discard(window)
        return original(*args, **kwargs)

    def _call(self, function: Callable[..., Any], inside: bool = True) -> Any:
        before, self._inside = self._inside, inside
        try:
            return function()
        finally:
            self._inside = before

    def _finish(self, window: Window, verdict: Verdict) -> None:
        if verdict is Verdict.APPLY:
            self._core.updated(window)
        else:
            window.optimizer._opt_called = True  # or a scheduler warns that it was stepped first
            self._core.end_step(window)

    def _step(self, window: Window, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return original(*args, **kwargs)
        if window in self._unproven:
            refuse_undeclared_scaler()
            self._unproven.discard(window)
        if args and callable(args[0]):
            return self._step_with(window, args[0], lambda closure: original(closure, *args[1:], **kwargs))
        if given := kwargs.get("closure"):
            return self._step_with(
                window, given, lambda closure: original(*args, **kwargs | {"closure": closure})
            )
        verdict = self._core.decide(window)
        result = self._call(partial(original, *args, **kwargs)) if verdict is Verdict.APPLY else None
        self._finish(window, verdict)
        return result

    def _step_with(self, window: Window, closure: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
        """The gradients do not exist until the optimizer calls the closure."""
        version = _weights_version(window)
        verdict = loss = None

        def guarded_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal verdict, loss
            if verdict is not None or _weights_version(window) != version:
                raise refusal(
                    type(window.optimizer).__name__,
                    "it moves the weights before it evaluates the closure, so a step cannot be skipped",
                )
            loss = self._call(partial(closure, *args, **kwargs), inside=False)
            verdict = self._core.decide(window)
            if verdict is not Verdict.APPLY:
                raise _Withheld
            return loss

        try:
            result = self._call(partial(step, guarded_closure))
        except _Withheld:
            result = loss
        if verdict is None:
            raise refusal(type(window.optimizer).__name__, "its step never evaluated the closure")
        self._finish(window, verdict)
        return result

    def _scaler_step(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A scaler that finds an overflow never calls the optimizer, so the verdict is taken here."""
        core, inner = self._core, unwrap_optimizer(optimizer)
        window = next((window for window in core.inspector.windows if window.optimizer is inner), None)
        if window is None or self._inside or core.scaler is None:
            return original(optimizer, *args, **kwargs)
        verdict, result = core.decide(window), None
        if verdict is Verdict.LEAVE_TO_SCALER:
            core.scaler.insist(optimizer)
        if verdict is not Verdict.WITHHOLD:
            result = self._call(partial(original, optimizer, *args, **kwargs))
        self._finish(window, verdict)
        return result

    def _engine_step(self, window: Window, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._core.setup.engine
        assert engine is not None
        step = partial(original, *args, **kwargs)
        if not engine.engine.is_gradient_accumulation_boundary():
            return step()
        self._core.after_backward()
        verdict = self._core.decide(window)
        if verdict is Verdict.APPLY:
            engine.mark(skipped=False)
            result = self._call(step)
        else:
            with engine.withholding():
                result = self._call(step)
        self._finish(window, verdict)
        if self._core.withheld:
            engine.mark(skipped=True)
        return result
