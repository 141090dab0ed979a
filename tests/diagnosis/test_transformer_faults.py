"""A fault planted in one layer of a real transformer is traced to that module and line."""

import inspect
import os

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard

from harness.in_lightning import QUIET
from harness.in_trainer import InOrder, arguments
from harness.ranks import on_ranks

RARE = 31


class Planted(nn.Module):
    """An activation that fails on the rare token, whose embedding is far from the others."""

    def forward(self, hidden):
        room = (30 - hidden[..., :1].float()).sqrt()  # guilty
        return nn.functional.gelu(hidden) * (room / 5).to(hidden.dtype)


def build(checkpointing):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=3, n_head=2, use_cache=False)
    )
    model.transformer.drop.p = 0  # or it may drop the very feature that marks the token
    mlp = model.transformer.h[1].mlp
    mlp.act = Planted()
    with torch.no_grad():
        model.transformer.wte.weight[:, 0] = -1
        model.transformer.wte.weight[RARE, 0] = 1
        mlp.c_fc.weight[0, 0] = 20
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model.train()


def batches(faulty):
    ids = torch.randint(RARE, (4, 4, 8), generator=torch.Generator().manual_seed(0))
    if faulty:
        ids[2, 1, 5] = RARE
    return [{"input_ids": each, "labels": each} for each in ids]


class Wrapped(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(**batch).loss
        torch.compiler.disable(self.log)("loss", loss, sync_dist=True)  # which the compiler cannot trace
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def train(way, checkpointing, backend):
    size = int(os.environ.get("WORLD_SIZE", 1))
    model, data = build(checkpointing), batches(faulty=int(os.environ.get("RANK", 0)) == size - 1)
    if way == "lightning":
        guard, module = NanGuard(), Wrapped(model)
        trainer = pl.Trainer(
            callbacks=[guard], max_epochs=1, accelerator="cpu", devices=size, precision="bf16-mixed", **QUIET
        )
        trainer.fit(
            torch.compile(module, backend=backend) if backend else module, DataLoader(data, batch_size=None)
        )
        assert trainer.world_size == size
    else:
        trainer = InOrder(
            model, arguments(bf16=True, torch_compile_backend=backend or None), train_dataset=data
        )
        guard = NanGuardPlugin().attach(trainer)
        trainer.train()
        assert trainer.args.world_size == size
    (incident,) = guard.incidents
    lines, first = inspect.getsourcelines(Planted)
    cause = incident.cause
    assert (incident.step, incident.ranks) == (2, (size - 1,))
    assert (cause.phase, cause.op, cause.file, cause.samples) == ("forward", "sqrt", __file__, (1,)), incident
    assert "# guilty" in lines[cause.line - first]
    assert cause.module.removeprefix("model.") == "transformer.h.1.mlp.act"
    guard.audit()


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["lightning", "trainer"])
@pytest.mark.parametrize("checkpointing", ["", "reentrant", "non-reentrant"])
def test_under_autocast_and_checkpointing(way, checkpointing):
    train(way, checkpointing, backend="")


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["lightning", "trainer"])
@pytest.mark.parametrize("backend", ["", "inductor"])
def test_on_the_second_of_two_ranks(way, backend):
    on_ranks(train, way, "non-reentrant", backend)
