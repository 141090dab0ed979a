"""torchao's quantised tensors and its offloading optimizer. ``scripts/test --newest`` installs torchao."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanguard import Counts

from harness import assert_same
from harness.job import flatten
from harness.loop import Loop

optim = pytest.importorskip("torchao.optim")
quantization = pytest.importorskip("torchao.quantization")


class Wide(nn.Module):
    """torchao quantises or offloads only what belongs to a tensor of 4096 elements or more."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.unused = nn.Linear(64, 64), nn.Linear(64, 1), nn.Linear(64, 64)

    def forward(self, seed, fault=0.0):
        """``fault`` goes into one element of the large gradient, and the loss stays finite."""
        weight = self.first.weight.clone() if self.first.weight.requires_grad else self.first.weight
        if fault:
            weight.register_hook(lambda each: each.index_put((torch.tensor(0),) * 2, torch.tensor(fault)))
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed))
        return self.last(nn.functional.linear(x, weight, self.first.bias)).square().mean()


def parts_of(value):
    if isinstance(value, dict | list):
        return [parts_of(each) for each in (value.values() if isinstance(value, dict) else value)]
    names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ()
    return [getattr(value, name) for name in names] or value


def state_of(loop):
    optimizer = loop.optimizer
    inner = [*optimizer.optim_dict.values(), optimizer.d_opt] if hasattr(optimizer, "d_opt") else [optimizer]
    rates = [group["lr"] for group in optimizer.param_groups]
    return flatten(parts_of([list(loop.model.parameters()), [each.state for each in inner], rates]))


def assert_rolls_back(loop, after_step=lambda: None):
    states = []
    for step in range(4):
        loop.step_on(step)
        after_step()
        states.append(state_of(loop))
    loop.model.last.weight.data[0, 0] = torch.nan
    loop.step_on(4)
    assert [each.action for each in loop.guard.incidents] == ["rolled_back"]
    assert_same(state_of(loop), states[2])


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_quantised_optimizer_state_is_rolled_back(kind):
    model = Wide()
    with torch.compiler.set_stance("force_eager"):  # these optimizers compile their step
        assert_rolls_back(Loop(model, getattr(optim, kind)(model.parameters()), rollback_every=2))


def test_quantised_frozen_weights_are_rolled_back():
    model = Wide()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name == "unused")
    assert hasattr(model.unused.weight, "__tensor_flatten__")
    trained = [each for each in model.parameters() if each.requires_grad]
    assert_rolls_back(Loop(model, torch.optim.Adam(trained), rollback_every=2))


class Stream(TorchDispatchMode):
    """A side stream on the CPU: its copies are made only when someone waits for them."""

    def __init__(self):
        super().__init__()
        self.waiting = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.copy_.default
        self.waiting.append(args[:2])
        return args[0]

    def synchronize(self):
        while self.waiting:
            target, source = self.waiting.pop(0)
            target.data.copy_(source)

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self


@pytest.fixture
def offloaded(monkeypatch):
    """Build torchao's own optimizer, which insists on CUDA, with that stream and with junk in new memory."""

    class Torch:
        cuda = SimpleNamespace(Stream=Stream, stream=lambda stream: stream, current_stream=lambda: None)

        def empty_like(self, tensor, **_):
            return torch.full_like(tensor, torch.nan)

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(optim.cpu_offload, "torch", Torch())
    monkeypatch.setattr(optim.cpu_offload, "get_available_devices", lambda: ["cuda"])
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None, raising=False)

    def build(frees=True, **options):
        model = Wide()
        optimizer = optim.CPUOffloadOptimizer(model.parameters(), offload_gradients=frees)
        loops.append(Loop(model, optimizer, **options))
        return loops[-1]

    loops = []
    yield build
    for guard in filter(None, (loop.guard for loop in loops)):
        guard.remove()  # the optimizer's own hooks keep it, and so its guard, from ever being collected


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("frees", [False, True])
def test_a_gradient_that_is_on_its_way_to_the_host_is_checked(offloaded, frees, watch):
    loop, oracle = offloaded(frees, watch=watch), offloaded(frees, guarded=False)
    for step in range(5):
        loop.step_on(step, torch.nan if step == 2 else 0.0)
        if step != 2:
            oracle.step_on(step)
    assert_same(state_of(loop), state_of(oracle))
    assert [(each.step, each.parameters) for each in loop.guard.incidents] == [
        (2, {"first.weight": Counts(nan=1)})
    ]


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_offloaded_state_and_its_scheduler_are_rolled_back(offloaded):
    loop = offloaded(rollback_every=2)
    assert_rolls_back(loop, torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.9).step)
