"""``skip_errors`` survives any error that a NaN has caused, on one rank and under DDP."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard

from harness import assert_same
from harness.in_trainer import arguments
from harness.pairs import by_pairs
from harness.ranks import on_ranks
from harness.records import BAD, Lit, Net, Records, lightning_trainer
from harness.tower import see, seen


def require_finite(value):
    if not value.isfinite().all():
        raise KeyError("no match")
    return value


def test_a_parameter_that_was_added_just_before_the_error_gets_a_gradient_too():
    model = nn.ParameterList([torch.ones(2)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, skip_errors=True)
    loss_of = guard.watch(lambda x: torch.distributions.Normal(sum(model) * x, 1).mean.sum())
    loss_of(torch.ones(2)).backward()
    optimizer.step()
    optimizer.add_param_group({"params": [model.append(torch.ones(2))[-1]]})
    optimizer.zero_grad()
    loss_of(torch.full((2,), torch.nan)).backward()
    assert [each.grad.tolist() for each in model] == [[0, 0], [0, 0]]
    optimizer.step()
    assert guard.step_was_skipped


class Detections(Dataset):
    """Images of several sizes, each with its boxes. One box has a NaN, or a negative width."""

    def __init__(self, value):
        generator = torch.Generator().manual_seed(0)
        self.samples = [(f"images/{at}.png", 0) for at in range(16)]
        self.images = [torch.rand(3, 4 + at % 3, 4, generator=generator) for at in range(16)]
        self.boxes = [torch.rand(1 + at % 4, 4, generator=generator) + 0.1 for at in range(16)]
        self.boxes[7][1, 2] = value

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.images[index], {"boxes": self.boxes[index]}


@pytest.mark.parametrize("value", [torch.nan, -1.0])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_matchers_error_is_a_bad_step_with_the_record_and_its_file(value, workers):
    model, calls = nn.Linear(3, 4), seen()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer, skip_errors=True)

    @guard.watch
    def loss_of(images, targets):
        see()
        costs = [model(x.mean((1, 2))) - y["boxes"].log() for x, y in zip(images, targets, strict=True)]
        return require_finite(torch.cat(costs)).abs().mean()

    def collate(samples):
        return tuple(zip(*samples, strict=True))

    for batch in guard.watch(DataLoader(Detections(value), 4, True, collate_fn=collate, num_workers=workers)):
        optimizer.zero_grad()
        loss_of(*batch).backward()
        so_far = len(calls)
        optimizer.step()
        assert len(calls) == so_far
    (incident,) = guard.incidents
    assert (incident.action, incident.cause.indices, len(incident.cause.samples)) == ("skipped", (7,), 1)
    assert "images/7.png" in str(incident)
    assert model.weight.isfinite().all()


class Picky(nn.Module):
    def __init__(self, has_buffers, has_unused):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if has_buffers else nn.Tanh())
        self.unused = nn.Linear(2, 2) if has_unused else None

    def forward(self, x, check):
        return check(self.body(x))


def train(where, policy, has_buffers, has_unused, accumulate, forwards, bad_step, guarded):
    """One micro-batch of rank 1 is bad. Unguarded, it has weight 0, or its step is left out."""
    model = DistributedDataParallel(Picky(has_buffers, has_unused), find_unused_parameters=has_unused)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    checks = {
        name: require_finite if name == where else torch.clone for name in ("before", "inside", "after")
    }

    def loss_of(x):
        return sum(
            checks["after"](model(checks["before"](x + at), checks["inside"])).sin().mean()
            for at in range(forwards)
        )

    if guarded:
        guard = nanguard.protect(model, optimizer, skip_errors=True, policy=policy)
        loss_of = guard.watch(loss_of)
    for step in range(4):
        if step == bad_step and policy == "skip" and not guarded:
            continue
        for part in range(accumulate):
            x = torch.randn(
                5, 4, generator=torch.Generator().manual_seed(100 * step + 10 * part + dist.get_rank())
            )
            is_bad = (step, part, dist.get_rank()) == (bad_step, 0, 1)
            x[2, 1] = torch.nan if is_bad and guarded else x[2, 1]
            with model.no_sync() if part < accumulate - 1 else nullcontext():
                loss = loss_of(x)
                (loss * 0 if is_bad and not guarded else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    if guarded:
        assert [(each.step, each.cause.phase) for each in guard.incidents] == [(bad_step, "input")]
        assert all(each.isfinite().all() for each in model.buffers())
    return dict(model.named_parameters())


def plain_loops():
    layouts = [
        (False, False, 1, 1),
        (True, True, 1, 1),
        (True, False, 2, 1),
        (False, True, 2, 1),
        (False, False, 1, 2),
    ]
    for (*layout, forwards), where, policy in by_pairs(
        layouts, ["before", "inside", "after"], ["skip", "drop"]
    ):
        for bad_step in range(
            forwards - 1, 3
        ):  # how many forwards a call makes is learnt from an earlier one
            print(case := (where, policy, *layout, forwards, bad_step))
            assert_same(train(*case, guarded=True), train(*case, guarded=False))


def refusals():
    for loss in (lambda model, x: (dist.all_reduce(x), model(x).mean())[1], None):
        model = DistributedDataParallel(nn.Linear(2, 2), static_graph=loss is None)
        guard = nanguard.protect(model, torch.optim.SGD(model.parameters(), 0.1), skip_errors=True)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(RuntimeError, match="cannot guard skip_errors with"):
            guard.watch(loss or model)(model, torch.ones(2))
        assert_same(model.state_dict(), before)
    model = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2))
    guard = nanguard.protect(model, torch.optim.SGD(model.parameters(), 0.1), skip_errors=True)
    with pytest.raises(RuntimeError, match="skip_errors with SyncBatchNorm"):
        guard.watch(model)(torch.ones(2, 2))


class PickyNet(Net):
    def forward(self, x, labels):
        return {"loss": require_finite(super().forward(x, labels)["loss"])}


def frameworks():
    for policy in ("skip", "drop"):
        module = Lit()
        module.net = PickyNet()
        guard = NanGuard(skip_errors=True, policy=policy)
        settings = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
        lightning_trainer(guard, **settings).fit(module, DataLoader(Records("forward"), 4))
        plugin, net = NanGuardPlugin(skip_errors=True, policy=policy), PickyNet()
        settings = arguments(per_device_train_batch_size=4, gradient_accumulation_steps=2, ddp_backend="gloo")
        Trainer(net, settings, train_dataset=Records("forward"), callbacks=[plugin]).train()
        assert settings.world_size == 2
        for each, weight in ((guard, module.net.weight), (plugin, net.weight)):
            (incident,) = each.incidents
            assert (incident.action[:4], incident.cause.op, incident.cause.indices) == (policy, "log", (BAD,))
            dist.all_gather_object(weights := [None, None], weight.item())
            assert weights[0] == weights[1] != 1


@pytest.mark.heavy
@pytest.mark.parametrize("work", [plain_loops, refusals, frameworks])
def test_on_two_ranks(work):
    on_ranks(work)
