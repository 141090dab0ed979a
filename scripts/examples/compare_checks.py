"""Sets NanGuard beside the usual checks for NaN, on the demo's BatchNorm classifier with three NaN records.

    python scripts/examples/compare_checks.py

It prints the README's table. Every run has the same weights, batches and float16 autocast, on the CPU.
"""

import argparse
import logging
import warnings

import digits
import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_nanguard import NanGuard


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = digits.classifier()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class SkipBadGradients(pl.Callback):
    """The check that people write by hand. The optimizer passes over a parameter with no gradient."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not all(parameter.grad.isfinite().all() for parameter in module.parameters()):
            optimizer.zero_grad(set_to_none=True)


def outcome(epochs, corrupt=3, scaler=None, **settings):
    """Train, and return the table's cells: the weights, BatchNorm's statistics and the held-out results."""
    module = Classifier()
    trainer = pl.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        plugins=[MixedPrecision("16-mixed", "cpu", scaler or torch.amp.GradScaler("cpu", enabled=False))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    try:
        trainer.fit(module, digits.training_loader(corrupt))
    except RuntimeError:
        if not settings.get("detect_anomaly"):
            raise
        results = [f"raises at step {trainer.global_step}", ""]
    else:
        loss, accuracy = digits.evaluate(module.net)
        results = ["NaN" if loss.isnan() else f"{loss:.3f}", f"{accuracy:.1%}"]
    states = (module.parameters(), module.buffers())
    return ["finite" if all(each.isfinite().all() for each in state) else "NaN" for state in states] + results


def table(epochs):
    guard = NanGuard()
    rows = {
        "no check": outcome(epochs),
        "a callback that skips non-finite gradients": outcome(epochs, callbacks=[SkipBadGradients()]),
        "`GradScaler`": outcome(epochs, scaler=torch.amp.GradScaler("cpu")),
        "`detect_anomaly=True`": outcome(epochs, detect_anomaly=True),
        "`NanGuard()`": outcome(epochs, callbacks=[guard]),
        "no check, on clean data": outcome(epochs, corrupt=0),
    }
    named = sorted({index for each in guard.incidents if each.cause for index in each.cause.indices})
    return rows, named


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=digits.EPOCHS)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows, named = table(parser.parse_args().epochs)
    print("| with | weights | BatchNorm's statistics | validation loss | accuracy |\n|---|---|---|---|---|")
    for name, cells in rows.items():
        print("|", " | ".join([name, *cells]), "|")
    print("\nThe records that NanGuard named:", *named)
