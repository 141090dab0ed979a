import inspect
import random
import socket
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from nanguard._diagnosis.budget import STEPS_PER_RUN
from nanguard._diagnosis.live import STEPS

from harness import Net, assert_same, batch_for
from harness.loop import Loop


def guilty_line(function):
    lines, first = inspect.getsourcelines(function)
    return next(number for number, text in enumerate(lines, first) if "# guilty" in text)


class Root(nn.Module):
    def forward(self, h):
        return h.sqrt()  # guilty


class Tower(nn.Module):
    """A negative input fails in forward, and a zero in backward."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.weight, self.blocks = nn.Parameter(torch.ones(3)), nn.Sequential(nn.Identity(), Root())
        self.reentrant = reentrant

    def forward(self, x):
        h = x * self.weight
        return (
            self.blocks(h)
            if self.reentrant is None
            else checkpoint(self.blocks, h, use_reentrant=self.reentrant)
        )


def rows(size=8, **values):
    x = torch.ones(size, 3)
    for row, value in values.items():
        x[int(row[1:]), 1] = value
    return x


def tower(model=None, **options):
    model = model or Tower()
    return Loop(model, loss=lambda x: model(x).mean(), **options)


def is_under_a_tracer():
    return torch.utils._python_dispatch._get_current_dispatch_mode() is not None


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_module_op_line_and_row(watch, reentrant, value, phase):
    loop = tower(Tower(reentrant), watch=watch)
    loop.step_on(rows(r5=value))
    cause = loop.cause
    assert (cause.phase, cause.op, cause.module, cause.samples) == (phase, "sqrt", "blocks.1", (5,))
    assert (cause.file, cause.line) == (__file__, guilty_line(Root))
    message = str(loop.guard.incidents[0])
    assert f"test_diagnosis.py:{cause.line} in " in message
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
    model, calls = Tower(), []
    loop = Loop(model, loss=lambda x: (calls.append(0), model(x).mean())[1])
    loop.step_on(rows(256, **{f"r{row}": -1 for row in guilty}))
    assert loop.cause.samples == guilty
    assert len(calls) - 1 <= most


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    names: list
    pixels: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack", "path"),
    [
        (lambda x: ((x,), {}), lambda x: x, "batch"),
        (lambda x: (((torch.ones(8), x), 7), {}), lambda batch, index: batch[1], "batch[1]"),
        (lambda x: ((torch.ones(8), x), {}), lambda y, x: x, "batch[1]"),
        (lambda x: ((), {"x": x}), lambda x: x, "batch['x']"),
        (lambda x: (({"a": [Pair(None, x)]},), {}), lambda batch: batch["a"][0].right, "batch['a'][0].right"),
        (lambda x: ((Sample(list("abcdefgh"), x),), {}), lambda batch: batch.pixels, "batch.pixels"),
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
    model, draws = Tower(), []
    loop = Loop(model, loss=lambda x: (draws.append(draw()), model(x).mean())[1])
    for _ in range(clean_steps):
        loop.step_on(rows())
    draws.clear()
    loop.step_on(rows(r1=-1))
    assert len(draws) > 1
    assert set(draws) == {draws[0]}
    assert draw() != draws[0]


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


def test_a_replay_leaves_no_trace():
    def train(diagnose):
        model, generator, total = Net(), torch.Generator().manual_seed(1), torch.zeros(())
        model.outputs, model.calls, model.inside = [], 0, torchmetrics.CatMetric()
        outside, teacher = torchmetrics.MeanMetric(), nn.BatchNorm1d(4)

        def loss(batch):
            model.calls += 1
            model.outputs.append(model.calls)
            total.add_(torch.rand((), generator=generator))
            model.inside.update(batch["y"].sum())
            outside(batch["y"].sum())
            teacher(batch["x"])
            model.gain.data = model.gain.data * 0.5
            return model(batch)

        nn.init.zeros_(model.first.weight), nn.init.zeros_(model.last.weight)
        loop = Loop(model, loss=loss, diagnose=diagnose).run(None, "nan")
        assert not any(parameter.grad.any() for parameter in model.parameters())
        kept = {"inside": model.inside.compute(), "outside": outside.compute(), "total": total}
        kept |= {"generator": generator.get_state(), "gain": model.gain.data, **teacher.state_dict()}
        return loop, kept | {"calls": model.calls, "outputs": model.outputs, "updates": outside.update_count}

    (loop, diagnosed), (_, plain) = train(True), train(False)
    assert loop.cause.samples == (3,)
    assert_same(diagnosed, plain)


def test_a_fault_that_does_not_come_back_may_be_the_hardware():
    model, once = Tower(), iter([torch.nan])
    loop = Loop(model, loss=lambda x: model(x).mean() * next(once, 1.0))
    loop.step_on(rows())
    assert (loop.cause.phase, loop.cause.line, loop.cause.samples) == (None, None, ())
    assert f"(rank 0, host {socket.gethostname()}, device cpu): it may be the hardware" in loop.cause.hint


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, KeyError])
def test_a_failure_in_the_replay_costs_only_the_explanation(error):
    model = Net()

    def loss(batch):
        result = model(batch)
        if is_under_a_tracer():
            raise error("no room")
        return result

    loop = Loop(model, loss=loss).run(None)
    before = loop.state
    loop.run("input")
    assert_same(loop.state, before)
    assert loop.cause.line is None
    assert f"diagnosis failed with {error.__name__}" in loop.cause.hint
    assert not is_under_a_tracer()


def outside_the_model(model, batch):
    ratio = (model(batch[0]) * batch[1]).exp()  # guilty
    return ratio.clamp(max=9).mean()


def test_a_fault_outside_an_unwatched_model_is_traced_when_it_recurs():
    def train(diagnose):
        model = Tower()
        loop = Loop(
            model, loss=lambda *batch: outside_the_model(model, batch), watch=False, diagnose=diagnose
        )
        for step in range(8):
            loop.step_on(rows(), 500 if step in (1, 5) else 1)
            assert not is_under_a_tracer()
        return loop

    loop = train(diagnose=True)
    first, second = (incident.cause for incident in loop.guard.incidents)
    assert first.line is None
    assert "traced live" in first.hint
    assert (second.op, second.line) == ("exp", guilty_line(outside_the_model))
    assert_same(loop.state, train(diagnose=False).state)


def test_live_tracing_ends_by_itself_and_keeps_no_tensor_alive():
    model, traced = Tower(), []

    def loss(scale):
        result = outside_the_model(model, (rows(), scale))
        storage = weakref.ref(torch.full((4,), torch.nan).untyped_storage())
        assert storage() is None
        traced.append(is_under_a_tracer())
        return result

    loop = Loop(model, loss=loss, watch=False)
    for scale in [500] + [1] * (STEPS + 3):
        loop.step_on(scale)
    assert traced == [False] + [True] * STEPS + [False] * 3
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_function_that_runs_backward_itself_is_never_replayed():
    model, calls = Tower(), []
    loop = Loop(
        model, loss=lambda x: (calls.append(0), loss := model(x).mean(), loss.backward(), loss.detach())[3]
    )
    for _ in range(2):
        loop.loss(rows(r1=-1))
        loop.optimizer.step()
    assert len(calls) == 2
    assert "runs backward itself" in loop.guard.incidents[0].cause.hint
    assert loop.cause.line == guilty_line(Root)


def test_the_budget_thins_repeats_and_still_explains_a_new_fault():
    model, calls = Tower(), []
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), 0.0), lambda x: (calls.append(0), model(x).mean())[1]
    )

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
    assert "test_diagnosis.py" in loop.cause.hint


def test_no_batch_outlives_its_verdict():
    loop, batch = Loop().run(None), batch_for(1)
    loss = loop.loss(batch)
    loss.backward()
    loop.optimizer.step()
    reference = weakref.ref(batch["y"])
    del batch
    assert reference() is None
