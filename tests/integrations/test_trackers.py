"""W&B and MLflow, offline and on local files."""

import pytest

from accelerate_nanguard import NanGuardPlugin
from nanguard import NonFiniteError

from harness import Job
from harness.in_accelerate import make_accelerator, prepare, steps
from harness.in_trainer import guarded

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
