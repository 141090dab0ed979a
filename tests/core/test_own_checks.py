"""A script's own checks for NaN work under the guard, and what they leave behind is cleaned up."""

import copy

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

import nanguard

from harness import Net, assert_same, batch_for
from harness.loop import Loop


def test_a_clip_returns_the_true_norm_of_a_bad_step():
    loop = Loop().run(None)
    before = loop.state
    loop.loss(batch_for(1, "nan")).backward()
    assert nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0).isnan()
    loop.optimizer.step()
    assert_same(loop.state, before)
    assert list(loop.guard.incidents[0].parameters) == ["shift"]


def test_error_if_nonfinite_raises():
    loop = Loop().run(None)
    loop.loss(batch_for(1, "nan")).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0, error_if_nonfinite=True)


def test_fabrics_default_of_raising_does_not_end_the_run():
    fabric, model = Fabric(accelerator="cpu"), Net()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    guard = nanguard.protect(model, optimizer)
    fabric.backward(model(batch_for(0, "input")))
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    assert guard.step_was_skipped


def by_the_norm(loop, loss):
    loss.backward()
    return nn.utils.clip_grad_norm_(loop.model.parameters(), 1e9).isfinite()


def after_backward(loop, loss):
    loss.backward()
    return loss.isfinite()


def by_a_constant(loop, loss):
    (loss if loss.isfinite() else torch.tensor(0.0, requires_grad=True)).backward()
    return True


def by_zero_gradients(loop, loss):
    (loss if loss.isfinite() else sum(each.sum() for each in loop.model.parameters()) * 0).backward()
    return True


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("check", [by_the_norm, after_backward, by_a_constant, by_zero_gradients])
def test_a_batch_that_the_script_hides_does_not_stay_in_batchnorm(check, watch):
    def train(guarded):
        loop = Loop(watch=watch, guarded=guarded)
        for index, fault in enumerate([None, None, None, "input", None, None]):
            loop.optimizer.zero_grad()
            if check(loop, loop.loss(batch_for(index, fault))):
                loop.optimizer.step()
        return loop

    guarded, unguarded = train(True), train(False)
    assert unguarded.model.norm.running_var.isnan().all()
    assert_same(
        *({name: p.detach() for name, p in each.model.named_parameters()} for each in (guarded, unguarded))
    )
    guarded.guard.audit()
    assert [each.action for each in guarded.guard.incidents] == ["noted"]
    assert check is after_backward or guarded.cause.samples == (3,)


def test_an_outlier_that_only_overflows_the_statistics_is_taken_out_of_them():
    loop = Loop().run(None, None)
    before = copy.deepcopy(dict(loop.model.named_buffers()))
    loop.run("outlier")
    assert_same(dict(loop.model.named_buffers()), before)
    assert [(each.action, each.reasons) for each in loop.guard.incidents] == [("noted", ("buffers",))]


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("bad_step", [0, 1, 5])
def test_a_teacher_outside_the_model_is_restored(bad_step, watch):
    def train(faults):
        torch.manual_seed(1)
        teacher, student = Net(), Net(norm=False)

        def loss(batch):
            with torch.no_grad():
                target = teacher(batch)
            return (student(batch) - target).square()

        loop = Loop(student, loss=loss, watch=watch, guarded=len(faults) == 7)
        for index, fault in faults.items():
            loop.step_on(batch_for(index, fault))
        return teacher.state_dict()

    clean = {index: None for index in range(7) if index != bad_step}
    assert_same(train(dict(sorted((clean | {bad_step: "input"}).items()))), train(clean))
