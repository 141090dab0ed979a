"""Each fact is said once, and the summary is the verdict."""

import csv
import json
import logging
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from lightning_nanguard import NanGuard
from nanguard._cli import main

from harness import Job, in_accelerate, in_lightning, in_torch, in_trainer
from harness.events import layouts, scalars, texts
from harness.job import Poisonable
from harness.loop import Loop


def train_on_two_bad_records(size, **options):
    features = torch.rand(size, 4)
    features[[17, 40], 2] = torch.nan
    model = nn.Linear(4, 1)
    loop = Loop(model, loss=lambda x: model(x).square().mean(), **options)
    loader = loop.guard.watch(DataLoader(TensorDataset(features), 8, shuffle=True))
    for _ in range(10):
        for (x,) in loader:
            loop.step_on(x)
    loop.guard.remove()


@pytest.mark.parametrize("size", [64, 240])
def test_two_bad_records_over_ten_epochs_are_each_said_once(size, said):
    train_on_two_bad_records(size, log_dir="logs")
    *during, summary = said()
    assert len("\n".join(said())) < 1500
    for once in ("index 17", "index 40", "  hint ", "total += loss.item()"):
        assert "\n".join(during).count(once) == 1
    assert f"indices 17, 40 in the TensorDataset of {size}" in summary
    assert "next    fix or drop those records" in summary
    is_repaired = size == 64
    assert ("remedy  replacing rows" in summary, "rows replaced" in summary) == (is_repaired, is_repaired)
    assert ("Remedies in force" in layouts("logs")[-1]) == is_repaired


def test_the_summary_counts_the_updates_that_rollbacks_have_undone_once(said):
    loop = Loop(Poisonable(), rollback_every=5, audit_every=1)
    loop.run(*[None] * 3, "buffer", None, "buffer").guard.remove()
    assert "undone  5 updates, by 2 rollbacks" in said()[-1]  # of six, the first was saved and is kept


def test_a_scheduler_is_spoken_of_only_where_it_may_advance(said):
    def is_told(loop):
        before = len(said())
        loop.run("nan", "nan")
        return sum("scheduler" in message for message in said()[before:])

    without, unchecked, checked = Loop(), Loop(), Loop()
    for loop in (unchecked, checked):
        torch.optim.lr_scheduler.StepLR(loop.optimizer, 10)
    assert not checked.run(None).guard.step_was_skipped
    assert [is_told(loop) for loop in (without, unchecked, checked)] == [0, 1, 0]
    assert not any("total" in message for message in said())  # the losses were finite


@pytest.mark.parametrize(
    ("way", "epoch"), [(in_torch, None), (in_accelerate, None), (in_lightning, 0), (in_trainer, 0)]
)
def test_advice_and_the_epoch_fit_the_framework(way, epoch, said):
    (incident,) = way.train(Job(3, {2: "input"}), {}).guard.incidents
    assert incident.epoch == epoch
    assert not any("scheduler" in message for message in said())
    assert any("total +=" in message for message in said()) == (epoch is None)


def test_epochs_are_counted_from_0():
    job, guard = Job(2, {1: "input"}), NanGuard()
    in_lightning.make_trainer(job, [guard], max_epochs=2).fit(in_lightning.Module(job))
    trainer, plugin = in_trainer.guarded(job, num_train_epochs=2, max_steps=-1)
    trainer.train()
    assert [each.epoch for each in guard.incidents] == [each.epoch for each in plugin.incidents] == [0, 1]


def test_a_message_does_not_run_into_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nanguard"), "handlers", [logging.StreamHandler(sys.stderr)])
    with tqdm(total=2):
        Loop().run("nan")
    on_screen = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")]
    assert on_screen[0].startswith("nanguard: skipped step 0")
    assert on_screen[1].startswith("  cause")


def test_a_csv_log_gets_no_column_that_says_nothing():
    job, logger = Job(4, {1: "input"}), CSVLogger("logs")
    in_lightning.make_trainer(job, [NanGuard()], logger=logger).fit(in_lightning.Module(job))
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    ours = [key for key in rows[0] if key.startswith("nanguard")]
    assert not any("parameters" in key for key in ours)
    assert all(any(float(row[key] or 0) for row in rows) for key in ours)
    assert float(rows[-1]["nanguard/consecutive"]) == 0  # a counter that has come stays


def test_tensorboard_gets_the_recent_rate_and_whole_messages():
    model = nn.Linear(1, 1)
    loop = Loop(model, loss=lambda x: model(x).sum(), log_dir="logs", repair=True)
    loop.step_on(torch.ones(1))
    (model(torch.ones(1)).sum() + torch.nan).backward()
    loop.optimizer.step()
    assert all(word in texts("logs")[-1] for word in ("skipped step 1", "repaired after step 1"))
    assert max(map(len, texts("logs")[-1].splitlines())) < 120
    for _ in range(148):
        loop.step_on(torch.ones(1))
    assert dict(scalars("logs", "nanguard/recent_skip_rate")) == pytest.approx(
        {1: 0.5, 49: 0.02, 99: 0.01, 149: 0}
    )


def test_max_lost_goes_by_all_the_steps_of_a_run_and_its_resumes(capsys):
    first = Loop(log_dir="logs").run("nan", *[None] * 9)
    first.guard.remove()
    assert [main(["report", "logs", "--max-lost", share]) for share in ("0.1", "0.09")] == [0, 1]
    assert "lost 1 of 10 steps" in capsys.readouterr().err
    resumed = Loop(log_dir="logs")
    resumed.guard.load_state_dict(first.guard.state_dict())
    resumed.run(*[None] * 40)  # and is killed
    assert json.loads(Path("logs/nanguard/steps.json").read_text()) == {"version": 1, "steps": 50, "lost": 1}
    assert main(["report", "logs", "--max-lost", "0.02"]) == 0


# SIGTERM

JOB = """
import ctypes, signal, sys, nanguard, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
nanguard.protect(model, optimizer)
model(torch.tensor([torch.nan])).sum().backward()
optimizer.step()
print(flush=True)
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_lock(mutex)
libc.pthread_mutex_lock(mutex)  # it never returns to Python, like a collective with a rank that has died
"""


def test_sigterm_gives_the_summary_and_ends_even_a_process_that_hangs():
    with subprocess.Popen([sys.executable, "-c", JOB], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            job.terminate()
            printed = job.communicate(timeout=60)[1].decode()
        finally:
            job.kill()
    assert job.returncode == -signal.SIGTERM
    assert printed.count("summary: 1 of 1 step was bad (1 skipped). Ended by SIGTERM") == 1


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_handler_of_the_users_is_left_alone(is_set_first, said):
    loop, heard, threads = Loop(), [], threading.active_count()
    loop.run(None if is_set_first else "nan")
    assert signal.signal(signal.SIGTERM, lambda *_: heard.append(1)) is signal.SIG_DFL
    try:
        loop.run("nan")
        signal.raise_signal(signal.SIGTERM)
        loop.guard.remove()
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert (heard, threading.active_count()) == ([1, 1], threads)
    assert "SIGTERM" not in said()[-1]


def test_a_forked_child_is_terminated_alone(said):
    loop = Loop().run("nan")
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join()
    loop.guard.remove()
    assert child.exitcode == -signal.SIGTERM
    assert "SIGTERM" not in said()[-1]
