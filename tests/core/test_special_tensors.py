"""Tensors that cannot be treated as ordinary ones: outputs of CUDA graphs, subclasses and meta tensors."""

from contextlib import nullcontext

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanguard._core.replaying import is_replaying
from nanguard._tree import tensors_in

from harness import Net, assert_same, batch_for
from harness.job import flatten
from harness.loop import Loop


class GraphPool(TorchDispatchMode):
    """As under ``mode="reduce-overhead"``, a run makes the outputs of the run before unreadable.

    A CUDA build of torch has the call by which its graphs do that. On any other, this mode raises instead.
    """

    spoil = getattr(torch._C, "_set_storage_access_error_msg", None)
    MESSAGE = "accessing tensor output of CUDAGraphs that has been overwritten"

    def __init__(self):
        super().__init__()
        self.outputs, self.freed = [], {}

    def begin_run(self):
        while self.outputs and not is_replaying():  # a replay is not compiled
            storage = (output := self.outputs.pop()).untyped_storage()
            if self.spoil:
                torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, self.MESSAGE)
                self.spoil(output, self.MESSAGE)
            else:
                self.freed[storage._cdata] = storage

    def output(self, tensor):
        self.outputs += [] if is_replaying() else [tensor]
        return tensor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and any(each.untyped_storage()._cdata in self.freed for each in tensors_in(args)):
            raise RuntimeError(self.MESSAGE)
        return func(*args, **(kwargs or {}))


class Graphed(Net):
    """Its loss is a graph's output, and so is an attribute that only training sets."""

    def forward(self, batch):
        POOL.begin_run()
        loss = POOL.output(super().forward(batch))
        if self.training:
            self.balance = POOL.output(loss.square())
        return loss


POOL = GraphPool()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("options", [{}, {"watch": False}, {"rollback_every": 1}], ids=str)
def test_outputs_of_a_cuda_graph_are_not_touched_after_its_next_run(options, accumulate):
    def train(steps, **options):
        torch.manual_seed(0)
        loop = Loop(Graphed(), **options)
        for step in steps:
            loop.model.train().zero_grad()
            for part in range(accumulate):
                loop.loss(batch_for(step, "input" if step in (1, 4) and not part else None)).backward()
            loop.optimizer.step()
            if step in (2, 3):
                with torch.no_grad():
                    loop.model.eval()(batch_for(0))
        return loop

    with nullcontext() if POOL.spoil else POOL:
        loop, oracle = train(range(6), **options), train((0, 2, 3, 5), guarded=False)
    assert_same(loop.state, oracle.state)
    assert [(each.step, each.cause.samples) for each in loop.guard.incidents] == [(1, (3,)), (4, (3,))]


class Scaled(Tensor):
    """Like a quantised tensor, it is made of codes and a scale, and has hardly any operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like):
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        self.codes, self.scale = torch.zeros_like(like, dtype=torch.int8), torch.ones(1)
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class ScaledMomentum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            held = self.state[each].setdefault("exp_avg", Scaled(each))
            momentum = 0.9 * held.codes * held.scale + each.grad
            held.scale.copy_(momentum.abs().max() / 127 + 1e-12)
            held.codes.copy_(momentum / held.scale)
            each -= 0.01 * momentum


def test_a_rollback_with_subclasses_in_the_optimizer_and_a_weight_on_the_meta_device():
    def state():
        held = [(each["exp_avg"].codes, each["exp_avg"].scale) for each in optimizer.state.values()]
        return flatten([trained, held])

    model = Net(norm=False)
    optimizer = ScaledMomentum(trained := list(model.parameters()), {})
    model.offloaded = nn.Linear(2, 2, device="meta").requires_grad_(False)
    loop = Loop(model, optimizer, rollback_every=2).run(None, None, None)
    saved = state()
    loop.run(None)
    model.gain.data.fill_(torch.nan)
    loop.run(None)
    assert [each.action for each in loop.guard.incidents] == ["rolled_back"]
    assert_same(state(), saved)
