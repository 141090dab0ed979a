"""A fault that cannot be replayed is explained when it recurs, and the steps between are untouched."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nanguard._diagnosis.trace.live import STEPS

from harness import assert_same
from harness.faults import FAULTS
from harness.loop import Loop
from harness.tower import Root, Tower, guilty_line, is_under_a_tracer, rows, see, seen


def outside_the_model(model, batch):
    ratio = (model(batch[0]) * batch[1]).exp()  # guilty
    return ratio.clamp(max=9).mean()


def unrepeatable(function):
    """Wrap a function so that it cannot be replayed: its iterator could not be put back."""
    counter = itertools.count()
    return lambda *args: (next(counter), function(*args))[1]


def test_a_fault_that_cannot_be_replayed_is_traced_when_it_recurs():
    def train(diagnose):
        model = Tower()
        loop = Loop(
            model, loss=unrepeatable(lambda *batch: outside_the_model(model, batch)), diagnose=diagnose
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
    model, traced = Tower(), seen()

    def loss(scale):
        result = outside_the_model(model, (rows(), scale))
        storage = weakref.ref(torch.full((4,), torch.nan).untyped_storage())
        assert storage() is None
        see(is_under_a_tracer())
        return result

    loop = Loop(model, loss=unrepeatable(loss))
    for scale in [500] + [1] * (STEPS + 3):
        loop.step_on(scale)
    assert traced == [False] + [True] * STEPS + [False] * 3
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_function_that_runs_backward_itself_is_never_replayed():
    model, calls = Tower(), seen()
    loop = Loop(model, loss=lambda x: (see(0), loss := model(x).mean(), loss.backward(), loss.detach())[3])
    for _ in range(2):
        loop.loss(rows(r1=-1))
        loop.optimizer.step()
    assert len(calls) == 2
    assert "runs backward itself" in loop.guard.incidents[0].cause.hint
    assert loop.cause.line == guilty_line(Root)


def with_a_product(model, x):
    return (1 + model(x) / 4).prod(1).mean()


def with_a_weighted_loss(model, x):
    return F.l1_loss(model(x), x, weight=x.abs())


def with_a_frozen_transformer(model, x):
    with torch.no_grad():
        padding = torch.tensor([[False] * 5 + [True] * 3])
        target = model.teacher.eval()(x[None], src_key_padding_mask=padding)[0]
    return (model(x) - target).square().mean()


def with_a_default_device(model, x):
    with torch.device("cpu"):
        return checkpoint(model, x, use_reentrant=False).cumprod(1).mean()


def curved(h):
    return (h.sin() * h / 3).softmax(1).square().mean()


def with_a_compiled_part(model, x):
    return torch.compile(curved, backend="aot_eager_decomp_partition")(model(x))


class Student(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("loss", [value for name, value in globals().items() if name.startswith("with_a")])
def test_traced_steps_are_bitwise_those_of_an_unguarded_run(loss):
    def train(guarded):
        torch.manual_seed(0)
        model = Student()
        loop = Loop(model, loss=unrepeatable(lambda x, scale: loss(model, x) * scale.log()), guarded=guarded)
        for step, x in enumerate(torch.randn(8, 8, 4)):
            if guarded or step not in (1, 7):
                loop.step_on(x, torch.tensor(-1.0 if step in (1, 7) else 2.0))
        return loop

    loop = train(guarded=True)
    assert loop.cause.op == "log"
    assert not is_under_a_tracer()
    assert_same(loop.state, train(guarded=False).state)


def is_traceable(fault):
    return fault.line and fault.phase in ("forward", "backward")


NEED_A_REPLAY = {"outlier_in_batch_norm", "distribution_refuses_nan", "multinomial_refuses_inf"}


@pytest.mark.parametrize("name", [n for n, f in FAULTS.items() if is_traceable(f) and n not in NEED_A_REPLAY])
def test_each_kind_of_fault_is_traced_to_its_line(name):
    fault, counter = FAULTS[name], itertools.count()
    model = fault.job().model()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.01), lambda b: (next(counter), model(b))[1])
    for step in range(4):
        loop.step_on(fault.make_batch(step, step % 2, 0))
    assert (loop.cause.phase, loop.cause.line) == (fault.phase, fault.line), loop.cause


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_a_fault_in_a_checkpointed_block(reentrant, value, phase):
    model, counter = Tower(reentrant), itertools.count()
    loop = Loop(model, loss=lambda x: (next(counter), model(x).mean())[1])
    for _ in range(2):
        loop.step_on(rows(r1=value))
    assert (loop.cause.phase, loop.cause.op, loop.cause.module) == (phase, "sqrt", "blocks.1")
    assert not is_under_a_tracer()


def test_a_torch_without_sequence_numbers_costs_only_the_cause(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")

    def train(diagnose):
        model = Tower()
        loop = Loop(model, loss=lambda *batch: outside_the_model(model, batch), diagnose=diagnose)
        for step in range(5):
            loop.step_on(rows(), 500 if step in (1, 3) else 1)
        return loop

    loop = train(diagnose=True)
    assert [incident.cause.phase for incident in loop.guard.incidents] == [None, None]
    assert_same(loop.state, train(diagnose=False).state)


def test_the_tape_and_the_trace_share_one_mode():
    class Counting(Tower):
        def forward(self, x):
            next(counter)  # so that no replay can explain it
            return super().forward(x)

    def train(diagnose):
        model = Counting()

        def loss(x, scale):
            result = outside_the_model(model, (x, scale))
            modes.append(torch._C._len_torch_function_stack())
            return result

        loop = Loop(model, loss=loss, watch=False, diagnose=diagnose)
        for step in range(8):
            loop.step_on(rows(), 500 if step % 2 else 1)
            assert not is_under_a_tracer()
        return loop

    counter, modes = itertools.count(), []
    loop = train(diagnose=True)
    assert "recorded from now on" in loop.guard.incidents[0].cause.hint
    assert (loop.cause.op, loop.cause.line) == ("exp", guilty_line(outside_the_model))
    assert max(modes) == 1
    assert_same(loop.state, train(diagnose=False).state)
