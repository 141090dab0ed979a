import inspect
import random
import socket
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nanguard._diagnosis.history import STEPS_PER_RUN

from harness import batch_for
from harness.loop import Loop
from harness.tower import SEEN, Root, Tower, guilty_line, rows, see, seen, tower

TOWER_FILE = inspect.getfile(Root)


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_module_op_line_and_row(watch, reentrant, value, phase):
    loop = tower(Tower(reentrant), watch=watch)
    loop.step_on(rows(r5=value))
    cause = loop.cause
    assert (cause.phase, cause.op, cause.module, cause.samples) == (phase, "sqrt", "blocks.1", (5,))
    assert (cause.file, cause.line) == (TOWER_FILE, guilty_line(Root))
    message = str(loop.guard.incidents[0])
    assert f"tower.py:{cause.line} in " in message
    assert "forward:  return h.sqrt()" in message
    assert "row 5 of the batch" in message


def test_a_model_of_torchs_own_modules_gets_a_module_and_no_line():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False))
    nn.init.constant_(model[0].weight, 1.0)
    nn.init.constant_(model[1].weight, 1e9)
    loop = tower(model, watch=False)
    loop.step_on(rows(r1=1e33))
    assert (loop.cause.module, loop.cause.file, loop.cause.line) == ("1", None, None)


@pytest.mark.parametrize(("guilty", "most"), [((200,), 11), ((0,), 11), ((3, 77, 255), 32)])
def test_rows_are_found_in_about_log_batch_replays(guilty, most):
    model, calls = Tower(), seen()
    loop = Loop(model, loss=lambda x: (see(0), model(x).mean())[1])
    loop.step_on(rows(256, **{f"r{row}": -1 for row in guilty}))
    assert loop.cause.samples == guilty
    assert len(calls) - 1 <= most


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    names: list
    pixels: torch.Tensor


class Stored:
    """As graph libraries keep their tensors."""

    def __init__(self, **tensors):
        self.__dict__.update(store=tensors, parent=self)

    def __getattr__(self, name):
        return self.store[name] if name in self.store else object.__getattribute__(self, name)


class Slotted:
    __slots__ = ("pixels", "unset")

    def __init__(self, pixels):
        self.pixels = pixels


@pytest.mark.parametrize(
    ("pack", "unpack", "path"),
    [
        (lambda x: ((x,), {}), lambda x: x, "batch"),
        (lambda x: (((torch.ones(8), x), 7), {}), lambda batch, index: batch[1], "batch[1]"),
        (lambda x: ((torch.ones(8), x), {}), lambda y, x: x, "batch[1]"),
        (lambda x: ((), {"x": x}), lambda x: x, "batch['x']"),
        (lambda x: (({"a": [Pair(None, x)]},), {}), lambda batch: batch["a"][0].right, "batch['a'][0].right"),
        (lambda x: ((Sample(list("abcdefgh"), x),), {}), lambda batch: batch.pixels, "batch.pixels"),
        (lambda x: ((Stored(x=x),), {}), lambda batch: batch.x, "batch.store['x']"),
        (lambda x: ((Slotted(x),), {}), lambda batch: batch.pixels, "batch.pixels"),
        (lambda x: ((SimpleNamespace(a=Slotted(x)),), {}), lambda batch: batch.a.pixels, "batch.a.pixels"),
        (lambda x: ((x.numpy(),), {}), torch.as_tensor, "batch"),
    ],
)
def test_batches_of_any_shape(pack, unpack, path):
    model = Tower()
    loop = Loop(model, loss=lambda *args, **kwargs: model(unpack(*args, **kwargs)).mean())
    for value, expected in ((torch.nan, path), (-1, None)):
        args, kwargs = pack(rows(r6=value))
        loop.step_on(*args, **kwargs)
        assert (loop.cause.input, loop.cause.samples) == (expected, (6,))
    assert f"NaN in {path} at [6, 1]" in str(loop.guard.incidents[0])


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), random.random, np.random.rand, np.random.randn]
)
@pytest.mark.parametrize("clean_steps", [0, 1, 2, 3])
def test_the_replay_draws_what_the_step_drew(draw, clean_steps):
    model, draws = Tower(), seen()
    loop = Loop(model, loss=lambda x: (see(draw()), model(x).mean())[1])
    for _ in range(clean_steps):
        loop.step_on(rows())
    draws.clear()
    loop.step_on(rows(r1=-1))
    assert len(draws) > 1
    assert set(draws) == {draws[0]}
    assert draw() != draws[0]


