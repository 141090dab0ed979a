"""A replay runs without the bad step's gradients, and the loop finds them as it left them, zeroed."""

import pytest
import torch
from torch import nn

import nanguard

from harness.loop import Loop
from harness.tower import Tower, is_under_a_tracer, rows, see, seen


@pytest.mark.parametrize(("policy", "is_view"), [("skip", False), ("skip", True), ("zero", False)])
def test_only_gradients_that_are_lost_and_share_no_memory_are_freed(policy, is_view):
    model, flat, looks = Tower(), torch.zeros(5), seen()

    def loss(x):
        if is_under_a_tracer():
            see(model.weight.grad is None)
        return model(x).mean()

    loop = Loop(model, loss=loss, policy=policy)
    model.weight.grad = held = flat[:3] if is_view else torch.zeros(3)
    loop.loss(rows(r5=0)).backward()
    loop.optimizer.step()
    assert loop.cause.samples == (5,)
    assert set(looks) == {policy == "skip" and not is_view}
    assert model.weight.grad is held
    assert (held == 0).tolist() == [policy == "skip", True, policy == "skip"]
    assert not is_view or held.data_ptr() == flat.data_ptr()


def test_another_guard_still_sees_a_gradient_that_the_first_has_freed():
    model = Tower()
    loop, second = Loop(model, loss=lambda x: model(x).mean()), torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(nn.Sequential(model), second)
    loop.step_on(rows(r5=0))
    second.step()
    assert [each.parameters for each in guard.incidents] == [{"0.weight": nanguard.Counts(nan=1)}]
