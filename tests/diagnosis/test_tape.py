"""A fault in a plain loop's loss is named from its tape, and a loop that is taped is otherwise untouched."""

import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader, TensorDataset

import nanguard
from accelerate_nanguard import NanGuardPlugin

from harness import assert_same
from harness.in_accelerate import reset
from harness.job import state_of
from harness.tower import guilty_line, is_under_a_tracer

BAD = 21


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def records(value=None):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(48, 4, generator=generator), torch.rand(48, 2, generator=generator) + 0.5
    if value is not None:
        y[BAD, 1] = value
    return TensorDataset(x, y)


def taped(model, optimizer, **options):
    guard = nanguard.protect(model, optimizer, **options)
    next(
        each for each in guard._attached.events.extensions if hasattr(each, "diagnoser")
    ).diagnoser.tapes.enable()  # as the launcher does
    return guard


def train(loss, dataset, protect=taped, epochs=1, accumulate=1, **options):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = protect and protect(model, optimizer, **options)
    loader = DataLoader(dataset, 6, shuffle=True)
    for _ in range(epochs):
        for number, (x, y) in enumerate(guard.watch(loader) if guard else loader, 1):
            value = loss(model, x, y)
            value.backward()
            assert not is_under_a_tracer()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return guard, state_of(model, optimizer)


def log_of_the_targets(model, x, y):
    guess = model(x)
    wanted = y.log()  # guilty
    return F.mse_loss(guess, wanted)


def root_in_backward(model, x, y):
    distance = (model(x) * y).square().sqrt()  # guilty
    return distance.mean()


def in_place_and_indexed(model, x, y):
    guess = model(x)
    y[:, 0] += 1
    part = y[:, 1]
    part.reciprocal_()  # guilty
    total = (guess[:, 0] - y[:, 0]).abs().mean()
    total += (guess * y).mean()
    return total


def two_noisy_forwards(model, x, y):
    first = model(x)
    second = model(x + 0.1 * torch.randn_like(x))
    with torch.no_grad():
        third = model(x)
    return ((first - second - third).square() / y).mean()  # guilty


def with_a_penalty(model, x, y):
    guess = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(guess.sum(), x, create_graph=True)
    return (slope[:, :2].square() * y.rsqrt()).mean()  # guilty


FAULTS = {
    log_of_the_targets: ("forward", "log"),
    root_in_backward: ("backward", "sqrt"),
    in_place_and_indexed: ("forward", "reciprocal"),
    two_noisy_forwards: ("forward", "div"),
    with_a_penalty: ("forward", "rsqrt"),
}


@pytest.mark.parametrize("loss", FAULTS)
def test_the_first_bad_step_names_the_op_the_line_and_the_record(loss):
    (incident,) = train(loss, records(0.0))[0].incidents
    cause = incident.cause
    assert (cause.phase, cause.op, cause.file, cause.line) == (*FAULTS[loss], __file__, guilty_line(loss))
    assert len(cause.samples) == 1
    assert cause.indices == (BAD,)


@pytest.mark.parametrize("loss", FAULTS)
def test_a_healthy_run_is_bitwise_the_same(loss):
    assert_same(train(loss, records())[1], train(loss, records(), protect=None)[1])


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 4}, {"policy": "zero"}, {"skip_spikes": True}],
)
def test_it_works_with_other_options(options):
    (incident,) = train(log_of_the_targets, records(0.0), **options)[0].incidents
    assert (incident.cause.op, incident.cause.indices) == ("log", (BAD,))


def test_protect_begins_after_an_unexplained_step_and_goes_on():
    modes = []

    def loss(model, x, y):
        value = log_of_the_targets(model, x, y)
        modes.append(is_under_a_tracer())
        return value

    first, *later = train(loss, records(0.0), nanguard.protect, epochs=5)[0].incidents
    assert first.cause.op is None
    assert modes == [False] * (first.step + 1) + [True] * (39 - first.step)
    assert [each.cause.line for each in later] == [guilty_line(log_of_the_targets)] * 4


