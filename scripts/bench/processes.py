"""Runs a contender in processes of its own, as a guard's hooks in torch would slow the others too."""

import multiprocessing
import os
import tempfile
from contextlib import contextmanager

import torch
import torch.distributed as dist
from timing import now


def _serve(pipe, make_step, repeat, rank, ranks, folder):
    if ranks > 1:
        torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    step = make_step()
    while pipe.recv():
        for _ in range(repeat // 2):
            step()  # untimed: the caches are another process's, and its threads are still spinning
        start = now()
        for _ in range(repeat):
            step()
        pipe.send(now() - start)


@contextmanager
def apart(make_step, repeat, ranks):
    """Yields a function that has every rank take ``repeat`` steps, and returns the slowest one's time."""
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []

    def run():
        for pipe in pipes:
            pipe.send(True)
        return max(pipe.recv() for pipe in pipes)

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                workers.append(
                    context.Process(target=_serve, args=(theirs, make_step, repeat, rank, ranks, folder))
                )
                workers[-1].start()
                theirs.close()
                pipes.append(ours)
            yield run
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
