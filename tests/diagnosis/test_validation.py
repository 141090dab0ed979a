"""Non-finite validation results are noted and explained, and nothing is changed."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError
from transformers import Trainer

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard

from harness.in_accelerate import reset
from harness.in_trainer import arguments
from harness.ranks import on_ranks
from harness.records import BAD, Lit, Net, Records, indices_of, lightning_trainer

CAUSES = {"input": ("input", None), "forward": ("forward", "log")}
FAULTS = pytest.mark.parametrize("fault", CAUSES)


def assert_noted(guard, fault, times=1):
    found = [(each.action, each.cause.phase, each.cause.op, each.cause.indices) for each in guard.incidents]
    assert found == [("noted", *CAUSES[fault], (BAD,))] * times
    assert guard.metrics.compute()["bad_steps"] == 0
    assert not guard.step_was_skipped


def clean():
    return DataLoader(Records(size=16, bad=(), seed=1), 8, shuffle=True)


@FAULTS
def test_lightning_notes_each_validation_and_changes_nothing(fault, said):
    def fit(guard):
        torch.manual_seed(0)
        module, trainer = Lit(), lightning_trainer(guard, max_epochs=2, num_sanity_val_steps=-1)
        trainer.fit(module, clean(), DataLoader(Records(fault), 16))
        assert trainer.callback_metrics["val_loss"].isnan()
        return module.net.weight.item(), module.seen, torch.get_rng_state().tolist()

    heard = []
    guard = NanGuard(log_dir="logs", on_incident=heard.append, policy="raise", repair=False)
    assert fit(guard) == fit(None)
    assert_noted(guard, fault, times=3)
    assert ([each.step for each in heard], heard) == ([0, 2, 4], guard.incidents)
    assert len(Path("logs/nanguard/incidents.jsonl").read_text().splitlines()) == 3
    assert said()[0].startswith("nanguard: noted in validation, after 0 steps: NaN in val_loss\n")
    assert "0 of 4 steps were bad; non-finite validation results: 3" in said()[-1]


@FAULTS
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_lightning_notes_without_a_fit(stage, fault):
    guard, module, logger = NanGuard(), Lit(), CSVLogger("logs")
    getattr(lightning_trainer(guard, logger=logger), stage)(
        module, DataLoader(Records(fault), 16), verbose=False
    )
    assert_noted(guard, fault)
    assert module.seen == ([0, 1, 2, 3] if stage == "validate" else [])
    assert Path(logger.log_dir, "nanguard/incidents.jsonl").exists()


class WithMetric(Lit):
    def __init__(self, logs_in_step):
        super().__init__()
        self.error, self.logs_in_step = MeanSquaredError(), logs_in_step

    def validation_step(self, batch):
        self.error.update(batch["x"].mean(1), batch["labels"])
        if self.logs_in_step:
            self.log("error", self.error)

    def on_validation_epoch_end(self):
        assert self.error.total == 64
        self.log("total_error", self.error.compute())


@pytest.mark.parametrize(
    ("logs_in_step", "name", "indices"), [(True, "error", (BAD,)), (False, "total_error", ())]
)
def test_a_spoiled_metric_is_noted_once(logs_in_step, name, indices):
    guard = NanGuard()
    lightning_trainer(guard).validate(WithMetric(logs_in_step), DataLoader(Records(), 8), verbose=False)
    assert indices_of(guard) == [indices]
    assert f"NaN in {name}\n" in str(guard.incidents[0])


def test_poisoned_weights_are_blamed_and_not_the_data_and_notes_are_bounded():
    guard, module = NanGuard(), Lit()
    module.net.weight.data.fill_(torch.nan)
    lightning_trainer(guard).validate(module, DataLoader(Records(size=80, bad=()), 2), verbose=False)
    assert indices_of(guard) == [()] * 32
    assert "net.weight" in str(guard.incidents[0].cause)
    assert "No more of this validation is checked" in str(guard.incidents[-1])


@FAULTS
def test_the_trainer_notes_during_training_and_outside_it(fault):
    def run(guarded):
        settings = arguments(eval_strategy="epoch", per_device_eval_batch_size=16)
        trainer = Trainer(Net(), settings, train_dataset=clean().dataset, eval_dataset=Records(fault))
        guard = NanGuardPlugin(repair=False).attach(trainer) if guarded else None
        losses = [
            trainer.evaluate()["eval_loss"],
            trainer.train().training_loss,
            trainer.evaluate()["eval_loss"],
        ]
        return guard, (repr(losses), trainer.model.weight.item(), torch.get_rng_state().tolist())

    guard, outcome = run(True)
    assert_noted(guard, fault, times=3)
    assert len(Path("out/nanguard/incidents.jsonl").read_text().splitlines()) == 3
    assert outcome == run(False)[1]


@FAULTS
@pytest.mark.parametrize("without_grad", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["torch", "accelerate"])
def test_a_watched_function_is_noted_in_eval_mode_only(way, without_grad, fault):
    net, loader = Net(), DataLoader(Records(fault), 16)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    if way == "torch":
        guard = nanguard.protect(net, optimizer)
        guard.watch(loader)
    else:
        reset()
        accelerator = Accelerator(cpu=True)
        guard = NanGuardPlugin().attach(accelerator)
        net, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    loss_of = guard.watch(lambda batch: net(**batch)["loss"])
    for training in (True, False):
        net.train(training)
        with without_grad():
            assert sum(map(loss_of, loader)).isnan()
    assert_noted(guard, fault)


def test_without_diagnosis_it_is_noted_with_no_cause():
    guard = NanGuard(diagnose=False)
    lightning_trainer(guard).validate(Lit(), DataLoader(Records(), 16), verbose=False)
    assert [(each.action, each.cause) for each in guard.incidents] == [("noted", None)]


def on_two_ranks():
    """The bad validation sample falls to rank 1."""
    guard, logger = NanGuard(capture=1), CSVLogger("logs")
    trainer = lightning_trainer(guard, strategy="ddp", devices=2, logger=logger, num_sanity_val_steps=0)
    loaders = DataLoader(Records("forward"), 8, sampler=range(64)), DataLoader(Records(size=8, bad=[3]), 2)
    trainer.fit(Lit(), *loaders)
    skipped, *noted = guard.incidents
    assert len(noted) == dist.get_rank()
    assert skipped.cause.indices == (BAD,)
    module = Lit()
    args, kwargs = nanguard.load_capture(skipped.capture, module)
    assert module.training_step(*args, **kwargs).isnan()

    settings = arguments(per_device_train_batch_size=4, per_device_eval_batch_size=2, eval_strategy="epoch")
    trainer = Trainer(
        Net(), settings, train_dataset=Records("forward"), eval_dataset=Records(size=8, bad=[3])
    )
    guard = NanGuardPlugin().attach(trainer)
    trainer.train()
    assert indices_of(guard) == [(BAD,)] + [(3,)] * dist.get_rank()


@pytest.mark.heavy
def test_any_rank_names_its_sample_and_writes_to_the_one_log():
    on_ranks(on_two_ranks)
    for log in ("logs/lightning_logs/version_0", "out"):
        records = map(json.loads, Path(log, "nanguard/incidents.jsonl").read_text().splitlines())
        assert [(each["action"], each["cause"]["indices"]) for each in records] == [
            ("skipped", [BAD]),
            ("noted", [3]),
        ]
    assert len(list(Path("logs/lightning_logs/version_0/nanguard_captures").iterdir())) == 1
