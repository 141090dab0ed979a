"""The scripts that people are shown, run as they would run them."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from nanguard.sb3 import NanGuardCallback

from harness.pages import README, ROOT, assert_shows, blocks
from harness.ranks import environment, free_port, run_together

EXAMPLES = ROOT / "scripts" / "examples"


def release(test):
    return pytest.mark.heavy(pytest.mark.release(test))


def python(*arguments):
    return run_together([([sys.executable, *arguments], environment())])[0]


@pytest.mark.heavy
def test_stock_ppo_survives_with_the_callback_and_its_exp_is_named(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from ppo_many_joints import make_agent

    with pytest.raises(ValueError, match="Expected parameter loc"):
        make_agent().learn(256)
    agent = make_agent()
    agent.learn(256, callback=(guard := NanGuardCallback()))
    guard.audit()
    named = {(each.cause.file, each.cause.line) for each in guard.incidents if each.cause and each.cause.line}
    assert any(
        file.endswith("ppo.py") and "exp(" in Path(file).read_text().splitlines()[line - 1]
        for file, line in named
    )
    agent.save("agent")
    assert type(agent).load("agent").num_timesteps == 256


@pytest.mark.heavy
def test_one_workers_bad_minibatch_kills_only_the_unguarded_ppo():
    def two_nodes(*flags):
        shared = {"NODES": 2, "PER_NODE": 1, "MAIN_HOST": "127.0.0.1", "MAIN_PORT": free_port()}
        command = [ROOT / "scripts/cluster/torchrun.sh", EXAMPLES / "ppo_two_workers.py", *flags]
        return run_together([(command, environment(NODE_RANK=node, **shared)) for node in range(2)])[0]

    with pytest.raises(AssertionError, match="Expected parameter logits"):
        two_nodes("--unguarded")
    output = two_nodes()
    assert "NaN in batch['observation'] at [17, 2], on rank 1" in output
    lengths = [int(length) for length in re.findall(r"mean episode length (\d+)", output)]
    assert max(lengths) > 4 * lengths[0]


def outcomes(output):
    """For each of the demo's runs: whether it learnt the digits, and what its weights are."""
    found = re.findall(r"accuracy ([\d.]+)%, weights (\w+)", output)
    return [(float(accuracy) > 95, weights) for accuracy, weights in found]


@pytest.mark.heavy
def test_the_readme_shows_what_the_demo_prints():
    output = python("-W", "ignore", EXAMPLES / "digits_lightning.py")
    assert outcomes(output) == [(False, "NaN"), (True, "finite"), (True, "finite")]
    (shown,) = blocks(README, "text")
    assert_shows(output, shown)
    assert "..." not in shown
    assert "nanguard: repaired" in output


def test_only_the_guard_survives_the_readmes_comparison(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import compare_checks

    rows, named = compare_checks.table(epochs=1)
    assert named == compare_checks.digits.Digits(3).images.isnan().any(dim=1).nonzero().flatten().tolist()
    assert float(rows["`NanGuard()`"][2]) < 1
    for name, (weights, statistics, loss, _) in rows.items():
        shown = "" if loss[0].isdigit() else loss  # a finite loss depends on the number of epochs
        assert f"| {name} | {weights} | {statistics} | {shown}" in README.read_text()


@pytest.mark.heavy
def test_the_demos_run_under_accelerate():
    assert outcomes(python("-m", "accelerate_nanguard", EXAMPLES / "digits_accelerate.py")) == [
        (True, "finite")
    ]


@release
def test_the_demo(tmp_path):
    output = subprocess.check_output([ROOT / "scripts/demo", tmp_path], text=True)
    dead, alive = (False, "NaN"), (True, "finite")
    assert outcomes(output) == [dead, alive, alive, dead, alive]
    assert f"tensorboard --logdir {tmp_path}" in output


@release
def test_the_soak_script():
    output = python(ROOT / "scripts/soak.py", "--steps", "10000")
    pattern = r"(\d+) of (\d+) bad steps skipped .* grew (\S+) MiB .* (\d+) lines"
    skipped, bad, growth, lines = map(float, re.search(pattern, output).groups())
    assert 900 < skipped == bad < 1100
    assert growth < 8
    assert 10 < lines < 150


@release
def test_drop_keeps_every_sound_batch_and_skip_does_not():
    output = python(ROOT / "scripts/data_kept.py", "--batches", "2560")
    rows = {
        int(n): (float(skip), float(drop)) for n, skip, drop in re.findall(r"(\d+) +(\S+)% +(\S+)%", output)
    }
    assert {drop for _, drop in rows.values()} == {100}
    assert rows[1][0] == 100 > rows[8][0] > 80 > rows[64][0] > rows[256][0]


@release
def test_with_no_option_a_run_learns_as_on_clean_data():
    output = python(ROOT / "scripts/default_results.py", "--seeds", "1", "--faults", "rows", "loss")
    rows, loss = ([*map(float, re.findall(r"([\d.]+)% \|", line))] for line in output.splitlines()[-2:])
    assert all(guarded > clean - 2 > 90 for clean, *_, guarded in (rows, loss))
    assert rows[1] < 20


@release
def test_the_benchmark_runs():
    small = ("--work", "tiny MLP", "--narrow", "MLP", "--seconds", "0")
    output = python(ROOT / "scripts/bench", "--parts", "ways", "scan", "plain", "frameworks", *small)
    assert len(re.findall(r"us, loop .* guard .*: -?[\d.]+ ", output)) == 7
    tables = {
        title: {
            name: float(ratio)
            for name, ratio in re.findall(r"^  (\S.*?) +[\d.]+ ms +([\d.]+)x \(.*\)$", rows, re.M)
        }
        for title, rows in re.findall(r"^(\S.*), \d+ rounds\n((?:  .*\n)+)", output, re.M)
    }
    for kind, baseline, contenders in [
        ("scan", "one read (sum)", {"nanguard.scan", "isfinite loop"}),
        ("plain step", "no guard", {"protect", "isfinite loop", "detect_anomaly"}),
        ("plain step, no clipping", "no guard", {"protect", "isfinite loop"}),
    ]:
        ratios = tables[f"{kind}: tiny MLP, float32, cpu"]
        assert ratios[baseline] == 1
        assert all(ratios[name] > 0 for name in contenders)


@release
def test_the_spike_benchmark_shows_a_rescue():
    output = python(ROOT / "scripts/spike_bench", "--seeds", "1", "--runs", "three labels of 1e9")
    head, _, row = ([cell.strip() for cell in line.split("|")[2:-1]] for line in output.strip().splitlines())
    losses = dict(zip(head, row, strict=True))
    assert float(losses["`skip_spikes`"]) < float(losses["no guard"]) / 2


@release
@pytest.mark.parametrize("name", ["skip_or_zero", "from_crash_to_cause", "rewind"])
def test_the_notebooks(name, monkeypatch):
    monkeypatch.setenv("PATH", environment()["PATH"])
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    assert any(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    )
