"""What the guard costs a device, in launches and in waits for it."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import nanguard
from nanguard import Counts

from harness.ranks import on_ranks
from harness.standin import DEVICE, cost, deep, join, share
from harness.standin_kernels import Graphed


def with_norms(tensors):
    layers = (layer for _ in range(tensors // 4) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8)))
    return nn.Sequential(*layers).to(DEVICE)


class Run:
    def __init__(self, guarded, model, accumulate=1, clip=False, scaler=False, **options):
        self.model, self.clip = model, clip
        self.batches = torch.randn(accumulate, 4, 8).to(DEVICE)
        self.optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=scaler)
        self.guard = nanguard.protect(model, self.optimizer, self.scaler, **options) if guarded else None
        self.loss = self.guard.watch(self._loss) if guarded else self._loss
        self.factor = 1.0

    def _loss(self, x):
        return (self.model(x).square().mean() * self.factor).sqrt()

    def step(self):
        self.optimizer.zero_grad()
        for left, x in zip(range(len(self.batches), 0, -1), self.batches, strict=True):
            with self.model.no_sync() if left > 1 and hasattr(self.model, "no_sync") else nullcontext():
                self.scaler.scale(self.loss(x)).backward()
        if self.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def steady_cost(self):
        return [cost(self.step) for _ in range(4)][-1]


def added(build, tensors, **how):
    gc.collect()  # or an earlier test's guard would see these backwards too
    return share(lambda guarded: Run(guarded, build(tensors), **how).steady_cost())


@pytest.mark.parametrize("build", [deep, with_norms])
@pytest.mark.parametrize(
    ("how", "syncs"),
    [
        ({}, 1),
        ({"clip": True}, 1),
        ({"accumulate": 4}, 1),
        ({"accumulate": 4, "clip": True}, 1),
        ({"policy": "zero", "clip": True}, 2),
        ({"scaler": True}, 1),
        ({"scaler": True, "clip": True}, 2),
        ({"accumulate": 4, "policy": "drop"}, 5),
    ],
    ids=str,
)
def test_a_clean_step(build, how, syncs):
    few, many = added(build, 8, **how), added(build, 60, **how)
    assert few == many
    assert many[0] <= 30 * how.get("accumulate", 1)
    assert many[1] == syncs


@pytest.mark.parametrize("how", [{}, {"clip": True}, {"scaler": True, "clip": True}], ids=str)
def test_watching_for_spikes_and_divergence_is_free(how):
    assert added(deep, 8, skip_spikes=True, rewind=True, **how) == added(deep, 8, **how)


def test_watching_running_statistics_and_repairing_add_no_wait():
    few, many = (added(with_norms, tensors, skip_spikes=True, repair=True) for tensors in (8, 60))
    assert few == many
    assert many[1] == 1


@pytest.mark.parametrize("build", [deep, with_norms])
def test_an_audit(build):
    def audit(tensors):
        run = Run(True, build(tensors))
        run.step()
        return cost(run.guard.audit)

    assert audit(8) == audit(60)
    assert audit(8)[1] == 1


@pytest.mark.parametrize("build", [deep, with_norms])
@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_a_bad_step(build, policy):
    def bad_step(tensors):
        run = Run(True, build(tensors), clip=True, diagnose=False, policy=policy)
        run.step()
        run.batches[0, 1, 2] = torch.nan
        unguarded = Run(False, build(tensors), clip=True).steady_cost()
        launches, syncs = cost(run.step)
        assert run.guard.incidents[0].parameters["0.weight"] == Counts(nan=64)
        assert all(each.isfinite().all() for each in run.model.state_dict().values())
        return launches - unguarded[0], syncs

    few, many = bad_step(8), bad_step(60)
    assert many[0] <= few[0]
    assert many[1] == few[1] <= 16


def in_two_calls(parameters, most, foreach):
    """Clip as Accelerate does."""
    norm = torch.stack([nn.utils.get_total_norm([each.grad for each in parameters], foreach=foreach)]).norm()
    nn.utils.clip_grads_with_norm_(parameters, most, norm, foreach)
    return norm


def test_a_clip_in_two_calls_does_not_wait_either():
    def step(guarded):
        run = Run(guarded, deep(8))
        run.optimizer.step = partial(clip_and_step, run, run.optimizer.step)
        return run.steady_cost()

    def clip_and_step(run, original):
        in_two_calls(list(run.model.parameters()), 1.0, True)
        original()

    gc.collect()
    assert share(step)[1] == 1


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, in_two_calls])
@pytest.mark.parametrize("then", ["nothing", "nan_to_num", "clip by value", "clip again"])
def test_a_clip_that_does_not_wait_loses_no_evidence(then, clip):
    run = Run(True, deep(4), diagnose=False)
    parameters = list(run.model.parameters())
    before = [each.detach().cpu() for each in parameters]
    run.loss(run.batches[0]).backward()
    parameters[1].grad[0] = torch.inf
    assert clip(parameters, 1e-3, foreach=True).isinf()
    if then == "nan_to_num":
        parameters[1].grad.nan_to_num_(0.0, 0.0, 0.0)
    elif then != "nothing":
        (nn.utils.clip_grad_norm_ if then == "clip again" else nn.utils.clip_grad_value_)(parameters, 1.0)
    run.optimizer.step()
    (incident,) = run.guard.incidents
    assert then == "nan_to_num" or incident.parameters == {"0.bias": Counts(posinf=1)}
    assert all(map(torch.equal, before, (each.detach().cpu() for each in parameters)))


def test_a_clip_that_does_not_wait_changes_no_weight_and_knows_the_norm():
    def train(guarded):
        torch.manual_seed(0)
        run = Run(guarded, deep(4), skip_spikes=True)
        run.loss(run.batches[0]).backward()
        norm = nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3, foreach=True).item()
        run.optimizer.step()
        assert not guarded or run.guard._state.log.norm == pytest.approx(norm)
        return [each.detach().cpu() for each in run.model.parameters()]

    assert all(map(torch.equal, train(True), train(False)))


def test_losses_that_share_their_memory_are_told_apart():
    model, static = deep(4), torch.zeros((), device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer, diagnose=False)
    loss = guard.watch(
        lambda offset: Graphed.apply(model(torch.ones(8, device=DEVICE)).sum() + offset, static)
    )
    for offset in (torch.inf, 0.0):
        loss(offset).backward()
    optimizer.step()
    assert [each.reasons for each in guard.incidents] == [("loss",)]


def count_on_a_rank():
    join()

    def ddp(tensors):
        return nn.parallel.DistributedDataParallel(deep(tensors))

    for how in ({}, {"clip": True}, {"clip": True, "accumulate": 3}):
        few, many = added(ddp, 8, **how), added(ddp, 60, **how)
        assert few == many, how
        assert many[0] <= 40 * how.get("accumulate", 1), how
        assert many[1] == 1, how
        assert added(ddp, 8, skip_spikes=True, rewind=True, **how) == few, how  # a collective is a launch

    def in_buckets(tensors):
        return nn.parallel.DistributedDataParallel(deep(tensors), gradient_as_bucket_view=True)

    def with_kept_gradients(tensors):
        def steady_cost(guarded):
            run = Run(guarded, in_buckets(tensors))
            run.optimizer.zero_grad = partial(run.optimizer.zero_grad, set_to_none=False)
            return run.steady_cost()

        gc.collect()
        return share(steady_cost)

    assert with_kept_gradients(8) == with_kept_gradients(60)
    run = Run(True, ddp(60), clip=True, diagnose=False)
    run.factor = float(torch.distributed.get_rank() == 0)  # a finite loss with infinite gradients
    run.step()
    assert [each.ranks for each in run.guard.incidents] == [(1,)]


def test_two_ranks_on_a_group_that_takes_no_cpu_tensor():
    on_ranks(count_on_a_rank)
