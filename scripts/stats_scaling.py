"""Measures the time and memory of `nanguard stats` on 10,000 and 100,000 episodes.

    python scripts/stats_scaling.py [EPISODES ...]

Each run is a fresh process. Its figures leave out the imports. Linux only, as it reads /proc.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

# The features of a LeRobot dataset with a 26-joint robot and one camera.
SHAPES: dict[str, tuple[int, ...]] = {
    "observation.state": (26,),
    "action": (26,),
    "observation.images.top": (3, 1, 1),
    **dict.fromkeys(["timestamp", "frame_index", "episode_index", "index", "task_index"], (1,)),
}


def write_episodes(path: Path, episodes: int) -> None:
    """One episode in a hundred has NaN in 14 action dimensions."""
    rng = np.random.default_rng(0)
    variants = []
    for variant in range(100):
        stats = {}
        for feature, shape in SHAPES.items():
            rows = rng.normal(size=(20, *shape))
            if feature in ("episode_index", "task_index"):
                rows[:] = variant
            if feature == "action" and variant == 0:
                rows[:, :14] = np.nan
            stats[feature] = {
                key: getattr(rows, key)(axis=0).tolist() for key in ("min", "max", "mean", "std")
            }
            stats[feature]["count"] = [len(rows)]
        variants.append(json.dumps(stats))
    with path.open("w") as file:
        for index in range(episodes):
            file.write(f'{{"episode_index": {index}, "stats": {variants[index % 100]}}}\n')


def resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(arguments: list[str]) -> tuple[int, float, float]:
    from nanguard._cli import main

    memory, start = resident_mib("VmRSS"), time.process_time()
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        status = main(arguments)
    return status, time.process_time() - start, resident_mib("VmHWM") - memory


def report(sizes: list[int]) -> None:
    print("| command | episodes | file, MiB | CPU time, s | peak memory, MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "episodes_stats.jsonl")
        for episodes in sizes:
            write_episodes(path, episodes)
            for command, options, expected in (
                ("check", [], 1),
                ("merge", ["-o", f"{folder}/stats.json"], 0),
            ):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    status, seconds, memory = fresh.submit(
                        measure, ["stats", command, str(path), *options]
                    ).result()
                if status != expected:
                    sys.exit(f"{command} exited with {status}, not {expected}")
                size = path.stat().st_size / 2**20
                print(
                    f"| `{command}` | {episodes:,} | {size:.0f} | {seconds:.1f} | {memory:.0f} |", flush=True
                )


if __name__ == "__main__":
    report([int(size) for size in sys.argv[1:]] or [10_000, 100_000])
