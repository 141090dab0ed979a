"""The causes of errors, of runs that diverge, and of faults that a plain replay would get wrong."""

import dataclasses
import pickle
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanguard
from accelerate_nanguard import NanGuardPlugin
from nanguard import NonFiniteError
from nanguard._diagnosis import hints

from harness import assert_same
from harness.in_trainer import Trainer, arguments
from harness.loop import Loop
from harness.marks import needs_torchscript
from harness.tower import Root, Tower, guilty_line, rows, tower


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def asserts(h):
    assert h.isfinite().all()
    return h.mean()


ERRORS = {
    AssertionError: asserts,
    ValueError: lambda h: h.mean() * int(h.sum().item()),
    IndexError: lambda h: h.mean() * torch.ones(9)[h.long()].sum(),
    RuntimeError: lambda h: F.binary_cross_entropy(h / 2, torch.ones_like(h)),
    torch.linalg.LinAlgError: lambda h: torch.linalg.cholesky(h.T @ h + torch.eye(3)).sum(),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_that_a_nan_led_to_keeps_its_type_and_gains_the_cause(kind):
    model = Tower()
    loop = Loop(model, loss=lambda x: ERRORS[kind](model(x)))
    loop.step_on(rows())
    before = loop.state
    with pytest.raises(kind) as caught:
        loop.loss(rows(r4=-1))
    assert type(caught.value) is kind
    assert "return h.sqrt()" in notes(caught.value)
    assert "row 4 of the batch" in notes(caught.value)
    assert_same(loop.state, before)
    loop.step_on(rows())
    assert [(each.action, each.reasons) for each in loop.guard.incidents] == [("noted", ("exception",))]


def test_an_error_names_a_poisoned_weight():
    model = Tower()
    loop = Loop(model, loss=lambda x: asserts(model(x)))
    loop.step_on(rows())
    model.weight.data[1] = torch.nan
    with pytest.raises(AssertionError) as caught:
        loop.step_on(rows())
    assert "weight held NaN before the step" in notes(caught.value)
    assert model.weight[1].isnan()


@pytest.mark.parametrize("value", [1, -1, torch.nan])
def test_an_error_that_no_nan_led_to_gets_no_note(value):
    model = Tower()
    loop = Loop(model, loss=lambda x: model(x) @ torch.ones(4))
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        loop.step_on(rows(r1=value))
    assert not notes(caught.value)


def until_it_stops(loop, batches):
    with pytest.raises(NonFiniteError) as caught:
        list(map(loop.step_on, batches))
    return caught.value


def test_the_error_that_ends_a_streak_has_its_cause_when_the_budget_is_spent():
    loop = tower(patience=60)
    error = until_it_stops(loop, [rows(r2=-1)] * 61)
    assert (error.incident.cause.line, error.incident.cause.samples) == (guilty_line(Root), (2,))
    assert "return h.sqrt()" in str(error)
    assert "diverged" not in str(error)


def test_bad_records_are_named_when_the_budget_is_spent():
    loop = tower()
    for step in range(80):
        loop.step_on(rows(**{f"r{step % 8}": torch.nan}))
    assert [each.cause.samples for each in loop.guard.incidents] == [(step % 8,) for step in range(80)]


def regress(optimizer, lr, loss, spoil=lambda step, x: x, depth=1, resume=None):
    torch.manual_seed(0)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(8, 1))
    model.load_state_dict(resume or model.state_dict())
    loop = Loop(model, optimizer(model.parameters(), lr), lambda x: loss(model(x), x[:, :1]), patience=5)
    return loop, until_it_stops(loop, map(spoil, range(200), torch.randn(200, 16, 8)))


def poisson(log_rate, target):
    return (log_rate.exp() + (-log_rate).exp() - 9 * log_rate * target).mean()


@pytest.mark.parametrize(
    ("optimizer", "lr", "loss", "depth"),
    [(torch.optim.SGD, 2, F.mse_loss, 0), (torch.optim.Adam, 1.5, poisson, 3)],
)
def test_a_run_that_has_diverged_is_told_so_and_its_data_is_not_blamed(optimizer, lr, loss, depth):
    loop, error = regress(optimizer, lr, loss, depth=depth)
    assert "the run has diverged: the norm of" in str(error)
    assert not any(each.cause.samples or each.cause.input for each in loop.guard.incidents if each.cause)


def test_a_run_that_is_resumed_after_it_diverged_is_told_of_its_weights():
    first, _ = regress(torch.optim.SGD, 2, F.mse_loss, depth=0)
    _, error = regress(torch.optim.SGD, 0.01, F.mse_loss, depth=0, resume=first.model.state_dict())
    assert "the weights are too large" in str(error)
    assert "has diverged" not in str(error)


def test_bad_data_is_blamed_although_the_weights_have_grown():
    def spoil(step, x):
        x[3] *= 1e25 if step > 100 else 1
        return x

    loop, error = regress(torch.optim.Adam, 0.3, lambda h, y: F.mse_loss(h, 50 * y), spoil, depth=0)
    assert loop.model[0].weight.norm() > 10
    assert "diverged" not in str(error)
    assert error.incident.cause.samples == (3,)


def test_a_weight_that_is_meant_to_be_huge_is_no_sign_of_divergence():
    model = Tower()
    model.mask = nn.Parameter(torch.tensor([0, 0, -1e9]))
    loop = Loop(model, loss=lambda x: (model(x).mul(50).exp() + model.mask).mean())
    loop.step_on(rows())
    loop.step_on(rows(r3=4))
    assert (loop.cause.op, loop.cause.samples) == ("exp", (3,))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_a_model_with_a_scripted_part_is_replayed():
    model = nn.Sequential(Tower(), torch.jit.script(nn.BatchNorm1d(3)))
    loop = Loop(model, loss=lambda x: model(x).square().mean())
    loop.step_on(rows(r3=-1))
    assert (loop.cause.line, loop.cause.samples) == (guilty_line(Root), (3,))
    assert model[1].num_batches_tracked == 0


