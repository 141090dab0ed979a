"""A replay changes nothing that the user owns, and is not tried where it would."""

import gc
import itertools
import queue
import random
import sys
import threading
import warnings
import weakref
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from harness import Net, assert_same
from harness.loop import Loop
from harness.tower import SEEN, Tower, is_under_a_tracer, rows, see, seen, tower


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


class Slots:
    __slots__ = ("count",)


class Books:
    """Keeps state in every way that a replay has to put back."""

    def __init__(self):
        self.count, self.slots, self.recent = 0, Slots(), deque(maxlen=3)
        self.nested = {"train": defaultdict(list), "deep": [SimpleNamespace(counts=Counter())]}
        self.table, self.total, self.raw = np.zeros(3), torch.zeros(2), bytearray(1)
        self.train_sums, self.lock = {"loss": 0}, threading.Lock()
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.legacy, self.torch = np.random.RandomState(0), torch.Generator().manual_seed(0)
        self.slots.count = 0

    @property
    def deep(self):
        return self.nested["deep"]

    def write(self, stage="train"):
        with self.lock:
            self.count += 1
        self.slots.count += 1
        self.recent.append(self.count)
        self.nested[stage][self.count].append(1)
        self.deep[0].counts["calls"] += 1
        getattr(self, f"{stage}_sums")["loss"] += 1
        self.table[1:] += self.python.random() + self.numpy.random() + self.legacy.randn()
        self.total.numpy()[0] += 1
        self.total[1] += torch.rand((), generator=self.torch)
        self.raw[0] += 1

    def read(self):
        self.write()
        plain = self.count, self.slots.count, self.recent, self.nested, self.train_sums, self.raw
        return *plain, self.table.tolist(), self.total.tolist()


def through_the_model(model, books):
    model.blocks[0].books = books
    return lambda x: (model.blocks[0].books.write(), model(x).mean())[1], ()


def through_a_parameter(model, books):
    model.weight.books = books
    return lambda x: (model.weight.books.write(), model(x).mean())[1], ()


def through_a_backward_hook(model, books):
    model.weight.register_hook(lambda gradient: books.write())
    return lambda x: model(x).mean(), ()


def through_the_owner(model, books):
    class Learner:
        def loss(self, x):
            self.books().write()
            return model(x).mean()

    learner = Learner()
    learner.books = weakref.ref(books)
    return learner.loss, ()


def through_a_closure(model, books):
    return lambda x: (books.write(), model(x).mean())[1], ()


def through_a_partial(model, books):
    return partial(lambda x, held: (held[0].write(), model(x).mean())[1], held=[books]), ()


def through_an_argument(model, books):
    return lambda x, extra: (extra["books"].write(), model(x).mean())[1], ({"books": books},)


@pytest.mark.parametrize("route", [value for name, value in globals().items() if name.startswith("through_")])
def test_what_the_step_reaches_is_put_back(route):
    def train(diagnose):
        model, books = Tower(), Books()
        loss, extra = route(model, books)
        loop = Loop(model, loss=loss, diagnose=diagnose)
        for batch in (rows(), rows(r5=0), rows()):
            loop.step_on(batch, *extra)
        return loop, books.read()

    (loop, diagnosed), (_, plain) = train(True), train(False)
    assert (loop.cause.op, loop.cause.samples) == ("sqrt", (5,))
    assert diagnosed == plain


