"""Times contenders in turn, so that a machine's moods touch them all alike."""

import random
import statistics
import time

import torch


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleave(contenders, seconds, at_least=7, self_timed=False, warm_up=2):
    """Each contender's times, over rounds in shuffled order, after a warm-up."""
    times, order = {name: [] for name in contenders}, list(contenders)
    for run in [*contenders.values()] * warm_up:
        run()
    deadline, shuffle = now() + seconds, random.Random(0).shuffle
    while now() < deadline or len(times[order[0]]) < at_least:
        shuffle(order)
        for name in order:
            start = now()
            result = contenders[name]()
            times[name].append(result if self_timed else now() - start)
    return times


def interval(values):
    """The median, between the ends of the sign test's 95% interval for it."""
    values = sorted(values)
    beyond = max(int(len(values) / 2 - 0.98 * len(values) ** 0.5) - 1, 0)
    return values[beyond], statistics.median(values), values[-1 - beyond]


def ratio(own, others):
    """The median over rounds of one time to the other, with its interval."""
    low, middle, high = interval(a / b for a, b in zip(own, others, strict=True))
    return f"{middle:.3f}x ({low:.3f} to {high:.3f})"


def show(title, times, baseline):
    print(f"\n{title}, {len(times[baseline])} rounds")
    for name, own in times.items():
        print(
            f"  {name:<26}{1000 * statistics.median(own):>10.3f} ms   {ratio(own, times[baseline])}",
            flush=True,
        )
