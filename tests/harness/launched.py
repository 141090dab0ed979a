"""Runs a test's function under ``nanguard run``. Each call gets a new fork, to import torch only once."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from harness.ranks import environment

NANGUARD_RUN = [sys.executable, "-m", "nanguard", "run"]


def incidents_in(folder="."):
    logs = sorted(Path(folder).rglob("incidents.jsonl"))
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


def said_in(output):
    return [line.partition("nanguard: ")[2] for line in output.splitlines() if "nanguard: " in line]


@dataclass
class Outcome:
    """What a function returned under the launcher, all that it printed, and its logged incidents."""

    value: Any
    output: str
    incidents: list

    @property
    def said(self):
        return said_in(self.output)

    @property
    def steps(self):
        return [incident["step"] for incident in self.incidents]


class Launched:
    """A process under ``nanguard run`` with these flags. Call it with a function and JSON arguments."""

    def __init__(self, folder, *flags):
        self.folder, command = folder, [*NANGUARD_RUN, *flags, "-m", "harness.launched"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(command, cwd=folder, env=environment(), **pipes)

    def __call__(self, function, *arguments, status=0, **keywords):
        shutil.rmtree(self.folder / "nanguard_logs", ignore_errors=True)
        request = [f"{function.__module__}:{function.__name__}", arguments, keywords]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        ended_with, output = int(self._server.stdout.readline()), (self.folder / "output").read_text()
        assert ended_with == status, output
        value = None if status else pickle.loads((self.folder / "value.pickle").read_bytes())
        return Outcome(value, output, incidents_in(self.folder / "nanguard_logs"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.communicate()


def _call(function, arguments, keywords):
    with open("output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    result = Path("value.pickle").resolve()  # the function may change directory
    result.write_bytes(pickle.dumps(function(*arguments, **keywords)))


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401 (the first optimizer would, in every fork)

    for line in sys.stdin:
        name, *given = json.loads(line)
        fork = multiprocessing.get_context("fork").Process(target=_call, args=(resolve_name(name), *given))
        fork.start()
        fork.join()
        print(fork.exitcode, flush=True)
