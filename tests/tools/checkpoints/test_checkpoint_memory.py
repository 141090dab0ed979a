"""Plain values are read up to a limit, and a failure is never taken for a NaN."""

import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from nanguard._checkpoints import _pickles
from nanguard._cli import main
from tools.checkpoints.checkpoint_command import check, check_text, found
from tools.checkpoints.test_checkpoint_formats import NAN, PICKLERS, save_legacy, save_pickle


@pytest.mark.parametrize("save", PICKLERS)
def test_the_limit_is_on_plain_values_and_not_on_arrays(save, monkeypatch):
    monkeypatch.setattr(_pickles, "LARGEST_PICKLE", 20_000)
    save({"weight": np.full(100_000, NAN)}, Path("array.pt"))
    assert found("array.pt") == {"weight": (100_000, 0, 0)}
    save({"indices": list(range(10_000))}, Path("plain.pt"))
    status, out = check_text("plain.pt")
    assert (status, "too many plain Python values" in out) == (2, True)


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_pickle])
@pytest.mark.parametrize("kind", [list, tuple, collections.deque, lambda items: dict(enumerate(items))])
def test_what_hides_among_plain_values_is_found_in_its_place(kind, save):
    items = list(range(12_000))
    items[300], items[5000], items[-1] = torch.tensor([NAN]), {"n": 1, "std": np.float32(NAN)}, (1, NAN)
    save({"data": kind(items)}, path := Path("state.pt"))
    assert list(found(path)) == ["data/300", "data/5000/std"]
    assert list(found(path, "notes")) == ["data/11999/1"]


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
