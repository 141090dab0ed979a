"""Measures what each option learns from a table in which one row in a hundred has a missing value."""

import argparse
import logging
import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nanguard

RUNS = {
    "clean data": {},
    '`policy="skip"`': {},
    '`policy="zero"`': {"policy": "zero"},
    "`repair=True`": {"repair": True},
}


def train(seed, share, batch_size, options):
    """Return the accuracy on 297 held-out digits, and the share of steps that were bad."""
    torch.manual_seed(seed)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, order = pixels.float() / 16, torch.randperm(len(labels))
    training, held_out = order[:1500], order[1500:]
    pixels[training[: round(share * len(training))], 20] = torch.nan
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    guard = nanguard.protect(model, optimizer, patience=None, **options)
    compute_loss = guard.watch(lambda x, y: nn.functional.cross_entropy(model(x), y))
    dataset = TensorDataset(pixels[training], labels[training])
    loader = guard.watch(DataLoader(dataset, batch_size, shuffle=True, drop_last=True))
    for _ in range(200 // len(loader)):
        for batch in loader:
            optimizer.zero_grad()
            compute_loss(*batch).backward()
            optimizer.step()
    guard.remove()
    counts = guard.metrics.compute()
    accuracy = (model(pixels[held_out]).argmax(1) == labels[held_out]).float().mean()
    return accuracy.item(), (counts["bad_steps"] / counts["steps"]).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| run | accuracy, 256 a batch | bad steps | accuracy, 750 a batch | bad steps |\n" + "|---" * 5 + "|"
    )
    for name, options in RUNS.items():
        cells = [name]
        for batch_size in (256, 750):
            share = 0.0 if name == "clean data" else 0.01
            results = [train(seed, share, batch_size, options) for seed in range(arguments.seeds)]
            cells += [f"{statistics.mean(column):.1%}" for column in zip(*results, strict=True)]
        print("|", " | ".join(cells), "|")
