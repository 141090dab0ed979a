"""Runs a contender in a process of its own, as a guard's hooks in torch would slow the others too."""

import multiprocessing
from contextlib import contextmanager

from timing import now


def _serve(pipe, make_step, repeat):
    step = make_step()
    while pipe.recv():
        for _ in range(repeat // 2):
            step()  # untimed: the caches are another process's, and its threads are still spinning
        start = now()
        for _ in range(repeat):
            step()
        pipe.send(now() - start)


@contextmanager
def apart(make_step, repeat):
    """Yields a function that takes ``repeat`` steps, and returns their time."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(theirs, make_step, repeat))
    worker.start()
    theirs.close()

    def run():
        ours.send(True)
        return ours.recv()

    try:
        yield run
    finally:
        worker.kill()
        worker.join()
