"""The digits classifier under Lightning: unguarded, guarded, and with too many bad images to skip."""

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


def train(title, log_dir, callbacks, corrupt=2):
    print(f"== {title}", flush=True)
    module = Classifier()
    pl.Trainer(
        callbacks=callbacks,
        logger=TensorBoardLogger(log_dir, name="", version=""),
        max_epochs=digits.EPOCHS,
        gradient_clip_val=1.0,
        log_every_n_steps=10,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, digits.training_loader(corrupt))
    digits.report(module.net)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", default="demo_runs")
    logs = parser.parse_args().logs
    logging.disable(logging.INFO)
    train("Lightning, unguarded", f"{logs}/lightning-unguarded", [])
    train("Lightning, with NanGuard()", f"{logs}/lightning-guarded", [NanGuard()])
    train(
        "Lightning, with NanGuard(), and a NaN in every tenth image",
        f"{logs}/lightning-repaired",
        [NanGuard()],
        corrupt=144,
    )
