"""The checkpoint that a stop message names exists, and is from before the bad steps, in every framework."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from transformers import TrainerCallback

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

from harness import Job, in_accelerate
from harness.in_lightning import Module, make_trainer
from harness.in_trainer import guarded

GOES_BAD = Job(40, dict.fromkeys(range(5, 40), "nan"))
ALWAYS_BAD = Job(40, dict.fromkeys(range(40), "nan"))


class Preempted(Exception):
    pass


def in_lightning(job, resume=None, until=None, patience=9):
    class Preempt(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == until:
                raise Preempted

    callbacks = [NanGuard(patience=patience, diagnose=False), Preempt()]
    callbacks.append(ModelCheckpoint("out", "latest", every_n_train_steps=2, enable_version_counter=False))
    make_trainer(job, callbacks, enable_checkpointing=True).fit(Module(job), ckpt_path=resume)


def in_trainer(job, resume=None, until=None, patience=9):
    class Preempt(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            for folder in Path("out").iterdir():  # as if saves were minutes apart, and so rotated by age
                os.utime(folder, (folder.stat().st_mtime - 100,) * 2)
            if state.global_step == until:
                raise Preempted

    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    trainer, _ = guarded(job, patience=patience, diagnose=False, **saving)
    trainer.add_callback(Preempt())
    trainer.train(resume_from_checkpoint=resume)


def with_accelerate(job, resume=None, until=None, patience=9):
    accelerator = in_accelerate.make_accelerator(job)
    guard = NanGuardPlugin(patience=patience, diagnose=False).attach(accelerator)
    parts = in_accelerate.prepare(accelerator, job)
    if resume:
        accelerator.load_state(resume)
    for _ in in_accelerate.steps(accelerator, job, *parts):
        if (steps := guard.state_dict()["steps"]) % 2 == 0:
            accelerator.save_state("out/latest")
        if steps == until:
            raise Preempted


@pytest.fixture(params=[in_lightning, in_trainer, with_accelerate])
def train(request):
    return request.param


def named_by(train, *arguments, **keywords):
    with pytest.raises(NonFiniteError, match="A checkpoint from before them is") as caught:
        train(*arguments, **keywords)
    return Path(str(caught.value).splitlines()[0].rpartition(" is ")[2])


def steps_in(checkpoint):
    if checkpoint.is_file():
        return torch.load(checkpoint)["callbacks"]["NanGuard"]["steps"]
    return int((checkpoint / "nanguard_state.json").read_text().split('"steps": ')[1].split(",")[0])


def backups():
    return sorted(path.name.removesuffix(".ckpt") for path in Path("out").glob("*before-bad-steps*"))


def test_it_outlives_rotation_a_resume_from_it_and_a_second_run(train):
    first = named_by(train, GOES_BAD)
    assert steps_in(first) == 4
    assert named_by(train, ALWAYS_BAD, resume=str(first)).samefile(first)
    second = named_by(train, Job(40, dict.fromkeys(range(3, 40), "nan")))
    assert (steps_in(first), steps_in(second)) == (4, 2)
    train(Job(12, dict.fromkeys(range(3, 8), "nan")))  # which recovers, and removes only its own copy
    assert backups() == ["before-bad-steps", "before-bad-steps-2"]


def test_a_run_that_was_preempted_within_the_streak_names_it(train):
    with pytest.raises(Preempted):
        train(GOES_BAD, until=8)
    (latest,) = (path for path in Path("out").iterdir() if path.name.startswith(("latest", "checkpoint-")))
    assert steps_in(named_by(train, ALWAYS_BAD, resume=str(latest))) == 4


def test_a_run_that_stops_before_its_next_save_names_one_too(train):
    assert steps_in(named_by(train, Job(40, dict.fromkeys(range(4, 40), "nan")), patience=2)) == 4


def test_it_stays_after_a_recovery_until_a_newer_checkpoint_is_whole(train):
    with pytest.raises(Preempted):
        train(Job(40, dict.fromkeys(range(5, 8), "nan")), until=9)
    assert backups() == ["before-bad-steps"]


def test_a_backup_with_the_trainers_old_name_resumes_and_is_copied_out_of_the_rotation():
    old = shutil.move(named_by(in_trainer, GOES_BAD), "out/checkpoint-before-bad-steps")
    assert steps_in(named_by(in_trainer, ALWAYS_BAD, resume=str(old))) == 4
