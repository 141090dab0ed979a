"""No way of making, editing or applying gradients takes a bad one to the weights in silence."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn

import nanguard
from lightning_nanguard import NanGuard
from nanguard import Counts, NonFiniteError

from harness import Job, Net, assert_same, batch_for
from harness.in_lightning import Module, make_trainer
from harness.loop import Loop

NAN = torch.nan


def through_numpy(parameter):
    parameter.grad.numpy()[0] = NAN


def through_data(parameter):
    parameter.grad.data[0] = NAN


def as_new_data(parameter):
    parameter.grad.data = parameter.grad * torch.tensor([NAN, 1])


def as_a_new_tensor(parameter):
    parameter.grad = parameter.grad * torch.tensor([NAN, 1])


@pytest.mark.parametrize("edit", [through_numpy, through_data, as_new_data, as_a_new_tensor])
def test_an_edit_after_clipping(edit):
    loop = Loop().run(None)
    before = loop.state
    loop.loss(batch_for(1)).backward()
    nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
    edit(loop.model.shift)
    loop.optimizer.step()
    assert_same(loop.state, before)
    assert loop.guard.incidents[0].parameters == {"shift": Counts(nan=1)}


def test_an_edit_in_the_optimizers_closure():
    loop = Loop().run(None)
    before = loop.state
    loop.optimizer.step(lambda: (loop.loss(batch_for(1)).backward(), through_data(loop.model.shift)))
    assert_same(loop.state, before)


def test_an_inf_that_clipping_by_value_hides():
    loop = Loop().run(None)
    before = loop.state
    loop.loss(batch_for(1, "posinf")).backward()
    nn.utils.clip_grad_value_(loop.model.parameters(), 1)
    loop.optimizer.step()
    assert_same(loop.state, before)
    assert list(loop.guard.incidents[0].parameters) == ["shift"]


def test_gradients_from_autograd_grad_for_two_optimizers():
    model = Net(norm=False)
    parameters = list(model.parameters())
    optimizers = [torch.optim.Adam(parameters[:2]), torch.optim.Adam(parameters[2:])]
    guard = nanguard.protect(model, optimizers)
    gradients = torch.autograd.grad(model(batch_for(0, "input")), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    for optimizer in optimizers:
        optimizer.step()
    assert [len(optimizer.state) for optimizer in optimizers] == [0, 0]
    assert guard.metrics.compute()["skipped_steps"] == 2


@pytest.mark.parametrize("clips_each", [False, True])
def test_task_gradients_that_are_copied_away_and_summed(clips_each):
    loop = Loop(Net(norm=False)).run(None)
    parameters, tasks = list(loop.model.parameters()), []
    for fault in ("nan", None):
        loop.optimizer.zero_grad()
        loop.loss(batch_for(1, fault)).backward()
        if clips_each:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        tasks.append([parameter.grad.clone() for parameter in parameters])
    for parameter, *gradients in zip(parameters, *tasks, strict=True):
        parameter.grad = sum(gradients)
    loop.optimizer.step()
    assert [incident.action for incident in loop.guard.incidents] == ["noted"] * clips_each + ["skipped"]
    loop.guard.audit()


@pytest.mark.parametrize("how", ["replaced", "added", "thawed"])
def test_parameters_that_arrive_mid_run(how):
    model = nn.ParameterDict(
        {"first": torch.ones(2), "late": nn.Parameter(torch.ones(2), requires_grad=False)}
    )
    optimizer = torch.optim.Adam(model.parameters())
    loop = Loop(model, optimizer, lambda x: model["first"].sum() + (list(model.values())[-1] * x).sum())
    loop.step_on(1.0)
    if how == "replaced":
        optimizer.param_groups[0]["params"][1] = model["late"] = nn.Parameter(torch.ones(3))
    elif how == "added":
        model["new"] = nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [model["new"]]})
    else:
        model["late"].requires_grad_()
    loop.step_on(NAN)
    assert list(loop.guard.incidents[0].parameters) == ["new" if how == "added" else "late"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("how", ["bound earlier", "through the class", "replaced"])
def test_a_step_that_passes_the_guard_by_is_named_before_its_update(how, said):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = optimizer.step
    nanguard.protect(model, optimizer)
    if how == "replaced":
        optimizer.step = earlier
    heard = []
    optimizer.register_step_pre_hook(lambda *_: heard.append(len(said())))
    for index in range(2):
        model(batch_for(index)).backward()
        {"bound earlier": earlier, "through the class": lambda: type(optimizer).step(optimizer)}.get(
            how, optimizer.step
        )()
    assert heard == [1, 1]
    assert "stepped past the guard" in said()[0]


def test_weights_that_are_updated_by_hand(said):
    loop = Loop()
    for index in range(6):
        loop.loss(batch_for(index)).backward()
        for parameter in loop.model.parameters():
            parameter.data -= 0.1 * parameter.grad
    (warning,) = said()
    assert "not by the optimizer's step()" in warning


@pytest.mark.heavy
def test_compiled_autograd_and_then_clipping():
    loop = Loop(Net(norm=False), watch=False).run(None)
    before = loop.state
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (loop.model.shift * torch.tensor([torch.inf, 1.0])).sum().backward()
    nn.utils.clip_grad_value_(loop.model.parameters(), 1.0)
    loop.optimizer.step()
    assert_same(loop.state, before)


def test_the_learning_rate_finder_is_said_to_be_unguarded(said):
    job = Job(20, schedule=False)
    module = Module(job)
    module.lr = 0.1
    Tuner(make_trainer(job, [NanGuard()])).lr_find(module, num_training=5)
    assert sum("LearningRateFinder" in message and "not guarded" in message for message in said()) == 1


@pytest.mark.filterwarnings("ignore")
def test_swa_recomputes_batchnorm_without_the_bad_batch():
    job = Job(faults={2: "input"}, schedule=False)
    module = Module(job)
    make_trainer(job, [NanGuard(), StochasticWeightAveraging(0.01, 1, device=None)], max_epochs=2).fit(module)
    assert all(each.isfinite().all() for each in module.state_dict().values())
    assert module.net.norm.running_mean.any()


@pytest.mark.parametrize("recovers", [False, True])
def test_a_checkpoint_from_before_a_streak_outlives_it(recovers):
    job = Job(14, dict.fromkeys(range(5, 10 if recovers else 14), "nan"))
    saver = ModelCheckpoint("saved", every_n_train_steps=2)
    trainer = make_trainer(job, [NanGuard(patience=7), saver], enable_checkpointing=True)
    if recovers:
        trainer.fit(Module(job))
        assert [path.name for path in Path("saved").iterdir()] == ["epoch=0-step=14.ckpt"]
    else:
        with pytest.raises(
            NonFiniteError, match=r"A checkpoint from before them is .*before-bad-steps\.ckpt"
        ):
            trainer.fit(Module(job))
        assert torch.load("saved/before-bad-steps.ckpt")["global_step"] == 4
