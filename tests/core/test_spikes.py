"""``skip_spikes``: what is a spike, what is not, and that a skipped one never happened."""

import io
import json
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import nanguard
from nanguard import NonFiniteError
from nanguard._core.reports import StepReport
from nanguard._extensions.spikes import Norms

from harness import Job, Net, assert_same, assert_skips_exactly, run
from harness.job import batch_for
from harness.loop import Loop
from harness.ranks import on_ranks
from harness.wrecks import with_labels

BOTH = {"skip_spikes": True, "rewind": True}
SPIKY = Job(8, faults={1: 1e9, 4: 1e15, 5: 1e6}, make_batch=with_labels)


def spikes_in(sequence):
    norms, found = Norms(), []
    for step, norm in enumerate(sequence):
        finding = norms.judge(StepReport(norm))
        norms.note(finding, is_applied=not finding.reasons)
        found += [step] * bool(finding.reasons)
    return found


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        pytest.param([2, 2000, 2], [], id="a thousand times is not yet one"),
        pytest.param([2, 2001, 2], [1], id="from the second step"),
        pytest.param([1e-8] * 200 + [900], [], id="sparse rewards"),
        pytest.param([1e5] * 60 + [0.1] * 500 + [1e7], [], id="a hard batch after convergence"),
        pytest.param([0, 0, 0, 1e9, 1e9], [], id="no gradient is no history"),
        pytest.param([1e9, 1, 1, 1, 1e9], [4], id="a first step that was one is forgotten"),
        pytest.param([1] * 9 + [900, 1, 1e5], [11], id="one outlier does not raise the bar"),
        pytest.param([1] * 9 + [1e4] * 99, [9, 10, 11, 12], id="a lasting change gets through"),
        pytest.param([1] * 9 + [9e4] * 99, list(range(9, 16)), id="the largest such costs seven steps"),
        pytest.param([1] * 9 + [1e6] * 300, list(range(9, 309)), id="corrupt data never does"),
        pytest.param([1] + [9e4] * 6 + [1] * 500 + [2e3], [*range(1, 7), 507], id="the slack wears off"),
    ],
)
def test_the_rule(sequence, expected):
    assert spikes_in(sequence) == expected


@pytest.mark.parametrize("way", ["torch", "fabric", "lightning", "accelerate", "trainer"])
def test_a_spike_never_happened(way, device):
    result = assert_skips_exactly(way, replace(SPIKY, device=device), skip_spikes=True)
    assert result.counts["spikes"] == result.counts["skipped_steps"] == 3
    assert {(each.reasons, each.cause.samples) for each in result.guard.incidents} == {(("spike",), (3,))}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "changes",
    [
        {"clip": None},
        {"clip": "value"},
        {"accumulate": 2, "faults": {3: 1e9, 8: 1e9}},
        {"precision": "bf16-true"},
        {"precision": "16-mixed", "init_scale": 2.0**-6, "faults": {2: 1e6}},
        {"precision": "16-mixed", "init_scale": 2.0**-6, "faults": {2: 1e6}, "clip": None},
    ],
    ids=str,
)
def test_however_the_loop_clips_accumulates_or_scales(way, changes):
    assert assert_skips_exactly(way, replace(SPIKY, **changes), **BOTH).counts["spikes"]


def test_the_options_are_off_by_default_and_leave_a_healthy_run_alone(way):
    assert run(way, SPIKY).counts["skipped_steps"] == 0
    assert_same(run(way, Job(), **BOTH), run(way, Job(), guarded=False))


