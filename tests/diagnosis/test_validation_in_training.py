"""What a monitor sees during training is computed without bad records, and nothing else is altered."""

import math

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Subset
from torchmetrics import MeanSquaredError
from transformers import Trainer

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard

from harness.in_accelerate import reset
from harness.in_trainer import arguments
from harness.ranks import on_ranks
from harness.records import Lit, Net, Records, indices_of, lightning_trainer

LEFT_OUT = "nanguard/left_out_validation_records"


def sound(size, bad):
    return Subset(Records(size=size, bad=()), [each for each in range(size) if each not in bad])


def fit(module, loaders, guard=None, callbacks=None, monitor="val_loss", **settings):
    trainer = lightning_trainer(guard, **{"max_epochs": 2} | settings)
    trainer.callbacks += (
        [ModelCheckpoint("unused", monitor=monitor, save_top_k=0)] if callbacks is None else callbacks
    )
    trainer.fit(module, DataLoader(Records(size=8, bad=(), seed=1), 8), loaders)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


class Collects(Lit):
    def __init__(self, mean=torch.mean):
        super().__init__()
        self.outputs, self.mean = [], mean

    def validation_step(self, batch):
        self.outputs.append(self.net.weight * batch["x"].sum(1))

    def on_validation_epoch_end(self):
        self.log("val_loss", self.mean(self.all_gather(torch.cat(self.outputs))))
        self.outputs.clear()


class WithMetric(Lit):
    def __init__(self):
        super().__init__()
        self.error = MeanSquaredError()

    def validation_step(self, batch):
        self.error.update(self.net.weight * batch["x"].mean(1), batch["labels"])
        self.log("val_loss", self.error)
        self.log("synced", self.net(**batch)["loss"], on_step=True, on_epoch=True, sync_dist=True)


@pytest.mark.parametrize(("module", "batch_size"), [(Lit, 12), (Lit, 1), (Collects, 4), (WithMetric, 4)])
def test_a_monitor_gets_the_value_of_the_sound_records(module, batch_size):
    guard, bad = NanGuard(), [0, 9]
    got = fit(module(), DataLoader(Records(size=12, bad=bad), batch_size), guard, [EarlyStopping("val_loss")])
    assert got["val_loss"] == pytest.approx(fit(module(), DataLoader(sound(12, bad), 5))["val_loss"])
    assert got[LEFT_OUT] == 2
    assert {index for indices in indices_of(guard) for index in indices} == set(bad)


def test_it_holds_for_each_loader_and_beyond_the_notes():
    bad = range(0, 80, 2)
    loaders = [DataLoader(Records(size=4, bad=()), 2), DataLoader(Records(size=84, bad=bad), 2)]
    got = fit(Lit(), loaders, NanGuard(), num_sanity_val_steps=0)
    wanted = fit(Lit(), DataLoader(sound(84, bad), 44))["val_loss"]
    assert (got["val_loss/dataloader_idx_1"], got[LEFT_OUT]) == (pytest.approx(wanted), 40)


def test_a_result_that_nothing_monitors_is_left_as_it_is():
    got = fit(Lit(), DataLoader(Records(size=8, bad=[1]), 4), guard := NanGuard(), callbacks=[])
    assert math.isnan(got["val_loss"])
    assert LEFT_OUT not in got
    assert indices_of(guard)[0] == (1,)


def test_a_nan_that_is_masked_changes_nothing():
    loader, guard = DataLoader(Records(size=12, bad=[0, 9]), 4), NanGuard()
    got = fit(Collects(torch.nanmean), loader, guard)
    assert got["val_loss"] == fit(Collects(torch.nanmean), loader)["val_loss"]
    assert LEFT_OUT not in got
    assert not guard.incidents


@pytest.mark.parametrize(
    ("records", "repair", "why"),
    [
        (Records("forward", 8, [3]), "auto", "log"),
        (Records(size=8, bad=range(5)), "auto", "more than half"),
        (Records(size=8, bad=[3]), False, "with these options"),
    ],
)
def test_any_other_nan_stays_and_its_monitor_is_named(records, repair, why, said):
    got = fit(Lit(), DataLoader(records, 4), NanGuard(repair=repair), [EarlyStopping("val_loss")])
    assert math.isnan(got["val_loss"])
    (warning,) = [line for line in said() if "EarlyStopping is about to act on NaN in val_loss" in line]
    assert why in warning


