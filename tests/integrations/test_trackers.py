"""W&B and MLflow, offline and on local files."""

import os
import subprocess
import sys

import pytest
from lightning.pytorch.loggers import MLFlowLogger

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

from harness import Job
from harness.in_accelerate import make_accelerator, prepare, steps
from harness.in_lightning import Module, make_trainer
from harness.in_trainer import guarded
from harness.loop import Loop

pytestmark = pytest.mark.heavy
JOB = Job(8, {4: "input", 5: "input"})


def through_the_trainer(name):
    trainer, _ = guarded(JOB, patience=2, logging_steps=3, report_to=[name])
    with pytest.raises(NonFiniteError):
        trainer.train()
    return trainer


def through_accelerate(name):
    accelerator = make_accelerator(JOB, log_with=name, project_dir="logs")
    NanGuardPlugin(patience=2).attach(accelerator)
    accelerator.init_trackers("project")

    def train():
        for step, _ in enumerate(steps(accelerator, JOB, *prepare(accelerator, JOB)), 1):
            if step % 3 == 0:
                accelerator.log({"own": 1.0}, step=step)

    with pytest.raises(NonFiniteError):
        train()
    return accelerator


@pytest.mark.parametrize(("train", "prefix"), [(through_the_trainer, "train/"), (through_accelerate, "")])
def test_wandb_has_the_counts_and_the_cause_of_a_stop(train, prefix, tmp_path, monkeypatch):
    import wandb

    for variable in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    try:
        train("wandb")
        wandb.log({"after": 1})  # which commits the pending row
        summary = dict(wandb.run.summary)
    finally:
        wandb.finish()  # or its hook on the console outlives the test
        wandb.teardown()
    assert summary[f"{prefix}nanguard/bad_steps"] == 2
    assert summary["nanguard/incident"].startswith("nanguard: stopped at step 6 ")
    assert "batch['x']" in summary["nanguard/incident"]
    assert summary["nanguard/cause_1"].startswith("nanguard: skipped step 5 ")
    assert "2 of 6 steps were bad" in summary["nanguard/summary"]


@pytest.mark.parametrize("train", [through_the_trainer, through_accelerate])
def test_mlflow_has_the_counts_and_the_cause_of_a_stop(train, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    try:
        kept = train("mlflow")  # the Trainer's callback ends the run when it is freed
        mlflow.flush_async_logging()
        data = mlflow.get_run(mlflow.active_run().info.run_id).data
        del kept
    finally:
        mlflow.end_run()
    assert data.metrics["nanguard/bad_steps"] == 2
    assert data.tags["nanguard/incident"].startswith("nanguard: stopped at step 6 ")
    assert "batch['x']" in data.tags["nanguard/incident"]
    assert data.tags["nanguard/cause_1"].startswith("nanguard: skipped step 5 ")
    assert "2 of 6 steps were bad" in data.tags["nanguard/summary"]


def test_lightnings_mlflow_run_has_the_cause_and_the_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri())
    make_trainer(JOB, [NanGuard()], logger=logger).fit(Module(JOB))
    tags = logger.experiment.get_run(logger.run_id).data.tags
    assert "batch['x']" in tags["nanguard/cause_1"]
    assert tags["nanguard/summary"].startswith("nanguard: summary: 2 of 8 steps were bad")


def test_a_plain_loops_mlflow_run_gets_the_summary_after_it_has_ended(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    with mlflow.start_run() as run:
        loop = Loop().run("input", None, None)
    loop.guard.remove()
    assert "1 of 3 steps was bad" in mlflow.get_run(run.info.run_id).data.tags["nanguard/summary"]
    assert mlflow.active_run() is None


WITH_WANDB = """
import nanguard, torch, wandb
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
nanguard.protect(model, optimizer)
wandb.init()
for step in range(33):
    optimizer.zero_grad()
    (model(torch.ones(1)).sum() + (torch.nan if step < 12 else 0)).backward()
    optimizer.step()
"""


def test_wandb_gets_an_alert_for_a_remedy_and_the_summary_at_exit(tmp_path):
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))
    subprocess.run([sys.executable, "-c", WITH_WANDB], env=os.environ | folders, check=True)
    stored = next(tmp_path.rglob("*.wandb")).read_bytes()
    assert stored.count(b"nanguard has changed a remedy") == 1
    assert b"12 of 33 steps were bad" in stored