def linear(scaler=None, **options):
    """Returns a guard, and a function that makes a step whose gradient is its argument."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    guard = nanguard.protect(model, optimizer, scaler, **options)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def step(size, dtype=torch.float32):
        optimizer.zero_grad()
        scaler.scale((model.weight.to(dtype).float() * size).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return guard, step


def test_the_message_gives_the_size_against_the_usual_one():
    guard, step = linear(skip_spikes=True)
    for size in (2, 4, 3, 6e7):
        step(size)
    assert "a spike: the gradient norm is 6e+07, 2e+07 times the usual 3" in str(guard.incidents[0])
    assert guard.incidents[0].ranks == (0,)


def test_a_loss_scale_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_factor=2.0**20, growth_interval=2)
    guard, step = linear(scaler, skip_spikes=True)
    for _ in range(6):
        step(1.0)
    assert (scaler.get_scale(), guard.incidents) == (2.0**60, [])


def test_a_burst_does_not_leave_the_loss_scale_sunk():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    guard, step = linear(scaler, skip_spikes=True)
    for size in [1.0] + [1e7] * 25 + [1.0]:
        step(size, torch.float16)
    counts = guard.metrics.compute()
    assert (counts["scaler_overflows"], counts["spikes"], scaler.get_scale()) == (18, 7, 1024)


def test_spikes_end_patience_and_obey_the_policy():
    for options, message in (({"patience": 2}, "2 bad steps in a row"), ({"policy": "raise"}, "a spike")):
        with pytest.raises(NonFiniteError, match=message):
            run("torch", SPIKY, skip_spikes=True, **options)
    for policy in ("zero", "drop"):
        assert_skips_exactly("torch", SPIKY, skip_spikes=True, policy=policy)


def test_a_spike_behind_a_dropped_batch():
    job = replace(SPIKY, accumulate=2, faults={4: "loss", 5: 1e9})
    (incident,) = assert_skips_exactly("torch", job, skip_spikes=True, policy="drop").guard.incidents
    assert incident.reasons == ("loss", "spike")


def test_each_optimizer_has_its_own_history():
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizers = [torch.optim.SGD([each], 1.0) for each in model]
    nanguard.protect(model, optimizers, skip_spikes=True)
    for small in (1.0, 1.0, 2.0**20):
        model.zero_grad()
        (small * model[0] + 2.0**20 * model[1]).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert [each.item() for each in model] == [1 - 2, 1 - 3 * 2**20]


@pytest.mark.parametrize("cut", [3, 5, 9])
def test_a_resumed_run_decides_as_an_unbroken_one(cut):
    sizes = [1, 2, 3] + [5e4] * 7 + [1e12]
    (unbroken, step), (before, step_before), (after, step_after) = (linear(skip_spikes=True) for _ in "abc")
    for size in sizes:
        step(size)
    for size in sizes[:cut]:
        step_before(size)
    torch.save(json.loads(json.dumps(before.state_dict())), file := io.BytesIO())
    after.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for size in sizes[cut:]:
        step_after(size)
    assert [each.step for each in before.incidents + after.incidents] == [3, 4, 5, 6, 7, 10]
    assert after.state_dict() == unbroken.state_dict()


@pytest.mark.parametrize(
    "damage",
    [
        {"norms": {"0": {"recent": [math.nan], "highest_median": 0, "slack": 1}}},
        {"norms": {"0": {"recent": [1], "highest_median": 0, "slack": 0}}},
        {"norms": [1]},
        {"rewinds": {"lr_factor": 0, "fruitless": 0, "latest": 1}},
    ],
)
def test_a_damaged_history_is_refused(damage):
    guard = Loop(Net(), **BOTH).run(None).guard
    before = guard.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        guard.load_state_dict(before | damage)
    assert guard.state_dict() == before


def with_outlier(index, size=None, rank=0):
    """BatchNorm hides this outlier from the loss and the gradients."""
    batch = batch_for(index, None, rank)
    if size:
        batch["x"][3, 1] = size
    return batch


OUTLIERS = Job(6, faults={2: -9999.0, 4: 1e6}, make_batch=with_outlier)


def test_a_jump_in_running_statistics_never_happened(way, device):
    result = assert_skips_exactly(way, replace(OUTLIERS, device=device), **BOTH)
    assert {(each.reasons, each.cause.samples) for each in result.guard.incidents} == {(("spike",), (3,))}
    assert "norm grew" in str(result.guard.incidents[0])
    assert "batch['x'] holds -9999" in str(result.guard.incidents[0])
    assert not run(way, replace(OUTLIERS, device=device)).guard.incidents


def skipped_by_batchnorm(batches, change=lambda step, model: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer, skip_spikes=True)
    for step, (shift, scale) in enumerate(batches):
        change(step, model)
        optimizer.zero_grad()
        model(shift + scale * torch.randn(64, 2)).square().mean().backward()
        optimizer.step()
    return [each.step for each in guard.incidents]


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        pytest.param([(1e5, 1e4)] * 9, [], id="inputs that were not normalised"),
        pytest.param([(1e3, 1)] * 9, [], id="a mean that is large and steady"),
        pytest.param([(0, 1e-9)] * 200 + [(0, 10)], [], id="a silent channel comes to life"),
        pytest.param([(0, 1)] * 3 + [(-9999, 1), (0, 1)], [3], id="a whole batch is shifted"),
        pytest.param([(0, 1)] * 3 + [(0, 100)] * 9, [3, 4, 5], id="a lasting change gets through"),
        pytest.param([(0, 1)] * 3 + [(0, 1e4)] * 9, list(range(3, 12)), id="corrupt data never does"),
    ],
)
def test_the_rule_for_running_statistics(batches, expected):
    assert skipped_by_batchnorm(batches) == expected


def test_statistics_that_were_reset_may_grow_freely():
    assert (
        skipped_by_batchnorm([(0, 1e4)] * 6, lambda step, model: step == 3 and model[0].reset_running_stats())
        == []
    )


def jump_on_a_rank():
    job = replace(OUTLIERS, parallel="ddp", faulty_rank=1)
    incidents = assert_skips_exactly("torch", job, skip_spikes=True).guard.incidents
    assert {(each.ranks, each.cause.samples) for each in incidents} == {((1,), (3,))}


@pytest.mark.heavy
def test_a_jump_on_one_rank_is_skipped_on_all():
    on_ranks(jump_on_a_rank)
