"""After many steps that torch has clipped, the guard's backward hooks rest. The loop may change then."""

import pytest
import torch
from torch import nn

from harness import assert_same, batch_for
from harness.loop import Loop


def clipped_step(loop, fault=None, before_clipping=lambda: None):
    loop.optimizer.zero_grad()
    loop.loss(batch_for(loop.steps, fault)).backward()
    before_clipping()
    nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
    loop.optimizer.step()
    loop.steps += 1


def is_hooked(loop):
    return loop.model.gain._backward_hooks is not None  # even an empty table costs a call into Python


def unwatched(**options):
    loop = Loop(watch=False, **options)
    loop.model.shift.register_hook(torch.clone)  # its backward writes in place, which looks like a clamp
    return loop


def routine(**options):
    loop = unwatched(**options)
    for _ in range(20):
        clipped_step(loop)
    assert not is_hooked(loop)
    return loop


@pytest.mark.parametrize("fault", ["input", "nan", "posinf", "neginf", "overflow"])
def test_a_bad_step_is_skipped_exactly(fault):
    loop, oracle = routine(), routine(guarded=False)
    clipped_step(loop, fault)
    oracle.steps += 1
    for each in (loop, oracle):
        clipped_step(each)
    assert_same(loop.state, oracle.state)
    assert [incident.step for incident in loop.guard.incidents] == [20]


def test_a_bad_step_is_explained():
    loop = routine()
    clipped_step(loop, "input")
    assert loop.cause.samples == Loop(watch=False).run("input").cause.samples != ()


def test_zero_goes_on_mending_each_backward():
    loop, oracle = unwatched(policy="zero"), routine(guarded=False)
    for _ in range(20):
        clipped_step(loop)
    assert is_hooked(loop)
    clipped_step(loop, "nan")
    clipped_step(oracle, "nan", lambda: oracle.model.shift.grad.nan_to_num_(0, 0, 0))
    assert_same(loop.state, oracle.state)


@pytest.mark.parametrize("zero", [lambda p: p.grad.zero_(), lambda p: setattr(p, "grad", None)])
def test_a_bad_batch_that_the_loop_throws_away_costs_no_step(zero):
    loops = routine(), routine(guarded=False)
    for loop in loops:
        loop.optimizer.zero_grad()
        loop.loss(batch_for(0, "nan")).backward()
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
        for parameter in loop.model.parameters():
            zero(parameter)
        loop.loss(batch_for(1)).backward()
        loop.optimizer.step()
    assert_same(*(loop.state for loop in loops))


def test_a_watch_that_begins_late_sees_the_loss():
    loop = routine()
    before = loop.state
    loop.loss = loop.guard.watch(loop.model)
    clipped_step(loop, "loss")
    assert_same(loop.state, before)
    assert loop.guard.incidents[0].reasons == ("loss",)


def test_a_loop_that_turns_to_clipping_by_hand_is_followed():
    loop = routine().run(None)
    before = loop.state
    loop.optimizer.zero_grad()
    loop.loss(batch_for(0, "posinf")).backward()
    loop.model.shift.grad.clamp_(-1, 1)
    loop.optimizer.step()
    assert_same(loop.state, before)


def test_a_loop_that_clamps_before_torchs_clip_is_never_routine():
    loop = unwatched()
    for fault in [None] * 20 + ["posinf"]:
        before = loop.state
        clipped_step(loop, fault, lambda: loop.model.shift.grad.clamp_(-1, 1))
    assert_same(loop.state, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e25])
def test_an_edit_after_the_clip_is_seen(dtype, value):
    loop = Loop(model := nn.Linear(3, 2, dtype=dtype), watch=False)
    for step in range(21):
        before = loop.state
        loop.optimizer.zero_grad()
        model(torch.ones(3, dtype=dtype)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step == 20:
            model.bias.grad.data[1] = value
        loop.optimizer.step()
    assert_same(loop.state, before)


def test_the_loops_own_gradient_hooks_outlast_the_rest():
    loop, calls = unwatched(), []
    loop.model.gain.register_hook(lambda _: calls.append("early"))
    for _ in range(20):
        clipped_step(loop)
    loop.guard.remove()
    loop.model.gain.register_hook(lambda _: calls.append("late"))
    clipped_step(loop)
    assert calls == ["early"] * 21 + ["late"]
