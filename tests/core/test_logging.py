"""What is printed, written and stored, and ``nanguard report``."""

import json
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn

from nanguard import NonFiniteError
from nanguard._cli import main

from harness.events import layouts, scalars, texts
from harness.loop import Loop

LOG = Path("logs/nanguard/incidents.jsonl")
WRITTEN_BY_0_1 = Path(__file__).parents[1] / "stored" / "version_1"  # by one real run of release 0.1.0
# Version 1 of both stored formats. Every later release must open these as they are.
STATE_1 = {
    "version": 1,
    "steps": 2**40 + 1,
    "bad_steps": 5,
    "skipped_steps": 3,
    "zeroed_steps": 2,
    "scaler_overflows": 7,
    "rollbacks": 1,
    "consecutive": [0, 2],
    "parameters": {"head.weight": 4},
}
LINE_1 = {
    "version": 1,
    "step": 7,
    "action": "skipped",
    "reasons": ["loss", "gradients"],
    "parameters": {"head.weight": {"nan": 3, "posinf": 0, "neginf": 1}},
    "ranks": [1],
    "cause": {
        "phase": "forward",
        "op": "exp",
        "module": "head",
        "file": "train.py",
        "line": 88,
        "input": None,
        "samples": [5],
        "hint": "clamp it",
        "what": "exp overflowed to +inf in forward",
        "where": "train.py:88 in Head.forward:  x.exp()",
    },
    "message": "nanguard: skipped step 7",
}


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    return status, *capsys.readouterr()


def write_log(*lines, encoding="utf-8", end="\n"):
    LOG.parent.mkdir(parents=True, exist_ok=True)
    LOG.write_bytes(
        end.join(line if isinstance(line, str) else json.dumps(line) for line in lines).encode(encoding)
    )


def test_the_skip_is_printed_before_the_search_for_its_cause(said):
    Loop().run("nan")
    assert ["cause" in message for message in said()] == [False, True]
    assert said()[0].startswith("nanguard: skipped step 0")
    assert "\n".join(said()).count("skipped step 0") == 1


def test_bad_steps_are_charted_by_cause_under_a_layout():
    Loop(log_dir="logs").run(None, "input", "nan", "input").guard.remove()
    assert [value for _, value in scalars("logs", "nanguard_causes/input batch x")] == [1, 1, 2]
    first, latest = layouts("logs")  # one for each new cause
    skip_rate, norm, bad_input, bad_op, _ = latest
    assert list(first) == [skip_rate, norm, bad_input]
    assert (bad_input, bad_op[:27]) == ("input batch x", "Plant in backward at job.py")
    tags = ["nanguard/recent_skip_rate", "nanguard/grad_norm", "nanguard_causes/input batch x"]
    for title, tag in zip((skip_rate, norm, bad_input), tags, strict=True):
        assert [each for each in (*tags, f"train/{tag}") if re.match(latest[title], each)] == [tag]


def test_float16_weights_under_adams_eps_are_warned_of_before_the_first_update(said):
    for eps, expected in ((1e-8, 1), (1e-4, 0)):
        model, before = torch.nn.Linear(2, 1).half(), len(said())
        optimizer, seen = torch.optim.Adam(model.parameters(), eps=eps), []
        optimizer.register_step_pre_hook(lambda *_, seen=seen: seen.extend(said()))
        Loop(model, optimizer).step_on(torch.ones(2).half())
        assert sum("Keep the weights in float32" in message for message in seen[before:]) == expected


def test_what_is_written_is_version_1():
    loop = Loop(log_dir="logs").run(None, "input")
    record = json.loads(LOG.read_text())
    assert record.keys() == LINE_1.keys() | {"capture", "stage", "shown_step", "time", "epoch", "host"}
    assert record["cause"].keys() >= LINE_1["cause"].keys() | {"indices", "dataset", "files", "columns"}
    assert (record["version"], record["step"], record["message"]) == (1, 1, str(loop.guard.incidents[0]))
    assert loop.guard.state_dict().keys() == STATE_1.keys() | {"causes"}


