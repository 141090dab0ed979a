"""A small model with one line that can fail, for the tests of diagnosis."""

import inspect

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.loop import Loop


class Seen(list):
    """A list that a replay takes for the guard's own, so that a test can look at what replays did."""

    __module__ = "nanguard"


SEEN = Seen()


def seen():
    SEEN.clear()
    return SEEN


def see(value=0):
    SEEN.append(value)


def is_under_a_tracer():
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def guilty_line(function):
    lines, first = inspect.getsourcelines(function)
    return next(number for number, text in enumerate(lines, first) if "# guilty" in text)


class Root(nn.Module):
    def forward(self, h):
        return h.sqrt()  # guilty


class Tower(nn.Module):
    """A negative input fails in forward, and a zero in backward."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.weight, self.blocks = nn.Parameter(torch.ones(3)), nn.Sequential(nn.Identity(), Root())
        self.reentrant = reentrant

    def forward(self, x):
        h = x * self.weight
        return (
            self.blocks(h)
            if self.reentrant is None
            else checkpoint(self.blocks, h, use_reentrant=self.reentrant)
        )


def rows(size=8, **values):
    x = torch.ones(size, 3)
    for row, value in values.items():
        x[int(row[1:]), 1] = value
    return x


def tower(model=None, **options):
    model = model or Tower()
    return Loop(model, loss=lambda x: model(x).mean(), **options)
