import copy
import csv
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

from lightning_nanguard import NanGuard
from nanguard import Counts, NonFiniteError

from harness import Job, Net, Poisonable, assert_same
from harness.events import scalars, texts
from harness.in_lightning import Module, make_trainer
from harness.ranks import environment, free_port, run_together


def fit(job, *callbacks, module=Module, ckpt_path=None, **settings):
    module = module(job)
    trainer = make_trainer(job, list(callbacks), **settings)
    trainer.fit(module, ckpt_path=ckpt_path)
    return module, trainer


def test_a_skip_between_logging_intervals_reaches_tensorboard():
    logger = TensorBoardLogger("logs")
    fit(Job(12, {6: "nan"}), NanGuard(), logger=logger, log_every_n_steps=5)
    assert scalars("logs", "nanguard/skipped_steps") == [(4, 0), (6, 1), (9, 1), (11, 1)]
    assert scalars("logs", "nanguard_parameters/net.shift")[0] == (6, 1)
    assert [step for step, _ in scalars("logs", "nanguard/grad_norm")] == [4, 9, 11]
    assert "skipped step 6" in texts("logs")[0]
    assert Path(logger.log_dir, "nanguard", "incidents.jsonl").exists()


def test_any_logger_gets_the_counts_and_log_dir_always_gets_events():
    logger = CSVLogger("logs")
    fit(Job(faults={2: "nan"}), NanGuard(log_dir="guard"), logger=logger)
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = [(row["step"], row["nanguard/skipped_steps"]) for row in csv.DictReader(file)]
    assert rows == [("2", "1"), ("5", "1")]
    assert scalars("guard", "nanguard/skipped_steps") == [(2, 1), (5, 1)]


def test_each_run_of_a_tracker_has_its_own_log_outside_the_trackers_store():
    class Tracker(pl.loggers.Logger):
        name, save_dir, version = "my/project", "store", None

        def log_metrics(self, *_, **__):
            pass

        log_hyperparams = log_metrics

    for version in ("k3x9", "p7c2", None, None):
        Tracker.version = version
        fit(Job(2, {1: "nan"}), NanGuard(), logger=Tracker())
    logs = sorted(Path("nanguard_logs/my%2Fproject").glob("*/nanguard/incidents.jsonl"))
    assert [len(log.read_text().splitlines()) for log in logs] == [1] * 4
    assert [log.parts[2] for log in logs[2:]] == ["k3x9", "p7c2"]
    assert not Path("store").exists()


