"""Sets skip_spikes and rewind beside no guard, clipping and other projects' rules, as Markdown tables.

A cell has the median final loss over the seeds, and in brackets the median number of good batches skipped.
A run is lost if it was stopped, or if its final loss is not finite.
"""

import argparse
import logging
import math
import statistics

import runs
import torch
from training import METHODS, train


def cell(make, method, seeds):
    scores, wasted = [], []
    for seed in range(seeds):
        run = make(seed)
        outcome = train(run, method)
        scores.append(outcome.score)
        wasted.append(sum(step not in run.corrupt for step in outcome.skipped))
    score, skips, lost = (
        statistics.median_high(scores),
        statistics.median_high(wasted),
        scores.count(math.inf),
    )
    if score == math.inf:
        return "lost" if lost == seeds else f"{lost} lost"
    return f"{score:.3g}" + f" ({skips})" * bool(skips) + f", {lost} lost" * bool(lost)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each cell; the transformer gets at most 3")
    names = [*runs.HEALTHY, *runs.SICK]
    parser.add_argument("--runs", nargs="+", choices=names, default=names, metavar="NAME", help=str(names))
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    torch.set_num_threads(1)
    logging.getLogger("nanguard").setLevel(logging.ERROR)
    for title, kinds in (("healthy run", runs.HEALTHY), ("sick run", runs.SICK)):
        if chosen := [name for name in kinds if name in arguments.runs]:
            print(f"\n| {title} | {' | '.join(METHODS)} |\n{'|---' * (len(METHODS) + 1)}|")
        for name in chosen:
            seeds = min(arguments.seeds, 3) if name.startswith("transformer") else arguments.seeds
            cells = (cell(kinds[name], method, seeds) for method in METHODS.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
