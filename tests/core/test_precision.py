from functools import partial

import pytest
import torch

import nanguard
from accelerate_nanguard import NanGuardPlugin

from harness import Job, Net, assert_same, assert_skips_exactly, batch_for, run
from harness.events import scalars
from harness.in_accelerate import make_accelerator, prepare
from harness.loop import Loop
from harness.pairs import by_pairs
from harness.ways import WAYS

SCALED = [("adamw", "norm"), ("adamw", None), ("fused_adamw", None)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_every_precision_skips_exactly(way, device, precision):
    assert_skips_exactly(way, Job(faults={1: "input", 4: "posinf"}, precision=precision, device=device))


def test_a_norm_overflows_at_its_own_precision(way):
    assert_skips_exactly(way, Job(faults={2: "overflow"}, precision="bf16-true"))
    assert run(way, Job(faults={2: "overflow"}, precision="64-true")).guard.incidents == []


@pytest.mark.parametrize(("optimizer", "clip"), SCALED)
def test_a_skip_leaves_the_loss_scale_and_its_growth_alone(way, device, optimizer, clip):
    job = Job(8, {0: "input", 3: "loss"}, precision="16-mixed", optimizer=optimizer, clip=clip, device=device)
    result = assert_skips_exactly(way, job)
    assert result.state["/scaler/scale"] == 1024
    assert result.counts["scaler_overflows"] == 0


@pytest.mark.parametrize(
    ("way", "scaled", "policy"), by_pairs(WAYS, SCALED, ["skip", "zero", "raise"]), ids=str
)
def test_a_routine_overflow_is_left_to_the_scaler(way, device, scaled, policy, said):
    optimizer, clip = scaled
    job = Job(
        10,
        precision="16-mixed",
        init_scale=2.0**20,
        optimizer=optimizer,
        clip=clip,
        schedule=way != "torch",
        device=device,
    )
    result = run(way, job, policy=policy)
    assert_same(result, run(way, job, guarded=False))
    assert result.state["/scaler/scale"] < 2**20
    assert result.counts["scaler_overflows"] == sum(result.skipped) > 0
    assert (result.guard.incidents, said()) == ([], [])


def test_at_a_scale_of_one_an_overflow_is_a_bad_step(way, device):
    job = Job(8, dict.fromkeys(range(1, 7), "nan"), precision="16-mixed", init_scale=6.0, device=device)
    result = run(way, job)
    assert (result.counts["scaler_overflows"], result.counts["skipped_steps"]) == (3, 3)  # 6, 3, 1.5, 1
    assert result.state["/scaler/scale"] == 1
    assert result.is_finite()


def test_zero_steps_under_a_scaler(way):
    job = Job(faults={2: "input"}, precision="16-mixed", model=partial(Net, norm=False))
    result = run(way, job, policy="zero")
    assert result.is_finite()
    assert result.state["/optimizer/0/step"] == 6
    assert result.counts["zeroed_steps"] == 1


@pytest.mark.parametrize(("optimizer", "clip"), SCALED)
def test_the_logged_norm_is_unscaled_and_unclipped(way, optimizer, clip):
    job = Job(1, precision="16-mixed", optimizer=optimizer, clip=clip)
    run(way, job, log_dir="logs")
    model = job.build_model()
    model(batch_for(0)).backward()
    expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert expected > 1
    assert scalars("logs", "nanguard/grad_norm") == [(0, pytest.approx(expected, rel=0.01))]


@pytest.mark.parametrize("way", ["torch", "accelerate"])
@pytest.mark.parametrize("optimizer", ["adamw", "fused_adamw"])
def test_an_undeclared_scaler_is_refused_before_it_steps(way, optimizer):
    job = Job(optimizer=optimizer)
    if way == "torch":
        model = job.build_model()
        optimizer, _ = job.build_optimizer(model.parameters())
        nanguard.protect(model, optimizer)
    else:
        accelerator = make_accelerator()
        NanGuardPlugin().attach(accelerator)
        model, optimizer, _ = prepare(accelerator, job)
    scaler = job.build_scaler()
    scaler.scale(model(batch_for(0))).backward()
    with pytest.raises(RuntimeError, match="a GradScaler that it was not given"):
        scaler.step(optimizer)
    assert not optimizer.state


def test_a_disabled_scaler_needs_no_declaring():
    loop, oracle, scaler = Loop(), Loop(guarded=False), torch.amp.GradScaler("cpu", enabled=False)
    for index, fault in enumerate((None, "nan", None)):
        loop.optimizer.zero_grad()
        scaler.scale(loop.model(batch_for(index, fault))).backward()
        scaler.step(loop.optimizer)
        scaler.update()
        assert loop.guard.step_was_skipped == bool(fault)
        if not fault:
            oracle.step_on(batch_for(index))
    assert_same(loop.state, oracle.state)