def test_a_failing_logger_does_not_end_the_run(said):
    class Failing(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("no route")

    module, _ = fit(Job(faults={1: "nan", 2: "nan"}), NanGuard(), logger=Failing("logs"))
    assert module.skipped == [False, True, True, False, False, False]
    assert sum("could not write to a logger" in message for message in said()) == 1


def test_the_progress_bar_shows_skips_once_there_is_one():
    shown = []

    class Bar(TQDMProgressBar):
        def on_train_batch_end(self, trainer, pl_module, *args):
            shown.append(self.get_metrics(trainer, pl_module).get("nanguard/skipped_steps"))

    _, trainer = fit(Job(4, {2: "nan"}), NanGuard(), Bar(), enable_progress_bar=True)
    assert shown == [None, None, 1, 1]
    assert trainer.callback_metrics["nanguard/steps"] == 4


def test_counters_survive_a_resume_and_a_second_fit():
    job, guard = Job(faults={1: "nan"}), NanGuard()
    fit(job, guard)[1].save_checkpoint("guarded.ckpt")
    fit(job.without_bad_steps())[1].save_checkpoint("plain.ckpt")
    for path, expected in (("guarded.ckpt", (12, 2)), ("plain.ckpt", (6, 1))):
        resumed = NanGuard()
        fit(job, resumed, ckpt_path=path, max_epochs=2)
        assert (resumed.state_dict()["steps"], resumed.state_dict()["skipped_steps"]) == expected
    fit(job, ckpt_path="guarded.ckpt", max_epochs=2)
    fit(job, guard)
    assert guard.metrics.compute()["skipped_steps"] == 2
    assert (
        copy.deepcopy(guard).state_dict()
        == pickle.loads(pickle.dumps(guard)).state_dict()
        == guard.state_dict()
    )


def test_a_guarded_checkpoint_loads_without_nanguard():
    fit(Job(faults={1: "nan"}), NanGuard())[1].save_checkpoint("guarded.ckpt")
    code = (
        "import sys, torch; sys.modules.update(nanguard=None, lightning_nanguard=None);"
        "print(torch.load('guarded.ckpt', weights_only=True)['callbacks']['NanGuard']['skipped_steps'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


@pytest.mark.parametrize("owner", ["module", "later callback"])
@pytest.mark.parametrize(("fault", "value"), [("posinf", 1.0), (None, torch.nan)], ids=["hides", "makes"])
def test_the_hook_checks_before_the_users_and_the_step_checks_after_it(owner, fault, value):
    def edit(self, *_):
        if trainer.global_step == 2:
            module.net.shift.grad.data.fill_(value)

    job = Job(faults={2: fault})
    module = type("Editing", (Module,), {"on_before_optimizer_step": edit} if owner == "module" else {})(job)
    later = type("Later", (pl.Callback,), {} if owner == "module" else {"on_before_optimizer_step": edit})()
    trainer = make_trainer(job, [guard := NanGuard(diagnose=False), later])
    trainer.fit(module)
    assert [incident.step for incident in guard.incidents] == [2]
    assert_same(module.final, fit(job.without_bad_steps())[0].final)


def test_a_fit_leaves_no_patch_behind():
    module, trainer = fit(Job(faults={1: "nan"}), NanGuard())
    for patched in (module, trainer.strategy, trainer.fit_loop.epoch_loop, trainer.optimizers[0]):
        assert "__getstate__" not in vars(patched)
    assert "training_step" not in vars(trainer.strategy)


@pytest.mark.parametrize("save_on_exception", [False, True])
def test_a_poisoned_state_never_replaces_a_good_checkpoint(save_on_exception):
    saver = ModelCheckpoint(
        "saved", every_n_train_steps=1, save_last=True, save_on_exception=save_on_exception
    )
    with pytest.raises(NonFiniteError, match="must not be saved"):
        fit(Job(faults={3: "buffer"}, model=Poisonable), NanGuard(), saver, enable_checkpointing=True)
    assert sorted(os.listdir("saved")) == ["epoch=0-step=3.ckpt", "last.ckpt"]
    for path in Path("saved").iterdir():
        checkpoint = torch.load(path)
        assert checkpoint["global_step"] == 3
        assert all(value.isfinite().all() for value in checkpoint["state_dict"].values())


def test_a_resumed_poisoned_checkpoint_does_not_start():
    fit(Job(faults={1: "nan"}))[1].save_checkpoint("dead.ckpt")
    with pytest.raises(NonFiniteError, match="before step 6: NaN in weights"):
        fit(Job(), NanGuard(), ckpt_path="dead.ckpt", max_epochs=2)


class Logs(Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=6)
        self.log("latest", loss)
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return loss


@pytest.mark.parametrize("faults", [{0: "input"}, {2: "loss", 3: "input"}, {5: "input"}])
@pytest.mark.parametrize("monitor", ["mean", "latest"])
def test_a_skipped_loss_does_not_stop_the_run_early(faults, monitor):
    job = Job(faults=faults)
    _, trainer = fit(job, NanGuard(), EarlyStopping(monitor, patience=9), module=Logs, max_epochs=3)
    _, oracle = fit(job.without_bad_steps(), module=Logs, max_epochs=3)
    assert trainer.current_epoch == 3
    assert trainer.callback_metrics[monitor] == oracle.callback_metrics[monitor]
    assert trainer.callback_metrics["batches"] == 6  # and no replay is among them


def test_a_bad_batch_is_taken_back_out_of_a_torchmetric(said):
    class WithMetric(Module):
        def __init__(self, job):
            super().__init__(job)
            self.error = torchmetrics.MeanSquaredError()

        def training_step(self, batch, batch_idx):
            self.error(batch["x"][:, :2].contiguous(), batch["y"])
            self.log("error", self.error, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    def error(job, *guard):
        trainer = make_trainer(job, list(guard))
        trainer.fit(WithMetric(job))
        return trainer.callback_metrics["error"]

    job = Job(faults={1: "input", 3: "input"})
    assert error(job, NanGuard()) == error(job.without_bad_steps())
    assert not any("logged metric" in message for message in said())


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("fault", ["input", "buffer"])
def test_weight_averaging_holds(fault):
    def averaged(job, *guard):
        averaging = pl.callbacks.WeightAveraging()
        fit(job, averaging, *guard)
        return averaging._average_model.state_dict()

    job = Job(faults={0: fault, 3: fault}, model=Poisonable)
    assert_same(averaged(job, NanGuard(rollback_every=1)), averaged(job.without_bad_steps()))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_step_that_returns_none(precision):
    class Passes(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    job, guard = Job(precision=precision, clip=None), NanGuard()
    assert_same(fit(job, guard, module=Passes)[0].final, fit(job, module=Passes)[0].final)
    assert guard.incidents == []


class GAN(Module):
    """The judge learns from the real batch, and the maker through the judge."""

    raw = False

    def __init__(self, job):
        super().__init__(job)
        self.maker, self.automatic_optimization = nn.Linear(4, 4), False

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.net, self.maker)]

    def training_step(self, batch, batch_idx):
        judge, maker = self.optimizers(use_pl_optimizer=not self.raw)
        if batch_idx not in self.job.faults or any(
            isinstance(each, NanGuard) for each in self.trainer.callbacks
        ):
            judge.zero_grad()
            self.manual_backward(self.net(batch))
            nn.utils.clip_grad_value_(self.net.parameters(), 0.1)
            judge.step()
        maker.zero_grad(set_to_none=False)
        self.manual_backward(
            self.net(batch | {"x": self.maker(batch["y"].repeat(1, 2)), "plant": torch.zeros(6)})
        )
        self.clip_gradients(maker, 0.5, "norm")
        maker.step()


@pytest.mark.parametrize("raw", [False, True])
def test_manual_optimization_with_two_optimizers(raw):
    job, guard = Job(faults={1: "posinf", 3: "input", 4: "posinf"}, clip=None), NanGuard()
    module = type("Variant", (GAN,), {"raw": raw})
    assert_same(fit(job, guard, module=module)[0].state_dict(), fit(job, module=module)[0].state_dict())
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped_steps"]) == (12, 3)
    first, second, _ = guard.incidents
    assert first.parameters == {"net.shift": Counts(posinf=1)}
    assert "optimization is manual" in first.cause.hint
    assert (second.cause.input, second.cause.samples) == ("batch['x']", (3,))


def test_a_manual_step_that_drops_its_bad_gradients():
    class Drops(GAN):
        def training_step(self, batch, batch_idx):
            judge, _ = self.optimizers()
            self.manual_backward(self.net(batch | {"offset": torch.full((6,), torch.inf)}))
            judge.zero_grad(set_to_none=False)
            self.manual_backward(self.net(batch))
            judge.step()

    guard = NanGuard()
    fit(Job(clip=None), guard, module=Drops)
    assert guard.incidents == []


def test_what_cannot_be_guarded_is_refused_or_named(said):
    class OwnOptimizer(GAN):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.net(batch))
            torch.optim.SGD(self.parameters(), 0.1).step()

    with pytest.raises(RuntimeError, match="skip_errors under manual optimization"):
        fit(Job(clip=None), NanGuard(skip_errors=True), module=GAN)
    fit(Job(clip=None), NanGuard(), module=OwnOptimizer)
    assert sum("this SGD updates" in each and "from configure_optimizers" in each for each in said()) == 1


def test_torch_compile_makes_the_same_graphs():
    def graphs(job, *guard):
        torch.compiler.reset()
        made = []
        module = torch.compile(
            Module(job), backend=lambda graph, _: (made.append(len(graph.graph.nodes)), graph)[1]
        )
        make_trainer(job, list(guard)).fit(module)
        return made, module.final

    job, guard = Job(faults={2: "input"}), NanGuard()
    (guarded, state), (plain, oracle) = graphs(job, guard), graphs(job.without_bad_steps())
    assert guarded == plain != []
    assert_same(state, oracle)
    assert guard.incidents[0].cause.samples == (3,)


class FromConfig(Module):
    def __init__(self):
        super().__init__(Job(faults={1: "nan"}))


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(
        "trainer:\n  max_epochs: 1\n  accelerator: cpu\n  callbacks:\n"
        "    - class_path: lightning_nanguard.NanGuard\n"
        "      init_args: {policy: zero, patience: null, log_dir: guard}\n"
    )
    LightningCLI(FromConfig, args=["fit", "--config", "config.yaml"], seed_everything_default=False)
    assert scalars("guard", "nanguard/zeroed_steps")[-1][1] == 1
    assert "policy: zero" in Path("lightning_logs/version_0/config.yaml").read_text()


class ByRank(Module):
    def train_dataloader(self):
        self.job = replace(self.job, faults={2: "input"} if self.global_rank == 1 else {})
        return super().train_dataloader()


def spawn():
    guard, module = NanGuard(log_dir="logs"), ByRank(Job(model=Net))
    trainer = make_trainer(module.job, [guard], strategy="ddp_spawn", devices=2)
    trainer.fit(module)
    assert trainer.world_size == 2
    assert all(value.isfinite().all() for value in module.state_dict().values())
    assert trainer.callback_metrics["nanguard/skipped_steps"] == guard.metrics.compute()["skipped_steps"] == 1


@pytest.mark.heavy
def test_ddp_spawn():
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.spawn()"]
    run_together([(command, environment(MASTER_PORT=free_port()))])
    assert scalars("logs", "nanguard/skipped_steps") == [(2, 1), (5, 1)]
