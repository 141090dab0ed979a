"""The cause is the real one, its advice fits, and what is proved of it is recorded."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanguard
from nanguard._incident import Proved, proved

from harness.loop import Loop
from harness.tower import Tower, rows, see, seen, tower


@pytest.mark.parametrize("clean_steps", [0, 1])
@pytest.mark.parametrize("key", ["mask", "bias"])
def test_an_additive_mask_is_no_corrupt_input(key, clean_steps):
    model = Tower()
    loop = Loop(model, loss=lambda b: (model(b["x"])[:, None] + b[key]).softmax(-1)[..., 0].mean())
    mask = torch.full((8, 3, 3), -torch.inf).triu(1)
    for _ in range(clean_steps):
        loop.step_on({"x": rows(), key: mask})
    empty = mask.clone()
    empty[6, 0] = -torch.inf
    loop.step_on({"x": rows(), key: empty})
    assert (loop.cause.op, loop.cause.input, loop.cause.samples) == ("softmax", None, (6,))
    assert "fully masked" in loop.cause.hint


@pytest.mark.parametrize(
    "function", [lambda x: (1 + x).log(), torch.sqrt, lambda x: x**0.5, lambda x: (x / 2).acos()]
)
def test_an_input_outside_a_domain_is_named_with_its_range(function):
    model = nn.Linear(3, 1)
    loop = Loop(model, loss=lambda batch: (model(function(batch["counts"])) * batch["weight"]).mean())
    loop.step_on({"counts": rows(r2=-2.5), "weight": torch.ones(8, 1)})
    assert "batch['counts'] ranges from -2.5 to 1" in loop.cause.hint
    assert "clamp" not in loop.cause.hint
    assert loop.cause.samples == (2,)


def test_an_activation_outside_a_domain_is_not_put_on_the_data():
    loop = tower()
    loop.step_on(rows(r2=-1))
    assert "ranges from" not in loop.cause.hint


def test_a_target_that_binary_cross_entropy_refuses_is_named():
    model = nn.Linear(3, 3)
    loop = Loop(model, loss=lambda x, y: F.binary_cross_entropy(model(x).sigmoid(), y), skip_errors=True)
    loop.step_on(rows(), rows(r4=255))
    assert "batch[1] ranges from 1 to 255" in loop.cause.hint


def test_a_nan_input_has_its_columns_and_a_wholly_nan_sample_is_called_that():
    loop = tower()
    loop.step_on(rows(r2=torch.nan, r5=torch.inf))
    assert proved(loop.cause) == Proved(rows=True, columns=(1,))
    assert "wholly" not in str(loop.cause)
    loop.step_on(rows().index_fill(0, torch.tensor(4), torch.nan))
    assert "row 4 of it is wholly NaN" in str(loop.cause)
    assert (loop.cause.samples, proved(loop.cause).columns) == ((4,), (0, 1, 2))


def test_a_wholly_nan_embedding_row_is_called_that():
    model = nn.Sequential(nn.Embedding(6, 3))
    model[0].weight.data[4:] = torch.nan
    assert "rows 4, 5 of it are wholly NaN" in str(nanguard.explain(model, torch.tensor([1, 4])))
    with pytest.raises(nanguard.NonFiniteError, match="rows 4, 5 of it are wholly NaN"):
        tower(model).guard.audit()


@pytest.mark.parametrize("value", [-1, 0, torch.nan])
def test_a_new_fault_takes_two_replays_and_its_repeat_one(value):
    model, calls = Tower(), seen()
    loop = Loop(model, loss=lambda x: (see(), model(x).mean())[1])
    for row, most in ((200, 2), (17, 1)):
        calls.clear()
        loop.step_on(rows(256, **{f"r{row}": value}))
        assert (loop.cause.samples, proved(loop.cause).rows) == ((row,), True)
        assert len(calls) - 1 <= most


def test_rows_that_the_faulty_tensor_shows_wrongly_are_not_blamed():
    model = Tower()
    loop = Loop(model, loss=lambda x: model(x.flip(0)).mean())
    for row in (1, 5):
        loop.step_on(rows(**{f"r{row}": -1}))
        assert loop.cause.samples == (row,)


def test_what_only_a_trial_reaches_is_put_back():
    class Meter:
        def __init__(self):
            self.values = []

        def add(self, value):
            self.values.append(value)

    model, meter, total = Tower(), Meter(), torch.zeros(())
    model.weight.register_hook(lambda gradient: (meter.add(0), total.add_(1), None)[2])

    def loss(x):
        result = model(x).mean()
        if result.isfinite():
            meter.add(result.item())
            total.add_(1)
        return result

    loop = Loop(model, loss=loss)
    loop.step_on(rows(r3=-1))
    assert (loop.cause.samples, meter.values, total.item()) == ((3,), [0], 1)
    loop.step_on(rows(r6=0))
    assert (loop.cause.samples, len(meter.values), total.item()) == ((6,), 3, 3)


def resumed(stored_as, rate):
    """Train a little, pass Adam's state through a dtype, and go on under a guard until a step is bad."""
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(60, 16, 4)

    def loss(x):
        return 1e-3 * (model(x).exp() + (-model(x)).exp() - 3 * x[:, :1].abs()).square().mean()

    first = Loop(model, loss=loss, guarded=False)
    list(map(first.step_on, data[:20]))
    saved = copy.deepcopy(first.optimizer.state_dict())
    for state in saved["state"].values():
        state.update({key: state[key].to(stored_as) for key in ("exp_avg", "exp_avg_sq")})
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["lr"] = rate
    loop, data[20] = Loop(model, optimizer, loss), 0
    for x in data[20:]:
        loop.step_on(x)
        if loop.guard.incidents:
            return loop.cause
    return None


