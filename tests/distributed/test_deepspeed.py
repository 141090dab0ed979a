"""DeepSpeed in float16, and with an offloaded optimizer. ``test_agreement.py`` has its other set-ups."""

from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

from nanguard import Counts, NonFiniteError

from harness.job import Job, assert_same
from harness.ranks import on_ranks
from harness.scenario import explodes_at_third_update
from harness.ways import assert_skips_exactly, run

pytestmark = pytest.mark.heavy
WAYS = ["accelerate", "lightning", "trainer"]
# The stage, the precision, and whether the optimizer is offloaded.
SETUPS = [
    *((stage, "16-true", False) for stage in range(4)),
    *((stage, precision, True) for stage in (1, 2, 3) for precision in ("16-true", "bf16-true")),
]


def skips_exactly(way, job):
    """A bad batch is skipped at once, and the scale stays. A routine overflow is DeepSpeed's own affair."""
    result = assert_skips_exactly(way, replace(job, steps=4, accumulate=2, faults={3: "input"}))
    (incident,) = result.guard.incidents
    assert (incident.reasons, incident.ranks) == (("loss", "gradients"), (1,))
    assert next(n for name, n in incident.parameters.items() if "first.weight" in name) == Counts(nan=32)
    if job.dtype is torch.float16:
        overflowing = replace(job, steps=3, faults={1: "posinf"})
        result = run(way, overflowing)
        assert_same(result, run(way, overflowing, guarded=False))
        assert (result.counts["scaler_overflows"], result.guard.incidents) == (1, [])


def honours_the_options(way, job):
    zeroed = run(way, replace(job, steps=3, faults={1: "input"}), policy="zero")
    assert zeroed.is_finite()
    assert (zeroed.counts["zeroed_steps"], any(zeroed.skipped)) == (1, False)
    updates = [value for key, value in zeroed.state.items() if key.endswith("/step")]
    assert min(updates) >= 3

    dropped = run(way, replace(job, steps=2, faults={1: "input"}), policy="drop")
    assert dropped.is_finite()
    assert (dropped.counts["dropped_batches"], any(dropped.skipped)) == (1, False)

    rolled_back = run(way, replace(job, optimizer=explodes_at_third_update), rollback_every=1)
    (incident,) = rolled_back.guard.incidents
    assert_same(rolled_back, run(way, replace(job, left_out=(incident.step,)), guarded=False))


def names_the_fault_that_outlasts_the_scale(way, job):
    job = replace(job, init_scale=4.0, faults=dict.fromkeys(range(job.steps), "nan"))
    if job.parallel != "zero0":  # which skips for ever
        with pytest.raises(Exception, match="loss scale already at minimum"):
            run(way, job, guarded=False)
    with pytest.raises(NonFiniteError, match="3 bad steps in a row") as caught:
        run(way, job, patience=3)
    incident = caught.value.incident
    assert (incident.step, incident.cause.phase) == (4, "backward")
    assert incident.cause.file.endswith("job.py")


def on_each_rank(way, device):
    """Every set-up meets every way in. The options, which no way in has a part in, take turns."""
    for number, (stage, precision, offloads) in enumerate(SETUPS):
        if stage in (0, 3) and version("deepspeed") == "0.17.6":
            continue  # an unguarded run is no oracle there; see constraints-oldest.txt
        print("ZeRO", stage, precision, "offloaded" * offloads)
        job = Job(
            faulty_rank=1, parallel=f"zero{stage}", precision=precision, offloads=offloads, device=device
        )
        skips_exactly(way, job)
        if WAYS[number % len(WAYS)] == way:
            honours_the_options(way, job)
            if precision == "16-true":
                names_the_fault_that_outlasts_the_scale(way, job)


@pytest.mark.parametrize("way", WAYS)
def test_float16_and_an_offloaded_optimizer(way, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    on_ranks(on_each_rank, way, device, DS_ACCELERATOR=device, ACCELERATE_USE_CPU="false")
