"""What users install: the wheel and the public names."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import accelerate_nanguard
import lightning_nanguard
import nanguard
import nanguard.sb3
import nanguard.stats

from harness.pages import README, ROOT, script_of
from harness.ranks import environment

OPTIONS = {
    "policy": "skip",
    "patience": 100,
    "check_loss": True,
    "exempt": (),
    "diagnose": True,
    "skip_errors": False,
    "audit_every": 100,
    "rollback_every": None,
    "skip_spikes": False,
    "rewind": False,
    "repair": "auto",
    "log_dir": None,
    "on_incident": None,
    "capture": None,
}


def test_the_public_names_are_these_for_good():
    assert set(nanguard.__all__) == {
        "protect",
        "check_data",
        "explain",
        "keep_in_float32",
        "load_capture",
        "scan",
        "zero_nonfinite_",
        "Guard",
        "ScanReport",
        "Incident",
        "Cause",
        "Counts",
        "NonFiniteError",
    }
    assert set(nanguard.stats.__all__) == {
        "aggregate_feature_stats",
        "aggregate_stats",
        "check_stats",
        "Finding",
        "FiniteStats",
    }
    assert (lightning_nanguard.__all__, accelerate_nanguard.__all__) == (["NanGuard"], ["NanGuardPlugin"])
    shared = {
        "metrics",
        "incidents",
        "step_was_skipped",
        "audit",
        "state_dict",
        "load_state_dict",
        "watch",
        "remove",
    }
    for owner, expected in (
        (nanguard.Guard, shared),
        (accelerate_nanguard.NanGuardPlugin, shared | {"attach", "on_init_end", "on_train_begin"}),
    ):
        assert {name for name in dir(owner) if not name.startswith("_")} == expected


@pytest.mark.parametrize(
    "way_in",
    [
        nanguard.protect,
        lightning_nanguard.NanGuard,
        accelerate_nanguard.NanGuardPlugin,
        nanguard.sb3.NanGuardCallback,
    ],
)
def test_the_options_are_the_same_everywhere(way_in):
    parameters = inspect.signature(way_in).parameters.values()
    assert {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY} == OPTIONS


def test_the_core_needs_no_framework_and_each_adapter_names_its_extra():
    code = """
import sys
absent = "lightning pytorch_lightning accelerate transformers tensorboard stable_baselines3"
sys.modules.update(dict.fromkeys(absent.split()))
import nanguard
for adapter in ("lightning_nanguard", "accelerate_nanguard", "nanguard.sb3"):
    try:
        __import__(adapter)
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.findall(r'pip install "nanguard\[(\w+)\]"', output) == ["lightning", "accelerate", "sb3"]


@pytest.mark.heavy
def test_the_wheel_runs_the_readme_and_the_quick_start_outside_the_checkout():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "demo_runs"))
    subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", "source"], check=True)
    (wheel,) = Path("dist").glob("*.whl")
    assert wheel.name.startswith(f"nanguard-{nanguard.__version__}-")
    shutil.unpack_archive(wheel, "site", "zip")
    packages = sorted(path.parent.name for path in Path("site").glob("*/py.typed"))
    assert packages == ["accelerate_nanguard", "lightning_nanguard", "nanguard"]
    check = f"import nanguard._cli\nassert nanguard.__file__.startswith({str(Path('site').absolute())!r})"
    pages = (ROOT / "docs/quick-start.md", README)
    adapters = "import accelerate_nanguard, nanguard.sb3"
    Path("readme.py").write_text("\n".join([*map(script_of, pages), adapters, check]))
    done = subprocess.run(
        [sys.executable, "readme.py"],
        env=environment(PYTHONPATH=Path("site").absolute()),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("nanguard: skipped step") == 2
