"""``nanguard run`` on two ranks, whoever starts them."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from harness import Job, assert_same, run
from harness.launched import NANGUARD_RUN, incidents_in, said_in
from harness.ranks import FSDP2_RUNS_ON_CPU, environment, free_port, on_ranks, run_together
from harness.unedited import batches, fit, net, state

pytestmark = pytest.mark.heavy


def wrapped_late(**data):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4))
    return fit(DistributedDataParallel(model), optimizer, batches(**data))


def sharded_optimizer(**data):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for x, y in batches(**data):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    return state(model, optimizer.optim)


def averaged_by_hand(bad=(), left_out=()):
    """Only one rank's loss is bad, and no gradient."""
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    for index, (x, y) in enumerate(batches()):
        if index not in left_out:
            optimizer.zero_grad()
            (mse_loss(model(x), y) + (torch.inf if index in bad and dist.get_rank() else 0)).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
    return state(model, optimizer)


def plain_loops():
    for loop in wrapped_late, sharded_optimizer, averaged_by_hand:
        assert_same(loop(bad=[1, 4]), loop(left_out=[1, 4]))
    if dist.get_rank():  # a probe, of which the other rank knows nothing
        model = net()
        fit(model, torch.optim.SGD(model.parameters(), 0.1), batches(bad=[2]))
        assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_plain_loops():
    on_ranks(plain_loops, python=NANGUARD_RUN)
    assert [each["ranks"] for each in incidents_in()] == [[1]] * 7


def on_a_backend_that_does_not_count():
    """No backend on the CPU lacks sequence numbers, so gloo is made to answer as MPI does."""

    def refuse(_):
        raise RuntimeError("Backend mpi does not yet support sequence numbers")

    dist.ProcessGroup._get_sequence_number_for_group, dist.get_backend = refuse, lambda *_: "mpi"
    assert_same(wrapped_late(bad=[1, 4]), wrapped_late(left_out=[1, 4]))
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(bad=[2]):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_backend_without_sequence_numbers():
    first, _ = on_ranks(on_a_backend_that_does_not_count, python=NANGUARD_RUN)
    assert first.count("the mpi backend does not show whether this loop averages gradients by hand") == 1


def parallel(way, *kinds):
    for kind in kinds:
        job = Job(faults={0: "input", 3: "nan"}, faulty_rank=1, parallel=kind, schedule=way != "torch")
        oracle = replace(job.without_bad_steps(), faults={})
        assert_same(run(way, job, guarded=False), run(way, oracle, guarded=False))


@pytest.mark.parametrize(
    ("way", "kinds", "variables"),
    [
        ("torch", ["ddp", "fsdp1", *["fsdp2"] * FSDP2_RUNS_ON_CPU], {}),
        ("accelerate", ["zero2"], {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "false"}),
    ],
)
def test_sharding(way, kinds, variables):
    first, second = on_ranks(parallel, way, *kinds, python=NANGUARD_RUN, **variables)
    assert len(incidents_in()) == 2 * len(kinds)
    without_labels = (re.sub(r"^run \d+ \(.*?\): ", "", line) for line in said_in(first))
    assert {line.split()[0] for line in without_labels} == {"guarding", "skipped", "summary:"}
    assert not said_in(second)


LOOP = """
import os, sys, torch, torch.distributed as dist
from harness.unedited import batches, fit, net

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net())
    fit(model, torch.optim.Adam(model.parameters()), batches(bad=[0]))
    torch.save(model.state_dict(), f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    work(int(os.environ["RANK"])) if "RANK" in os.environ else torch.multiprocessing.spawn(work, nprocs=2)
"""
LIGHTNING = """
import os, sys, torch, lightning
from harness.unedited import batches, net

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()
    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
    def train_dataloader(self):
        os.environ.update(RANK=str(self.global_rank), WORLD_SIZE="2")
        return torch.utils.data.DataLoader(batches(bad=[0]), batch_size=None)
    def on_train_end(self):
        torch.save(self.state_dict(), f"{self.global_rank}.pt")

if __name__ == "__main__":
    settings = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "use_distributed_sampler": False}
    lightning.Trainer(strategy=sys.argv[1], **settings).fit(Module())
"""
TORCHRUN = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"


@pytest.mark.parametrize(
    ("script", "command"),
    [
        (LOOP, "nanguard run train.py"),
        (LOOP, f"{TORCHRUN} -m nanguard run train.py"),
        (LOOP, f"nanguard run -m {TORCHRUN} train.py"),
        (LIGHTNING, "nanguard run train.py ddp"),
        (LIGHTNING, "nanguard run train.py ddp_spawn"),
    ],
    ids=["spawn", "under torchrun", "around torchrun", "lightning", "lightning spawn"],
)
def test_the_processes_that_a_script_or_torchrun_starts(script, command):
    Path("train.py").write_text(script)
    port = free_port()
    words = [sys.executable, "-m", *command.format(port=port).split()]
    (output,) = run_together([(words, environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=port))])
    assert all(each.isfinite().all() for rank in "01" for each in torch.load(f"{rank}.pt").values())
    assert [(each["step"], each["ranks"], each["cause"]["samples"]) for each in incidents_in()] == [
        (0, [1], [3])
    ]
    assert [line.split()[0] for line in said_in(output)] == ["guarding", "skipped", "summary:"]
