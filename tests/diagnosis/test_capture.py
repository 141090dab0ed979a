"""A capture brings the same NaN back, on another model and in another process."""

import argparse
import dataclasses
import enum
import random
import resource
import signal
import subprocess
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from transformers import BatchEncoding, Trainer

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard

from harness import noisy_model
from harness.in_trainer import arguments
from harness.noisy_model import build, rows
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.records import Lit, Net, Records, lightning_trainer


def train(model=None, extra=None, **options):
    """Returns the guard, and what each step computed."""
    model, seen = model or build(0), []
    random.seed(0)  # with some draws the first step's search for rows spends the whole budget
    np.random.seed(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer, **{"capture": 2, "log_dir": "logs", **options})

    @guard.watch
    def loss_of(x, shift, extra):
        found = rows(model, x, shift)
        return found.square().mean(), found.detach()

    data = torch.randn(10_000, 4)
    for step in range(8):
        optimizer.zero_grad()
        loss, found = loss_of(data[step * 16 :][:16], shift=-0.5 if step in (3, 5, 6) else 50.0, extra=extra)
        seen.append(found)
        loss.backward()
        optimizer.step()
    return guard, seen


def assert_equal(first, second):
    assert first.isnan().any()
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"diagnose": False}, {"policy": "zero"}, {"log_dir": None}])
def test_the_first_bad_steps_come_back_bitwise(options):
    guard, seen = train(**options)
    *captured, last = guard.incidents
    assert last.capture is None
    folder = Path(options.get("log_dir", "logs") or "", "nanguard_captures").absolute()
    assert sorted(folder.iterdir()) == [folder / "step-3.pt", folder / "step-5.pt"]
    for incident in captured:
        model = build(1).eval()
        (x,), kwargs = nanguard.load_capture(Path(incident.capture), model)
        assert_equal(rows(model, x, kwargs["shift"]), seen[incident.step])
        assert f"nanguard.load_capture({incident.capture!r}, model)" in str(incident)
        assert Path(incident.capture).stat().st_size < 40_000  # without the data that x is a view of
        assert (incident.cause is None) == ("diagnose" in options)


@pytest.mark.heavy
def test_it_comes_back_in_another_process():
    guard, seen = train()
    subprocess.run([sys.executable, noisy_model.__file__, guard.incidents[0].capture], check=True)
    assert_equal(torch.load("rows.pt"), seen[3])


def test_a_second_run_keeps_the_first_ones_files():
    assert [Path(train(capture=1)[0].incidents[0].capture).name for _ in range(2)] == [
        "step-3.pt",
        "step-3-2.pt",
    ]


def test_a_log_folder_may_be_a_url():
    guard, seen = train(log_dir="memory://captures-test")
    model = build(1)
    (x,), kwargs = nanguard.load_capture(guard.incidents[0].capture, model)
    assert_equal(rows(model, x, kwargs["shift"]), seen[3])


