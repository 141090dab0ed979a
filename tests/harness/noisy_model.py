"""A result that depends on weights, buffers, modes and three random streams. Run it on a capture."""

import random
import sys

import numpy as np
import torch
from torch import nn

import nanguard


def build(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), nn.Dropout(0.5).eval(), nn.Linear(64, 1)
    return nn.Sequential(*layers)


def rows(model, x, shift):
    return (model(x) + model[1].running_mean[0] + shift + random.random() * np.random.rand()).log()


if __name__ == "__main__":
    model = build(2)
    args, kwargs = nanguard.load_capture(sys.argv[1], model)
    torch.save(rows(model, *args, kwargs["shift"]), "rows.pt")
