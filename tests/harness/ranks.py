"""Runs a test's function on several real ranks, on loopback."""

import os
import socket
import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from harness.processes import CAN_FORK, fork_together, run_together

TESTS = str(Path(__file__).parent.parent)
FSDP2_RUNS_ON_CPU = torch.__version__ >= "2.7"  # before, its own streams fail there


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shared = {
        "PYTHONPATH": os.pathsep.join([TESTS, os.path.dirname(TESTS)]),
        "PATH": path,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return os.environ | shared | {key: str(value) for key, value in extra.items()}


def on_ranks(function, *arguments, size=2, python=None, **variables):
    """Call ``function(*arguments)`` on each rank, and return their outputs. The arguments are strings.

    The ranks are forks (see ``harness.processes``). Give ``python``, a command that takes ``-m``, to have new
    interpreters instead.
    """
    call = [function.__module__, function.__name__, *map(str, arguments)]
    shared = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GROUP_RANK": 0,
        "TORCHELASTIC_RUN_ID": "test",
    }
    environments = [environment(RANK=rank, LOCAL_RANK=rank, **shared | variables) for rank in range(size)]
    if python is None and CAN_FORK:
        return fork_together(main, call, environments)
    command = [*(python or [sys.executable]), "-m", "harness.ranks", *call]
    return run_together([(command, env) for env in environments])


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
