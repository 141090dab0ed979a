"""All else that users call, each beside the plain way to do the job, on a usual input and on ten times that.

Commands are timed as whole processes, start-up included.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from timing import interleave, show
from torch import nn
from torch.utils.data import DataLoader
from work import NARROW, build

import nanguard

SIZES = (1, 10)
NANGUARD = ("-m", "nanguard")
LOAD = """
import sys, torch
print(all(each.isfinite().all() for each in torch.load(sys.argv[1]).values()))
"""
COUNT_LINES = """
import collections, json, sys
print(collections.Counter(str(json.loads(line)["reasons"]) for line in open(sys.argv[1])))
"""
READ_STATISTICS = """
import json, sys, numpy
for name in sys.argv[1:]:
    print(all(numpy.isfinite(x).all() for each in json.load(open(name)).values() for x in each.values()))
"""
# As Pyro trains: with an optimizer for each parameter. It prints the time of its steps.
MANY_OPTIMIZERS = """
import sys, time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(int(sys.argv[1]) // 2)))
optimizers = [torch.optim.Adam([each], 1e-4) for each in model.parameters()]
for step in range(110):
    start = time.process_time() if step <= 10 else start
    model(torch.ones(4, 8)).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
print(time.process_time() - start)
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def compare(title, plain, ours, self_timed=False):
    times = interleave({"the plain way": plain, "nanguard": ours}, 0, 3, self_timed, warm_up=1)
    show(title, times, "the plain way")


def commands(title, plain, ours):
    compare(title, partial(python, *plain), partial(python, *ours))


def starts():
    for framework, package in [
        ("torch", "from nanguard import protect"),
        ("lightning.pytorch", "import lightning_nanguard"),
        ("accelerate", "import accelerate_nanguard"),
    ]:
        commands(
            f"{package}, to import {framework}",
            ("-c", f"import {framework}"),
            ("-c", f"import {framework}; {package}"),
        )
    Path("many.py").write_text(MANY_OPTIMIZERS)
    Path("start.py").write_text("import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()")
    commands("the launcher's start", ["start.py"], [*NANGUARD, "run", "start.py"])
    for count in (10 * size for size in SIZES):
        plain, ours = (partial(python, *before, "many.py", count) for before in ((), (*NANGUARD, "run")))
        compare(f"launched, {count} optimizers", lambda f=plain: float(f()), lambda f=ours: float(f()), True)


def files(size):
    torch.save({str(at): torch.randn(1024, 256) for at in range(100 * size)}, "model.pt")
    commands(f"check, {100 * size} MiB", ("-c", LOAD, "model.pt"), (*NANGUARD, "check", "model.pt"))

    model, folder = nn.Linear(4, 1), Path(f"logs{size}")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, log_dir=folder)
    guard.watch(lambda x: model(x).sum())(torch.full((2, 4), torch.nan)).backward()
    optimizer.step()
    guard.remove()
    log = next(folder.rglob("incidents.jsonl"))
    incident = json.loads(log.read_text().splitlines()[0])
    log.write_text("".join(json.dumps(incident | {"step": step}) + "\n" for step in range(2000 * size)))
    commands(f"report, {2000 * size} incidents", ("-c", COUNT_LINES, log), (*NANGUARD, "report", folder))

    feature = {"min": [-1.0] * 32, "max": [1.0] * 32, "mean": [0.0] * 32, "std": [0.5] * 32, "count": [100]}
    names = [f"stats{at}.json" for at in range(20 * size)]
    for name in names:
        Path(name).write_text(json.dumps(dict.fromkeys(("action", "state", "effort"), feature)))
    commands(
        f"stats check, {len(names)} files",
        ("-c", READ_STATISTICS, *names),
        (*NANGUARD, "stats", "check", *names),
    )


def functions(size):
    records = [{"x": x, "y": x[:1]} for x in torch.randn(10_000 * size, 16)]
    records[5]["x"] = torch.full((16,), torch.nan)
    loader = DataLoader(records, 64)

    def by_hand():
        return [(~batch["x"].isfinite().all(1) | ~batch["y"].isfinite().all(1)).nonzero() for batch in loader]

    compare(f"check_data, {len(records)} records", by_hand, partial(nanguard.check_data, loader))

    model, _ = build(NARROW["BatchNorm"], "cpu", torch.float32)
    batch = {"x": torch.randn(64 * size, 16), "y": torch.randn(64 * size, 1)}
    batch["y"][5] = torch.nan

    def detect_anomaly():
        with suppress(RuntimeError), torch.autograd.detect_anomaly():
            model(batch).backward()

    compare(f"explain, {64 * size} rows", detect_anomaly, partial(nanguard.explain, model, batch))


def tables():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            starts()
            for size in SIZES:
                files(size)
                functions(size)
        finally:
            os.chdir(before)
