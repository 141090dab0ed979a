"""Runs each file of ``on_standin`` in a process of its own; see ``harness.standin``."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from harness.processes import CAN_FORK, fork_together, run_together
from harness.ranks import environment

FILES = sorted((Path(__file__).parents[1] / "on_standin").glob("check_*.py"))
IN_THE_DEFAULT_SUITE = {"check_costs"}


def run_pytest(*arguments):
    sys.exit(pytest.main(list(arguments)))


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in accelerator is compiled with g++")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in is written against torch 2.13")
@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=file.stem, marks=[] if file.stem in IN_THE_DEFAULT_SUITE else pytest.mark.heavy)
        for file in FILES
    ],
)
def test_on_the_standin(file):
    arguments = ["--quiet", "--tb=short", "-p", "no:cacheprovider", str(file)]
    env = environment(CUDA_VISIBLE_DEVICES="")  # the stand-in is to be the only accelerator
    if CAN_FORK:
        fork_together(run_pytest, arguments, [env])
    else:
        run_together([([sys.executable, "-m", "pytest", *arguments], env)])
