import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from nanguard._cli import main

NAN = float("nan")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stats(capsys):
    def run(*arguments):
        status = main(["stats", *arguments])
        return status, *capsys.readouterr()

    return run


def feature(*mean, **more):
    return {"mean": list(mean), "std": [1.0] * len(mean)} | more


def lerobot(*mean, count=1):
    # `episode_index` is a feature here and a number in a file of episodes.
    return {"action": feature(*mean, count=[count]), "episode_index": feature(0, count=[count])}


def episodes(*documents):
    return "".join(json.dumps({"episode_index": 10 + i, "stats": d}) + "\n" for i, d in enumerate(documents))


def openpi(*mean):
    return {"norm_stats": {"action": feature(*mean, q01=list(mean), q99=None)}}


def openvla(*mean, count=1, **more):
    return {"action": feature(*mean, **more), "num_transitions": count, "num_trajectories": 2}


def write(name, content):
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=2)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def written():
    return json.loads(Path("out").read_text())


@pytest.mark.parametrize(
    ("build", "kind", "dataset"),
    [
        (lambda x: lerobot(0, x), "lerobot", "f"),
        (lambda x: episodes(lerobot(0, 0), lerobot(0, x)), "lerobot_episodes", "episode 11"),
        (lambda x: openpi(0, 0) | {"norm_stats": {"action": feature(0, x, q01=None)}}, "openpi", "f"),
        (lambda x: {"kuka": openvla(0, 0, 0), "bridge": openvla(0, x)}, "openvla", "bridge"),
        (lambda x: openvla(0, x), "openvla", "f"),
    ],
)
@pytest.mark.parametrize("bad", [NAN, math.inf, -math.inf, None])
def test_check_tells_formats_by_content_and_names_the_offender(stats, build, kind, dataset, bad):
    assert stats("check", write("f", build(1.0)))[0] == 0
    status, out, _ = stats("check", "--json", write("f", build(bad)))
    finding = {"dataset": dataset, "feature": "action", "statistic": "mean", "kind": "nonfinite"}
    findings = [finding | {"indices": [1], "shape": [2]}]
    assert status == 1
    assert json.loads(out)["files"] == [
        {"path": "f", "format": kind, "status": "nonfinite", "error": None, "findings": findings}
    ]


def test_zero_std_passes_with_one_note_a_feature(stats):
    document = {"index": {"mean": [1], "std": [0], "count": [1]}}
    status, out, _ = stats("check", write("f", episodes(*[document] * 50)))
    assert status == 0
    assert out.splitlines()[1:] == [
        "  note: episode 10, feature 'index': std is zero at flat indices [0] of shape (1,); "
        "zero std in 49 more too"
    ]


def test_an_unreadable_file_wins_and_does_not_hide_the_others(stats):
    status, out, err = stats("check", "missing", write("bad", lerobot(NAN)))
    assert status == 2
    assert "missing: No such file" in err
    assert "feature 'action': mean is NaN or Inf at flat indices [0]" in out


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace("NaN", "null").rstrip(),
        lambda text: text.replace("NaN", "-Infinity"),
        lambda text: text.replace("NaN", '"NaN"'),
        lambda text: text.replace("[3]", "3"),
        lambda text: text.replace('"stats": ', '\n"stats":\n'),
    ],
)
@pytest.mark.parametrize(
    "text", [episodes(lerobot(0, NAN), lerobot(4, 5, count=3)), json.dumps(lerobot(2, NAN, count=3)) + "\n"]
)
def test_files_as_people_have_them_give_the_same_result(stats, text, resave):
    def results(content):
        write("f", content)
        return stats("check", "f"), stats("merge", "f", "-o", "out"), Path("out").read_text()

    assert results(resave(text)) == results(text)


def test_episodes_and_stats_merge_to_a_stats_json(stats):
    write("e", episodes(lerobot(0, NAN), lerobot(0, 5)))
    status, _, err = stats("merge", "e", write("s", lerobot(4, 5, count=2)), "-o", "out")
    assert status == 0
    assert written()["action"] == {"mean": [2, 5], "std": pytest.approx([5**0.5, 1]), "count": [4]}
    assert "e, episode 10, feature 'action': mean is NaN or Inf at flat indices [1]" in err
    assert sorted(path.name for path in Path().iterdir()) == ["e", "out", "s"]


@pytest.mark.parametrize(("weights", "mean"), [(["1", "1"], (3 + 9) / 2), (["1", "1", "2"], (4 + 18) / 4)])
def test_weights_go_by_file_or_by_contributor(stats, weights, mean):
    files = write("e", episodes(lerobot(0), lerobot(4, count=3))), write("s", lerobot(9, count=100))
    assert stats("merge", *files, "-o", "out", "--weights", *weights)[0] == 0
    assert written()["action"]["mean"] == [mean]
    assert written()["action"]["count"] == [104]


