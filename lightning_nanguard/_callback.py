"""Defines ``NanGuard``, the Lightning callback."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from lightning_nanguard._fit import Fit
from lightning_nanguard._stage import Stage
from nanguard._api import COUNTERS, Attachment, Guard, Origin, is_a, takes_options


def _installed_callbacks() -> list[type]:
    """Return ``Callback`` under each of Lightning's two names, as a Trainer takes only its own name's."""
    found, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name).Callback)
        except ImportError as error:
            failure = failure or error
    if not found:
        message = 'lightning_nanguard needs Lightning: pip install "nanguard[lightning]"'
        raise ImportError(message) from failure
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from torchmetrics import MetricCollection
else:

    class Callback(*_installed_callbacks()):
        """A callback of ``lightning.pytorch`` and of ``pytorch_lightning``, whichever are installed."""


class NanGuard(Guard, Callback):
    """A Lightning callback that skips a step with a NaN or an Inf on all ranks, and logs its cause.

    It works with ``lightning.pytorch`` and ``pytorch_lightning``. The counts go to the Trainer's loggers and
    into its checkpoints. It is a ``nanguard.Guard``, with ``metrics`` and ``incidents``.

    Args:
        **options: The options that every integration takes, such as ``log_dir`` and ``policy``.

    Examples:
        >>> import lightning.pytorch as pl
        >>> from lightning_nanguard import NanGuard
        >>> trainer = pl.Trainer(callbacks=[NanGuard(policy="skip", patience=50)])
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        self._latest_fit: weakref.ref[Fit] | None = None  # its Trainer keeps it alive, and with it the model
        self._stage: Stage | None = None
        self._error: Exception | None = None  # that waits for the last checkpoint to be written
        self._refused: list[int] | None = None  # the ids of optimizers that a launcher's guard has left alone
        # ddp_spawn returns no callback state, but it shares the tensors that it pickles.
        self._from_workers = torch.zeros(len(COUNTERS) + 1, dtype=torch.int64, device="cpu")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """Check each parameter's gradient, before Lightning clips it.

        If none of the user's code follows, this is the step's only pass over the gradients. Otherwise the
        step checks them again, as that code may have changed them.

        A callback cannot cancel a step. So the verdict is carried out in ``optimizer.step``, which the guard
        has wrapped, and which leaves out the update if this check has found a fault on any rank.
        """
        if (fit := self._fit) and fit.attachment.is_open:
            is_last = not fit.code_after_the_hook.is_users(self)
            fit.attachment.check_gradients(optimizer, is_last)

    def __getstate__(self) -> dict[str, Any]:
        return self._to_pickle() | {"shared": self._from_workers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        NanGuard.__init__(self)
        self._from_pickle(state)
        if state["shared"].is_shared() and len(state["shared"]) == len(self._from_workers):
            self._from_workers = state["shared"]

    @property
    def _fit(self) -> Fit | None:
        return self._latest_fit() if self._latest_fit else None

    def _attachment(self) -> Attachment | None:
        return self._fit.attachment if self._fit else None

    def _collect_from_workers(self) -> None:
        """Take over the counts that the processes of ``ddp_spawn`` have left in shared memory."""
        *counters, consecutive = self._from_workers.tolist()
        if self._latest_fit is None and any(counters):
            state = self._state.state_dict() | dict(zip(COUNTERS, counters, strict=True))
            self._state.load_state_dict(state | {"consecutive": [consecutive]})
            self._from_workers.zero_()

    @property
    def metrics(self) -> MetricCollection:
        self._collect_from_workers()
        return super().metrics

    def state_dict(self) -> dict[str, Any]:
        self._collect_from_workers()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._collect_from_workers()
        super().load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close_stage()
        if stage == "fit":
            self._state.begin_run()
        if stage != "predict":
            self._stage = Stage(trainer, self._state, stage)
        if stage == "fit":
            for callback in vars(trainer)["callbacks"]:
                if is_a(callback, "LearningRateFinder", "BatchSizeFinder"):
                    name = type(callback).__name__
                    message = f"{name} sets the callbacks aside, so the steps of its search are not guarded"
                    self._state.log.warn(name, f"{message}. It puts the weights back afterwards")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            self._state.events.after_save(str(trainer.ckpt_path))
        self._attach(trainer)

    def _attach(self, trainer: Trainer) -> None:
        self._close()
        self._latest_fit, self._refused = None, list(map(id, trainer.optimizers))
        with self._state.refusing():
            fit = Fit(trainer, self._state, self._stage.folder if self._stage else None)
            vars(trainer)["_nanguard_fit"], self._latest_fit, self._refused = fit, weakref.ref(fit), None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Attach again if the optimizers have been swapped, and begin the batch."""
        fit = self._fit
        if fit.is_outdated() if fit else self._refused != list(map(id, trainer.optimizers)):
            self._attach(trainer)
            fit = self._fit
        if fit:
            fit.before_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if fit := self._fit:
            fit.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) and fit.attachment.is_open:
            fit.before_monitors()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        """Audit the state. An error here comes before anything is written or rotated out."""
        if (fit := self._fit) and fit.module is pl_module:
            fit.before_saving()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit := self._fit:
            fit.attachment.audit_final_state(together=True)
            self._error = self._state.error_if_run_is_lost() if fit.attachment.is_open else None
        self._close()
        if trainer.is_global_zero and self._from_workers.is_shared():
            counts = self._state.log.counts()
            self._from_workers.copy_(torch.tensor([counts.get(key, 0) for key in (*COUNTERS, "consecutive")]))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (fit := self._fit) and fit.attachment.is_open:
            fit.attachment.explain_crash(exception)
        self._close()
        self._close_stage()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._close_stage()
        for name in ("log", "log_dict"):  # the module's, which Lightning lends to every callback
            vars(self).pop(name, None)

    def _close_stage(self) -> None:
        if stage := self._stage:
            self._stage = None
            stage.close()

    def _close(self) -> None:
        if fit := self._fit:
            fit.close()


def launchers_callback(options: Mapping[str, Any]) -> NanGuard:
    """Return the callback that a launcher adds. It is no subclass, as Lightning stores state by class."""
    callback = NanGuard()
    Guard.__init__(callback, options, Origin.LAUNCHER)
    return callback


# A module may save its Trainer's callbacks among its hyperparameters. The state above is plain data.
torch.serialization.add_safe_globals([NanGuard])
