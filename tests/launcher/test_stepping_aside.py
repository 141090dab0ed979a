"""A guard that the script has not asked for never ends its run with a refusal."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import Job, Net, assert_same, batch_for
from harness.launched import Launched


class Deaf(torch.optim.SGD):
    """Evaluates no closure, so no step of it can be judged."""

    def step(self, closure):
        super().step()


def with_an_ignored_closure():
    torch.manual_seed(0)
    model = Net()
    optimizer = Deaf(model.parameters(), 0.01)
    for index in range(8):
        optimizer.zero_grad()
        model(batch_for(index)).backward()
        optimizer.step(lambda: None)
    return model.state_dict()


def in_lightning_with_a_scaler_of_its_own():
    from harness.in_lightning import Module, make_trainer

    class Manual(Module):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(scaler.scale(self.net(batch)))
            scaler.step(optimizer)
            scaler.update()

    module, scaler = Manual(job := Job(clip=None, schedule=False)), torch.amp.GradScaler("cpu")
    module.automatic_optimization = False
    make_trainer(job, []).fit(module)
    return module.state_dict()


def in_accelerate_with_an_ignored_closure():
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, model = Accelerator(), Net()
    model, optimizer = accelerator.prepare(model, Deaf(model.parameters(), 0.01))
    accelerator.backward(model(batch_for(0)))
    optimizer.step(lambda: None)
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
    "script",
    [
        with_an_ignored_closure,
        in_lightning_with_a_scaler_of_its_own,
        in_accelerate_with_an_ignored_closure,
        with_ddps_join,
    ],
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
