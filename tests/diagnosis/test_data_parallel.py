"""``nn.DataParallel`` runs its replicas on other threads, which must not hide the cause from a replay."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nanguard


class OnTwoThreads(nn.DataParallel):
    """Torch's own forward, with the four steps that need accelerators done on the CPU."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device = module, [0, 1], 0
        self.src_device_obj = torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        return [(chunk.clone(),) for chunk in inputs[0].chunk(2)], [{}, {}]

    def replicate(self, module, device_ids):
        return [module] * len(device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        with ThreadPoolExecutor(1) as pool:
            return list(pool.map(lambda replica, args: replica(*args), replicas, inputs))

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


@pytest.mark.parametrize(("value", "phase", "op"), [(torch.nan, "input", None), (0.0, "forward", "log")])
def test_the_op_and_the_row_of_the_whole_batch_are_named(value, phase, op):
    model = OnTwoThreads(nn.Sequential(Log(), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer)
    x = torch.rand(8, 4) + 1
    x[6, 1] = value
    guard.watch(lambda x: model(x).square().mean())(x).backward()
    optimizer.step()
    cause = guard.incidents[0].cause
    assert (cause.phase, cause.op, cause.samples) == (phase, op, (6,))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
