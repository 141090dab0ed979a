"""Runs each file of ``on_standin`` in a process of its own; see ``harness.standin``."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from harness.ranks import environment, run_together

FILES = sorted((Path(__file__).parents[1] / "on_standin").glob("check_*.py"))


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in accelerator is compiled with g++")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in is written against torch 2.13")
@pytest.mark.skipif(torch.version.cuda is not None, reason="torch admits one kind of accelerator")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_the_standin(file):
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", file]
    run_together([(command, environment())])