def test_under_accelerate_with_nothing_watched():
    reset()
    accelerator, model = Accelerator(cpu=True), network()
    guard = NanGuardPlugin().attach(accelerator)
    prepared = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(records(0.0), 6)
    )
    model, optimizer, loader = prepared
    for x, y in (batch for _ in range(2) for batch in loader):
        accelerator.backward(root_in_backward(model, x, y))
        assert not is_under_a_tracer()
        optimizer.step()
        optimizer.zero_grad()
    cause = guard.incidents[1].cause
    assert (cause.op, cause.line, cause.indices) == ("sqrt", guilty_line(root_in_backward), (BAD,))


@pytest.mark.parametrize("protect", [taped, nanguard.protect])
def test_a_nan_label_is_named_as_the_loader_delivered_it(protect):
    (incident,) = train(lambda model, x, y: F.mse_loss(model(x), y), records(torch.nan), protect)[0].incidents
    assert (incident.cause.input, incident.cause.indices) == ("batch[1]", (BAD,))


@pytest.mark.parametrize("protect", [taped, nanguard.protect])
def test_labels_that_are_always_padded_with_nan_are_not_blamed(protect):
    dataset = records(0.0)
    dataset.tensors[1][:, 0] = torch.nan

    def loss(model, x, y):
        return F.mse_loss(model(x)[:, 1], y[:, 1].log())

    for incident in train(loss, dataset, protect, epochs=2)[0].incidents:
        assert incident.cause.input is None
        assert incident.cause.indices in ((), (BAD,))
    assert incident.cause.op == "log"


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_frozen_transformer_keeps_its_fused_path():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()

    def loss(model, x, y):
        guess = model(x)
        with torch.no_grad():  # only the fused path gives zeros for padding
            target = teacher(x[None], src_key_padding_mask=torch.arange(6)[None] > 3)[0]
        assert not target[4:].any()
        return F.l1_loss(guess, target[:, :2], weight=y)

    assert_same(train(loss, records())[1], train(loss, records(), protect=None)[1])


def test_a_compiled_loss_is_compiled_once_and_whole():
    counter = CompileCounter()
    compiled = torch.compile(lambda guess, y: (guess - y).sin().mean(), backend=counter, fullgraph=True)
    results = [train(lambda m, x, y: compiled(m(x) * 2, y), records(), protect) for protect in (None, taped)]
    assert_same(results[0][1], results[1][1])
    assert counter.frame_count == 1


def test_the_mode_is_never_left_on():
    model, x = network(), torch.randn(6, 4)
    guard = taped(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    originals = torch.overrides.has_torch_function
    model(x).sum()
    assert not is_under_a_tracer()
    kept = model(x)
    assert is_under_a_tracer()
    for _ in range(1100):
        x + 1
    assert not is_under_a_tracer()
    kept = model(x)
    optimizer.step()
    assert not is_under_a_tracer()
    kept = model(x)
    guard.remove()
    assert not is_under_a_tracer()
    assert kept.requires_grad
    assert torch.overrides.has_torch_function is originals


def test_forwards_that_lead_to_no_backward_keep_little_alive():
    model, alive, total = network(), weakref.WeakSet(), 0
    guard = taped(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    for _ in range(300):
        alive.add(y := torch.randn(6, 2))
        loss = F.mse_loss(model(torch.randn(6, 4)), y)
        total += loss.item()
    assert len(alive) <= 130
    assert not guard.incidents
    optimizer.step()
    assert len(alive) == 1


def test_scoring_without_no_grad_keeps_no_batches():
    model, alive = network(), weakref.WeakSet()
    nanguard.protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    for _ in range(3):
        model(torch.randn(6, 4)).mean().backward()
        optimizer.step()
    for _ in range(40):
        alive.add(x := torch.randn(6, 4))
        model.eval()(x).mean().item()
    assert len(alive) <= 2


def test_another_thread_is_not_taped():
    seen = []

    def loss(model, x, y):
        def other():
            with torch.no_grad():
                model[0](x)
            seen.append(is_under_a_tracer())

        value = log_of_the_targets(model, x, y)
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return value

    assert train(loss, records(0.0))[0].incidents[0].cause.op == "log"
    assert seen == [False] * 8
