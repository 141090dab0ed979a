"""The command starts without torch, and the names that need it are there all the same."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nanguard
import nanguard.stats

WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('nanguard', run_name='__main__')"
)


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("--help", "usage: nanguard"),
        ("--version", f"nanguard {nanguard.__version__}\n"),
        ("report .", "0 incidents"),
        ("stats check stats.json", "all finite"),
        ("stats merge stats.json -o out.json", "wrote out.json"),
        ("check model.pt", "newest clean: model.pt"),
    ],
)
def test_the_command_runs_where_torch_cannot_be_imported(words, printed):
    Path("stats.json").write_text(json.dumps({"action": {"mean": [0], "std": [1], "count": [2]}}))
    torch.save({"weight": torch.ones(2)}, "model.pt")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *words.split()], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert printed in done.stdout


@pytest.mark.parametrize("module", [nanguard, nanguard.stats])
def test_lazy_names_are_listed_and_imported_by_a_star(module):
    names = {}
    exec(f"from {module.__name__} import *", names)
    assert set(module.__all__) == names.keys() - {"__builtins__"} <= set(dir(module))
    with pytest.raises(AttributeError, match="no attribute 'protcet'"):
        _ = module.protcet