def test_rebound_cells_class_lists_and_new_hooks_are_put_back():
    calls = 0

    class Counting(Tower):
        history = []  # noqa: RUF012

        def forward(self, x):
            nonlocal calls
            calls += 1
            self.history.append(calls)
            self.weight.register_hook(see)
            return super().forward(x)

    loop, hooks_run = tower(Counting()), seen()
    loop.step_on(rows(r2=-1))
    assert loop.cause.samples == (2,)
    hooks_run.clear()
    loop.step_on(rows())
    assert (calls, Counting.history, len(hooks_run)) == (2, [1, 2], 2)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (itertools.count, next),
        (lambda: (n for n in range(9)), next),
        (queue.Queue, lambda it: (it.put(0), it.qsize() - 1)[1]),
        (lambda: open("played", "w"), lambda it: (it.write("."), it.tell() - 1)[1]),  # noqa: SIM115
    ],
)
def test_a_step_that_uses_what_cannot_be_put_back_is_judged_by_its_batch(make, use):
    model, thing = Tower(), make()
    loop = Loop(model, loss=lambda x: (use(thing), model(x).mean())[1])
    loop.step_on(rows(r3=torch.nan))
    assert use(thing) == 1
    assert (loop.cause.input, loop.cause.samples) == ("batch", (3,))
    assert "whose state could not be put back" in loop.cause.hint
    assert sys.getprofile() is None


def test_what_the_step_does_not_use_is_no_obstacle():
    model = Tower()
    model.loader, model.dataset = itertools.count(), [[0]] * 10**6
    loop = tower(model)
    loop.step_on(rows(r3=-1))
    assert (loop.cause.op, loop.cause.samples) == ("sqrt", (3,))


class Turns(SimpleNamespace):
    __module__ = "nanguard"  # so that a replay does not stop at the queues


TURNS = Turns(asked=queue.Queue(), done=queue.Queue())


@pytest.mark.parametrize("shared", [False, True])
def test_another_thread_keeps_its_work_and_its_warnings(shared):
    model, actor, played = Tower(), Tower(), seen()
    actor.frames = []
    model.frames = actor.frames if shared else []

    def act():
        while TURNS.asked.get():
            actor.frames.append(actor(rows()))
            warnings.warn("from the actor", stacklevel=1)
            see()
            TURNS.done.put(True)

    def loss(x):
        TURNS.asked.put(True)
        TURNS.done.get()
        return model(x).mean() * len(model.frames[:0] or [0])

    thread, loop = threading.Thread(target=act, daemon=True), Loop(model, loss=loss)
    thread.start()
    with pytest.warns(UserWarning, match="from the actor") as heard:
        loop.step_on(rows(r3=-1))
    TURNS.asked.put(False)
    thread.join()
    assert len(actor.frames) == len(played) == len(heard)
    assert "another thread" in loop.cause.hint if shared else loop.cause.samples == (3,)


def test_a_kernel_that_adds_to_the_gradients_does_not_in_a_replay():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            SEEN[0][:] += 1  # a pointer to the gradient, which no op and no object of the step's shows
            return gradient

    def train(diagnose):
        model = Tower()
        model.spare = nn.Parameter(torch.zeros(2))
        model.spare.grad = torch.zeros(2)
        seen().append(model.spare.grad.numpy())
        loop = Loop(model, loss=lambda x: Fused.apply(model(x)).mean(), policy="zero", diagnose=diagnose)
        loop.loss(rows(r1=0)).backward()
        loop.optimizer.step()
        return loop

    loop = train(True)
    assert loop.cause.op == "sqrt"
    assert_same(loop.state, train(False).state)


def slope_by_jvp(model, x):
    return torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]


def slope_by_backward(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("slope", [slope_by_jvp, slope_by_backward])
def test_a_derivative_in_the_loss_is_survived(slope, watch):
    def train(*batches):
        model = Tower()
        loop = Loop(model, loss=lambda x: slope(model, x).square().mean(), watch=watch)
        for batch in batches:
            loop.step_on(batch)
        return loop

    loop = train(rows(), rows(r2=torch.nan), rows(r1=2))
    assert_same(loop.state, train(rows(), rows(r1=2)).state)
    assert not watch or (loop.cause.input, loop.cause.samples) == ("batch", (2,))


def test_a_finished_model_is_freed_after_replays():
    loop = tower()
    loop.step_on(rows(r1=-1))
    model = weakref.ref(loop.model)
    del loop
    gc.collect()
    assert model() is None