def test_stored_state_opens_whole_and_metrics_stay_exact():
    guard = Loop().guard
    metrics = guard.metrics
    guard.load_state_dict(STATE_1)
    assert guard.state_dict() == STATE_1
    assert isinstance(metrics, torchmetrics.MetricCollection)
    values = metrics.to(torch.bfloat16).compute()
    assert (values["steps"].item(), values["steps"].dtype, values["consecutive"]) == (
        2**40 + 1,
        torch.int64,
        2,
    )


def test_a_run_of_the_first_release_is_resumed_and_reported_whole(capsys):
    state = json.loads((WRITTEN_BY_0_1 / "nanguard_state.json").read_text())
    write_log(*(WRITTEN_BY_0_1 / "incidents.jsonl").read_text().splitlines())
    loop = Loop(log_dir="logs")
    loop.guard.load_state_dict(state)
    assert loop.guard.state_dict() == state
    assert loop.run(None, "posinf").guard.incidents[0].step == state["steps"] + 1
    found = json.loads(report(capsys, "logs", "--json")[1])
    assert (found["incidents"], found["damaged_lines"]) == (5, [])
    bad_input, overflow, _ = found["groups"]
    assert (bad_input["cause"]["input"], bad_input["actions"]) == ("batch[0]", {"skipped": 2, "raised": 1})
    assert (overflow["cause"]["op"], overflow["cause"]["line"], overflow["first_step"]) == ("exp", 9, 3)


def test_the_files_of_release_0_2_open_whole(capsys):
    """One real run wrote them, with repairs, spikes and rewinding on."""
    folder = WRITTEN_BY_0_1.with_name("version_1_of_0_2")
    state = json.loads((folder / "nanguard_state.json").read_text())
    guard = Loop(repair=True, skip_spikes=True, rewind=True).guard
    guard.load_state_dict(state)
    assert state.items() <= json.loads(json.dumps(guard.state_dict())).items()
    assert report(capsys, str(folder / "incidents.jsonl"), "--indices")[1].split() == ["17", "101", "300"]


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "format version 2"), ({"rollbacks": "x"}, "damaged")]
)
def test_state_that_cannot_be_read_changes_nothing(change, message):
    guard = Loop().run("nan").guard
    before = guard.state_dict()
    with pytest.raises(ValueError, match=message):
        guard.load_state_dict(STATE_1 | change)
    assert guard.state_dict() == before


def test_an_error_survives_pickling():
    with pytest.raises(NonFiniteError) as caught:
        Loop(policy="raise").run("input")
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (twin.incident, str(twin)) == (caught.value.incident, str(caught.value))


@pytest.mark.heavy
def test_a_long_bad_run_prints_little_and_logs_everything(said):
    model = nn.Linear(1, 1)
    loop = Loop(model, loss=lambda x: model(x).sum(), log_dir="logs")
    for step in range(2000):
        loop.step_on(torch.full((1, 1), torch.nan if step % 2 else 1.0))
    loop.guard.remove()
    messages = said()
    assert sum(message.startswith("nanguard:") for message in messages) < 8  # a cause follows its headline
    assert any("HIGH SKIP RATE: 11 of the last 21 steps" in message for message in messages)
    assert messages[-1].startswith("nanguard: summary: 1000 of 2000 steps were bad (1000 skipped)")
    assert len(LOG.read_text().splitlines()) == 1000
    assert len(loop.guard.incidents) == 100


def test_the_alarm_names_the_cause_of_the_present_stretch(said):
    Loop().run(*["input", None] * 15, *[None] * 30, *(["nan"] * 9 + [None]) * 3)
    alarms = [message for message in said() if "HIGH SKIP RATE" in message]
    assert "batch['x']" in alarms[0]
    assert "Plant gave NaN" in alarms[-1]
    assert "batch['x']" not in alarms[-1]
    assert len(alarms) <= 4


