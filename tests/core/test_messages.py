"""Users' names in what the guard prints."""

import pytest
import torch
from torch import nn

import nanguard

NAME, ESCAPED = "größe\r\x1b[2K\n\x9b\u202e", r"größe\r\x1b[2K\n\x9b\u202e"


def test_control_characters_are_escaped_in_messages_and_kept_in_incidents(caplog):
    model = nn.ModuleDict({NAME: nn.Linear(2, 1)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def fail(incident):
        raise ValueError(NAME)

    guard = nanguard.protect(model, optimizer, patience=2, on_incident=fail, log_dir="logs\x1b[2K")
    loss_of = guard.watch(lambda x: model[NAME](x).sum())

    def step():
        optimizer.zero_grad()
        loss_of(torch.full((2, 2), torch.nan)).backward()
        optimizer.step()

    step()
    with pytest.raises(nanguard.NonFiniteError) as raised:
        step()
    guard.remove()
    headline, cause, warning, summary = caplog.messages
    incident = f"{headline}\n{cause}"
    assert f"first {ESCAPED}.weight" in incident
    assert ESCAPED in warning
    assert ESCAPED in str(raised.value)
    assert all(
        text.replace("\n  ", "").isprintable() for text in (incident, warning, summary, str(raised.value))
    )
    assert f"{NAME}.weight" in guard.incidents[0].parameters
    assert str(nanguard.Cause(module=NAME)).endswith(f"module  {ESCAPED}")
