"""GR00T's, ACT's and flat statistics, values that are not statistics, and files that are too large."""

import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from nanguard._cli import main
from nanguard.stats import check_stats

NAN = float("nan")


@pytest.fixture
def stats(capsys):
    return lambda *words: (main(["stats", *words]), *capsys.readouterr())


def write(name, document):
    Path(name).write_text(json.dumps(document))
    return name


def offenders(stats, name):
    status, out, _ = stats("check", "--json", name)
    (file,) = json.loads(out)["files"]
    found = [
        (f["feature"], f["statistic"], f["indices"]) for f in file["findings"] if f["kind"] == "nonfinite"
    ]
    assert (status, file["error"]) == (int(bool(found)), None)
    return file["format"], found


def feature(x):
    return {"mean": [0.0, x], "std": [1.0, 1.0]}


def gr00t(x):
    return {"arm": {"state": {"wrist": feature(x)}, "action": {"wrist": feature(0.0)}, "relative_action": {}}}


def gr00t_metadata(x):
    about = {
        "modalities": {"state": {"wrist": {"shape": [2], "rotation_type": None}}},
        "embodiment_tag": "arm",
    }
    return {"arm": {"statistics": {"state": {"wrist": feature(x)}}} | about}


def act(x):
    return {
        "action_mean": [0.0, 0.0],
        "action_std": [1.0, 1.0],
        "qpos_mean": [0.0, x],
        "qpos_std": [1.0, 1.0],
    }


LAYOUTS = [
    (gr00t, "gr00t", "arm/state/wrist"),
    (gr00t_metadata, "gr00t", "arm/statistics/state/wrist"),
    (feature, "flat", None),
    (act, "act", "qpos"),
    (lambda x: {"task": act(x)}, "act", "task/qpos"),
    (lambda x: {"action": feature(0.0), "state": {"arm": feature(x)}}, "lerobot", "state/arm"),
]


@pytest.mark.parametrize(("build", "kind", "name"), LAYOUTS)
def test_each_layout_is_checked_and_merges_to_itself(stats, build, kind, name):
    assert offenders(stats, write("a", build(2.0))) == (kind, [])
    assert offenders(stats, write("b", build(NAN))) == (kind, [(name, "mean", [1])])
    assert stats("merge", "a", "b", "-o", "out", "--weights", "1", "1")[0] == 0
    assert json.loads(Path("out").read_text()) == build(2.0)


def test_fingerprints_are_no_feature_and_are_not_carried_into_a_pool(stats):
    document = {"action": feature(1.0), "__fingerprints__": {"action": "sha256:1f", "mean": "sha256:2e"}}
    assert offenders(stats, write("a", document)) == ("lerobot", [])
    assert offenders(stats, write("b", {"__fingerprints__": {}})) == ("lerobot", [])
    status, _, err = stats("merge", "a", "-o", "out", "--weights", "1")
    assert (status, json.loads(Path("out").read_text())) == (0, {"action": feature(1.0)})
    assert "'__fingerprints__' is not a feature's statistics" in err


@pytest.mark.parametrize(
    "save",
    [
        lambda arrays: Path("f.npz").write_bytes(pickle.dumps(arrays)),
        lambda arrays: Path("f.npz").write_bytes(pickle.dumps(arrays, protocol=2)),
        lambda arrays: Path("f.npz").write_bytes(pickle.dumps(arrays, protocol=5)),
        lambda arrays: np.savez("f.npz", **arrays),
        lambda arrays: torch.save({key: torch.tensor(a).bfloat16() for key, a in arrays.items()}, "f.npz"),
        lambda arrays: safetensors.numpy.save_file({key: a.copy() for key, a in arrays.items()}, "f.npz"),
    ],
)
def test_acts_statistics_are_read_from_files_of_arrays(stats, save):
    example = np.asfortranarray([[0, NAN, 0], [0, 0, 0]])
    save({key: np.float32(value) for key, value in act(NAN).items()} | {"example_qpos": example})
    assert offenders(stats, "f.npz") == ("act", [("qpos", "mean", [1]), (None, "example_qpos", [1])])
    before = Path("f.npz").read_bytes()
    status, _, err = stats("merge", "f.npz", "-o", "f.npz", "--weights", "1")
    assert (status, Path("f.npz").read_bytes()) == (2, before)
    assert "written as JSON" in err


