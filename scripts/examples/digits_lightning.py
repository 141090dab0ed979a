"""The digits classifier under Lightning."""

import argparse
import logging

import digits
import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import NanGuard


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = digits.classifier()

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", default="demo_runs/lightning")
    parser.add_argument("--guard", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    module = Classifier()
    pl.Trainer(
        callbacks=[NanGuard()] if arguments.guard else [],
        logger=TensorBoardLogger(arguments.logs, name="", version=""),
        max_epochs=1,
        gradient_clip_val=1.0,
        log_every_n_steps=10,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, digits.training_batches())
    digits.report(module.net)
