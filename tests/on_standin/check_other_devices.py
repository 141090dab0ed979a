"""A device without float64, as Apple's MPS is, and a world with one backend for each kind of tensor."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanguard._tree import tensors_in
from nanguard.stats import FiniteStats

from harness import assert_same
from harness.loop import Loop
from harness.ranks import on_ranks
from harness.standin import DEVICE, cost, deep, join


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(each.dtype is torch.float64 and not each.is_cpu for each in tensors_in(result)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


@pytest.mark.parametrize("options", [{}, {"policy": "drop"}, {"skip_spikes": True, "rewind": True}], ids=str)
def test_a_loss_in_float64_on_the_host_beside_a_device_that_has_none(options):
    def train(values, **options):
        model = deep(4)
        loop = Loop(model, loss=lambda x: model(x).cpu().double().square().mean(), **options)
        for value in values:
            loop.step_on(torch.full((2, 8), value, device=DEVICE))
        return loop

    with NoFloat64():
        loop, oracle = train([1.0, torch.nan, 2.0], **options), train([1.0, 2.0], guarded=False)
        with DEVICE:
            assert loop.guard.metrics.compute()["steps"] == 3
    assert_same(loop.state, oracle.state)
    assert (loop.cause.phase, len(loop.guard.incidents)) == ("input", 1)


def test_finite_stats_on_a_device_without_float64():
    with NoFloat64():
        metric = FiniteStats(2).to(DEVICE)
        metric.update(torch.tensor([[1.0, torch.nan], [3.0, 5.0]]).to(DEVICE))
        assert metric.compute()["mean"].tolist() == [2.0, 5.0]


def test_gradients_on_the_host_and_a_loss_on_the_device_take_few_launches():
    def launches(tensors):
        model = deep(tensors).cpu()
        loop = Loop(model.double(), loss=lambda: model(torch.ones(8).double()).float().sum().to(DEVICE))
        return [cost(loop.step_on) for _ in range(3)][-1]

    assert launches(8) == launches(60)


def save_beside_a_bad_step():
    join(carries_cpu=True)
    rank, has_skipped, is_writing = dist.get_rank(), threading.Event(), threading.Event()

    class SlowOnOneRank(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            is_writing.set()
            if rank == 1:
                assert has_skipped.wait(60)
            return super().write_data(*arguments)

    model = nn.parallel.DistributedDataParallel(deep(4))
    loop = Loop(model, loss=lambda x: model(x).square().mean())
    loop.step_on(torch.ones(2, 8, device=DEVICE))
    before = loop.state
    weights = {name: each.cpu() for name, each in model.state_dict().items()}
    saving = dcp.async_save(weights, storage_writer=SlowOnOneRank("checkpoint"))
    assert is_writing.wait(60)
    dist.group.WORLD.threads_on_host.clear()
    loop.step_on(torch.full((2, 8), torch.nan if rank else 1.0, device=DEVICE))
    assert threading.get_ident() not in dist.group.WORLD.threads_on_host
    has_skipped.set()
    saving.result()
    assert_same(loop.state, before)
    assert [each.ranks for each in loop.guard.incidents] == [(1,)]
    assert dcp.FileSystemReader("checkpoint").read_metadata().state_dict_metadata.keys() == weights.keys()


def test_a_bad_step_keeps_off_the_channel_that_async_save_is_using():
    on_ranks(save_beside_a_bad_step)
