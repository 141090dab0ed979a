"""A fault that happens once, on one rank, is explained on all."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import assert_same
from harness.job import flatten
from harness.loop import Loop
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.tower import Root, guilty_line, rows


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.root, self.last = nn.Linear(3, 3, bias=False), Root(), nn.Linear(3, 1)
        nn.init.eye_(self.first.weight)

    def forward(self, x):
        return self.last(self.root(self.first(x).abs() * x)).float().square().mean()


def with_fsdp2(model, **settings):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model.first, mesh=mesh, **settings)
    return fully_shard(model, mesh=mesh, **settings)


def with_fsdp1(model, **settings):
    model.first = FullyShardedDataParallel(model.first, device_id=torch.device("cpu"), **settings)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **settings)


def gathers_a_metric(model, x):
    loss = model(x)
    dist.all_gather([torch.empty(()), torch.empty(())], loss.detach())
    return loss


def one_off_faults_on_rank_1():
    def train(wrap, diagnose):
        """Under "zero" the bad steps are applied, so harm to their gradients would show."""
        torch.manual_seed(0)
        model = wrap(Chain())
        loop = Loop(model, loss=lambda x: gathers_a_metric(model, x), policy="zero", diagnose=diagnose)
        for value in (1, -1, 1, 0, 2):
            loop.step_on(rows(r5=value if dist.get_rank() else 1))
        return loop.guard.incidents, flatten(dict(model.named_parameters()))

    half = MixedPrecisionPolicy(torch.bfloat16)
    wraps = [DistributedDataParallel, with_fsdp1, lambda model: with_fsdp1(model, use_orig_params=True)]
    wraps += [with_fsdp2, lambda model: with_fsdp2(model, mp_policy=half)] * FSDP2_RUNS_ON_CPU
    for wrap in wraps:
        incidents, weights = train(wrap, True)
        found = [(each.cause.phase, each.cause.line, each.cause.samples) for each in incidents]
        assert found == [(phase, guilty_line(Root), (5,)) for phase in ("forward", "backward")], incidents
        assert all("on rank 1" in str(each) for each in incidents)
        assert_same(weights, train(wrap, False)[1])


@pytest.mark.heavy
def test_one_off_faults_are_explained_when_sharded_and_when_a_metric_is_gathered():
    on_ranks(one_off_faults_on_rank_1)