def test_rare_skips_raise_no_alarm(said):
    Loop().run(*(["nan"] + [None] * 19) * 11)
    assert not any("HIGH" in message for message in said())


def test_offenders_are_bounded():
    model = nn.ParameterList([torch.ones(1) for _ in range(100)])
    loop = Loop(model, loss=lambda: sum(model)[0] * torch.nan)
    loop.step_on()
    assert len(loop.guard.state_dict()["parameters"]) == 32
    assert len(loop.guard.incidents[0].parameters) == 100


def test_tensorboard_shows_source_lines_as_plain_text():
    import markdown

    model = nn.ParameterDict({"__a__": torch.ones(1)})
    Loop(model, loss=lambda: (model["__a__"] * torch.nan * (1 < 2)).sum(), log_dir="logs").step_on()
    html = markdown.markdown(texts("logs")[0])
    assert html.startswith("<pre><code>")
    assert '(model["__a__"] * torch.nan * (1 &lt; 2))' in html
    assert scalars("logs", "nanguard/skipped_steps") == [(0, 1)]


@pytest.mark.parametrize("trouble", ["full disk", "not a folder"])
def test_no_failure_to_record_loses_the_verdict(trouble, said):
    if trouble == "not a folder":
        Path("logs").touch()
    elif os.path.exists("/dev/full"):
        LOG.parent.mkdir(parents=True)
        LOG.symlink_to("/dev/full")
    else:
        pytest.skip("needs /dev/full")
    loop = Loop(log_dir="logs", on_incident=lambda incident: 1 / 0).run("nan", None, "nan")
    loop.guard.audit()
    assert len(loop.guard.incidents) == 2
    for what in ("write the incident log", "call on_incident"):
        assert sum(f"could not {what}" in message for message in said()) == 1


def test_a_remote_log_dir():
    import fsspec

    if fsspec.__version__ <= "2025.3.0":  # whose memory store cannot append to a new file
        fsspec.filesystem("memory").touch("/run/nanguard/incidents.jsonl")
    Loop(log_dir="memory://run").run("nan", "nan")
    assert len(fsspec.filesystem("memory").cat("/run/nanguard/incidents.jsonl").splitlines()) == 2


def test_report_groups_by_cause(capsys):
    undiagnosed = LINE_1 | {"step": 30, "cause": None}
    write_log(LINE_1, undiagnosed, LINE_1 | {"step": 20, "ranks": [0, 1]})
    status, out, err = report(capsys, "logs")
    assert (status, err) == (0, "")
    assert out.index("2 x exp overflowed to +inf in forward") < out.index("1 x not diagnosed")
    for row in ("at      train.py:88", "steps   7 to 20", "ranks   1 (2), 0 (1)", "params  head.weight (2)"):
        assert row in out
    first = json.loads(report(capsys, ".", "--json")[1])["groups"][0]
    assert (first["count"], first["first_step"], first["last_step"], first["ranks"]) == (
        2,
        7,
        20,
        {"1": 2, "0": 1},
    )


def test_a_log_that_was_cut_mid_line_is_read_and_continued(capsys):
    write_log(LINE_1, json.dumps(LINE_1)[:40])
    assert report(capsys, "logs")[1].startswith("1 incident in")
    Loop(log_dir="logs").run("nan")
    status, out, err = report(capsys, "logs")
    assert (status, out[:11]) == (0, "2 incidents")
    assert "incidents.jsonl:2" in err


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\n\n"), ("utf-16", "\r\n")])
def test_report_reads_a_log_that_an_editor_saved(capsys, encoding, end):
    write_log(LINE_1, LINE_1, encoding=encoding, end=end)
    assert report(capsys, LOG)[1].startswith("2 incidents")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "logs does not exist"),
        ([LINE_1 | {"version": 2}], "format version 2"),
        (["a,b", "[" * 9999], "not an incident log"),
    ],
)
def test_report_names_what_it_cannot_read(capsys, lines, message):
    if lines:
        write_log(*lines)
    status, out, err = report(capsys, "logs")
    assert (status, out) == (2, "")
    assert message in err
