"""Ties the core to one ``Trainer.fit``."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_nanguard import _internals
from lightning_nanguard._logs import TrainerLogs
from nanguard._guard import Core
from nanguard._hooks.gate import Gate
from nanguard._hooks.patches import replaced
from nanguard._hooks.watch import call_watched
from nanguard._incident import listed, refusal
from nanguard._names import is_a
from nanguard._record.recorder import Destination, Recorder
from nanguard._setup import Setup


class Fit:
    def __init__(self, trainer: Any, ledger: Recorder) -> None:
        self.module = module = trainer.lightning_module
        self._trainer, self._ledger, strategy = trainer, ledger, trainer.strategy
        self._optimizers = list(trainer.optimizers)
        if is_a(trainer.accelerator, "XLAAccelerator"):
            raise refusal("XLA", "its ranks do not share a torch.distributed group")
        if ledger.options.skip_errors and not module.automatic_optimization:
            raise refusal("skip_errors under manual optimization", "training_step may have stepped already")
        if sum(is_a(callback, "NanGuard") for callback in trainer.callbacks) > 1:
            raise refusal("a Trainer twice", "give it one NanGuard")
        setup = Setup(
            [strategy.model],
            _internals.proxied_optimizers(trainer),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            averages=_internals.averaged_models(trainer),
        )
        self.core = core = Core(ledger, setup, trips_on_clipping=True)
        Gate(core).refuse_other_optimizers("Return it from configure_optimizers")
        core.on_withheld = self._on_withheld
        core.is_watching = True
        if core.diagnoser and not module.automatic_optimization:
            core.diagnoser.obstacle = "optimization is manual"
        core.patches.wrap(strategy, "training_step", self._training_step)
        core.patches.wrap(strategy, "backward", self._backward)
        _internals.hold_step_schedulers(trainer, core.patches, lambda: self._withheld)
        ledger.destination = self._logs = TrainerLogs(trainer)
        self._logged = _internals.LoggedValues(trainer)
        self._manual_batch: tuple[Any, ...] | None = None
        self._withheld = self._was_bad = False
        self._step_ended = self.is_open = True
        self._before_batch = self._counts()
        self._show_counts()

    def is_outdated(self) -> bool:
        """Whether the optimizers have been swapped, as fine-tuning schedules do."""
        now = self._trainer.optimizers
        return len(now) != len(self._optimizers) or not all(map(operator.is_, now, self._optimizers))

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.module.automatic_optimization:
            return call_watched(self.core, original, args, kwargs, replay=self._replay)
        self._manual_batch = args
        self.core.begin()
        self._note_manual_batch()
        try:
            return original(*args, **kwargs)
        finally:
            self._manual_batch = None

    def _note_manual_batch(self) -> None:
        if self.core.diagnoser and self._manual_batch is not None:
            self.core.diagnoser.note_forward(self._replay, self._manual_batch, {})

    def _replay(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own step: past the strategy's wrapper, and with its logging muted."""
        with ExitStack() as stack:
            for name in ("log", "log_dict", "print"):
                stack.enter_context(replaced(self.module, name, lambda *args, **kwargs: None))
            stack.enter_context(self._trainer.precision_plugin.train_step_context())
            return self.module.training_step(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note_manual_batch()  # again, as an earlier optimizer's step has let go of it
        with self.core.backward_of(loss):
            return original(loss, *args, **kwargs)

    def _on_withheld(self) -> None:
        self._withheld = True
        _internals.hold_weight_averaging(self._trainer)

    def _counts(self) -> tuple[int, int]:
        tally = self._ledger.tally
        return tally.steps, tally.bad_steps + tally.rollbacks

    def before_batch(self) -> None:
        if self._step_ended:
            self._mend_logged()
            self._logged.save()
        self._withheld = self._was_bad = False
        self._before_batch = self._counts()
        self._logs.begin_batch()
        self.core.inspector.wants_norm = self._logs.is_due(self._ledger)

    def after_batch(self) -> None:
        self._step_ended, self._was_bad = map(operator.ne, self._counts(), self._before_batch)
        self._mend_logged()
        if self._step_ended and self._logs.is_due(self._ledger):
            self._ledger.publish()
        if self._step_ended:
            self._show_counts()

    def before_monitors(self) -> None:
        """Hooks that ran after this callback's may have logged the bad step's loss since."""
        self._mend_logged(monitored_too=True)

    def _mend_logged(self, monitored_too: bool = False) -> None:
        if self._was_bad and (spoiled := self._logged.drop_nonfinite(monitored_too)):
            self._ledger.warn(
                "metrics",
                f"a bad step has spoiled the logged metric {listed(spoiled)}, which can end the run. "
                "Update it only `if loss.isfinite():`, or pass EarlyStopping(check_finite=False)",
            )

    def _show_counts(self) -> None:
        _internals.show(self._trainer, self._ledger.tally.values())

    def before_saving(self) -> None:
        if self.core.error is not None:  # a save on exception: all ranks know, and none may wait for another
            raise self.core.error
        self.core.audit(together=self.is_open)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.core.patches.undo()
            self._show_counts()
            self._ledger.finish()
            self._ledger.destination = Destination()
