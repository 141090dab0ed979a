"""``nanguard report`` on logs that are damaged, huge or hold odd text."""

import json
from pathlib import Path

import pytest

from nanguard._cli import main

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
