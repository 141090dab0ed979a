"""Simulates a thousand ranks in one process, for code that talks through ``Ranks.gather``."""

from unittest.mock import patch

import torch

from nanguard._core.ranks import Ranks


class _Waiting(Exception):
    """The other ranks have yet to make this collective."""


class SimulatedRank(Ranks):
    """The real ``Ranks``, but for its all-reduce, whose result is known once all ranks have come to it."""

    def __init__(self, rank, size, results):
        super().__init__()
        self.rank, self.size, self._groups, self._results = rank, size, [None], iter(results)

    def _all_reduce(self, numbers, op):
        if (result := next(self._results, None)) is None:
            raise _Waiting(numbers)
        return result


def simulate(size, work):
    """Run ``work(ranks)`` on each rank, anew for each collective. Return that run, and the bytes sent."""
    results = []

    def run(rank=0):
        with patch("nanguard._core.ranks.world_size", lambda: size):
            return work(SimulatedRank(rank, size, results))

    while True:
        result = None
        for rank in range(size):
            try:
                run(rank)
            except _Waiting as waiting:
                (own,) = waiting.args
                result = own if result is None else torch.maximum(result, own, out=result)
            else:
                return run, sum(each.nbytes for each in results)
        results.append(result)
