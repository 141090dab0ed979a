"""Runs many tiny steps, a tenth of them bad, and fails unless memory is flat and the console quiet."""

import argparse
import io
import logging
import random
import sys
import tempfile
import time

import psutil
import torch
from torch import nn

import nanguard

MOST_GROWTH_MIB, MOST_LINES = 8, 150


def main(steps):
    console = io.StringIO()
    logging.getLogger("nanguard").addHandler(logging.StreamHandler(console))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    chance = random.Random(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters())
    bad, resident, started = 0, [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        guard = nanguard.protect(model, optimizer, log_dir=folder, rollback_every=1000)
        compute_loss = guard.watch(lambda x, shift: (model(x).tanh() + shift).exp().mean())
        for step in range(1, steps + 1):
            x, shift = torch.randn(8, 4), torch.zeros(8, 1)
            if chance.random() < 0.1:
                bad += 1
                tensor, value = chance.choice([(x, torch.nan), (shift, 200.0)])
                tensor[chance.randrange(8), 0] = value
            optimizer.zero_grad()
            compute_loss(x, shift).backward()
            optimizer.step()
            if step % (steps // 10) == 0:
                resident.append(psutil.Process().memory_info().rss / 2**20)
                print(f"step {step:>7}: {resident[-1]:.1f} MiB resident")
        guard.audit()
        guard.remove()
    growth, lines = resident[-1] - resident[1], console.getvalue().count("\n")
    skipped = guard.state_dict()["skipped_steps"]
    print(
        f"{skipped} of {bad} bad steps skipped in {time.perf_counter() - started:.0f} s; "
        f"memory grew {growth:.1f} MiB after the first fifth; {lines} lines printed"
    )
    return 0 if skipped == bad and growth < MOST_GROWTH_MIB and lines < MOST_LINES else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    sys.exit(main(parser.parse_args().steps))
