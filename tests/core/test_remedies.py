"""With no option set, a run whose steps are often bad learns all the same, or stops with its cause."""

import logging
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nanguard
from nanguard import NonFiniteError

from harness import Job, assert_same, batch_for, run
from harness.loop import Loop
from harness.processes import run_together
from harness.ranks import environment


def actions(guard):
    return [each.action for each in guard.incidents]


def remedies(guard):
    return [str(each) for each in guard.incidents if each.action == "repaired"]


def test_rare_bad_steps_are_skipped_exactly():
    faults = ["loss" if step % 12 == 0 else None for step in range(240)]
    auto, never = Loop(diagnose=False).run(*faults), Loop(diagnose=False, repair=False).run(*faults)
    assert_same(auto.state, never.state)
    assert set(actions(auto.guard)) == {"skipped"}


@pytest.mark.parametrize("way", ["torch", "lightning", "accelerate", "trainer"])
def test_finite_gradients_are_applied_once_ten_steps_were_skipped(way):
    job = Job(steps=16, faults=dict.fromkeys(range(16), "loss"))
    guarded = run(way, job)
    assert actions(guarded.guard) == ["skipped"] * 10 + ["repaired"] + ["applied"] * 6
    assert guarded.guard.metrics.compute()["bad_steps"] == 16
    assert_same(guarded, run(way, Job(steps=16, left_out=tuple(range(10))), guarded=False))


def accumulate(loop, steps, bad, of=4):
    for step in range(steps):
        loop.optimizer.zero_grad()
        for part in range(of):
            loop.loss(batch_for(step, "input" if part < bad else None)).backward()
        loop.optimizer.step()
    return loop


def test_a_few_bad_micro_batches_are_dropped_and_a_resumed_run_goes_on_so():
    loop = accumulate(Loop(diagnose=False), 12, bad=1)
    assert actions(loop.guard) == ["skipped"] * 10 + ["repaired"] + ["dropped"] * 2
    resumed = Loop(diagnose=False)
    resumed.guard.load_state_dict(loop.guard.state_dict())
    assert actions(accumulate(resumed, 1, bad=1).guard) == ["dropped"]
    resumed.guard.audit()


def test_no_remedy_leaves_out_more_than_half():
    with pytest.raises(NonFiniteError, match="20 bad steps in a row"):
        accumulate(Loop(diagnose=False, patience=20), 20, bad=3)


def test_a_remedy_that_does_not_help_is_taken_back():
    loop = accumulate(Loop(diagnose=False), 10, bad=1).run(*["nan"] * 10)
    assert "taken back" in remedies(loop.guard)[1]
    assert actions(accumulate(loop, 12, bad=1).guard)[-12:] == ["skipped"] * 12


def test_rows_are_replaced_and_nothing_is_imported_until_then():
    x = torch.randn(640, 4)
    x[::16, 1] = torch.nan
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer)
    for (batch,) in guard.watch(DataLoader(TensorDataset(x), 32)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    assert actions(guard) == ["skipped"] * 10 + ["repaired"]
    assert guard.metrics.compute()["replaced_rows"] == 20


def test_good_steps_that_are_scattered_do_not_keep_a_run_alive():
    with pytest.raises(NonFiniteError, match="36 of the last 40 steps"):
        Loop(diagnose=False, patience=20).run(*[None, *["nan"] * 14] * 4)


def test_steps_that_are_zeroed_whole_are_lost():
    model = nn.Linear(2, 1, bias=False)
    loop = Loop(model, loss=lambda x: model(x).sum(), policy="zero", patience=5)
    with pytest.raises(NonFiniteError, match="5 bad steps in a row"):
        [loop.step_on(torch.full((2,), torch.nan)) for _ in range(5)]


@pytest.mark.parametrize("way", ["lightning", "trainer"])
def test_a_short_run_that_has_lost_nearly_all_steps_raises_at_its_end(way):
    job = Job(steps=12, faults=dict.fromkeys(range(1, 12), "nan"))
    with pytest.raises(NonFiniteError, match=r"(?s)11 of its 12 steps lost.*Plant"):
        run(way, job)
    assert run(way, job, patience=None).guard.metrics.compute()["skipped_steps"] == 11


def test_under_protect_the_summary_is_an_error_and_resumes_count(caplog):
    first, resumed = Loop(diagnose=False).run(*["nan"] * 6), Loop(diagnose=False)
    resumed.guard.load_state_dict(first.guard.state_dict())
    resumed.run(*["nan"] * 6).guard.remove()
    assert (caplog.records[-1].levelno, "hardly learnt" in caplog.text) == (logging.ERROR, True)


LOST = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
unclosed = open("unclosed", "w")
for _ in range(12):
    model(torch.full((2,), torch.nan)).backward()
    optimizer.step()
unclosed.write("all of it")
"""
CALLER = "import subprocess, sys; print('status', subprocess.call(sys.argv[1:]))"


def test_a_launched_script_then_fails_and_loses_no_output(tmp_path):
    (tmp_path / "train.py").write_text(LOST)
    command = [sys.executable, "-c", CALLER, sys.executable, "-m", "nanguard", "run", "train.py"]
    assert "status 1" in run_together([(command, environment())])[0]
    assert (tmp_path / "unclosed").read_text() == "all of it"


def test_a_total_that_a_skipped_step_made_nan_is_no_plateau(said):
    loop = Loop(diagnose=False)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer, patience=0)
    for _ in range(3):
        loop.run(None, "input")
        scheduler.step(torch.nan)
    assert loop.optimizer.param_groups[0]["lr"] == 0.01
    assert sum("passed over it" in message for message in said()) == 1
    for value in (1.0, torch.nan):  # no bad step is behind this NaN
        scheduler.step(value)
    assert loop.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    assert "step" not in scheduler.state_dict()
