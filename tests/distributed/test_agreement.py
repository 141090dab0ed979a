"""All ranks act alike: one scenario, with a fault on one rank, in every parallel set-up."""

import os
import sys
from functools import partial
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist

from harness.ranks import FSDP2_RUNS_ON_CPU, environment, free_port, on_ranks, run_together
from harness.scenario import assert_recorded_once, scenario

heavy = partial(pytest.param, marks=pytest.mark.heavy)
SETUPS = [
    ("torch", "ddp", "32-true"),
    *(heavy(way, "ddp", "32-true") for way in ("lightning", "accelerate", "trainer", "fabric")),
    *(
        heavy(way, parallel, "32-true")
        for way in ("torch", "lightning", "accelerate")
        for parallel in ("fsdp1", "fsdp2", "tp")
    ),
    # DeepSpeed, by pairs: each stage meets both frameworks and both precisions, and so do those each other.
    *(heavy("accelerate", f"zero{stage}", ("32-true", "bf16-true")[stage % 2]) for stage in range(4)),
    *(heavy("lightning", f"zero{stage}", ("bf16-true", "32-true")[stage % 2]) for stage in range(4)),
]


@pytest.mark.parametrize(("way", "parallel", "precision"), SETUPS)
def test_a_fault_on_one_rank(way, parallel, precision, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if device == "cpu" and parallel == "fsdp2" and not FSDP2_RUNS_ON_CPU:
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    if parallel in ("zero0", "zero3") and precision == "bf16-true" and version("deepspeed") == "0.17.6":
        pytest.skip("an unguarded run is no oracle on this DeepSpeed; see constraints-oldest.txt")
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
