"""All ranks act alike: one scenario, with a fault on one rank, in every parallel set-up."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nanguard import Counts, NonFiniteError

from harness import Job, assert_same, assert_skips_exactly, run
from harness.events import scalars, texts
from harness.ranks import FSDP2_RUNS_ON_CPU, environment, free_port, on_ranks, run_together

heavy = partial(pytest.param, marks=pytest.mark.heavy)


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
    with pytest.raises(RuntimeError, match="skip_errors on several ranks"):
        run(way, job, skip_errors=True)


def assert_recorded_once(outputs, way="torch"):
    records = [json.loads(line) for line in Path("logs/nanguard/incidents.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [0, 2, 3, 5]
    assert [count for _, count in scalars("logs", "nanguard/skipped_steps")][:4] == [1, 2, 3, 4]
    assert len(texts("logs")) == 4
    assert outputs[0].count(f"nanguard: skipped step {first_step(way)} ") == 1
    assert all("nanguard: skipped" not in output for output in outputs[1:])


SETUPS = [
    ("torch", "ddp", "32-true"),
    *(heavy(way, "ddp", "32-true") for way in ("lightning", "accelerate", "trainer", "fabric")),
    *(
        heavy(way, parallel, "32-true")
        for way in ("torch", "lightning", "accelerate")
        for parallel in ("fsdp1", "fsdp2", "tp")
    ),
    *(
        heavy(way, f"zero{stage}", precision)
        for way in ("accelerate", "lightning")
        for stage in range(4)
        for precision in ("32-true", "bf16-true")
    ),
]


@pytest.mark.parametrize(("way", "parallel", "precision"), SETUPS)
def test_a_fault_on_one_rank(way, parallel, precision, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if device == "cpu" and parallel == "fsdp2" and not FSDP2_RUNS_ON_CPU:
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    if (parallel, precision) == ("zero0", "bf16-true") and version("deepspeed") == "0.17.6":
        pytest.skip("this DeepSpeed never clears these gradients, so an unguarded run is no oracle")
    variables = {"DS_ACCELERATOR": device} if parallel.startswith("zero") else {}
    if parallel.startswith(("zero", "fsdp")):
        variables["ACCELERATE_USE_CPU"] = "false"
    assert_recorded_once(on_ranks(scenario, way, parallel, precision, device, **variables), way)


@pytest.mark.heavy
@pytest.mark.skipif(not FSDP2_RUNS_ON_CPU, reason="this torch cannot run FSDP2 on the CPU")
def test_hybrid_sharding_on_four_ranks():
    assert_recorded_once(on_ranks(scenario, "torch", "hsdp", "32-true", "cpu", size=4))


def on_a_node(way):
    assert (os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_RANK"], dist.get_world_size()) == ("1", "0", 2)
    scenario(way, "ddp", "32-true", "cpu")


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["lightning", "accelerate", "trainer"])
def test_two_nodes_with_a_launcher_each(way):
    port = free_port()
    launchers = {
        "lightning": "torch.distributed.run --nnodes 2 --node-rank {} "
        f"--master-addr 127.0.0.1 --master-port {port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 2 "
        f"--machine_rank {{}} --main_process_ip 127.0.0.1 --main_process_port {port}",
    }
    launchers["trainer"] = launchers["accelerate"]
    worker = ["-m", "harness.ranks", __name__, "on_a_node", way]
    commands = [[sys.executable, "-m", *launchers[way].format(node).split(), *worker] for node in range(2)]
    assert_recorded_once(run_together([(command, environment()) for command in commands]), way)