def test_a_full_disk_costs_only_the_capture(said):
    model, plain = build(0), build(0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        guard, _ = train(model, log_dir=None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [(each.capture, each.cause.op) for each in guard.incidents] == [(None, "log")] * 3
    assert list(Path("nanguard_captures").iterdir()) == []
    assert sum("could not save a capture" in line for line in said()) == 1
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    train(plain, capture=None)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


Pair = namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "A B")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: torch.Size
    mode: Mode


class Graph:
    made = 0

    def __init__(self):
        Graph.made += 1
        self.edges, self.itself = np.arange(6, dtype=np.uint16).reshape(2, 3).T, self


def test_arguments_keep_their_types_and_no_constructor_runs(said):
    class Local:
        def __init__(self):
            self.x = torch.ones(2)

    same = {
        "pair": Pair(b"\x00", {1, 2}),
        "frozen": Frozen(torch.Size([2]), Mode.B),
        "ordered": OrderedDict([((1, 2), np.float32(0.5)), ("dtype", torch.half)]),
        "settings": argparse.Namespace(name="x\n", rate=None),
        "encoding": BatchEncoding({"input_ids": [[1, 2]]}),
    }
    others = {
        "graph": Graph(),
        "local": Local(),
        "function": print,
        "leaf": torch.ones(1, requires_grad=True),
    }
    path, made = train(extra=same | others)[0].incidents[0].capture, Graph.made
    assert torch.load(path, weights_only=True)["step"] == 3
    extra = nanguard.load_capture(path, build(1))[1]["extra"]
    assert {key: (type(extra[key]), extra[key]) for key in same} == {k: (type(v), v) for k, v in same.items()}
    assert (type(extra["graph"]), Graph.made) == (Graph, made)
    np.testing.assert_array_equal(extra["graph"].edges, others["graph"].edges, strict=True)
    assert (extra["local"].x.tolist(), extra["function"], extra["leaf"].requires_grad) == ([1, 1], None, True)
    assert any("Local is not imported" in line for line in said())
    assert any("builtin_function_or_method could not be stored" in line for line in said())


def test_a_wrong_file_or_model_is_refused_and_changes_nothing():
    path = train()[0].incidents[0].capture
    stored, model = torch.load(path), build(1)
    Path("cut.pt").write_bytes(Path(path).read_bytes()[:-100])
    torch.save(model, "pickled.pt")
    torch.save(model.state_dict(), "weights.pt")
    torch.save(stored | {"version": 2}, "newer.pt")
    torch.save(stored | {"arguments": ("nonsense", [])}, "edited.pt")
    for name, message in {
        "cut.pt": "is damaged",
        "pickled.pt": "is not a capture",
        "weights.pt": "is not a capture",
        "newer.pt": "format version 2.*upgrade",
        "edited.pt": "is damaged",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            nanguard.load_capture(name, model)
    with pytest.raises(FileNotFoundError):
        nanguard.load_capture("absent.pt", model)
    with pytest.raises(TypeError, match="not OrderedDict"):
        nanguard.load_capture(path, model.state_dict())
    model[4] = nn.Linear(64, 2, bias=False)
    with pytest.raises(ValueError, match=r"the model lacks 4.bias, 4.weight is \[2, 64\], and was \[1, 64\]"):
        nanguard.load_capture(path, model)
    assert torch.equal(model[0].weight, build(1)[0].weight)


def test_no_watched_function_no_capture(said):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, capture=1)
    model(torch.full((2, 2), torch.nan)).sum().backward()
    optimizer.step()
    assert guard.incidents[0].capture is None
    assert any("is not captured" in line for line in said())


def test_the_micro_batch_with_the_bad_gradient_is_the_one_saved(said):
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, capture=1, policy="raise")
    loss_of = guard.watch(lambda x: model(x).abs().sqrt().sum())
    for value in (1.0, 0.0, 2.0):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(torch.full((2, 2), value))
        loss.backward()
    with pytest.raises(nanguard.NonFiniteError, match="load_capture") as raised:
        optimizer.step()
    (x,), _ = nanguard.load_capture(raised.value.incident.capture, nn.LazyLinear(1, bias=False))
    assert not x.any()
    assert "torch.autocast('cpu', torch.bfloat16)" in said()[-1]


def test_lightning_gives_the_arguments_of_training_step():
    guard, trained, module = NanGuard(capture=1), Lit(), Lit()
    lightning_trainer(guard, max_steps=6).fit(trained, DataLoader(Records("forward"), 8))
    args, kwargs = nanguard.load_capture(guard.incidents[0].capture, module)
    assert module.training_step(*args, **kwargs).isnan()
    assert module.net.weight.item() == trained.net.weight.item() != 1


def test_the_trainer_gives_the_arguments_of_compute_loss_with_the_new_model():
    trainer = Trainer(Net(), arguments(gradient_accumulation_steps=2), train_dataset=Records("forward"))
    guard = NanGuardPlugin(capture=1).attach(trainer)
    trainer.train()
    assert Path(guard.incidents[0].capture).parent == Path("out/nanguard_captures").absolute()
    fresh = Trainer(Net(), arguments())
    args, kwargs = nanguard.load_capture(guard.incidents[0].capture, fresh.model)
    assert args[0] is fresh.model
    assert fresh.compute_loss(*args, **kwargs).isnan()


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    wrappers = [lambda net: FullyShardedDataParallel(net, device_id=torch.device("cpu"))]
    wrappers += [lambda net: fully_shard(net, mesh=init_device_mesh("cpu", (2,)))] * FSDP2_RUNS_ON_CPU
    for wrap in wrappers:
        model = wrap(build(0))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = nanguard.protect(model, optimizer, capture=1, log_dir="logs")
        loss_of = guard.watch(lambda x, shift, model=model: rows(model, x, shift).mean())
        for shift in (-50.0 if dist.get_rank() else 50.0, 50.0):
            optimizer.zero_grad()
            loss_of(torch.randn(4, 4), shift).backward()
            optimizer.step()
        (incident,), whole = guard.incidents, build(1)
        args, _ = nanguard.load_capture(incident.capture, whole)
        assert args[1] == -50
        torch.testing.assert_close(whole.state_dict(), build(0).state_dict(), rtol=0, atol=0)


@pytest.mark.heavy
def test_a_sharded_model_is_captured_whole():
    on_ranks(sharded)
