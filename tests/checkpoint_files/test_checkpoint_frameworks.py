"""Checkpoints that the frameworks really wrote, from unguarded runs that go bad part of the way."""

import argparse
from pathlib import Path

import pytest
import torch
from checkpoint_command import check
from torch import nn

NAN = float("nan")


def summary(folder):
    status, report = check(folder)
    assert [file["error"] for file in report["files"] if file["error"]] == []
    checkpoints = {Path(c["path"]).name: (c["status"], c["step"]) for c in report["checkpoints"]}
    names = {tensor["name"] for file in report["files"] for tensor in file["poisoned"]}
    return status, checkpoints, Path(report["newest_clean"]).name, names


@pytest.fixture
def fresh_accelerate():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def test_lightning(tmp_path):
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.fc = nn.Linear(2, 1)
            self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

        def training_step(self, batch):
            self.log("score", NAN)
            return self.fc(batch).sum() * (NAN if self.global_step == 2 else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = pl.callbacks.ModelCheckpoint(tmp_path, filename="{step}", monitor="score", save_top_k=-1)
    pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[saver, pl.callbacks.EarlyStopping("score", check_finite=False, patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(argparse.Namespace(root=tmp_path)), torch.utils.data.DataLoader(torch.ones(1, 2)))

    status, checkpoints, newest, names = summary(tmp_path)
    assert (status, newest) == (1, "step=2.ckpt")
    assert checkpoints == {
        "step=1.ckpt": ("clean", 1),
        "step=2.ckpt": ("clean", 2),
        "step=3.ckpt": ("poisoned", 3),
    }
    assert {"state_dict/fc.weight", "optimizer_states/0/state/0/exp_avg"} <= names
    assert not any("callbacks" in name or "mask" in name for name in names)


@pytest.mark.usefixtures("fresh_accelerate")
def test_accelerate_with_poison_in_the_optimizer_only(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for name, size in (("first", 1.0), ("second", 1.0), ("third", 1e22)):  # Its square is Inf.
        optimizer.zero_grad()
        accelerator.backward(model(torch.full((2,), size)).sum())
        optimizer.step()
        accelerator.save_state(str(tmp_path / name))

    checkpoints = {"first": ("clean", 1), "second": ("clean", 2), "third": ("poisoned", 3)}
    assert summary(tmp_path) == (1, checkpoints, "second", {"state/0/exp_avg_sq"})


@pytest.mark.heavy
@pytest.mark.usefixtures("fresh_accelerate")
def test_transformers_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return {"loss": super().forward(x).sum() * (NAN if self.calls == 3 else 1)}

    arguments = TrainingArguments(
        str(tmp_path), max_steps=3, save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 8).train()

    status, checkpoints, newest, names = summary(tmp_path)
    assert (status, newest) == (1, "checkpoint-2")
    assert list(checkpoints.values()) == [("clean", 1), ("clean", 2), ("poisoned", 3)]
    assert {"weight", "state/0/exp_avg"} <= names
