"""One rank of the FiniteStats sync test: finite_stats_rank.py RANK FOLDER."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nanguard.stats import FiniteStats

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=timedelta(seconds=60),
    )
    rows = torch.load(folder / "rows.pt")
    both, lopsided = FiniteStats(3), FiniteStats(3)
    for batch in (rows[:7] if rank == 0 else rows[7:]).split(4):
        both.update(batch)
    if rank == 1:
        lopsided.update(rows)
    first = both.compute()
    both.update(rows[:0])  # Drops the cached result, so that the next compute syncs again.
    warnings.filterwarnings("ignore", message=".*was called before the ``update``")
    results = {"world": dist.get_world_size(), "results": [first, both.compute(), lopsided.compute()]}
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()
