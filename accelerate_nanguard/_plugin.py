from __future__ import annotations

from typing import Any

from accelerate import Accelerator

from accelerate_nanguard._binding import Binding, binding_of
from nanguard._adapter import Attachment, BaseGuard, Function, is_a, refusal, takes_options


class NanGuardPlugin(BaseGuard):
    """Guards every optimizer that an ``Accelerator`` prepares. It takes nanguard's options."""

    @takes_options
    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        self._binding: Binding | None = None
        self._is_launchers = False

    def attach(self, target: Any) -> NanGuardPlugin:
        """Guard an ``Accelerator``, before or after ``prepare``, or a ``transformers.Trainer``."""
        is_trainer = is_a(target, "Trainer") and isinstance(getattr(target, "accelerator", None), Accelerator)
        if not is_trainer and not isinstance(target, Accelerator):
            raise TypeError(
                f"nanguard: attach takes an Accelerator or a Trainer, not {type(target).__name__}"
            )
        accelerator = target.accelerator if is_trainer else target
        if self._binding is not None:
            raise refusal("two runs with one plugin", "call remove() first, or make another NanGuardPlugin")
        if other := binding_of(accelerator):
            if not other.is_launchers:
                raise refusal("an Accelerator twice", "it has a plugin already. Call its remove() first")
            other.remove()  # the script's own options win
        self._binding = Binding(accelerator, self._logbook, self._is_launchers)
        try:
            self._binding.sync()
        except Exception:
            self.remove()
            raise
        if is_trainer:
            self._guard_trainer(target)
        return self

    def _guard_trainer(self, trainer: Any) -> None:
        from accelerate_nanguard._trainer import TrainerGuard  # imports transformers

        assert self._binding is not None
        TrainerGuard(trainer, self._binding)

    def _attachment(self) -> Attachment | None:
        return self._binding.attachment if self._binding else None

    def watch(self, function: Function) -> Function:
        """Show the guard the function that turns a batch into a loss, so that a bad step can be replayed.

        The function must not step the optimizer. Under ``no_grad`` it is only called through.
        """
        return self._watch(function)

    def remove(self) -> None:
        """Take the guard off. The counters stay readable."""
        if self._binding is not None:
            self._binding.remove()
            self._binding = None
