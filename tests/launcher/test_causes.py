"""Under the launcher, the first NaN of an unedited script is explained, wherever it is."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from harness.tower import guilty_line

BAD = 21


def loader(x_value=1.0, y_value=1.0):
    torch.manual_seed(0)
    x, y = torch.randn(48, 4), torch.rand(48, 1) + 0.5
    x[BAD, 2], y[BAD] = x_value, y_value
    return DataLoader(TensorDataset(x, y), 6, shuffle=True)


def model_and_optimizer():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.01)


def takes_a_log(scales, exits):
    model, optimizer = model_and_optimizer()
    scaler = torch.amp.GradScaler("cpu", enabled=scales)
    for x, y in loader(y_value=0.0):
        with torch.autocast("cpu", torch.bfloat16, enabled=scales):
            loss = F.mse_loss(model(x), y.log())  # guilty
        if exits and not loss.isfinite():
            sys.exit(3)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(("scales", "exits"), [(False, False), (True, False), (False, True)])
def test_the_first_fault_in_a_loss(launched, scales, exits):
    (incident,) = launched(takes_a_log, scales, exits, status=3 * exits).incidents
    cause = incident["cause"]
    assert incident["action"] == ("noted" if exits else "skipped")
    assert (cause["op"], cause["line"], cause["indices"]) == ("log", guilty_line(takes_a_log), [BAD])


def encodes_first(has_nan):
    model, optimizer = model_and_optimizer()
    encoder = nn.Linear(4, 4).requires_grad_(False)
    for x, y in loader(*([torch.nan, 1.0] if has_nan else [1.0, 0.0])):
        latent = encoder(x)
        optimizer.zero_grad()
        (model(latent) / y).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("has_nan", [False, True])
def test_the_record_behind_an_encoder(launched, has_nan):
    (incident,) = launched(encodes_first, has_nan).incidents
    assert incident["cause"]["indices"] == [BAD]


class Sampler(nn.Module):
    def forward(self, mean):
        return torch.distributions.Normal(mean, 1.0).sample()


def acts(has_optimizer):
    model = model_and_optimizer() if has_optimizer else [nn.Sequential(nn.Linear(4, 1))]
    try:
        with torch.no_grad():
            for x, _ in loader(x_value=torch.nan):
                nn.Sequential(model[0], Sampler()).eval()(x)
    except ValueError as error:
        sys.excepthook(ValueError, error, error.__traceback__)  # which multiprocessing would not call
        return error.__notes__


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_crash_without_gradients(launched, has_optimizer):
    outcome = launched(acts, has_optimizer)
    (incident,), (note,) = outcome.incidents, outcome.value
    assert (incident["stage"], incident["cause"]["phase"]) == ("inference", "input")
    assert "NaN in batch" in note
