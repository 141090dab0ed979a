"""What modules carry from step to step in plain attributes is not left poisoned by a skip."""

import sys
from collections import Counter, deque
from functools import partial

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import nanguard
from lightning_nanguard import NanGuard

from harness import Job, Net, assert_same, assert_skips_exactly, batch_for, run
from harness.in_lightning import Module, make_trainer
from harness.loop import Loop


class Centre(Net):
    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(4)

    def forward(self, batch):
        loss = super().forward(batch | {"x": batch["x"] - self.centre})
        self.centre.lerp_(batch["x"].mean(0), 0.1)
        return loss


class Hidden(Net):
    """A tuple that is ``None`` until the first batch."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.LSTMCell(4, 4), None

    def forward(self, batch):
        hidden = self.cell(batch["x"], self.hidden)
        self.hidden = tuple(each.detach() for each in hidden)
        return super().forward(batch | {"x": hidden[0]})


class Bank(Net):
    """Large enough that it is copied only when it changes."""

    def __init__(self):
        super().__init__()
        self.memory = {"bank": torch.zeros(20_000, 4)}

    def forward(self, batch):
        loss = super().forward(batch | {"x": batch["x"] + self.memory["bank"].sum(0)})
        self.memory["bank"][:6] += batch["x"] / 10
        return loss


class Recent(Net):
    def __init__(self):
        super().__init__()
        self.recent = deque(maxlen=3)

    def forward(self, batch):
        self.recent.append(batch["x"].mean(0))
        return super().forward(batch | {"x": batch["x"] - sum(self.recent)})


class Pairs(Net):
    """Two lists that start empty and grow together. Only one of them ever holds a NaN."""

    def __init__(self):
        super().__init__()
        self.inputs, self.targets = [], []

    def forward(self, batch):
        self.inputs.append(batch["x"].mean())
        self.targets.append(batch["y"].mean())
        shift = sum(x * y for x, y in zip(self.inputs, self.targets, strict=True))
        return super().forward(batch | {"x": batch["x"] - shift})


class LongBank(Net):
    def __init__(self, size, kind):
        super().__init__()
        self.kind, entries = kind, [torch.zeros(4) for _ in range(size)]
        self.bank = {"deque": deque(entries, size), "dict": dict(enumerate(entries))}.get(kind, entries)
        if kind == "pairs":
            self.bank = [(each, index) for index, each in enumerate(entries)]

    def forward(self, batch):
        first, last = (
            self.bank[at][0] if self.kind == "pairs" else self.bank[at] for at in (0, len(self.bank) - 1)
        )
        loss, mean = super().forward(batch | {"x": batch["x"] + first + last}), batch["x"].mean(0)
        if self.kind == "in place":
            last.lerp_(mean, 0.5)
        elif self.kind == "dict":
            self.bank[0] = mean
        elif self.kind == "deque":
            self.bank.append(mean)
        else:
            self.bank.append((mean, 0) if self.kind == "pairs" else mean)
            del self.bank[0]
        return loss


@pytest.mark.parametrize("size", [65, 5000])
@pytest.mark.parametrize("kind", ["list", "deque", "dict", "pairs", "in place"])
def test_a_bank_of_any_length(kind, size):
    job = Job(faults={0: "input", 3: "input"}, model=partial(LongBank, size, kind))
    if (kind, size) == ("in place", 5000):  # too long to copy, so its bad elements become 0
        assert run("torch", job, diagnose=False).skipped == [True, False, False, True, False, False]
    else:
        assert_skips_exactly("torch", job, diagnose=False)


def test_a_large_hidden_state_that_still_has_its_graph():
    class Recurrent(Net):
        hidden = torch.zeros(20_000, 4)

        def forward(self, batch):
            self.hidden = self.hidden.detach() / 2 + self.gain * batch["x"].mean(0)
            return super().forward(batch) + self.hidden.mean()

    loop = Loop(Recurrent()).run(None, None, "input", None)
    assert [incident.step for incident in loop.guard.incidents] == [2]


@pytest.mark.parametrize("model", [Centre, Hidden, Bank, Recent, Pairs])
@pytest.mark.parametrize("faults", [{0: "input"}, {1: "input", 4: "input"}], ids=["first", "later"])
def test_the_run_is_as_without_the_bad_batch(way, model, faults):
    assert_skips_exactly(way, Job(faults=faults, model=model))


def test_an_attribute_that_a_later_forward_makes():
    class Late(Net):
        def forward(self, batch):
            self.total = getattr(self, "total", 0) + batch["x"].sum(0)
            return super().forward(batch | {"x": batch["x"] + self.total})

    loop = Loop(Late()).run("input", None, None, "input", None)
    assert [incident.step for incident in loop.guard.incidents] == [0, 3]


def test_a_dropped_batch_leaves_none_either():
    loop = Loop(Centre(), policy="drop")
    for fault in (None, "input", None):
        loop.loss(batch_for(0, fault)).backward()
    loop.optimizer.step()
    assert loop.guard.metrics.compute()["dropped_batches"] == 1
    assert loop.model.centre.isfinite().all()


def test_a_clean_step_does_not_walk_over_the_attributes():
    def calls(attributes):
        model = Net()
        vars(model.first).update({f"setting{index}": [index] for index in range(attributes)})
        loop, events = Loop(model).run(None, None), Counter()
        sys.setprofile(lambda frame, event, function: events.update([event]))
        try:
            loop.run(None)
        finally:
            sys.setprofile(None)
        return events["call"]

    assert calls(1000) < calls(0) + 100


@pytest.mark.parametrize("updated_in", ["training_step", "on_train_batch_end"])
@pytest.mark.parametrize("metric", [torchmetrics.MeanSquaredError, torchmetrics.SpearmanCorrCoef])
@pytest.mark.filterwarnings("ignore")
def test_monitors_go_on_working_on_a_torchmetric(metric, updated_in):
    class Measured(Module):
        def __init__(self, job):
            super().__init__(job)
            self.metrics = torchmetrics.MetricCollection({"score": metric()})

        def measure(self, hook, batch):
            if hook == updated_in:
                self.metrics.update(batch["x"][:, 1], batch["y"][:, 0])
                self.log("score", self.metrics["score"], on_step=False, on_epoch=True)

        def training_step(self, batch, batch_idx):
            self.measure("training_step", batch)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.measure("on_train_batch_end", batch)

    def scores(job, *guard):
        best = ModelCheckpoint(f"saved{len(guard)}", monitor="score")
        callbacks = [*guard, EarlyStopping("score", patience=5), best]
        trainer = make_trainer(job, callbacks, max_epochs=2, enable_checkpointing=True)
        trainer.fit(Measured(job))
        return {"epochs": trainer.current_epoch, "best": best.best_model_score, "last": best.current_score}

    job = Job(faults={0: "input", 3: "input", 5: "input"})
    assert_same(scores(job, NanGuard()), scores(job.without_bad_steps()))


def test_an_attribute_that_is_one_of_several_views_of_a_weight():
    class Halves(nn.Linear):
        def forward(self, x):
            self.upper, self.lower = self.weight.chunk(2)
            return (x @ self.upper.T + x @ self.lower.T).sum() + self.bias.sum()

    model = Halves(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, audit_every=1)
    for value in (1.0, 1.0, torch.nan, 1.0):
        optimizer.zero_grad()
        model(torch.full((1, 2), value)).backward()
        optimizer.step()
    assert [each.step for each in guard.incidents] == [2]
    assert model.weight.isfinite().all()
