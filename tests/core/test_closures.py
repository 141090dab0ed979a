"""LBFGS, and other optimizers that move the weights between evaluations of their closure."""

import os
from functools import partial

import pytest
import torch
from torch import nn

import nanguard

from harness.job import assert_same, state_of
from harness.launched import Launched
from harness.ranks import on_ranks
from harness.ways import WAYS


class Walled(nn.Module):
    """A fit whose loss is NaN once the weights have moved further within a step than the batch allows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.norm = nn.Linear(3, 1), nn.BatchNorm1d(1, affine=False)
        self.bad_evaluations = []

    def forward(self, batch):
        origin = batch.setdefault("origin", self.line.weight.detach().clone())
        room = batch["room"] - (self.line.weight - origin).square().sum()
        out = self.line(batch["x"]) + 0 * room.sqrt()
        self.norm(out.detach())
        loss = (out - batch["x"].sum(1, keepdim=True)).square().mean()
        self.bad_evaluations += [None] * bool(loss.isnan())
        return loss


def batch_for(step, fault=None):
    generator = torch.Generator().manual_seed(step + 100 * int(os.environ.get("RANK", 0)))
    x = torch.randn(8, 3, generator=generator)
    x[2, 1] += torch.nan if fault == "input" else 0
    return {"x": x, "room": torch.tensor(1e-6 if fault == "wall" else 1e3)}


class Sharpness(torch.optim.Optimizer):
    """Climbs along the gradient, and descends by the gradient that it finds there, as SAM does."""

    def __init__(self, parameters, evaluates_first=True):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9)
        self.evaluates_first = evaluates_first

    def step(self, closure):
        loss = closure() if self.evaluates_first else None
        moves = [(each, 0.1 * each.grad) for each in self.param_groups[0]["params"]]
        for parameter, move in moves:
            parameter.data += move
        closure()
        for parameter, move in moves:
            parameter.data -= move
        self.inner.step()
        return loss


class Backtracking(torch.optim.Optimizer):
    """Halves its step until the loss falls."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e3})

    def step(self, closure):
        loss, rate = closure(), self.defaults["lr"]
        starts = [(each, each.detach().clone(), each.grad.clone()) for each in self.param_groups[0]["params"]]
        while True:
            for parameter, start, gradient in starts:
                parameter.data.copy_(start - (rate := rate / 2) * gradient)
            if closure() <= loss:
                return loss


OPTIMIZERS = {
    "lbfgs": partial(torch.optim.LBFGS, lr=0.1, max_iter=4, history_size=3),
    "wolfe": partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    "sam": Sharpness,
    "sam after backward": partial(Sharpness, evaluates_first=False),
    "backtracking": Backtracking,
}


def steps(optimizer, batches, forward, backward=torch.Tensor.backward):
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            backward(loss := forward(batch))
            return loss

        if not getattr(optimizer, "evaluates_first", True):
            closure()
        optimizer.step(closure)


def in_torch(model, make, batches, options):
    wrapped = nn.parallel.DistributedDataParallel(model) if torch.distributed.is_initialized() else model
    optimizer = make(model.parameters())
    guard = None if options is None else nanguard.protect(wrapped, optimizer, **options)
    steps(optimizer, batches, wrapped)
    return optimizer, guard


def in_accelerate(model, make, batches, options):
    from accelerate_nanguard import NanGuardPlugin

    from harness.in_accelerate import make_accelerator
    from harness.job import Job

    accelerator = make_accelerator(Job(device=model.line.weight.device.type))
    guard = None if options is None else NanGuardPlugin(**options).attach(accelerator)
    prepared, optimizer = accelerator.prepare(model, make(model.parameters()))
    steps(optimizer, batches, prepared, accelerator.backward)
    return optimizer.optimizer, guard


def in_lightning(model, make, batches, options):
    import lightning.pytorch as pl

    from lightning_nanguard import NanGuard

    from harness.in_lightning import make_trainer
    from harness.job import Job

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return optimizer

    module, optimizer = Module(), make(model.parameters())
    module.model, guard = model, None if options is None else NanGuard(**options)
    clip = None if isinstance(optimizer, torch.optim.LBFGS) else "norm"  # which would spoil its curvature
    trainer = make_trainer(Job(device=model.line.weight.device.type, clip=clip), [guard] if guard else [])
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return optimizer, guard


