import os

import pytest

from accelerate_nanguard import NanGuardPlugin
from nanguard import NonFiniteError

from harness import Job
from harness.events import scalars, texts
from harness.in_trainer import make_trainer


def guarded(job, **settings):
    trainer = make_trainer(job, **settings)
    return trainer, NanGuardPlugin().attach(trainer)


def test_the_counts_are_in_its_logs_and_in_tensorboard():
    trainer, _ = guarded(Job(8, {4: "input"}), logging_steps=3, report_to=["tensorboard"])
    output = trainer.train()
    history = [(row["step"], row["nanguard/skipped_steps"]) for row in trainer.state.log_history]
    assert history == [(3, 0), (6, 1), (8, 1)]
    assert scalars(".", "nanguard/skipped_steps") == [(3, 0), (5, 1), (6, 1), (8, 1)]
    assert "batch['x']" in texts(".")[0]
    assert not any("nanguard" in key for key in output.metrics)


@pytest.mark.parametrize(("was_guarded", "expected"), [(True, (6, 2)), (False, (3, 1))])
def test_counters_survive_a_resume(was_guarded, expected):
    settings = {"save_strategy": "steps", "save_steps": 3}
    job = Job(faults={1: "nan", 4: "nan"})
    (guarded(job, **settings)[0] if was_guarded else make_trainer(Job(), **settings)).train()
    trainer, guard = guarded(job)
    trainer.train(resume_from_checkpoint="out/checkpoint-3")
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped_steps"]) == expected
    make_trainer(Job()).train(resume_from_checkpoint="out/checkpoint-3")


def test_a_second_train_is_guarded_too():
    trainer, guard = guarded(Job(faults={1: "input"}))
    trainer.train()
    trainer.train()
    assert [incident.step for incident in guard.incidents] == [1, 7]
    guard.audit()


def test_a_poisoned_state_rotates_no_checkpoint_out():
    trainer, _ = guarded(Job(faults={3: "outlier"}), save_strategy="steps", save_steps=1, save_total_limit=1)
    with pytest.raises(NonFiniteError, match="must not be saved"):
        trainer.train()
    with pytest.raises(NonFiniteError):
        trainer.save_model("model")
    assert sorted(os.listdir("out")) == ["checkpoint-3", "nanguard"]
