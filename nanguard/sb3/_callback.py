"""Defines ``NanGuardCallback``, for stable-baselines3."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from nanguard._api import Attachment, Guard, GuardState, Origin, is_guarded, takes_options
from nanguard.sb3._run import Learn, end_abandoned_runs, optimizers_of


class NanGuardCallback(Guard, BaseCallback):
    """A stable-baselines3 callback that skips bad steps, and replaces non-finite rewards and observations.

    It guards every optimizer of the algorithm for the length of a ``learn``, and its counters go on from one
    ``learn`` to the next. It is a ``nanguard.Guard``, with ``metrics`` and ``incidents``.

    Args:
        **options: The options that every integration takes, such as ``log_dir`` and ``policy``.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from nanguard.sb3 import NanGuardCallback
        >>> guard = NanGuardCallback()
        >>> agent = A2C("MlpPolicy", "CartPole-v1", device="cpu").learn(10, callback=guard)
        >>> guard.incidents
        []
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        Guard.__init__(self, options)
        BaseCallback.__init__(self)
        self._run: Learn | None = None

    def _attachment(self) -> Attachment | None:
        return self._run.attachment if self._run else None

    def _on_training_start(self) -> None:
        if self._run:  # an exception may have ended it
            self._run.close()
        self._run = None
        with self._state.refusing():
            self._run = Learn(self.model, self._state, self.locals)

    def _on_rollout_start(self) -> None:
        if self._run:
            self._run.before_rollout()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self._run:
            self._run.after_rollout()

    def _on_training_end(self) -> None:
        if self._run:
            try:
                self._run.attachment.end_training(together=False)
            finally:
                self._run.close()


class _LaunchersCallback(NanGuardCallback):
    """The callback that the launcher adds. Its counts belong to the algorithm, not to one ``learn``."""

    _states: ClassVar[WeakKeyDictionary[Any, GuardState]] = WeakKeyDictionary()  # by algorithm

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        Guard.__init__(self, options, Origin.LAUNCHER)

    def _init_callback(self) -> None:
        self._state = self._states.setdefault(self.model, self._state)


def _has_guard(callback: Any) -> bool:
    inner = callback if isinstance(callback, list) else getattr(callback, "callbacks", ())
    return isinstance(callback, NanGuardCallback) or any(map(_has_guard, inner))


def with_launchers_callback(
    model: Any, callback: Any, options: Mapping[str, Any], take: Callable[[list[Any]], None]
) -> Any:
    """Return the ``callback`` to give ``learn``. ``take`` frees the optimizers from any other guard."""
    end_abandoned_runs(model)
    take(optimizers := optimizers_of(model))
    if _has_guard(callback) or any(map(is_guarded, optimizers)):
        return callback
    if not isinstance(callback, list):
        callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
    return [_LaunchersCallback(options), *callback]
