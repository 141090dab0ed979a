"""The scenario that every parallel set-up must pass: all ranks act alike on a fault that one of them has."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nanguard import Counts, NonFiniteError

from harness.events import scalars, texts
from harness.job import Job, assert_same
from harness.ways import assert_skips_exactly, run


def explodes_at_third_update(parameters):
    """AdamW, except that one update writes a NaN on the last rank."""
    optimizer, updates = torch.optim.AdamW(parameters, lr=0.01, eps=1e-3), []

    def explode(*_):
        updates.append(None)
        if len(updates) == 3 and dist.get_rank() == dist.get_world_size() - 1:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                getattr(parameter, "_local_tensor", parameter).data.fill_(torch.nan)

    optimizer.register_step_post_hook(explode)
    return optimizer


def first_step(way):
    """Messages count as the framework does."""
    return int(way == "trainer")


def scenario(way, parallel, precision, device):
    """Run on every rank: each kind of fault, on one rank, under each policy."""
    is_tp = parallel == "tp"  # whose ranks share their batches, and whose mixed parameters torch cannot clip
    rank = 0 if is_tp else 1
    at_fault = (0, 1) if is_tp else (1,)
    job = Job(
        faulty_rank=rank,
        parallel=parallel,
        precision=precision,
        device=device,
        clip=None if is_tp else "norm",
    )

    assert_skips_exactly(way, job)
    faults = {0: "nan", 2: "input", 3: "loss", 5: "overflow"}
    result = assert_skips_exactly(way, replace(job, faults=faults), log_dir="logs")
    incidents = result.guard.incidents
    assert [each.reasons for each in incidents] == [
        ("gradients",),
        ("loss", "gradients"),
        ("loss",),
        ("grad_norm",),
    ]
    assert [each.ranks for each in incidents] == [at_fault] * 4
    assert {name.removeprefix("net."): n for name, n in incidents[0].parameters.items()} == {
        "shift": Counts(nan=1)
    }
    assert next(n for name, n in incidents[1].parameters.items() if "first.weight" in name) == Counts(nan=32)
    assert (incidents[1].cause.input, incidents[1].cause.samples) == ("batch['x']", (3,))
    assert result.counts["skipped_steps"] == 4
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, incidents)
    assert all(each == incidents for each in everyones)

    if way != "fabric":
        # This release drops the gradients of all but a window's last micro-batch, with or without a guard.
        at = 3 if parallel == "zero2" and version("deepspeed") == "0.17.6" else 2
        accumulated = assert_skips_exactly(way, replace(job, steps=3, accumulate=2, faults={at: "nan"}))
        assert accumulated.guard.incidents[0].ranks == at_fault
    zeroed = run(way, replace(job, faults={1: "nan"}), policy="zero")
    assert zeroed.is_finite()
    assert (zeroed.counts["zeroed_steps"], any(zeroed.skipped)) == (1, False)

    exploding = replace(job, optimizer=explodes_at_third_update)
    rolled_back = run(way, exploding, rollback_every=1)
    third = 1 if (parallel, precision) == ("zero0", "bf16-true") else 2  # which makes one update to warm up
    assert [(each.action, each.step) for each in rolled_back.guard.incidents] == [("rolled_back", third)]
    assert_same(rolled_back, run(way, replace(job, left_out=(third,)), guarded=False))

    with pytest.raises(NonFiniteError, match="in weights"):
        run(way, exploding, audit_every=1)
    with pytest.raises(NonFiniteError, match=f"stopped at step {first_step(way) + 1}"):
        run(way, replace(job, faults={1: "loss"}), policy="raise")
    with pytest.raises(NonFiniteError, match="2 bad steps in a row"):
        run(way, replace(job, faults={1: "nan", 2: "nan"}), patience=2)
    if not job.parallel.startswith("ddp"):
        with pytest.raises(RuntimeError, match="skip_errors with a sharded model"):
            run(way, job, skip_errors=True)


def assert_recorded_once(outputs, way="torch"):
    """Run after ``scenario``, with the ranks' outputs: one rank has written the logs and the messages."""
    records = [json.loads(line) for line in Path("logs/nanguard/incidents.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [0, 2, 3, 5]
    assert [count for _, count in scalars("logs", "nanguard/skipped_steps")][:4] == [1, 2, 3, 4]
    assert len(texts("logs")) == 4
    assert outputs[0].count(f"nanguard: skipped step {first_step(way)} ") == 1
    assert all("nanguard: skipped" not in output for output in outputs[1:])
