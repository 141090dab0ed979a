"""A guard that the script has not asked for never ends its run with a refusal."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import Job, Net, assert_same, batch_for
from harness.launched import Launched


class TwoLooks(torch.optim.SGD):
    """Moves the weights, and evaluates its closure again, as SAM does."""

    def step(self, closure):
        closure()
        super().step()
        loss = closure()
        super().step()
        return loss


def with_a_closure_called_twice():
    torch.manual_seed(0)
    model = Net()
    optimizer = TwoLooks(model.parameters(), 0.01)
    for index in range(8):

        def closure(index=index):
            optimizer.zero_grad()
            model(batch_for(index)).backward()

        optimizer.step(closure)
    return model.state_dict()


def in_lightning_with_lbfgs():
    from harness.in_lightning import Module, make_trainer

    module = Module(job := Job())
    for kind in (torch.optim.Adam, torch.optim.LBFGS):
        module.configure_optimizers = lambda kind=kind: kind(module.parameters(), lr=0.01)
        make_trainer(job, []).fit(module)
    return module.state_dict()


def in_accelerate_with_lbfgs():
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, model = Accelerator(), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=2))

    def closure():
        optimizer.zero_grad()
        accelerator.backward(loss := model(batch_for(0)))
        return loss

    optimizer.step(closure)
    accelerator.save_state("saved")
    return model.state_dict()


def with_ddps_join():
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with model.join():
        for index in range(8):
            model(batch_for(index)).backward()
            optimizer.step()
    dist.destroy_process_group()
    return model.state_dict()


@pytest.mark.parametrize(
    "script", [with_a_closure_called_twice, in_lightning_with_lbfgs, in_accelerate_with_lbfgs, with_ddps_join]
)
def test_the_run_ends_as_it_does_unguarded_with_one_warning(launched, script):
    outcome = launched(script)
    assert_same(outcome.value, script())
    assert [line.partition(" guard ")[0] for line in outcome.said if "guarding" not in line] == ["cannot"]


def with_a_nan_batch():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for index, fault in enumerate([None, "input", None]):
        optimizer.zero_grad()
        model(batch_for(index, fault)).backward()
        optimizer.step()
    return model.state_dict()


def test_a_flag_that_cannot_be_honoured_is_turned_off_and_the_guard_stays(tmp_path):
    with Launched(tmp_path, "--skip-errors") as launched:
        outcome = launched(with_a_nan_batch)
    assert all(each.isfinite().all() for each in outcome.value.values())
    assert sum("the option is turned off" in line for line in outcome.said) == 1
