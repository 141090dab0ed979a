"""A replay shows in no global variable, file or console, and a call with no NaN is not run again."""

import csv
import logging
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from tqdm import trange

import nanguard

from harness.loop import Loop
from harness.tower import Tower, rows, see, seen

SCRIPT = """
import collections, numpy, books
from books import Book

calls, outputs, table, generator = 0, [], {"deep": collections.Counter()}, numpy.random.default_rng(0)

class Tally:
    calls, rows = 0, []

    def by_instance(self):
        type(self).calls += 1
        self.rows.append(0)

    @classmethod
    def by_class(cls):
        cls.calls += 1

tally = Tally()

def helper():
    helper.calls = getattr(helper, "calls", 0) + 1
    import books as again
    again.imported += 1

def effect():
    global calls
    calls += 1
    globals()["by_name"] = globals().get("by_name", 0) + 1
    outputs.append(generator.random())
    table["deep"]["calls"] += 1
    tally.by_instance(), Tally.by_class(), helper(), books.write()
    books.pages += 1
    Book.copies += 1

def state():
    mine = calls, by_name, outputs, table, Tally.calls, Tally.rows, helper.calls
    return *mine, books.pages, books.lines, books.imported, Book.copies
"""
BOOKS = """
pages, lines, imported = 0, [], 0

class Book:
    copies = 0

def write():
    lines.append(pages)
"""


def train(effect, batches=(), **options):
    model = Tower()
    loop = Loop(model, loss=lambda x: (effect(), model(x).mean())[1], **options)
    for batch in batches or (rows(), rows(r3=-1), rows()):
        loop.step_on(batch)
    return loop


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_globals_classes_and_other_modules_are_put_back(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "books.py").write_text(BOOKS)
    monkeypatch.syspath_prepend(tmp_path / folder)

    def run(diagnose):
        exec(SCRIPT, script := {"__name__": "script"})
        loop = train(script["effect"], diagnose=diagnose)
        del sys.modules["books"]
        return loop, script["state"]()

    (loop, diagnosed), (_, plain) = run(True), run(False)
    assert (loop.cause.op, loop.cause.samples) == ("sqrt", (3,))
    assert diagnosed == plain


def append():
    with open("out", "a") as file:
        file.write(".")


def next_name():
    return f"out{len(os.listdir())}"


def by_csv():
    with Path("out").open("a") as file:
        csv.writer(file).writerow([1])


def by_descriptor():
    os.write(descriptor := os.open("out", os.O_WRONLY | os.O_APPEND | os.O_CREAT), b".")
    os.close(descriptor)


def by_sqlite():
    with closing(sqlite3.connect(next_name())) as database:
        database.execute("create table numbers (n)")


def by_thread():
    (thread := threading.Thread(target=append)).start()
    thread.join()


@contextmanager
def writing_on_exit():
    try:
        yield
    finally:
        append()


def by_cleaning_up():
    with writing_on_exit():
        os.mkdir(next_name())


def by_trying_again():
    with suppress(BaseException):
        os.mkdir(next_name())
    os.mkdir(next_name())


WRITERS = {name: value for name, value in globals().items() if name.startswith("by_")} | {
    "open": append,
    "numpy": lambda: np.save(next_name(), np.ones(1)),
    "tofile": lambda: np.ones(1).tofile(next_name()),
    "torch": lambda: torch.save(torch.ones(1), next_name()),
    "process": lambda: subprocess.run(["touch", next_name()], check=True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_file_is_written(writer, tmp_path, monkeypatch):
    def run(diagnose):
        (folder := tmp_path / str(diagnose)).mkdir()
        monkeypatch.chdir(folder)
        loop = train(WRITERS[writer], diagnose=diagnose)
        return loop, {each.name: each.stat().st_size for each in folder.iterdir()}

    hooks = sys.getprofile(), sys.gettrace(), open, sys.stdout
    (loop, diagnosed), (_, plain) = run(True), run(False)
    assert diagnosed == plain
    assert "not replayed" in loop.guard.incidents[0].cause.hint
    assert (sys.getprofile(), sys.gettrace(), open, sys.stdout) == hooks


@pytest.mark.parametrize("use", ["file.write('.\\n')", "print('.', file=file)", "writer.writerow('.')"])
def test_nor_is_one_that_a_global_holds_open(use, tmp_path):
    with open(tmp_path / "out", "w") as file:
        train(eval(f"lambda: {use}", {"file": file, "writer": csv.writer(file)}))
    assert (tmp_path / "out").read_text().split() == ["."] * 3


def test_printing_logging_and_reading_cost_no_cause_and_are_not_repeated(capsys, caplog):
    def talk():
        print("said", Path(__file__).read_text()[:0])
        sys.stderr.write("shouted")
        list(trange(2))
        logging.getLogger("script").warning("logged")

    assert train(talk).cause.samples == (3,)
    out, err = capsys.readouterr()
    assert (out.count("said"), err.count("shouted"), caplog.messages.count("logged")) == (3, 3, 3)


def test_an_input_that_has_done_harm_once_is_named_with_no_replay():
    calls = seen()
    loop = train(see, [rows(), rows(r1=torch.nan)])
    calls.clear()
    loop.step_on(rows(r6=torch.nan))
    assert (len(calls), loop.cause.input, loop.cause.samples) == (1, "batch", (6,))


def test_a_rare_missing_value_that_the_step_masks_is_not_blamed():
    model = Tower()
    loop = Loop(model, loss=lambda x: model(x.nan_to_num(1.0)).mean())
    for batch in (rows(), rows(r1=torch.nan, r4=-1)):
        loop.step_on(batch)
    assert (loop.cause.op, loop.cause.samples) == ("sqrt", (4,))


def gives_up(model, x):
    model(x)


def raises(model, x):
    mask, best = torch.full((2, 2), -torch.inf).triu(1), float("inf")
    return {}[len(model(x)), len(mask), best > 0]


def is_bad(loss):
    return not loss.isfinite()


def careful(model, x):
    return None if is_bad(loss := model(x).mean()) else loss


def watched_calls(function, batch):
    model, calls = Tower(), seen()
    model.register_forward_hook(lambda *_: see())
    guard = nanguard.protect(model, torch.optim.SGD(model.parameters(), 0.1))
    with suppress(KeyError):
        guard.watch(function)(model, batch)
    return len(calls), [incident.cause for incident in guard.incidents]


@pytest.mark.parametrize("function", [gives_up, raises])
def test_a_call_that_ends_early_with_no_nan_is_not_run_again(function):
    assert watched_calls(function, rows()) == (1, [])


def test_a_call_that_gives_up_on_a_nan_is_run_again_only_if_its_batch_is_finite():
    calls, (cause,) = watched_calls(careful, rows(r2=torch.nan))
    assert (calls, cause.phase, cause.samples) == (1, "input", (2,))
    _, (cause,) = watched_calls(careful, rows(r2=-1))
    assert (cause.op, cause.samples) == ("sqrt", (2,))
