"""The Trainer on two ranks, under FSDP and DeepSpeed."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from accelerate_nanguard import NanGuardPlugin
from nanguard import NonFiniteError

from harness import Job, Net, assert_same, run
from harness.in_trainer import logged, make_trainer, state_of_trainer
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.scenario import scenario

pytestmark = pytest.mark.heavy


def resumed_at(step, job, callbacks):
    settings = {"output_dir": f"out-{step}", "save_steps": step}
    make_trainer(job, callbacks(), save_strategy="steps", **settings).train()
    dist.barrier()
    trainer = make_trainer(job, callbacks(), **settings)
    trainer.train(resume_from_checkpoint=f"out-{step}/checkpoint-{step}")
    return trainer


def resume(job):
    """A run that is resumed between two bad steps ends as a resumed one that met neither."""
    # Without BatchNorm, of whose statistics a checkpoint holds only the first rank's.
    job = replace(job, faults={1: "input", 4: "nan"}, model=partial(Net, norm=False))
    resumed = resumed_at(3, job, lambda: [NanGuardPlugin()])
    guard = next(each for each in resumed.callback_handler.callbacks if isinstance(each, NanGuardPlugin))
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped_steps"]) == (6, 2)
    assert "skipped step 5 " in str(guard.incidents[0])
    assert_same(state_of_trainer(resumed), state_of_trainer(resumed_at(2, job.without_bad_steps(), list)))


def losses(job):
    """Only one rank sees the NaN, and both must leave the step out."""
    job = replace(job, faults={2: "input"})
    guarded = make_trainer(job, [NanGuardPlugin()], logging_steps=1)
    guarded.train()
    plain = make_trainer(job.without_bad_steps(), logging_steps=1)
    plain.train()
    assert logged(guarded, "loss") == logged(plain, "loss")


def one_off_fault(job):
    """Under "zero" the bad step is applied, so a replay's harm to its gradients would show."""
    job = replace(job, faults={3: "nan"}, accumulate=2, steps=3)
    explained = run("trainer", job, policy="zero")
    cause = explained.guard.incidents[0].cause
    if job.parallel == "zero3":
        assert "the model is sharded" in cause.hint
    else:
        assert (cause.phase, cause.op, cause.samples) == ("backward", "Plant", (3,)), cause
    assert_same(explained, run("trainer", job, policy="zero", diagnose=False))


def poisoned_shard(job):
    """Saving gathers, so a rank that went on alone would wait for ever."""
    trainer = make_trainer(job, [NanGuardPlugin()])
    trainer.train()
    if dist.get_rank() == 1:
        for parameter in trainer.model.parameters():
            getattr(parameter, "_local_tensor", parameter).data.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="must not be saved"):
        trainer.save_model("model")


def on_a_rank(parallel, precision):
    job = Job(faulty_rank=1, parallel=parallel, precision=precision)
    if parallel not in ("zero0", "zero1"):  # Accelerate's own tests run the scenario on these
        scenario("trainer", parallel, precision, "cpu")
        losses(job)
    one_off_fault(job)
    if parallel != "fsdp1" or torch.__version__ >= "2.7":  # 2.6 crashes in this save on the CPU
        resume(job)
    if parallel.startswith("fsdp"):
        poisoned_shard(job)


@pytest.mark.parametrize("parallel", ["fsdp1", *["fsdp2"] * FSDP2_RUNS_ON_CPU])
def test_fsdp(parallel):
    on_ranks(on_a_rank, parallel, "32-true", ACCELERATE_USE_CPU="false")


@pytest.mark.parametrize(
    ("parallel", "precision"),
    [("zero0", "32-true"), ("zero1", "32-true"), ("zero2", "bf16-true"), ("zero3", "32-true")],
)
def test_deepspeed(parallel, precision):
    on_ranks(on_a_rank, parallel, precision, ACCELERATE_USE_CPU="false", DS_ACCELERATOR="cpu")
