"""Defines ``NanGuardPlugin``, for Accelerate and the transformers Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator

from accelerate_nanguard import _internals
from accelerate_nanguard._hooks import AcceleratorHooks, PluginRuns, hooks_of, launchers_hooks
from nanguard._api import Attachment, Guard, Origin, Refusal, is_a, takes_options, unwrap_optimizer

if TYPE_CHECKING:
    from accelerate_nanguard._trainer import TrainerGuard


def _ignore(*_: Any, **__: Any) -> None:
    pass


class NanGuardPlugin(Guard):
    """A plugin that skips a step with a NaN or an Inf on all ranks, under Accelerate or the Trainer.

    Attach it to an ``Accelerator``, or put it among the ``callbacks`` of a ``transformers.Trainer``. You need
    not keep it, and it keeps no model alive. It is a ``nanguard.Guard``.

    Args:
        **options: The options that every integration takes, such as ``log_dir`` and ``policy``.

    Examples:
        >>> import torch
        >>> from accelerate import Accelerator
        >>> from accelerate_nanguard import NanGuardPlugin
        >>> accelerator = Accelerator(cpu=True)
        >>> guard = NanGuardPlugin().attach(accelerator)
        >>> model = torch.nn.Linear(2, 1)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        >>> accelerator.backward(model(torch.tensor([[1.0, torch.nan]])).mean())
        >>> optimizer.step()
        >>> guard.step_was_skipped
        True
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        self._runs = PluginRuns(self._state)

    def attach(self, target: Any) -> NanGuardPlugin:
        """Guard every optimizer that an ``Accelerator`` prepares, before or after this call.

        Args:
            target: An ``Accelerator``, or a ``transformers.Trainer``. A Trainer's Accelerator stands for that
                Trainer. One plugin may serve several Trainers in turn.

        Returns:
            The plugin itself.
        """
        if isinstance(target, Accelerator):
            self._bind(target, _internals.trainer_of(target))
        elif is_a(target, "Trainer") and isinstance(getattr(target, "accelerator", None), Accelerator):
            self._bind(target.accelerator, target)
        else:
            raise TypeError(
                f"nanguard: attach takes an Accelerator or a Trainer, not {type(target).__name__}"
            )
        return self

    def _bind(self, accelerator: Any, trainer: Any) -> TrainerGuard | None:
        """Put the guard on an Accelerator, and return the Trainer's new guard if there is a Trainer."""
        runs = self._runs
        if (other := hooks_of(trainer)) and other.runs is runs:
            return None  # it is both among the callbacks and attached
        if any(trainer is None or hooks.trainer is None for hooks in runs.hooked):
            raise Refusal("two runs with one plugin", "call remove() first, or make another NanGuardPlugin")
        hooks = AcceleratorHooks(accelerator, runs, trainer)
        try:
            if trainer is None:
                hooks.sync()
                return None
            from accelerate_nanguard._trainer import TrainerGuard  # imports transformers

            return TrainerGuard(hooks, self)
        except Exception:
            hooks.remove()
            raise

    def _attachment(self) -> Attachment | None:
        return self._runs.attachment()

    def remove(self) -> None:
        """Take the guard off. The counters stay readable."""
        self._runs.remove_all()

    # As a Trainer's callback. It is no TrainerCallback, so that Accelerate's users need no transformers.

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self.attach(_internals.trainer_calling_back()[0])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Attach to the Trainer, if the plugin first hears of it now, as after ``add_callback``."""
        trainer, resumed_from = _internals.trainer_calling_back()
        if guard := self._bind(trainer.accelerator, trainer):
            guard.begin(resumed_from)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("on_"):
            vars(self)[name] = _ignore  # so that the Trainer finds it at once in later steps
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy the options and the counters. It is attached to nothing."""
        return self._to_pickle()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._from_pickle(state)
        self._runs = PluginRuns(self._state)


class _LaunchersPlugin(NanGuardPlugin):
    """The plugin that a launcher attaches. It makes way for one of the script's own."""

    def __init__(self, accelerator: Any, trainer: Any, options: Mapping[str, Any]) -> None:
        Guard.__init__(self, options, Origin.LAUNCHER)
        self._runs = PluginRuns(self._state)
        with self._state.refusing():
            self._bind(accelerator, trainer)


def attach_for_launcher(accelerator: Any, options: Mapping[str, Any], is_new: bool = True) -> None:
    """Guard an Accelerator for a launcher, and its Trainer too. A plugin of the script's own takes over."""
    trainer = _internals.trainer_being_built() if is_new else _internals.trainer_of(accelerator)
    if not hooks_of(accelerator) and not hooks_of(trainer):  # a guarded Trainer follows its new one
        _LaunchersPlugin(accelerator, trainer, options)


def detach_for_launcher(optimizers: Sequence[Any] | None) -> None:
    """Remove the launcher's plugins from optimizers that another guard takes, or with ``None`` from all."""
    taken = list(map(unwrap_optimizer, optimizers or ()))
    for hooks in launchers_hooks():
        if optimizers is None:
            hooks.remove()
        elif hooks.attachment and hooks.attachment.is_open:
            prepared = map(unwrap_optimizer, _internals.prepared(hooks.accelerator)[1])
            if any(each in taken for each in prepared):
                hooks.remove()
