"""A dataset with one bad record, and what trains on it in each framework."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import Dataset

BAD = 41
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Records(Dataset):
    """``fault`` is "input" for a NaN in the data, or "forward" for a value that the model cannot take."""

    def __init__(self, fault="input", size=64, bad=(BAD,), ragged=False, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.rand(size, 6, generator=generator) + 0.1
        self.y = torch.randint(2, (size,), generator=generator).float()
        self.x[list(bad), 1] = torch.nan if fault == "input" else -5.0
        self.ragged, self.reads = ragged, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        return {"x": self.x[index, : 2 + index % 5 if self.ragged else None].clone(), "labels": self.y[index]}


def pad(samples):
    x = torch.stack([nn.functional.pad(each["x"], (0, 6 - len(each["x"])), value=1.0) for each in samples])
    return {"x": x, "labels": torch.stack([each["labels"] for each in samples])}


def pad_longest_first(samples):
    samples.sort(key=lambda each: -len(each["x"]))
    return pad(samples)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x, labels):
        return {"loss": ((self.weight * x.log()).flatten(1).mean(1) - labels).square().mean()}


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Net(), []

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(batch_idx)
        self.log("val_loss", self.net(**batch)["loss"])

    def test_step(self, batch):
        return self.net(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning_trainer(guard, **settings):
    settings = {"max_epochs": 1, "logger": False, "accelerator": "cpu", **QUIET, **settings}
    return pl.Trainer(callbacks=[guard] if guard else [], **settings)


def indices_of(guard):
    return [incident.cause.indices for incident in guard.incidents]
