"""Loops that clip in two calls, or only log a norm, by ``torch.nn.utils.get_total_norm``."""

import gc
import threading
from _thread import start_new_thread

import pytest
import torch
from torch import nn
from torch.nn.utils import get_total_norm as imported_before_any_guard

from nanguard import Counts

from harness import assert_same, batch_for
from harness.loop import Loop
from harness.newer_torch import without


def looked_up(*args, **kwargs):
    return nn.utils.get_total_norm(*args, **kwargs)


def step(loop, total_norm, fault=None, mend=False):
    loop.optimizer.zero_grad()
    loop.loss(batch_for(loop.steps, fault)).backward()
    if mend:
        loop.model.shift.grad.nan_to_num_(0, 0, 0)
    norm = total_norm(tensors=(each.grad for each in loop.model.parameters()))
    nn.utils.clip_grads_with_norm_(loop.model.parameters(), 0.1, norm)
    loop.optimizer.step()
    loop.steps += 1
    return norm


@pytest.mark.parametrize("total_norm", [looked_up, imported_before_any_guard])
@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_a_fault_is_found_before_the_norm_spreads_it(total_norm, policy):
    loop, oracle = Loop(policy=policy), Loop(guarded=False)
    assert step(loop, total_norm) == step(oracle, total_norm)
    assert step(loop, total_norm, "posinf").isfinite() == (policy == "zero")
    if policy == "zero":
        step(oracle, total_norm, "posinf", mend=True)
    assert_same(loop.state, oracle.state)
    assert [each.parameters for each in loop.guard.incidents] == [{"shift": Counts(posinf=1)}]


@pytest.mark.parametrize("chosen", [slice(1), slice(None)], ids=["some", "all and another"])
def test_a_norm_of_other_tensors_is_not_taken_for_the_steps(chosen):
    loop, oracle = Loop(), Loop(guarded=False)
    for each in (loop, oracle):
        each.loss(batch_for(0)).backward()
        tensors = [*(parameter.grad for parameter in each.model.parameters()), torch.tensor(torch.nan)]
        expected = imported_before_any_guard(tensors[:-1])
        torch.testing.assert_close(
            looked_up(tensors[chosen]), imported_before_any_guard(tensors[chosen]), equal_nan=True
        )
        each.optimizer.step()
    assert_same(loop.state, oracle.state)
    assert not loop.guard.incidents
    assert loop.guard._state.log.norm == pytest.approx(expected.item())


def test_a_norm_of_some_gradients_does_not_vouch_for_the_rest():
    loop = Loop(watch=False)
    before = loop.state
    loop.loss(batch_for(0)).backward()
    loop.model.shift.grad[0] = torch.inf
    looked_up([loop.model.gain.grad])
    nn.utils.clip_grad_value_(loop.model.parameters(), 1.0)
    loop.optimizer.step()
    assert_same(loop.state, before)


def test_a_clip_with_no_python_caller():
    loop, done = Loop(), threading.Event()
    loop.loss(batch_for(0)).backward()
    loop.model.gain.grad.fill_(5.0)

    class Parameters(list):
        def __del__(self):
            done.set()

    start_new_thread(nn.utils.clip_grad_value_, (Parameters([loop.model.gain]), 1.0))
    assert done.wait(60)
    assert (loop.model.gain.grad == 1).all()


def test_torch_gets_its_function_back():
    Loop().guard.remove()
    gc.collect()  # other tests' guards
    assert nn.utils.get_total_norm is imported_before_any_guard


@pytest.mark.parametrize("by_position", [False, True])
def test_an_argument_of_a_later_torch_is_handed_on(monkeypatch, by_position):
    def later(tensors, norm_type=2.0, error_if_nonfinite=False, foreach=None, kind=None):
        return imported_before_any_guard(tensors, norm_type, error_if_nonfinite, foreach).to(kind)

    def total_norm(tensors):
        args, kwargs = (
            ((2.0, False, None, torch.float64), {}) if by_position else ((), {"kind": torch.float64})
        )
        return looked_up(tensors, *args, **kwargs)

    monkeypatch.setattr(nn.utils, "get_total_norm", later)
    loop, oracle = Loop(guarded=False), Loop(guarded=False)
    with without("nothing") as nanguard:  # which wraps torch's function anew, whatever guards are alive
        guard = nanguard.protect(loop.model, loop.optimizer)
        assert nn.utils.get_total_norm is not later
        kinds = {step(loop, total_norm, fault).dtype for fault in (None, None, "posinf")}
        guard.remove()
    assert kinds == {step(oracle, total_norm).dtype for _ in range(2)} == {torch.float64}
    assert_same(loop.state, oracle.state)
