"""Ranks end with exit code 0, though one of gloo's threads has not finished when the script does."""

import sys

import pytest

from harness.ranks import environment, free_port, run_together

# The end brings about what a busy machine does by chance: a thread of gloo is the last owner of a tensor, and
# does not get the GIL, which it needs to free that, before the script is over.
SCRIPT = """
import os
import sys
import time

import torch
import torch.distributed as dist

import nanguard

if sys.platform == "linux":  # on one core, where a thread that wakes up has to wait for its turn
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
guard = nanguard.protect(model, optimizer)
model(torch.ones(2, 4)).sum().backward()
optimizer.step()
guard.remove()
print("trained", flush=True)

sys.setswitchinterval(60)
time.sleep(0.2 * dist.get_rank())
dist.all_reduce(torch.ones(1), async_op=True)
end = time.monotonic() + 1
while time.monotonic() < end:
    pass
"""


@pytest.mark.heavy
def test_a_late_thread_of_gloo_does_not_abort_the_process():
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [([sys.executable, "-c", SCRIPT], environment(RANK=rank, **shared)) for rank in range(2)]
    assert [output.splitlines()[-1] for output in run_together(ranks)] == ["trained"] * 2
