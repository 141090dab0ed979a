"""The core needs no extension, and an extension that is off is not imported."""

import re
import shutil
import sys
from pathlib import Path

import nanguard

from harness.processes import run_together
from harness.ranks import environment, free_port

PACKAGE = Path(nanguard.__file__).parent
ALONE = """
import os
import torch
import torch.distributed as dist
from nanguard._core.attachment import Attachment
from nanguard._core.guard import GuardState, Origin
from nanguard._options import Options

assert os.path.samefile(os.path.dirname(__import__("nanguard").__file__), "nanguard")
size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
if size > 1:
    dist.init_process_group("gloo")

def train(steps, guarded):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if size > 1 else model
    optimizer, state = torch.optim.Adam(model.parameters()), GuardState(Options(), Origin.PROTECT)
    if guarded:
        Attachment(state, [model], [optimizer], advice="", follows=[model])
    for step in steps:
        x = torch.randn(4, 2, generator=torch.Generator().manual_seed(10 * step + rank))
        x[0, 0] = torch.nan if (step, rank) == (2, size - 1) else x[0, 0]
        optimizer.zero_grad()
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert state.counters.skipped_steps == guarded
    return list(model.state_dict().values())

assert all(map(torch.equal, train(range(5), True), train([0, 1, 3, 4], False)))
"""
IMPORTED = """
import sys, torch, nanguard
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
nanguard.protect(model, optimizer, diagnose=False)
for value in (1.0, torch.nan):
    model(torch.full((2,), value)).sum().backward()
    optimizer.step()
print("imported", *(each.__file__ for name, each in sys.modules.items() if name.startswith("nanguard")))
"""


def test_it_skips_bitwise_with_every_other_folder_deleted():
    gone = ("_diagnosis", "_extensions", "_api", "_launch", "_checkpoints", "_cli", "stats", "sb3")
    shutil.copytree(PACKAGE, "nanguard", ignore=shutil.ignore_patterns(*gone))
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    places = [{"WORLD_SIZE": size, "RANK": rank} for size, rank in ((1, 0), (2, 0), (2, 1))]
    run_together([([sys.executable, "-c", ALONE], environment(**group, **each)) for each in places])


def test_an_option_that_is_off_imports_nothing():
    (output,) = run_together([([sys.executable, "-c", IMPORTED], environment())])
    files = [Path(each) for each in output.partition("imported ")[2].splitlines()[0].split()]
    parts = {part.removesuffix(".py") for each in files for part in each.relative_to(PACKAGE).parts}
    assert "_core" in parts
    assert not parts & {"_diagnosis", "rollback", "spikes", "drop", "skip_errors", "repairer", "backup"}
    assert sum(each.read_text().count("\n") for each in files) < 10_000


def test_the_core_is_small_and_names_no_extension():
    text = "".join(each.read_text() for each in (PACKAGE / "_core").glob("*.py"))
    assert text.count("\n") <= 4800
    assert not re.findall(r"_extensions|_diagnosis|diagnoser|repair|spike|skip_errors", text)
