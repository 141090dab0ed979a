"""``keep_in_float32`` and the float16 repair, where FSDP gathers the weights in float16."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import nanguard

from harness.ranks import on_ranks

HALF = torch.float16
X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    """With a large gain, the result of ``down`` overflows float16, and the next block gets it."""

    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)
        self.up.weight.data *= gain
        self.down.weight.data *= gain

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def build():
    torch.manual_seed(0)
    return nn.Sequential(Block(900), Block(1), nn.LayerNorm(8), nn.Linear(8, 1))


def sharded(model, way, units):
    if way == "FSDP 2":
        outputs = HALF if units == (Block,) else None  # as Accelerate has it
        mesh = init_device_mesh("cpu", (2,))
        for module in [*(each for each in model.modules() if isinstance(each, units)), model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(HALF, torch.float32, outputs))
        return model
    return FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        use_orig_params=way == "FSDP 1",
        mixed_precision=MixedPrecision(HALF, HALF, HALF),
        auto_wrap_policy=ModuleWrapPolicy(units),
    )


def train(model, **options):
    """Take four steps, and return their losses and what the guard did."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-2), []
    guard = nanguard.protect(model, optimizer, **options)

    @guard.watch
    def loss_of(x):
        with torch.autocast("cpu", HALF):
            return model(x).float().square().mean()

    for _ in range(4):
        optimizer.zero_grad()
        losses.append(loss_of(X))
        losses[-1].backward()
        optimizer.step()
    guard.remove()
    return [loss.item() for loss in losses], [each.action for each in guard.incidents]


def in_every_layout():
    expected, _ = train(nanguard.keep_in_float32(build(), "0"))
    assert expected[-1] < 0.9 * expected[0]
    losses, _ = train(sharded(nanguard.keep_in_float32(build(), "0.down"), "FSDP 1", (Block,)))
    assert losses == pytest.approx(expected, rel=0.02)
    for layout in itertools.product(["FSDP 2", "FSDP 1", "FSDP 1, flat"], [(), (Block,), (nn.Linear,)]):
        for name in ("0.down", "0"):
            losses, actions = train(nanguard.keep_in_float32(sharded(build(), *layout), name))
            assert (losses, actions) == (pytest.approx(expected, rel=0.02), []), (layout, name)
        losses, actions = train(sharded(build(), *layout), repair=True)
        assert actions == ["skipped", "repaired"], layout
        assert losses[1:] == pytest.approx(expected[:-1], rel=0.02), layout


@pytest.mark.heavy
def test_a_module_in_float32_trains_as_it_does_unsharded():
    on_ranks(in_every_layout)