@pytest.mark.parametrize("nan", [lambda: math.nan, lambda: torch.tensor(math.nan)])
def test_a_step_with_nothing_to_do_is_no_incident(nan):
    class Idle(Lit):
        def validation_step(self, batch):
            return nan()

    fit(Idle(), DataLoader(Records(size=8, bad=()), 4), guard := NanGuard())
    assert not guard.incidents


def test_the_reads_of_a_batch_do_not_grow_with_the_logged_values():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__")
            return function(*args, **kwargs or {})

    class Logs(WithMetric):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.log_dict({f"value {number}": batch["x"].mean() for number in range(8)})

    def reads(guard, size):
        trainer = lightning_trainer(guard)
        with Reads() as mode:
            trainer.validate(Logs(), DataLoader(Records(size=size, bad=()), 4), verbose=False)
        return mode.count

    few, more = (reads(NanGuard(), size) - reads(None, size) for size in (8, 20))
    assert more - few == 3


class Scores(Net):
    def forward(self, x, labels):
        return super().forward(x, labels) | {"scores": self.weight * x.sum(1)}


def train(records, batch_size, guarded=True):
    def compute_metrics(given):
        return {"score": (given.predictions * given.label_ids).mean(), "rows": len(given.label_ids)}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_strategy": "epoch"}
    settings = arguments(eval_strategy="epoch", per_device_eval_batch_size=batch_size, **best)
    trainer = Trainer(
        Scores(), settings, None, Records(size=8, bad=()), records, compute_metrics=compute_metrics
    )
    if guarded:
        NanGuardPlugin().attach(trainer)
    trainer.train()
    return trainer, next(each for each in trainer.state.log_history if "eval_score" in each)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_trainer_chooses_its_best_checkpoint_without_bad_records(batch_size):
    trainer, got = train(Records(size=10, bad=[0, 9]), batch_size)
    assert math.isnan(trainer.evaluate()["eval_score"])
    _, wanted = train(sound(10, [0, 9]), 4, guarded=False)
    for name in ("eval_score", "eval_loss", "eval_rows"):
        assert got[name] == pytest.approx(wanted[name])
    assert got["eval_nanguard_left_out_records"] == 2
    assert trainer.state.best_metric == got["eval_score"]


@pytest.mark.parametrize("fault", ["input", "forward"])
def test_an_evaluation_loop_under_accelerate_is_checked(fault):
    reset()
    accelerator, net = Accelerator(cpu=True), Net()
    guard = NanGuardPlugin().attach(accelerator)
    loader = DataLoader(Records(fault, 16, [13]), 4)
    net, _, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.01), loader)
    for training in (True, False):
        net.train(training)
        with torch.no_grad():
            assert sum(net(**batch)["loss"] for batch in loader).isnan()
    assert indices_of(guard) == [(13,)]


def on_two_ranks():
    """The bad record falls to rank 1."""
    for module, batch_size in [(WithMetric, 1), (WithMetric, 2), (Collects, 2)]:
        got, wanted = (
            fit(module(), DataLoader(records, batch_size), guard, strategy="ddp", devices=2, max_epochs=1)
            for records, guard in [(Records(size=8, bad=[1]), NanGuard()), (sound(8, []), None)]
        )
        dist.all_gather_object(every := [None, None], (got["val_loss"], got[LEFT_OUT]))
        assert every == [(got["val_loss"], 1)] * 2
        assert got["val_loss"] == pytest.approx(wanted["val_loss"], rel=0.5)
        assert math.isfinite(got.get("synced_epoch", 0))
    _, got = train(Records(size=7, bad=[3]), 2)
    assert (got["eval_rows"], got["eval_nanguard_left_out_records"]) == (6, 1)
    assert math.isfinite(got["eval_score"])


@pytest.mark.heavy
def test_two_ranks_agree():
    on_ranks(on_two_ranks)