def test_a_pickles_code_is_not_run(stats):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Path("f.pkl").write_bytes(pickle.dumps(act(1.0) | {"hook": MakesAFolder()}))
    assert offenders(stats, "f.pkl") == ("act", [])
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("build", "where"),
    [
        (lambda x: {"action": feature(0) | {"variance": [1, x]}}, ("action", "variance", [1])),
        (
            lambda x: {"action": feature(0) | {"hist": {"edges": [[0], [1, x]]}}},
            ("action", "hist/edges/1", [1]),
        ),
        (lambda x: {"action": feature(0), "scale": [x, 1], "note": "text"}, (None, "scale", [0])),
        (lambda x: {"norm_stats": {"action": feature(0)}, "scale": [x, 1]}, (None, "scale", [0])),
        (lambda x: {"episode_index": 0, "stats": {"a": feature(0)}, "gain": [x, 1]}, (None, "gain", [0])),
        (lambda x: {"d": {"a": feature(0) | {"mask": [1, x]}}}, (None, "a/mask", [1])),
        (lambda x: feature(0) | {"scale": [x, 1]}, (None, "scale", [0])),
    ],
)
@pytest.mark.parametrize("bad", [NAN, float("inf"), None, "NaN"])
def test_a_nan_is_found_under_any_key(stats, build, where, bad):
    assert offenders(stats, write("f", build(1.0)))[1] == []
    assert offenders(stats, write("f", build(bad)))[1] == [where]


def test_check_stats_finds_a_nan_under_an_unknown_key():
    (finding,) = check_stats([feature(0) | {"variance": torch.tensor([1, NAN]), "names": ["x", None]}])
    assert (finding.statistic, finding.kind, finding.indices) == ("variance", "nonfinite", (1,))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PAR1....", "a parquet file"),
        (gzip.compress(b"{}"), "gzip"),
        (pickle.dumps(act(1.0))[:-9], "truncated"),
        (json.dumps({"action": feature(0), "state": None}).encode(), "'state': expected a mapping"),
        (json.dumps(act(0) | {"qpos_std": [1]}).encode(), "'qpos': std has shape (1,)"),
    ],
    ids=range(5),
)
def test_the_real_cause_is_named(stats, content, cause):
    Path("f").write_bytes(content)
    status, _, err = stats("check", "f")
    assert status == 2
    assert cause in err


@pytest.mark.parametrize(
    ("start", "size", "limit"),
    [
        (b"", 2**33, "4 GiB"),
        (b'{"a": [', 2**30, "one line is 128 MiB"),
        (b'{\n"a": [', 2**30, "a line is 128 MiB"),
        (pickle.dumps({}), 2**30, "arrays is 128 MiB"),
    ],
)
def test_a_file_past_a_limit_is_refused_with_the_limit(stats, start, size, limit):
    with open("huge", "wb") as file:
        file.write(start)
        file.truncate(size)
    status, _, err = stats("check", "huge")
    assert status == 2
    assert err.startswith("nanguard: huge: too large")
    assert limit in err


def test_control_characters_in_names_are_escaped(stats):
    write("f", {"a\x1b[2J": {"action": feature(NAN) | {"b\n": NAN}}})
    for words in (["check", "f"], ["merge", "f", "-o", "out", "--weights", "1"]):
        text = "".join(stats(*words)[1:])
        assert "a\\x1b[2J" in text
        assert "b\\n" in text
        assert "\x1b" not in text


def rdt(**means):
    return {
        name: {"dataset_name": name, "state_mean": mean, "state_std": [1, 1], "state_min": [-9, -9]}
        for name, mean in means.items()
    }


def test_each_of_rdts_datasets_is_a_contributor(stats):
    status, out, _ = stats("check", write("rdt.json", rdt(bridge=[0, 1], droid=[2, NAN])))
    assert (status, "(rdt, 2 contributors)" in out) == (1, True)
    assert "droid, feature 'state': mean is NaN or Inf at flat indices [1]" in out


@pytest.mark.parametrize(
    ("weights", "mean", "warns"), [("", 4, True), ("1 1", 5.5, True), ("3 1 0", 0.5, False)]
)
def test_rdts_datasets_weigh_the_same_unless_told_otherwise(stats, weights, mean, warns):
    files = write("a.json", rdt(bridge=[0, 1], droid=[2, NAN])), write("b.json", rdt(aloha=[10, 1]))
    status, _, err = stats("merge", *files, "-o", "out.json", *(weights and ["--weights", *weights.split()]))
    assert (status, "RDT stores no counts" in err) == (0, warns)
    ((name, pooled),) = json.loads(Path("out.json").read_text()).items()
    assert (name, list(pooled)) == ("merged", ["dataset_name", "state_mean", "state_std", "state_min"])
    assert pooled["state_mean"] == pytest.approx([mean, 1])
