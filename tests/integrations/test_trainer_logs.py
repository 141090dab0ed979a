"""What a guarded Trainer logs, and what it uploads."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
from huggingface_hub import CommitInfo, HfApi, constants
from transformers import PretrainedConfig, TrainerCallback

from nanguard import NonFiniteError

from harness import Job, Net, Poisonable, assert_same
from harness.events import scalars, texts
from harness.in_trainer import guarded, logged, make_trainer, state_of_trainer
from harness.job import batch_for


def test_the_counts_are_in_its_logs_and_in_tensorboard():
    trainer, _ = guarded(Job(8, {4: "input"}), logging_steps=3, report_to=["tensorboard"])
    output = trainer.train()
    history = [(row["step"], row["nanguard/skipped_steps"]) for row in trainer.state.log_history]
    assert history == [(3, 0), (6, 1), (8, 1)]
    assert scalars(".", "nanguard/skipped_steps") == [(3, 0), (5, 1), (6, 1), (8, 1)]
    assert "batch['x']" in texts(".")[0]
    assert not any("nanguard" in key for key in output.metrics)
    assert scalars(".", "nanguard_causes/input batch x") == [(5, 1), (6, 1), (8, 1)]
    assert not any("causes" in key for row in trainer.state.log_history for key in row)
    healthy = {key.removeprefix("nanguard/") for key in trainer.state.log_history[0] if "nanguard" in key}
    assert healthy == {"steps", "skipped_steps", "skip_rate"}


def test_messages_count_steps_as_the_trainer_does():
    make_trainer(Job(accumulate=2, model=Poisonable), save_strategy="steps", save_steps=3).train()
    trainer, guard = guarded(
        Job(faults={8: "nan", 11: "buffer"}, model=Poisonable, accumulate=2), save_strategy="epoch"
    )
    with pytest.raises(NonFiniteError, match="the state after step 6 "):
        trainer.train(resume_from_checkpoint="out/checkpoint-3")
    assert str(guard.incidents[0]).startswith("nanguard: skipped step 5 ")
    assert guard.incidents[0].step == 1


def test_a_note_in_validation_counts_steps_as_the_trainer_does():
    make_trainer(Job(), save_strategy="steps", save_steps=3).train()
    trainer, guard = guarded(Job(), label_names=["y"])
    trainer.train(resume_from_checkpoint="out/checkpoint-3")
    trainer.prediction_step(trainer.model.eval(), batch_for(0, "input"), prediction_loss_only=True)
    assert str(guard.incidents[0]).startswith("nanguard: noted in validation, after 6 steps")


@pytest.mark.parametrize("every", [1, 2, 4, 100])
@pytest.mark.parametrize("filters", [True, False])
def test_the_logged_loss_is_the_mean_of_the_steps_that_were_applied(every, filters):
    job = Job(8, {0: "input", 4: "nan", 7: "loss", 11: "input"}, accumulate=2)
    plain = make_trainer(job.without_bad_steps(), logging_steps=1)
    plain_output = plain.train()
    applied = dict(zip([2, 5, 7, 8], logged(plain, "loss"), strict=True))
    trainer, _ = guarded(job, logging_steps=every, logging_nan_inf_filter=filters)
    output = trainer.train()
    *rows, last = trainer.state.log_history
    assert [row["step"] for row in rows] == list(range(every, 9, every))
    for row in rows:
        losses = [loss for step, loss in applied.items() if row["step"] - every < step <= row["step"]]
        assert row.get("loss") == (pytest.approx(fmean(losses), abs=1e-3) if losses else None)
        assert ("grad_norm" in row) == (row["step"] in applied)
    for mean in (output.training_loss, output.metrics["train_loss"], last["train_loss"]):
        assert mean == pytest.approx(plain_output.training_loss)


def test_a_run_with_no_applied_step_has_no_loss():
    trainer, _ = guarded(Job(2, {0: "input", 1: "input"}), logging_steps=1)
    assert math.isnan(trainer.train().training_loss)
    assert logged(trainer, "loss") == []


def test_a_healthy_runs_own_logs_are_unchanged():
    job = Job(7, accumulate=2)
    trainers = guarded(job, logging_steps=2)[0], make_trainer(job, logging_steps=2)
    assert len({trainer.train().training_loss for trainer in trainers}) == 1
    for key in ("loss", "grad_norm", "learning_rate", "train_loss"):
        assert logged(trainers[0], key) == logged(trainers[1], key) != []


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_dropped_batch_has_no_weight_in_the_step_or_in_its_logged_loss(precision):
    job = partial(Job, 3, accumulate=3, model=partial(Net, norm=False), precision=precision)
    plain, losses = make_trainer(job()), []

    def weighted(*args, original=plain.compute_loss, **kwargs):
        losses.append((loss := original(*args, **kwargs)).item())
        return loss * (len(losses) != 5)

    plain.compute_loss = weighted
    plain.train()
    trainer, guard = guarded(job(faults={4: "input"}), policy="drop", logging_steps=1)
    output = trainer.train()
    assert_same(state_of_trainer(trainer), state_of_trainer(plain))
    assert [incident.action for incident in guard.incidents] == ["dropped"]
    assert logged(trainer, "nanguard/dropped_batches") == [1, 1, 1]
    means = [fmean(losses[:3]), fmean([losses[3], losses[5]]), fmean(losses[6:])]
    assert logged(trainer, "loss") == pytest.approx(means, abs=1e-3)
    assert output.training_loss == pytest.approx(fmean(losses[:4] + losses[5:]))


class Listener(TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_log(self, *args, logs, **kwargs):
        self.rows.append(dict(logs))


@pytest.mark.parametrize(
    ("faults", "settings", "bad_steps"),
    [
        ({2: "nan", 3: "nan"}, {"patience": 2}, 2),
        ({2: "nan"}, {"policy": "raise"}, 1),
        ({1: "nan", 3: "buffer"}, {"save_strategy": "epoch"}, 1),
    ],
)
def test_callbacks_get_the_last_counts_at_a_stop(faults, settings, bad_steps, said):
    trainer, _ = guarded(Job(faults=faults, model=Poisonable), **settings)
    trainer.add_callback(listener := Listener())
    with pytest.raises(NonFiniteError):
        trainer.train()
    assert [row["nanguard/bad_steps"] for row in listener.rows] == [bad_steps]
    assert "summary" in said()[-1]


def test_a_refused_save_after_training_logs_nothing_more():
    trainer, _ = guarded(Job())
    trainer.train()
    trainer.model.net.norm.running_var[0] = math.inf
    with pytest.raises(NonFiniteError, match="must not be saved"):
        trainer.save_model("model")
    assert len(trainer.state.log_history) == 1


@pytest.fixture
def uploaded(monkeypatch):
    """The paths that the real client would send. Only its calls to the server are replaced."""
    paths = []

    def create_commit(self, repo_id, operations, **_):
        paths.extend(operation.path_in_repo for operation in operations)
        return CommitInfo(
            commit_url=f"{constants.ENDPOINT}/{repo_id}/commit/0",
            commit_message="",
            commit_description="",
            oid="0",
        )

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True, raising=False)
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *args, **kwargs: None)
    return paths


@pytest.mark.parametrize("log_dir", [None, "out/logs"])
@pytest.mark.parametrize("while_training", [False, True])
def test_no_record_goes_to_the_hub(uploaded, log_dir, while_training):
    settings = {"save_strategy": "steps", "save_steps": 3, "hub_strategy": "checkpoint"}
    settings["report_to"] = ["tensorboard"]
    trainer, guard = guarded(
        Job(faults=dict.fromkeys(range(4, 99), "input")), log_dir=log_dir, capture=1, **settings
    )
    trainer.hub_model_id, trainer.push_in_progress = "someone/model", None  # as making the repository would
    trainer.args.push_to_hub = while_training
    trainer.model.config = PretrainedConfig()  # for the model card
    Path("out/notes.txt").touch()
    trainer.train()
    if not while_training:
        trainer.push_to_hub()
    assert Path(log_dir or "out", "nanguard/incidents.jsonl").exists()
    assert Path(guard.incidents[0].capture).is_relative_to(Path("out").resolve())
    assert {"model.safetensors", "notes.txt"} <= set(uploaded)
    assert Path("out/before-bad-steps").is_dir()
    events = [Path("out", path).read_bytes() for path in uploaded if "tfevents" in path]
    assert events
    assert not any(b"batch['x']" in each for each in events)
    assert "batch['x']" in texts(".")[0]
    ours = {path for path in uploaded if "nanguard" in path or "before-bad" in path}
    assert ours == ({"last-checkpoint/nanguard_state.json"} if while_training else set())
