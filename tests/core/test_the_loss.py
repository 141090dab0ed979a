"""The loss is the scalar that backward starts from, in every loop."""

import pytest
import torch
from torch import nn

import nanguard


def scaled_loop(values, init_scale=1024.0, shape=(), dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)
    guard = nanguard.protect(model, optimizer, scaler, **options)
    for value in values:
        optimizer.zero_grad()
        scaler.scale((model(torch.ones(2)).sum() * 1e-3 + value).reshape(shape).to(dtype)).backward()
        scaler.step(optimizer)
        scaler.update()
    return guard, scaler.get_scale()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_loss_under_a_scaler_is_no_routine_overflow(bad):
    guard, scale = scaled_loop([0.0, bad, 0.0, bad])
    assert ([each.step for each in guard.incidents], scale) == ([1, 3], 1024)
    with pytest.raises(nanguard.NonFiniteError):
        scaled_loop([0.0, bad], policy="raise")


@pytest.mark.parametrize("policy", ["skip", "drop"])
@pytest.mark.parametrize("how", [{"init_scale": 2.0**126}, {"shape": (1,), "dtype": torch.float16}])
def test_a_loss_that_only_its_scale_makes_infinite_is_no_fault(how, policy):
    guard, _ = scaled_loop([100.0] * 3, policy=policy, **how)
    assert not guard.incidents
    assert len(scaled_loop([torch.nan], policy=policy, **how)[0].incidents) == 1


def test_a_term_that_is_added_outside_the_watched_function_counts():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = nanguard.protect(model, optimizer)
    (guard.watch(model)(torch.ones(2)).sum() + torch.inf).backward()
    optimizer.step()
    assert [each.reasons for each in guard.incidents] == [("loss",)]
