"""Starts processes together and waits for them: new interpreters, or forks that have their imports already.

Importing torch and the frameworks takes a new interpreter about ten seconds, which is far more than most
tests then do. So one fork server imports them, once for each pytest process, and never trains.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

TIME_LIMIT = 540
PRELOADED = [
    "torch._dynamo",  # which the first optimizer imports
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "lightning.pytorch",
    "transformers.trainer",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # which the first engine imports, with Inductor
    "pytest",
    "lightning_nanguard",
    "accelerate_nanguard",
]
# Some of those imports ask CUDA for its devices, and after that a fork cannot use it.
CAN_FORK = not torch.cuda.is_available()


def run_together(commands):
    """Start (command, environment) pairs at once. All must succeed in time. Returns their outputs."""
    logs, processes = _logs(len(commands)), []
    for (command, env), log in zip(commands, logs, strict=True):
        with log.open("w") as output:
            words = list(map(str, command))
            processes.append(subprocess.Popen(words, env=env, stdout=output, stderr=subprocess.STDOUT))
    return _outputs(logs, processes, subprocess.Popen.poll, subprocess.Popen.wait)


def fork_together(function, arguments, environments):
    """As ``run_together``, but call ``function(*arguments)`` in a fork for each environment.

    A variable that a module of ``PRELOADED`` reads when it is imported comes too late for a fork.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    logs, processes = _logs(len(environments)), []
    for env, log in zip(environments, logs, strict=True):
        log.write_text("")
        processes.append(context.Process(target=_in_a_fork, args=(function, arguments, env, log)))
        processes[-1].start()
    return _outputs(logs, processes, lambda process: process.exitcode, context.Process.join)


def _in_a_fork(function, arguments, env, log):
    from lightning_utilities.core.rank_zero import rank_zero_only

    gc.freeze()  # or each collection would copy the pages that the fork shares with the server
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(env)
    rank_zero_only.rank = int(env.get("RANK", 0))  # Lightning read it on import
    torch.seed()  # so that ranks agree only where a test has seeded them
    function(*arguments)


def _logs(count):
    return [Path(f"process{index}.log") for index in range(count)]


def _outputs(logs, processes, poll, wait):
    """Wait until all have ended or one has failed, and end the rest, which may be waiting for that one."""
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while None in (codes := list(map(poll, processes))) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
    finally:
        for process in processes:
            if poll(process) is None:
                _kill_with_children(process.pid)
                wait(process)
    outputs = [log.read_text() for log in logs]
    assert codes == [0] * len(codes), "\n=====\n".join(output[-5000:] for output in outputs)
    return outputs


def _kill_with_children(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
