"""``policy="drop"`` equals, bitwise, a run that multiplied a healthy loss by 0 in place of each bad one."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from harness import Job, Net, assert_same, assert_skips_exactly, batch_for, run
from harness.loop import Loop
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks


class Weighted(Net):
    def forward(self, batch):
        has_weight = not batch["offset"].signbit().any()
        self.norm.train(has_weight)  # a batch of no weight leaves no trace in BatchNorm either
        return super().forward(batch) * float(has_weight)


def weighted_batch(index, fault, rank):
    if fault == "weightless":
        return batch_for(index, None, rank) | {"offset": torch.full((6,), -0.0)}
    return batch_for(index, fault, rank)


def assert_drops_exactly(way, job):
    job = replace(job, make_batch=weighted_batch, model=Weighted)
    result = run(way, job, policy="drop")
    oracle = run(way, replace(job, faults=dict.fromkeys(job.faults, "weightless")), guarded=False)
    if job.parallel == "ddp" and dist.get_rank():  # every forward overwrites them with rank 0's
        oracle.state |= {key: value for key, value in result.state.items() if key.startswith("/buffers")}
    assert_same(result, oracle)
    steps = sorted({index // job.accumulate for index in job.faults})
    assert [(each.step, each.action) for each in result.guard.incidents] == [(n, "dropped") for n in steps]
    assert (result.counts["dropped_batches"], result.counts["skipped_steps"]) == (len(job.faults), 0)
    assert not any(result.skipped)
    return result


FAULTS = {0: "input", 4: "loss", 5: "input", 8: "input"}  # first, in the middle and last in their windows


@pytest.mark.parametrize("way", ["torch", "lightning", "accelerate", "trainer"])
def test_bad_micro_batches(way, device):
    result = assert_drops_exactly(way, Job(3, FAULTS, accumulate=3, device=device))
    assert result.guard.incidents[0].cause.samples == (3,)


@pytest.mark.parametrize(("optimizer", "clip"), [("adamw", "norm"), ("fused_adamw", None)])
def test_under_a_scaler(way, device, optimizer, clip):
    assert_drops_exactly(
        way, Job(3, FAULTS, accumulate=3, precision="16-mixed", optimizer=optimizer, clip=clip, device=device)
    )


@pytest.mark.parametrize("faults", [{2: "input", 3: "loss"}, {2: "nan"}, {2: "input", 3: "posinf"}], ids=str)
def test_a_step_with_nothing_left_or_bad_all_the_same_is_skipped(way, faults):
    result = assert_skips_exactly(way, Job(3, faults, accumulate=2), policy="drop")
    assert result.counts["dropped_batches"] == 0


def test_a_loop_that_watches_nothing_drops_its_bad_batches_too():
    loop, oracle = Loop(policy="drop", watch=False), Loop(guarded=False)
    for each, faults in ((loop, ("input", None)), (oracle, (None,))):
        for fault in faults:
            each.loss(batch_for(0, fault)).backward()
        each.optimizer.step()
    assert [incident.action for incident in loop.guard.incidents] == ["dropped"]
    assert_same(loop.state, oracle.state)


def drop_on_a_rank(parallel, *ways):
    for way in ways:
        for accumulate, faults in ((1, {0: "input", 2: "loss"}), (3, FAULTS)):
            job = Job(3, faults, 1, accumulate=accumulate, parallel=parallel)
            if parallel == "ddp":  # which broadcasts rank 0's buffers
                assert_drops_exactly(way, replace(job, faulty_rank=0))
            incidents = assert_drops_exactly(way, job).guard.incidents
            assert {each.ranks for each in incidents} == {(1,)}, (way, dist.get_rank())


@pytest.mark.heavy
def test_one_rank_of_two():
    on_ranks(drop_on_a_rank, "ddp", "torch", "lightning", "accelerate")


@pytest.mark.heavy
@pytest.mark.parametrize("parallel", ["fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3"])
def test_one_rank_of_a_sharded_model(parallel):
    if parallel == "fsdp2" and not FSDP2_RUNS_ON_CPU:
        pytest.skip("FSDP2 does not run on this torch's CPU")
    ways = ["torch", "lightning"] if parallel.startswith("fsdp") else ["lightning"]
    on_ranks(drop_on_a_rank, parallel, *ways, DS_ACCELERATOR="cpu")