@pytest.mark.parametrize("draw", [random.random, np.random.randn])
def test_a_stream_that_the_step_takes_up_late_is_owned_up_to_once(draw):
    model, draws = Tower(), seen()
    loop = Loop(model, loss=lambda x, late: (late and see(draw()), model(x).mean())[1])
    for _ in range(4):
        loop.step_on(rows(), late=False)
    loop.step_on(rows(r1=-1), late=True)
    assert "the replay drew other numbers" in loop.cause.hint
    draws.clear()
    loop.step_on(rows(r1=-1), late=True)
    assert "other numbers" not in loop.cause.hint
    assert len(draws) > 1 == len(set(draws))


def test_the_replay_runs_under_the_steps_autocast():
    model = nn.Linear(3, 3)
    nn.init.constant_(model.weight, 100.0)
    loop = Loop(model, loss=lambda x: model(x).float().square().mean())
    with torch.autocast("cpu", torch.float16):
        loss = loop.loss(rows(r4=5000))
    loss.backward()
    loop.optimizer.step()
    assert (loop.cause.op, loop.cause.samples) == ("addmm", (4,))
    assert "float16" in loop.cause.hint


def test_a_step_that_writes_to_its_batch_is_replayed_from_a_copy():
    model = Tower()
    loop = Loop(model, loss=lambda batch: model(batch.pop("x").neg_()).mean())
    loop.step_on({"x": -rows()})
    loop.step_on({"x": -rows(r2=-1)})
    assert (loop.cause.line, loop.cause.samples) == (guilty_line(Root), (2,))


def test_a_fault_that_does_not_come_back_may_be_the_hardware():
    model, _ = Tower(), seen()
    loop = Loop(model, loss=lambda x: (see(), model(x).mean() * (torch.nan if len(SEEN) == 1 else 1.0))[1])
    loop.step_on(rows())
    assert (loop.cause.phase, loop.cause.line, loop.cause.samples) == (None, None, ())
    assert f"(rank 0, host {socket.gethostname()}, device cpu): it may be the hardware" in loop.cause.hint


@pytest.mark.heavy
def test_the_budget_thins_repeats_and_still_explains_a_new_fault():
    model, calls = Tower(), seen()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.0), lambda x: (see(0), model(x).mean())[1])

    def replays_in(steps):
        calls.clear()
        for step in range(steps):
            loop.step_on(rows(r1=-1) if step % 3 == 0 else rows())
        return len(calls) - steps

    assert replays_in(300) <= 33
    assert 1 <= replays_in(3 * STEPS_PER_RUN) <= 4
    assert loop.cause is None
    loop.step_on(rows(r4=0))
    assert (loop.cause.phase, loop.cause.samples) == ("backward", (4,))


def test_a_constant_that_reaches_the_loss_names_no_line():
    model = Tower()
    loop = Loop(
        model, loss=lambda x: F.nll_loss(model(x).masked_fill(x > 1, -torch.inf), torch.ones(8).long())
    )
    loop.step_on(rows(r3=2))
    assert (loop.cause.line, loop.cause.samples) == (None, (3,))
    assert "test_replay.py" in loop.cause.hint


def test_no_batch_outlives_its_verdict():
    loop, batch = Loop().run(None), batch_for(1)
    loss = loop.loss(batch)
    loss.backward()
    loop.optimizer.step()
    reference = weakref.ref(batch["y"])
    del batch
    assert reference() is None
