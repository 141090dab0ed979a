"""Plain values are read in bounded memory, and a failure is never taken for a NaN."""

import argparse
import collections
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanguard._checkpoints import _pruning
from nanguard._checkpoints._pickles import InertUnpickler
from nanguard._checkpoints._tensors import Region, scan
from nanguard._checkpoints._walk import read_tree
from nanguard._cli import main
from tools.checkpoints.checkpoint_command import check, check_text, found
from tools.checkpoints.test_checkpoint_formats import NAN, PICKLERS, save_legacy, save_pickle

PLAIN = {
    "ints": lambda n: list(range(n)),
    "floats": lambda n: [i / 3 for i in range(n)],
    "nans": lambda n: [None, *(NAN for _ in range(n))],
    "strings": lambda n: [f"sample {i}" for i in range(n)],
    "tuple": lambda n: tuple(range(n)),
    "set": lambda n: set(range(n)),
    "deque": lambda n: collections.deque(range(n)),
    "vocabulary": lambda n: {f"word {i}": i for i in range(n // 2)},
    "ordered": lambda n: collections.OrderedDict.fromkeys(range(n // 2), 0.5),
    "records": lambda n: [{"step": i, "at": (i, 0.5)} for i in range(n // 6)],
    "objects": lambda n: [argparse.Namespace(index=i) for i in range(n // 6)],
    "cube": lambda n: np.arange(n).reshape(-1, 20, 20).tolist(),
    "numpy scalars": lambda n: list(np.arange(n // 8, dtype=np.float32)),
}


@pytest.mark.parametrize(("kind", "save"), [(k, PICKLERS[i % len(PICKLERS)]) for i, k in enumerate(PLAIN)])
def test_memory_does_not_grow_with_plain_values(kind, save, monkeypatch):
    # Lower limits let small files show it.
    for name, limit in {"_MEMO_ALWAYS_KEPT": 256, "_LONGEST_STACK": 2100, "PIECE": 1 << 14}.items():
        monkeypatch.setattr(_pruning, name, limit)
    path, peaks = Path("state.pt"), []
    for size in (12_000, 36_000):
        weight = torch.tensor([NAN])
        save({"data": PLAIN[kind](size), "fc.weight": weight, "tied.weight": weight, "step": 7}, path)
        tracemalloc.start()
        try:
            (file,) = check(path)[1]["files"]
            peaks.append(tracemalloc.get_traced_memory()[1] - path.stat().st_size)  # A piece of it is read.
        finally:
            tracemalloc.stop()
        assert ([t["name"] for t in file["poisoned"]], file["step"]) == (["fc.weight", "tied.weight"], 7)
    assert peaks[1] - peaks[0] < 250_000  # Keeping 24,000 more values would take a megabyte or more.


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_pickle])
@pytest.mark.parametrize("kind", [list, tuple, collections.deque, lambda items: dict(enumerate(items))])
def test_what_hides_among_plain_values_is_found_in_its_place(kind, save):
    items = list(range(12_000))
    items[300], items[5000], items[-1] = torch.tensor([NAN]), {"n": 1, "std": np.float32(NAN)}, (1, NAN)
    save({"data": kind(items)}, path := Path("state.pt"))
    assert list(found(path)) == ["data/300", "data/5000/std"]
    assert list(found(path, "notes")) == ["data/11999/1"]


LEAVES = st.sampled_from([0, 7, 0.5, NAN, -np.inf, "text", None, np.float32(NAN), np.ones(2), torch.ones(1)])
KEYS = st.sampled_from(["a", "b", "mean", "step", "epoch", "state", "param_groups", "meta"])


def containers(items):
    lists, dicts = st.lists(items, max_size=5), st.dictionaries(KEYS, items, max_size=4)
    objects = dicts.map(lambda attributes: argparse.Namespace(**attributes))
    ordered = dicts.map(collections.OrderedDict)
    return lists | lists.map(tuple) | lists.map(collections.deque) | dicts | ordered | objects


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.recursive(LEAVES, containers, max_leaves=25), st.sampled_from([4, 5]))
def test_pruning_changes_nothing_that_is_found(state, protocol):
    def read(unpickler):
        contents = read_tree(unpickler(Region.of(pickle.dumps(state, protocol))).unpickle()[0])
        tensors = [(place, t.shape, scan(t)[0]) for place, t in contents.tensors]
        return contents.counters.step, contents.counters.epoch, tensors

    assert read(_pruning.PruningUnpickler) == read(InertUnpickler)


def test_a_long_list_of_floats_is_counted_as_one_tensor():
    torch.save({"obs_rms": {"mean": [0.5, NAN, -torch.inf] * 3000}}, "state.pt")
    (tensor,) = check("state.pt")[1]["files"][0]["poisoned"]
    assert (tensor["shape"], tensor["nan"], tensor["neginf"]) == ([9000], 3000, 3000)


@pytest.mark.parametrize(("state", "groups"), [({0: {"step": 9}}, [{}]), ({}, [{"lr": 0.1, "step": 9}])])
def test_an_optimizer_with_no_tensors_still_gives_its_step(state, groups):
    torch.save({"optimizer": {"state": state, "param_groups": groups}}, "state.pt")
    assert check("state.pt")[1]["files"][0]["step"] == 9


def test_a_record_with_many_fields():
    records = np.zeros(2, [(f"field{i}", "f4") for i in range(100)])
    records["field70"] = NAN
    save_pickle(records, path := Path("state.pt"))
    assert found(path) == {"field70": (2, 0, 0)}


@pytest.mark.parametrize(
    ("error", "cause"), [(MemoryError, "out of memory"), (ArithmeticError, "unexpectedly")]
)
def test_a_failure_makes_one_file_unreadable_and_the_rest_are_checked(error, cause, monkeypatch, capsys):
    Path("a.pt").write_bytes(pickle.dumps({"mean": [0.0], "std": [1.0]}))
    Path("b.pt").write_bytes(Path("a.pt").read_bytes())
    real_open = Path.open

    def failing_open(path, *args, **kwargs):
        if path.name == "a.pt":
            raise error
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing_open)
    status, out = check_text("a.pt", "b.pt")
    assert (status, cause in out, "clean       b.pt" in out) == (2, True, True)
    assert main(["stats", "check", "a.pt", "b.pt"]) == 2
    out, err = capsys.readouterr()
    assert (cause in err, "b.pt: all finite" in out) == (True, True)
    assert main(["stats", "merge", "a.pt", "-o", "out.json"]) == 2
    assert cause in capsys.readouterr().err


WITH_LITTLE_MEMORY = """
import resource, sys
from nanguard._cli import main
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (40 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_memory_that_ran_out_is_freed_for_the_next_file():
    save_pickle([np.zeros(1) for _ in range(100_000)], Path("many.pkl"))
    torch.save({"weight": torch.ones(2_000_000)}, "next.pt")
    command = [sys.executable, "-c", WITH_LITTLE_MEMORY, "check", "many.pkl", "next.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stdout.startswith("UNREADABLE  many.pkl: ran out of memory")
    assert "clean       next.pt" in done.stdout
