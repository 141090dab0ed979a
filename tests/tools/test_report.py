"""``nanguard report`` on logs that are damaged, huge or hold odd text."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nanguard._cli import main
from nanguard._incident import MAY_BE_SHORT

CAUSE = {"phase": "forward", "op": "exp", "module": "head", "what": "exp overflowed", "samples": [1]}
RECORD = {"version": 1, "step": 7, "action": "skipped", "reasons": ["loss"], "parameters": {}, "ranks": [0]}
LINE = json.dumps(RECORD | {"cause": CAUSE})


@pytest.fixture
def report(capsys):
    return lambda *words: (main(["report", *words]), *capsys.readouterr())


def write_log(run, *lines):
    path = Path("logs", run, "nanguard/incidents.jsonl")
    path.parent.mkdir(parents=True)
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("lines", [[LINE[:40]], [LINE[:80], LINE[:60]], ["\0" * 99], ["a,b"] * 5000])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_log_with_no_whole_line_is_refused(report, lines, flags):
    path = write_log("a", *lines)
    status, out, err = report("logs", *flags)
    assert (status, out) == (2, "")
    assert f"{path} is damaged" in err


def test_an_unreadable_log_fails_and_does_not_hide_the_others(report):
    bad, good = write_log("a", LINE[:40]), write_log("b", LINE, LINE)
    status, out, err = report("logs")
    assert (status, out[:11]) == (2, "2 incidents")
    assert str(bad) in err
    assert str(good) not in err


def test_a_huge_file_is_refused_with_the_limit(report):
    with open("frames.dat", "wb") as file:
        file.truncate(2**33)
    status, _, err = report("frames.dat")
    assert status == 2
    assert "frames.dat is not an incident log: line 1 is longer than the limit of 64 MiB" in err


def test_fields_that_a_later_release_adds_are_no_damage(report):
    write_log("a", json.dumps(RECORD | {"cause": CAUSE | {"indices": [40], "more": {"a": 1}}}))
    status, out, err = report("logs", "--json")
    (group,) = json.loads(out)["groups"]
    assert (status, err, group["count"]) == (0, "", 1)
    assert not group["cause"].keys() & {"samples", "indices"}


def test_control_characters_in_names_are_escaped(report):
    write_log("a", json.dumps(RECORD | {"cause": CAUSE | {"module": "a\x1b[2J\nb"}}))
    assert "  module  a\\x1b[2J\\nb\n" in report("logs")[1]


def blaming(*indices, action="skipped", dataset="Photos of 96", **cause):
    return json.dumps(
        RECORD | {"action": action, "cause": CAUSE | {"indices": indices, "dataset": dataset, **cause}}
    )


def test_the_indices_that_recur_are_listed_across_causes(report):
    write_log("a", blaming(41), blaming(7, 41), blaming(41, 9, op="log"), blaming(9), LINE)
    assert "indices in the training Photos of 96\n  recur   41 (3), 9 (2)\n  once    7\n" in report("logs")[1]
    assert report("logs", "--indices") == (
        0,
        "7\n9\n41\n",
        f"nanguard report: 1 of 5 incidents name no index\nnanguard report: {MAY_BE_SHORT}\n",
    )
    assert report("logs", "--indices", "--at-least", "2")[1] == "9\n41\n"
    summary = json.loads(report("logs", "--json", "--at-least", "3")[1])
    assert summary["indices"] == [{"dataset": "training Photos of 96", "index": 41, "count": 3}]
    assert [[each["index"] for each in group["indices"]] for group in summary["groups"]] == [
        [41, 7, 9],
        [9, 41],
    ]


def test_a_filter_never_gets_the_indices_of_two_datasets(report):
    write_log("a", blaming(1), blaming(2, action="noted"), blaming(3, dataset="Photos of 96 #2"))
    for flags in ([], ["--dataset", "Photos"], ["--dataset", "Videos"]):
        status, out, err = report("logs", "--indices", *flags)
        assert (status, out) == (2, "")
        assert "'validation Photos of 96'" in err
    assert report("logs", "--indices", "--dataset", "validation")[:2] == (0, "2\n")
    assert report("logs", "--indices", "--dataset", "training Photos of 96")[:2] == (0, "1\n")
    assert "1 x exp overflowed, in validation\n" in report("logs")[1]


@pytest.mark.parametrize("index", ["41", 4.5, -1, True, [4]])
def test_an_index_that_is_no_whole_number_is_damage(report, index):
    path = write_log("a", blaming(7), blaming(index))
    status, out, err = report("logs", "--indices")
    assert (status, out) == (0, "7\n")
    assert f"{path}:2" in err


def test_every_record_of_a_step_is_listed_and_a_short_list_says_so(report):
    others = [{"indices": [9, 4], "ids": ["i", "d"], "dataset": "Photos of 96"}]
    write_log("a", blaming(7, ids=["g"], others=others))
    assert report("logs", "--indices") == (0, "4\n7\n9\n", "")
    assert report("logs", "--ids") == (0, "d\ng\ni\n", "")
    write_log("b", blaming(8, is_partial=True))
    assert "check_data" in report("logs", "--indices")[2]
    assert "check_data" in report("logs")[1]


def test_folds_of_one_size_are_not_mixed(report):
    write_log("fold0", blaming(1, digest="a"), blaming(2, digest="a"))
    write_log("fold1", blaming(3, digest="b"))
    assert report("logs", "--indices")[:2] == (2, "")
    assert report("logs", "--indices", "--dataset", "fold1")[:2] == (0, "3\n")
    assert report("logs", "--indices", "--dataset", "training Photos of 96")[:2] == (0, "1\n2\n")


@pytest.mark.parametrize(("ranks", "is_named"), [([3], False), ([3, 3], True), ([3, 3, 1], False)])
def test_a_device_is_suspect_from_its_second_fault_while_the_others_have_none(report, ranks, is_named):
    def fault(rank, repeated):
        cause = {"repeated": repeated, "host": "node7", "device": "cuda:3"}
        return json.dumps(RECORD | {"ranks": [rank], "cause": cause})

    write_log("a", fault(0, True), fault(0, None), *(fault(rank, False) for rank in ranks))
    assert ("suspect the device cuda:3 on node7, rank 3" in report("logs")[1]) == is_named


def test_too_many_lost_steps_fail(report):
    steps = {3: "skipped", 4: "noted", 5: "zeroed", 9: "skipped"}
    lines = [json.dumps(RECORD | {"step": step, "action": steps[step], "cause": None}) for step in steps]
    write_log("a", *lines, *lines)  # a resume has taken them again
    assert report("logs", "--max-lost", "0.2")[0] == 0
    status, _, err = report("logs", "--max-lost", "0.19")
    assert status == 1
    assert "2 of 10 steps" in err
    with pytest.raises(SystemExit):
        report("logs", "--max-lost", "5")


@pytest.mark.parametrize("flags", [[], ["--json"], ["--indices"]])
def test_a_closed_pipe_ends_it_quietly(flags):
    write_log("a", blaming(1))
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "nanguard", "report", "logs", *flags]
    run = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (run.returncode, run.stderr) == (0, b"")


@pytest.mark.parametrize(
    "arguments", [["check", "a.npz"], ["stats", "check", "a.json"], ["check", "a.npz", "--json"]]
)
def test_a_closed_pipe_ends_the_other_commands_quietly(arguments):
    Path("a.json").write_text('{"action": {"mean": [0.0], "std": [NaN]}}')
    np.savez("a.npz", weight=np.ones(2))
    reading, writing = os.pipe()
    os.close(reading)
    run = subprocess.run(
        [sys.executable, "-m", "nanguard", *arguments], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (run.returncode, run.stderr) == (2, b"")
