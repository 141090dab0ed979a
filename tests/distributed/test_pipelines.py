"""Backwards that end before their reductions do, and torch's pipelines, whose stages must agree."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import nanguard

from harness import Net, assert_same, batch_for
from harness.job import Plant, state_of
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.sharding import shard

pytestmark = pytest.mark.heavy


class Stage(nn.Linear):
    fault = 0

    def forward(self, x):
        return nn.functional.linear(x, self.weight, Plant.apply(self.bias, torch.tensor(self.fault))).tanh()


def train_a_pipeline(mesh, guarded):
    """Step 1 has a NaN in the batch, and step 3 one that is born in the first stage's backward."""
    at, replica = mesh.get_coordinate()
    torch.manual_seed(at)
    model = Stage(4, 4)
    if mesh["dp"].size() > 1:
        fully_shard(model, mesh=mesh["dp"])
    stage = PipelineStage(model, at, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer) if guarded else None
    for step in range(5) if guarded else (0, 2, 4):
        x = batch_for(step, "input" if (step, replica) == (1, 0) else None, replica)["x"]
        model.fault = int((step, at, replica) == (3, 0, 0))
        optimizer.zero_grad()
        schedule.step(x) if at == 0 else schedule.step(target=torch.ones(6, 4))
        optimizer.step()
    return state_of(model, optimizer), guard


def pipeline():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    (expected, _), (state, guard) = train_a_pipeline(mesh, False), train_a_pipeline(mesh, True)
    assert_same(state, expected)
    assert [each.step for each in guard.incidents] == [1, 3]
    assert guard.incidents[1].ranks == (0,)


@pytest.mark.parametrize("size", [2, 4], ids=["alone", "with FSDP2"])
def test_all_stages_skip_together_and_one_reports(size):
    if size == 4 and not FSDP2_RUNS_ON_CPU:
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    assert "".join(on_ranks(pipeline, size=size)).count("nanguard: skipped step 3 ") == 1


def train_and_finalize(parallel, policy, is_manual):
    torch.manual_seed(0)
    if parallel == "ddp":
        model = DistributedDataParallel(Net(norm=False), gradient_as_bucket_view=True)
        model.require_manual_backward_finalization = is_manual
    else:
        model = shard(Net(norm=False), parallel, init_device_mesh("cpu", (2,)))
        model.set_manual_backward_finalization(is_manual)
    optimizer, rank, norms = torch.optim.Adam(model.parameters(), 0.01), dist.get_rank(), []
    guard = nanguard.protect(model, optimizer, policy=policy, skip_spikes=True)
    for step in range(4):
        optimizer.zero_grad()
        model(batch_for(step, "nan" if (step, rank) == (2, 1) else None, rank)).backward()
        if is_manual:
            model.finalize_backward()
        optimizer.step()
        norms.append(guard._state.log.norm)
    return state_of(model, optimizer), norms, [(e.step, e.ranks, e.parameters) for e in guard.incidents]


def finalize_by_hand(parallel):
    for policy in ("skip", "zero"):
        usual, manual = (train_and_finalize(parallel, policy, is_manual) for is_manual in (False, True))
        assert_same(manual[0], usual[0])
        assert manual[1] == pytest.approx(usual[1])
        assert manual[2] == usual[2] == [(2, (1,), {"shift": nanguard.Counts(nan=1)})]


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="this torch finalizes by itself")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_gradients_are_not_read_before_the_loop_has_finalized_its_backward(parallel):
    on_ranks(finalize_by_hand, parallel)
