"""All ranks run a bad step of a sharded model again, and that changes nothing."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nanguard._diagnosis.replay import sandbox

from harness import assert_same
from harness.in_torch import distribute
from harness.job import Job, Net, batch_for, state_of
from harness.loop import Loop
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.tower import Root, guilty_line
from harness.ways import run

pytestmark = pytest.mark.heavy


class Rooted(Net):
    """An offset of -2 fails in forward, and one of -1 in backward. It keeps state of every kind."""

    def __init__(self):
        super().__init__()
        self.root, self.dropout = Root(), nn.Dropout(0.1)
        self.calls, self.sizes, self.total = 0, [], torch.zeros(())

    def forward(self, batch):
        self.calls += 1
        self.sizes.append(len(batch["x"]))
        self.total += 1
        hidden = self.norm(self.first(batch["x"])).square() + 1
        hidden = self.dropout(self.root(hidden * (1 + batch["offset"][:, None])))
        return self.last(hidden).square().mean() * self.gain.sum() + self.shift.sum() * self.counted()

    def counted(self):
        return self.calls + len(self.sizes) + self.total.item()


def with_offset(index, offset, rank):
    batch = batch_for(index, None, rank)
    batch["offset"][3] = offset or 0
    return batch


def too_large_to_gather():
    return mock.patch.object(sandbox, "_MOST_HOST_BYTES", 0)


def one_off_faults(way, *parallels):
    for parallel in parallels:
        rank, clip = (0, None) if parallel == "tp" else (1, "norm")
        job = Job(4, {3: -2, 4: -1}, rank, accumulate=2, model=Rooted, make_batch=with_offset, clip=clip)
        job = replace(job, parallel=parallel)
        with too_large_to_gather():
            result = run(way, job)
        causes = [each.cause for each in result.guard.incidents]
        found = [(each.phase, each.op, each.line, each.samples, each.repeated) for each in causes]
        expected = [(phase, "sqrt", guilty_line(Root), (3,), True) for phase in ("forward", "backward")]
        assert found == expected, (parallel, *map(str, causes))
        assert all(each.module.endswith("root") and "together" not in each.hint for each in causes), causes
        assert_same(result, run(way, job, diagnose=False))


@pytest.mark.parametrize(
    ("way", "parallels"),
    [("torch", "fsdp1 fsdp2 tp"), ("lightning", "fsdp1 tp zero3"), ("trainer", "fsdp2 zero3")],
)
def test_a_fault_is_traced_at_its_first_occurrence(way, parallels):
    names = [each for each in parallels.split() if FSDP2_RUNS_ON_CPU or each != "fsdp2"]
    on_ranks(one_off_faults, way, *names, DS_ACCELERATOR="cpu", ACCELERATE_USE_CPU="false")


def awkward_steps():
    """Each step is unfit for a rerun in its own way. The run must go on as it would with no diagnosis."""
    in_the_loop, numbers, other = [], iter(()), nn.Parameter(torch.ones(()))

    def saves(model, batch):
        torch.save(0, os.devnull)
        return model(batch)

    def iterates(model, batch):
        return model(batch) * next(numbers)

    def needs_the_loop(model, batch):
        return model(batch) * in_the_loop[0]

    def shares_a_graph(model, batch):
        return model(batch) * model.made_by_the_loop[0]

    def trains_another(model, batch):
        return model(batch) + other

    def train(function, **options):
        nonlocal numbers
        numbers, other.grad = iter(range(1, 9)), None
        model = distribute(Job(parallel="fsdp2"), Job(model=Rooted).build_model())
        loop = Loop(model, loss=lambda batch: function(model, batch), **options)
        for step in range(4):
            in_the_loop.append(2)
            model.made_by_the_loop = [torch.ones((), requires_grad=True).exp()]
            loop.optimizer.zero_grad()
            loop.loss(with_offset(step, -2 * (step == 1) * dist.get_rank(), 0)).backward()
            in_the_loop.clear()
            loop.optimizer.step()
        return loop.cause, state_of(model, loop.optimizer) | {"other": other.grad}

    for function, op, words in [
        (saves, None, "may call save"),
        (iterates, None, "range_iterator"),
        (needs_the_loop, None, "IndexError"),
        (shares_a_graph, "sqrt", "made before its forward"),
        (trains_another, "sqrt", ""),
    ]:
        with too_large_to_gather():
            cause, state = train(function)
        assert (cause.op, words in cause.hint) == (op, True), (function.__name__, cause.hint)
        assert_same(state, train(function, diagnose=False)[1])


@pytest.mark.skipif(not FSDP2_RUNS_ON_CPU, reason="this torch cannot run FSDP2 on the CPU")
def test_a_step_that_is_unfit_for_a_rerun_costs_only_the_cause():
    on_ranks(awkward_steps)
