"""A run that diverges for many saves before a step is bad keeps a checkpoint from before it did."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer as HfTrainer
from transformers import TrainingArguments

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError
from nanguard._extensions.backup import CheckpointBackup, NormTrend

from harness import Job, in_accelerate

X = torch.randn(64 * 200, 4, generator=torch.Generator().manual_seed(0))
OPTIONS = {"patience": 3, "diagnose": False}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return {"loss": (x @ self.weight - x[:, 0] - 0.3 * x[:, 1] * x[:, 2]).square().mean()}


def optimizers(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return optimizer, LambdaLR(optimizer, lambda step: 1 if step < 40 else 12.5)


def in_lightning():
    class Module(LightningModule, Regressor):
        def training_step(self, x):
            return Regressor.forward(self, x)

        def configure_optimizers(self):
            optimizer, scheduler = optimizers(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    callbacks = [NanGuard(**OPTIONS), ModelCheckpoint("out", every_n_train_steps=3)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    loader = torch.utils.data.DataLoader(X, 64)
    Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, **quiet).fit(Module(), loader)


def in_trainer():
    settings = {"save_steps": 3, "save_total_limit": 1, "max_grad_norm": 0, "per_device_train_batch_size": 64}
    arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    model, rows, guard = Regressor(), [{"x": x} for x in X], NanGuardPlugin(**OPTIONS)
    HfTrainer(model, arguments, train_dataset=rows, optimizers=optimizers(model), callbacks=[guard]).train()


def with_accelerate():
    accelerator = in_accelerate.make_accelerator(Job())
    NanGuardPlugin(**OPTIONS).attach(accelerator)
    model, optimizer, scheduler = accelerator.prepare(model := Regressor(), *optimizers(model))
    for step, x in enumerate(X.split(64) * 2):
        optimizer.zero_grad()
        accelerator.backward(model(x)["loss"])
        optimizer.step()
        scheduler.step()
        if step % 3 == 0:
            accelerator.save_state("out/latest")


@pytest.mark.parametrize("train", [in_lightning, in_trainer, with_accelerate])
def test_the_backup_is_from_before_the_loss_blew_up(train):
    with pytest.raises(NonFiniteError, match="A checkpoint from before them is") as caught:
        train()
    path = Path(str(caught.value).splitlines()[0].rpartition(" is ")[2])
    model = Regressor()
    model.load_state_dict(
        torch.load(path)["state_dict"] if path.is_file() else load_file(path / "model.safetensors")
    )
    assert model(X)["loss"] < 5 * Regressor()(X)["loss"]


def climbing_steps(level, noise, steps=2000):
    draw = random.Random(0).lognormvariate
    trend = NormTrend(level(0))
    return [n for n in range(1, steps) if trend.note(level(n) * draw(0, noise)) or trend.is_climbing]


@pytest.mark.parametrize("noise", [0.05, 0.5])
@pytest.mark.parametrize("level", [lambda n: 3.0, lambda n: 1 + 30 / (n + 1), lambda n: 2 + n / 100])
def test_a_healthy_norm_is_no_climb(level, noise):
    assert not climbing_steps(level, noise)


@pytest.mark.parametrize("rate", [1.01, 1.1, 3])
def test_a_climb_is_found_early_at_any_rate_and_stays_one(rate):
    end = 200 + math.ceil(math.log(1e6, rate))
    steps = climbing_steps(lambda n: rate ** max(n - 200, 0), 0.2, end)
    assert rate ** (steps[0] - 200) < 30
    assert steps[-1] == end - 1


def test_a_lasting_change_of_scale_becomes_ordinary():
    assert max(climbing_steps(lambda n: 1 if n < 200 else 50, 0.2)) < 400


def climb(backup, norms):
    for norm in norms:
        backup.note_step(norm)
        backup.before_save(is_in_streak=False)
        Path("last.ckpt").write_text(str(norm))
        Path("last.ckpt").chmod(0o600)
        backup.note_checkpoint("last.ckpt", "", is_in_streak=False)


def test_the_copy_is_private_outlives_a_resume_and_goes_after_a_recovery():
    Path(".before-bad-steps.0a1b2c3d.partial/killed").mkdir(parents=True)
    climb(first := CheckpointBackup(), [2.0, 2.0, 1e3, 1e4])
    copy = Path("before-bad-steps.ckpt")
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == ("2.0", 0o600)
    resumed = CheckpointBackup()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict(is_in_streak=False))))
    climb(resumed, [1e5, 1e6, 1e9])
    assert resumed.keep_for_good() == str(copy)
    climb(first, [1.5])
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]


def test_the_copy_leaves_room_for_the_save(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="needs 6 bytes"):
        climb(CheckpointBackup(), [2.0, 1e3])
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]


def test_a_checkpoint_is_trusted_only_once_an_ordinary_norm_has_followed_it():
    backup = CheckpointBackup()
    for name in ("older", "good", "after a wild update"):
        backup.note_step(2.0)
        Path(name).write_text(name)
        backup.note_checkpoint(name, "", is_in_streak=False)
    backup.note_step(1e9)
    backup.before_save(is_in_streak=False)
    assert Path(backup.path).read_text() == "good"
