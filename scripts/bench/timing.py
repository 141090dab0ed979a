"""Times contenders in turn, so that a machine's moods touch them all alike."""

import random
import statistics
import time

import torch


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleave(contenders, seconds, at_least=7, self_timed=False):
    """Each contender's times, over rounds in shuffled order, after a warm-up."""
    times, order = {name: [] for name in contenders}, list(contenders)
    for run in (*contenders.values(), *contenders.values()):
        run()
    deadline, shuffle = now() + seconds, random.Random(0).shuffle
    while now() < deadline or len(times[order[0]]) < at_least:
        shuffle(order)
        for name in order:
            start = now()
            result = contenders[name]()
            times[name].append(result if self_timed else now() - start)
    return times


def show(title, times, baseline):
    """The ratio is the median over rounds of the contender's time to the baseline's in that round."""
    print(f"\n{title}, {len(times[baseline])} rounds")
    for name, own in times.items():
        low, median, high = (1000 * each for each in statistics.quantiles(own, n=4))
        ratio = statistics.median(a / b for a, b in zip(own, times[baseline], strict=True))
        print(
            f"  {name:<26}{median:>10.3f} ms   quartiles {low:>9.3f} to {high:<9.3f} {ratio:>7.3f}x",
            flush=True,
        )