def test_moments_that_were_saved_in_float16_are_blamed_and_not_the_rate():
    assert resumed(torch.float32, 0.01) is None
    cause = resumed(torch.float16, 0.01)
    assert "exp_avg_sq" in str(cause)
    assert "lower the learning rate" not in str(cause)


def test_a_rate_that_is_too_high_is_offered_a_rewind_and_proves_no_row():
    cause = resumed(torch.float32, 30)
    assert "rewind=True" in cause.hint
    assert "exp_avg_sq" not in str(cause)
    assert proved(cause) == Proved()


class Unchanged(torch.autograd.Function):
    """Its forward runs no op, and takes no ``ctx``."""

    @staticmethod
    def forward(tensor):
        return tensor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


def test_a_custom_function_that_runs_no_op_has_its_line():
    model = Tower()

    def loss(x):
        h = model(x)
        h = Unchanged.apply(h)
        return h.mean()

    cause = nanguard.explain(loss, rows())
    assert (cause.op, cause.line) == ("Unchanged", loss.__code__.co_firstlineno + 2)


def test_a_weight_that_dwarfs_the_inputs_clears_their_rows():
    model = nn.Linear(3, 1)
    model.weight.data[0, 1] = 3e38  # as torch.empty may leave it
    loop = Loop(model, loss=lambda x: model(x).mean())
    loop.step_on(torch.tensor([[1.0, 0, 0], [0, 20, 0], [1, 0, 1], [0, 0, 1]]))
    assert "the weights are too large" in str(loop.cause)
    assert "torch.empty" in loop.cause.hint
    assert not loop.cause.samples


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda h: torch.linalg.svd(h)[0], torch.zeros(2, 2), "singular or eigenvalues are equal"),
        (lambda h: torch.complex(h, h).angle(), torch.full((2, 2), 1e-30), "no slope at 0"),
        (lambda h: (1 - h.clamp(max=1 - 1e-8)).log(), torch.ones(2, 2), "rounds to 1 for an eps below 3e-08"),
        (lambda h: h, torch.full((1,), torch.nan), "std() and var() of one element"),
    ],
)
def test_the_hint_names_the_trap(function, x, words):
    model = nn.PReLU(init=1.0)
    loop = Loop(model, loss=lambda x: function(x * model.weight).sum())
    loop.step_on(x)
    assert words in loop.cause.hint
