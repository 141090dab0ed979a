"""Measures the share of good batches that reach the weights, under "skip" and under "drop"."""

import argparse
import logging
import random

import torch

import nanguard


def share_kept(policy, window, batches, rate):
    """Each good batch that is applied lowers the one weight by exactly 1."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    guard = nanguard.protect(model, optimizer, policy=policy, repair=False, diagnose=False, patience=None)
    compute_loss, chance, good = guard.watch(model), random.Random(0), 0
    for _ in range(batches // window):
        for _ in range(window):
            is_good = chance.random() >= rate
            good += is_good
            compute_loss(torch.tensor([1.0 if is_good else torch.nan])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return -model.weight.item() / good


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=64_000)
    parser.add_argument("--rate", type=float, default=0.01, help="the share of batches that are bad")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("batches in a step    skip    drop")
    for window in (1, 8, 64, 256):
        shares = (
            share_kept(policy, window, arguments.batches, arguments.rate) for policy in ("skip", "drop")
        )
        print(f"{window:>17}", *(f"{share:>7.1%}" for share in shares))
