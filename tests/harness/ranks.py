"""Runs a test's function on several real ranks, on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

TESTS = str(Path(__file__).parent.parent)
TIME_LIMIT = 540
FSDP2_RUNS_ON_CPU = torch.__version__ >= "2.7"  # before, its own streams fail there


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shared = {
        "PYTHONPATH": TESTS,
        "PATH": path,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return os.environ | shared | {key: str(value) for key, value in extra.items()}


def run_together(commands):
    """Start (command, environment) pairs at once. All must succeed in time. Returns their outputs."""
    logs = [Path(f"process{index}.log") for index in range(len(commands))]
    processes = []
    for (command, env), log in zip(commands, logs, strict=True):
        with log.open("w") as output:
            processes.append(
                psutil.Popen(list(map(str, command)), env=env, stdout=output, stderr=subprocess.STDOUT)
            )
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
    outputs = [log.read_text() for log in logs]
    assert codes == [0] * len(codes), "\n=====\n".join(output[-5000:] for output in outputs)
    return outputs


def on_ranks(function, *arguments, size=2, python=(sys.executable,), **variables):
    """Call ``function(*arguments)`` on each rank. The arguments are strings."""
    command = [*python, "-m", "harness.ranks", function.__module__, function.__name__, *arguments]
    shared = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    shared |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"} | variables
    return run_together(
        [(command, environment(RANK=rank, LOCAL_RANK=rank, **shared)) for rank in range(size)]
    )


def main(module, function, *arguments):
    if "cuda" in arguments:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if "cuda" in arguments else "gloo")
    assert dist.get_world_size() == int(os.environ["WORLD_SIZE"]) > 1
    getattr(import_module(module), function)(*arguments)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down


if __name__ == "__main__":
    main(*sys.argv[1:])
