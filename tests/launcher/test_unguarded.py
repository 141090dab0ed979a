"""``nanguard run`` warns of parameters that are trained with no guard, and of no others."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam

from harness import assert_same
from harness.unedited import batches, fit, net, state

WARNING = "these parameters are being trained and are not guarded: "


def descend(parameters):
    for parameter in parameters:
        parameter.data.sub_(parameter.grad, alpha=0.01)
        parameter.grad = None


def by_hand():
    model = net()
    for x, y in batches():
        mse_loss(model(x), y).backward()
        descend(model.parameters())
    return state(model)


def bare_tensors():
    slope = torch.zeros(4, 1, requires_grad=True)
    for x, y in batches():
        (gradient,) = torch.autograd.grad(mse_loss(x @ slope, y), inputs=slope)
        slope.data = slope.data - 0.01 * gradient
    return state(slope)


def dead_at_once():
    model = nn.Linear(4, 1)
    for x, y in batches(bad=[0])[:2]:
        mse_loss(model(x), y).backward()
        descend(model.parameters())
    return {}


def beside_a_guarded_optimizer():
    model = net()
    optimizer = Adam(model[:2].parameters())
    for x, y in batches():
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        descend(model[3].parameters())
    return state(model, optimizer)


def after_a_guarded_optimizer():
    model = net()
    fit(model, optimizer := Adam(model.parameters()), batches() * 2)
    for x, y in batches() * 18:
        mse_loss(model(x), y).backward()
        descend(model[3].parameters())
    return state(model, optimizer)


@pytest.mark.parametrize(
    ("loop", "names"),
    [
        (by_hand, "0.weight, "),
        (bare_tensors, "slope. "),
        (dead_at_once, "weight, bias. "),
        (beside_a_guarded_optimizer, "3.weight, 3.bias. "),
        (after_a_guarded_optimizer, "3.weight, 3.bias. "),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_warning_names_them(launched, loop, names):
    outcome = launched(loop)
    assert_same(outcome.value, loop())
    (warning,) = [line for line in outcome.said if not line.startswith("guarding")]
    assert warning.startswith(WARNING + names)


def only_the_head_is_trained():
    model = net()
    return fit(model, Adam(model[3].parameters()), batches() * 6)


def adversarial():
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches():
        noise = torch.zeros_like(x, requires_grad=True)
        for _ in range(4):
            mse_loss(model(x + noise), y).backward()
            descend([noise])
        fit(model, optimizer, [(x + noise.detach(), y)])
    return state(model)


def master_copies():
    model = net()
    masters = [each.detach().double().requires_grad_() for each in model.parameters()]
    optimizer = SGD(masters, 0.01)
    for x, y in batches():
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.double()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    return state(model)


def accumulating_and_clamping():
    model = net()
    optimizer = Adam(model.parameters())
    for index, (x, y) in enumerate(batches() * 12):
        mse_loss(model(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            model[0].weight.data.clamp_(-0.1, 0.1)
    return state(model)


def saliency():
    model = net()
    for x, _ in batches():
        model(x.requires_grad_()).sum().backward()
    return state(model)


@pytest.mark.parametrize(
    "loop", [only_the_head_is_trained, adversarial, master_copies, accumulating_and_clamping, saliency]
)
def test_no_false_warning(launched, loop):
    outcome = launched(loop)
    assert_same(outcome.value, loop())
    assert [line for line in outcome.said if not line.startswith("guarding")] == []