def train(way, name, faults, options=None, device="cpu"):
    """Without ``options`` it is unguarded, and leaves the steps with a fault out."""
    model = Walled().to(device)
    batches = [
        batch_for(step, faults.get(step)) for step in range(4) if options is not None or step not in faults
    ]
    batches = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
    optimizer, guard = globals()[f"in_{way}"](model, OPTIMIZERS[name], batches, options)
    return state_of(model, getattr(optimizer, "inner", optimizer)), guard, model


def assert_undone(way, name, faults, device="cpu", **options):
    state, guard, _ = train(way, name, faults, options, device)
    assert_same(state, train(way, name, faults, device=device)[0])
    assert [(each.step, each.action) for each in guard.incidents] == [(step, "skipped") for step in faults]
    assert guard.metrics.compute()["steps"] == 4
    return guard.incidents


@pytest.mark.parametrize("name", ["lbfgs", "sam"])
def test_a_step_that_ends_non_finite_is_undone_and_explained(way, name, device):
    bad_batch, too_far = assert_undone(way, name, {0: "input", 2: "wall"}, device)
    assert bad_batch.cause.samples == (2,)
    assert (too_far.cause.op, too_far.cause.file) == ("sqrt", __file__)
    assert "step ended non-finite, and is undone" in str(too_far)


@pytest.mark.parametrize("faults", [{}, {0: "wall", 2: "input"}, {0: "input"}])
@pytest.mark.parametrize("name", ["lbfgs", "wolfe", "sam", "sam after backward"])
def test_each_kind_from_its_first_step_on(name, faults):
    assert all(each.cause.phase for each in assert_undone("torch", name, faults))


@pytest.mark.parametrize("policy", ["zero", "drop"])
def test_no_policy_lets_such_a_step_end_non_finite(policy):
    state, guard, _ = train("torch", "lbfgs", {2: "wall"}, {"policy": policy})
    assert all(each.isfinite().all() for each in state.values() if isinstance(each, torch.Tensor))
    assert guard.incidents


def test_a_nan_that_the_line_search_backs_away_from_is_no_fault(way, said):
    (state, guard, model), (plain, _, _) = (train(way, "backtracking", {}, each) for each in ({}, None))
    assert model.bad_evaluations
    assert (guard.incidents, said()) == ([], [])
    assert model.norm.running_mean.isfinite().all()
    assert_same(*({key: each[key] for key in each if "running" not in key} for each in (state, plain)))


def test_a_run_that_is_stopped_keeps_the_weights_from_before_the_step():
    model = Walled()
    with pytest.raises(nanguard.NonFiniteError, match="stopped at step 0"):
        in_torch(model, OPTIMIZERS["lbfgs"], [batch_for(0, "wall")], {"policy": "raise"})
    assert_same(model.state_dict(), Walled().state_dict())


def test_an_error_at_nan_weights_is_undone_too_and_any_other_is_raised():
    weight = nn.ParameterList([torch.ones(1)])
    optimizer = torch.optim.LBFGS(weight.parameters(), lr=5)
    guard = nanguard.protect(weight, optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := torch.distributions.Normal(weight[0], 1.0).mean.sqrt().sum()).backward()
        return loss

    optimizer.step(closure)
    assert (weight[0].item(), guard.step_was_skipped, dict(optimizer.state)) == (1, True, {})
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)


def test_an_update_that_fails_from_finite_gradients_is_the_optimizers_fault():
    model = Walled()
    _, guard = in_torch(model, partial(torch.optim.LBFGS, lr=torch.inf, max_iter=1), [batch_for(0)], {})
    assert_same(model.state_dict(), Walled().state_dict())
    assert (guard.incidents[0].reasons, guard.incidents[0].cause.phase) == (("weights",), "optimizer")


def unedited(way):
    model, batches = Walled(), [batch_for(step, "wall" if step == 2 else None) for step in range(4)]
    return state_of(model, globals()[f"in_{way}"](model, OPTIMIZERS["lbfgs"], batches, None)[0])


@pytest.mark.heavy
def test_under_the_launcher(tmp_path):
    with Launched(tmp_path) as launched:
        for way in WAYS:
            outcome = launched(unedited, way=way)
            assert_same(outcome.value, train(way, "lbfgs", {2: "wall"})[0])
            assert outcome.steps == [2]


def with_a_fault_on_one_rank(device):
    for name in ("lbfgs", "sam"):
        own = {2: "wall" if torch.distributed.get_rank() == 1 else None}
        (incident,) = assert_undone("torch", name, own, device)
        assert (incident.ranks, incident.cause.op) == ((1,), "sqrt")


@pytest.mark.heavy
def test_ranks_undo_together(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    on_ranks(with_a_fault_on_one_rank, device)