def test_openpi_merges_to_strict_json_and_a_lost_dimension_fails(stats):
    files = write("a", openpi(2, None)), write("b", openpi(2, None))
    status, out, _ = stats("merge", *files, "-o", "out", "--weights", "1", "3")
    assert written() == {"norm_stats": {"action": {"mean": [2, None], "std": [1, None], "q01": [2, None]}}}
    assert status == 1
    assert "still NaN" in out


def test_openvla_merges_to_one_dataset_with_totals_and_the_common_mask(stats):
    write("f", {"a": openvla(0, 1, mask=[True, False]), "b": openvla(4, 1, count=3)})
    status, _, err = stats("merge", "f", "-o", "out")
    action = {"mean": [3, 1], "std": [2, 1], "mask": [True, False]}
    assert written() == {"merged": {"action": action, "num_transitions": 4, "num_trajectories": 4}}
    assert status == 0
    assert "masks differ at flat indices [1]" in err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the file is empty"),
        (json.dumps(lerobot(1, 2), indent=2)[:40], "truncated at line 4, column 9, in or after 'action'"),
        (episodes(lerobot(1), lerobot(1))[:-20], "truncated at line 2"),
        ('{"action": {"mean": [1,]}}', "invalid JSON at line 1"),
        ("// by hand\n{}", "near '// by hand"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"action": {"mean": ' + "[" * 200 + "1" + "]" * 200 + "}}", "'action': mean must be real numbers"),
        ('{"action": {"mean": [1' + "0" * 400 + "]}}", "'action': mean must be real numbers"),
        ('{"action": {"mean": [1], "mean": [2]}}', "'mean' appears twice"),
        (
            {"action": {"mean": [1, 2], "std": [1, 2, 3]}},
            "'action': std has shape (3,), but mean has shape (2,)",
        ),
        ({"action": {"mean": []}}, "'action': mean is empty"),
        (episodes(lerobot(1), lerobot(1, 2)), "episode 11, feature 'action': mean has shape (2,)"),
        (episodes(lerobot(1)) + "{}", "line 2: expected an episode"),
        (episodes({}), "episode 10: no features"),
        ({"fps": 30}, "not LeRobot, openpi or OpenVLA statistics"),
        ([1], "not LeRobot, openpi or OpenVLA statistics"),
        (b"\x80\x02\xff\xfe", "not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unreadable_file_gets_a_short_error_and_the_output_is_untouched(stats, content, cause):
    write("bad.json", content)
    write("out", "before")
    for arguments in (["check", "bad.json"], ["merge", "bad.json", "-o", "out"]):
        status, _, err = stats(*arguments)
        assert status == 2
        assert err.startswith("nanguard: bad.json")
        assert cause in err
        assert len(err) < 200
    assert Path("out").read_text() == "before"


@pytest.mark.parametrize(
    ("second", "weights", "cause"),
    [
        (lerobot(1, 2), [], "b, feature 'action': mean has shape (2,), but a has shape (1,)"),
        ({"action": feature(1)}, [], "b, feature 'action': no count; pass --weights"),
        (openpi(1), [], "b is openpi's but a is LeRobot's"),
        (episodes(lerobot(1)) * 2, [], "b: episode 10 appears twice"),
        (lerobot(1), ["1"], "a, b: got 1 weights; expected 2"),
        (lerobot(1), ["1", "-1"], "b: its weight is -1"),
        (lerobot(1), ["nan", "1"], "a: its weight is nan"),
        (lerobot(1), ["0", "0"], "feature 'action': the weight or count is zero"),
    ],
)
def test_files_that_cannot_be_merged_write_nothing(stats, second, weights, cause):
    options = ["--weights", *weights] if weights else []
    status, _, err = stats("merge", write("a", lerobot(1)), write("b", second), "-o", "out", *options)
    assert status == 2
    assert cause in err
    assert not Path("out").exists()


def test_the_output_may_replace_a_pooled_input_but_not_the_episodes(stats):
    text = episodes(lerobot(0), lerobot(0))
    files = write("e", text), write("out", lerobot(3))
    status, _, err = stats("merge", *files, "-o", "e")
    assert (status, Path("e").read_text()) == (2, text)
    assert "would replace its 2 contributors" in err
    assert stats("merge", *files, "-o", "out")[0] == 0
    assert written()["action"]["mean"] == [1]


def test_the_output_is_replaced_and_never_written_in_place(stats):
    with Path(write("out", "before")).open() as reader:
        assert stats("merge", write("a", lerobot(1)), "-o", "out")[0] == 0
        assert reader.read() == "before"
    assert written() == lerobot(1)


@pytest.mark.parametrize("output", ["no/such/folder", "."])
def test_an_output_that_cannot_be_written_is_named(stats, output):
    status, _, err = stats("merge", write("a", lerobot(1)), "-o", output)
    assert status == 2
    assert f"{output}: cannot write" in err


def test_python_dash_m_passes_on_the_exit_status():
    command = [sys.executable, "-m", "nanguard", "stats", "check", write("f", lerobot(NAN))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "f: NaN or Inf found" in result.stdout