class Standardise(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.scale.data = 1 / x.std(0)  # guilty
            self.ready.fill_(True)
        return (x * self.scale).square().mean()


def test_a_first_batch_that_sets_the_weights_is_blamed_and_not_the_optimizer():
    x = torch.randn(8, 3)
    x[:, 1] = 2
    with pytest.raises(NonFiniteError) as caught:
        Loop(Standardise()).step_on(x)
    cause = caught.value.incident.cause
    assert (cause.phase, cause.line) == ("forward", guilty_line(Standardise))


def test_a_value_made_between_two_modules_is_not_put_on_the_batch():
    parts = nn.ModuleList([nn.Linear(3, 3, bias=False), nn.Linear(3, 1)])
    loop = Loop(parts, loss=lambda x: parts[1](parts[0](x).abs().log()).mean(), watch=False)
    x = rows()
    x[2] = 0
    loop.step_on(x)
    loop.step_on(x)
    assert [(each.cause.input, each.cause.op) for each in loop.guard.incidents] == [
        (None, None),
        (None, "log"),
    ]


@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_a_cached_loss_is_replayed(value, phase):
    model = Tower()

    def cached(x):
        with torch.no_grad():
            features = model(x)
        loss = features.requires_grad_().mean()
        loss.backward()

        @torch.enable_grad()
        def finish(scale):
            for part, slope in zip(x.chunk(2), features.grad.chunk(2), strict=True):
                (model(part) * slope).sum().mul(scale).backward()

        leaf = loss.detach().requires_grad_()
        leaf.register_hook(finish)
        return leaf

    loop = Loop(model, loss=cached)
    loop.step_on(rows(r6=value))
    assert (loop.cause.phase, loop.cause.line, loop.cause.samples) == (phase, guilty_line(Root), (6,))


def test_a_step_that_zeroes_the_gradients_itself_keeps_its_verdict():
    def train(diagnose):
        model = Tower()
        optimizer = torch.optim.Adam(model.parameters())
        loss = lambda x: (optimizer.zero_grad(), model(x).mean())[1]  # noqa: E731
        loop = Loop(model, optimizer, loss, policy="zero", diagnose=diagnose)
        loop.step_on(rows(r1=0))
        return loop

    loop = train(True)
    assert loop.cause.samples == (1,)
    assert_same(loop.state, train(False).state)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (
            {"labels": torch.full((8,), -100), "reward": torch.ones(8)},
            "every label is ignored in batch['labels']",
        ),
        (
            {"labels": torch.ones(8).long(), "reward": torch.full((8,), torch.inf).nan_to_num()},
            "batch['reward'] holds the largest float",
        ),
    ],
)
@pytest.mark.parametrize("can_replay", [True, False])
def test_two_common_faults_are_said_in_plain_words(batch, words, can_replay):
    model, counter = Tower(), iter(range(9))

    def loss(batch):
        return F.cross_entropy(model(rows()) * batch["reward"][:, None] * 2, batch["labels"])

    loop = Loop(model, loss=loss if can_replay else lambda batch: (next(counter), loss(batch))[1])
    loop.step_on({"labels": torch.ones(8).long(), "reward": torch.ones(8)})
    loop.step_on(batch)
    assert words in str(loop.cause)
    assert ("not replayed" in loop.cause.hint) != can_replay


class Preferring(Trainer):
    """As DPO's: a batch holds the chosen rows and then the rejected, and the loss keeps books."""

    def compute_loss(self, model, inputs, **_):
        chosen, rejected = model(inputs["x"]).chunk(2)
        self.books["pairs"].append(len(chosen))
        return (rejected - chosen).mean()


def test_a_pair_is_one_record_and_the_trainers_books_are_kept():
    trainer = Preferring(
        Tower(),
        arguments(per_device_train_batch_size=2, remove_unused_columns=False),
        data_collator=lambda pairs: {"x": rows(4, r3=-1)},
        train_dataset=[{}, {}],
    )
    trainer.books = defaultdict(list)
    guard = NanGuardPlugin().attach(trainer)
    trainer.train()
    assert (guard.incidents[0].cause.op, guard.incidents[0].cause.samples) == ("sqrt", (1,))
    assert trainer.books == {"pairs": [2]}


def test_what_diagnosis_decides_by_survives_copies_and_is_no_stored_field():
    cause = hints.known("exp overflowed", op="exp")
    assert hints.is_known(pickle.loads(pickle.dumps(dataclasses.replace(cause, samples=(1,)))))
    assert "_kind" not in dataclasses.asdict(cause)
    del vars(cause)["_kind"]  # as in a pickle from an earlier release
    old = pickle.loads(pickle.dumps(cause))
    assert dataclasses.replace(old, line=3).op == "exp"
    assert "exp overflowed" in str(old)


def test_weights_that_grow_until_float16_overflows_get_both_remedies():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), 5.0)
    guard = nanguard.protect(model, optimizer)
    loss_of = guard.watch(lambda x: -model(x).half().square().float().mean() / 100)
    for _ in range(100):
        optimizer.zero_grad()
        loss_of(torch.ones(2, 4)).backward()
        optimizer.step()
        if guard.incidents:
            break
    cause = guard.incidents[0].cause
    assert "learning rate" in cause.hint
    assert "float16" in cause.hint
