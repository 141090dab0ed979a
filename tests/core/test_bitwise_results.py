"""A clean run is untouched, and a skipped step never happened: bitwise, against a second real run."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from nanguard import Counts, NonFiniteError

from harness import Job, Net, assert_same, assert_skips_exactly, run
from harness.pairs import by_pairs
from harness.ways import WAYS

EVERY_WAY = ["torch", "fabric", "lightning", "pytorch_lightning", "accelerate", "trainer"]


class Noisy(Net):
    def forward(self, batch):
        noise = random.random() + np.random.rand()
        return super().forward(batch | {"x": nn.functional.dropout(batch["x"], 0.2) * noise})


def run_with_noise(way, job, **options):
    result = run(way, replace(job, model=Noisy), **options)
    return result, (torch.rand(1, device=job.device).item(), random.random(), np.random.rand())


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_clean_run_is_untouched_and_silent(way, device, said, tmp_path):
    job = Job(device=device)
    guarded, draws = run_with_noise(way, job, rollback_every=2)
    plain, plain_draws = run_with_noise(way, job, guarded=False)
    assert_same(guarded, plain)
    assert draws == plain_draws
    assert said() == []
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("fault", ["input", "nan", "overflow"])
def test_diagnosis_changes_nothing(way, device, fault):
    job = Job(faults={2: fault, 3: fault}, device=device)
    diagnosed, draws = run_with_noise(way, job)
    plain, plain_draws = run_with_noise(way, job, diagnose=False)
    assert_same(diagnosed, plain)
    assert draws == plain_draws
    assert diagnosed.guard.incidents[0].cause.samples == (3,)
    assert plain.guard.incidents[0].cause is None


@pytest.mark.parametrize("way", EVERY_WAY)
def test_one_nan_kills_an_unguarded_run_and_not_a_guarded_one(way, device):
    job = Job(faults={2: "input"}, device=device)
    assert_skips_exactly(way, job)
    if way != "fabric":  # whose clipping raises
        assert not run(way, job, guarded=False).is_finite()


WHAT_IS_FOUND = {
    "nan": ("gradients", Counts(nan=1)),
    "posinf": ("gradients", Counts(posinf=1)),
    "neginf": ("gradients", Counts(neginf=1)),
    "overflow": ("grad_norm", None),
    "loss": ("loss", None),
}


@pytest.mark.parametrize(
    ("fault", "optimizer", "way"), by_pairs(WHAT_IS_FOUND, ["sgd", "adamw", "fused_adamw", "fused_sgd"], WAYS)
)
def test_skipping_the_first_and_the_last_step(way, device, optimizer, fault):
    reason, counts = WHAT_IS_FOUND[fault]
    result = assert_skips_exactly(way, Job(faults={0: fault, 5: fault}, optimizer=optimizer, device=device))
    for incident in result.guard.incidents:
        assert (incident.action, incident.reasons, incident.ranks) == ("skipped", (reason,), (0,))
        found = {name.removeprefix("net."): each for name, each in incident.parameters.items()}
        assert found == ({"shift": counts} if counts else {})
    assert result.counts == {
        "steps": 6,
        "bad_steps": 2,
        "skipped_steps": 2,
        "zeroed_steps": 0,
        "skip_rate": 2 / 6,
        "consecutive": 1,
        "scaler_overflows": 0,
        "undone_steps": 0,
        "rollbacks": 0,
        "spikes": 0,
        "bad_transitions": 0,
        "dropped_batches": 0,
        "replaced_rows": 0,
    }


@pytest.mark.parametrize("way", ["torch", "lightning", "accelerate", "trainer"])
@pytest.mark.parametrize("faults", [{3: "input"}, {4: "loss"}, {5: "posinf"}, {3: "nan", 4: "input"}])
def test_one_bad_micro_batch_takes_its_whole_window(way, device, faults):
    assert_skips_exactly(way, Job(steps=3, accumulate=3, faults=faults, clip="value", device=device))


def nan_to_num(model):
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(0.0, 0.0, 0.0)


@pytest.mark.parametrize(
    ("fault", "way", "clip"), by_pairs(["nan", "posinf", "neginf", "input"], WAYS, ["norm", "value"])
)
def test_zero_equals_nan_to_num_before_clipping(way, device, clip, fault):
    job = Job(faults={0: fault, 3: fault}, clip=clip, model=partial(Net, norm=False), device=device)
    result = run(way, job, policy="zero")
    assert_same(result, run(way, replace(job, before_clipping=nan_to_num), guarded=False))
    assert (result.counts["zeroed_steps"], result.counts["skipped_steps"]) == (2, 0)
    assert not any(result.skipped)


def test_zero_restores_only_the_buffers_that_went_non_finite(way):
    result = run(way, Job(faults={2: "input"}), policy="zero")
    assert result.is_finite()
    assert [value for key, value in result.state.items() if "num_batches" in key] == [6]


def test_zero_steps_on_a_bad_loss_and_skips_a_norm_overflow(way):
    result = run(way, Job(faults={1: "loss", 3: "overflow"}), policy="zero")
    assert [incident.action for incident in result.guard.incidents] == ["zeroed", "skipped"]
    assert_same(result, run(way, Job(left_out=(3,)), guarded=False))


def test_without_check_loss_only_gradients_count(way):
    result = run(way, Job(faults={2: "loss"}), check_loss=False)
    assert result.guard.incidents == []
    assert_same(result, run(way, Job(), guarded=False))


def test_raise_stops_before_the_update(way):
    seen = []
    job = Job(faults={2: "input"}, before_clipping=seen.append)
    with pytest.raises(NonFiniteError, match=r"stopped at step 2 .*NaN loss") as caught:
        run(way, job, policy="raise")
    assert caught.value.incident.action == "raised"
    assert "batch['x']" in str(caught.value)
    stopped, clean = seen[-1].state_dict(), run(way, Job(steps=2), guarded=False).state
    for name, value in stopped.items():
        assert torch.equal(value, clean.get(f"/weights/{name}", clean.get(f"/buffers/{name}")))


def test_patience_counts_steps_in_a_row(way):
    job = Job(steps=8, faults=dict.fromkeys([0, 1, 3, 4], "nan"))
    assert run(way, job, patience=3).counts["skipped_steps"] == 4
    with pytest.raises(NonFiniteError, match="3 bad steps in a row") as caught:
        run(way, replace(job, faults=job.faults | {5: "nan"}), patience=3)
    assert caught.value.incident.step == 5


@pytest.mark.heavy
@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    way=st.sampled_from(["torch", "lightning", "accelerate"]),
    optimizer=st.sampled_from(["sgd", "adamw", "fused_adamw", "rmsprop"]),
    precision=st.sampled_from(["32-true", "64-true", "bf16-true", "bf16-mixed", "16-true"]),
    accumulate=st.integers(1, 3),
    faults=st.dictionaries(
        st.integers(0, 11), st.sampled_from(["nan", "posinf", "neginf", "input", "loss"]), max_size=3
    ),
)
def test_any_job_skips_exactly(way, optimizer, precision, accumulate, faults):
    job = Job(12 // accumulate, faults, optimizer=optimizer, precision=precision, accumulate=accumulate)
    assert_skips_exactly(way, job)
    assert_skips_exactly(way, replace(job, faults={}))
