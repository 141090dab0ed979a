from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from lightning_nanguard._fit import Fit
from lightning_nanguard._namespaces import Callback
from nanguard._facade import Facade
from nanguard._guard import Core
from nanguard._options import takes_options
from nanguard._record.counters import COUNTERS

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from torchmetrics import MetricCollection


class NanGuard(Facade, Callback):
    """Checks each step's loss and gradients before clipping, and withholds a bad update on all ranks.

    It takes nanguard's options, and works with ``lightning.pytorch`` and ``pytorch_lightning``.
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        self._fit: Fit | None = None
        # ddp_spawn returns no callback state, but it shares the tensors that it pickles.
        self._from_workers = torch.zeros(len(COUNTERS) + 1, dtype=torch.int64, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        options = self._ledger.options
        return {
            "options": {option.name: getattr(options, option.name) for option in fields(options)},
            "state": self.state_dict(),
            "shared": self._from_workers,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        NanGuard.__init__(self, **state["options"])
        self.load_state_dict(state["state"])
        self._from_workers = state["shared"]

    def _current_core(self) -> Core | None:
        return self._fit.core if self._fit else None

    def _collect_from_workers(self) -> None:
        *counters, consecutive = self._from_workers.tolist()
        if self._fit is None and any(counters):
            vars(self._ledger.tally).update(zip(COUNTERS, counters, strict=True), in_a_row={0: consecutive})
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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        self._fit = Fit(trainer, self._ledger)
        self._fit.core.start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit is None or self._fit.is_outdated():
            self.on_train_start(trainer, pl_module)
        assert self._fit is not None
        self._fit.before_batch()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._fit is not None:
            self._fit.core.look_once()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit is not None:
            self._fit.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._fit.is_open:
            self._fit.before_monitors()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        """Raising here, before anything is written or rotated out, keeps every good checkpoint."""
        if self._fit is not None and self._fit.module is pl_module:
            self._fit.before_saving()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        if trainer.is_global_zero and self._from_workers.is_shared():
            tally = self._ledger.tally
            self._from_workers.copy_(
                torch.tensor([*(getattr(tally, key) for key in COUNTERS), tally.consecutive])
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        if self._fit is not None:
            self._fit.close()
