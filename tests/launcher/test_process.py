"""Under ``nanguard run``, a script's process is the one that ``python`` would have made."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.launched import NANGUARD_RUN, incidents_in, said_in
from harness.ranks import environment

NOTHING = "no optimizer was guarded."
TRAINS = "from harness.unedited import plain\nassert plain(bad=[2])['/0/0.weight'].isfinite().all()"
TELLS = """
import json, os, pickle, sys
class Defined: pass
main = sys.modules["__main__"]
told = [sys.argv, sys.path, __name__, __file__, __package__, main.Defined is Defined, sorted(vars(main))]
heavy = {"torch", "numpy", "lightning", "accelerate", "transformers"} & sys.modules.keys()
print(json.dumps([*told, len(pickle.dumps(Defined())), sorted(heavy), sys.stdin.read(), tuple(sys.flags)]))
"""


def call(*command, **variables):
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, input="typed", env=environment(**variables))


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


@pytest.mark.parametrize("target", ["recipe/train.py", "-m recipe.train", "recipe"])
def test_the_script_sees_what_it_would_under_python(target):
    write("recipe/train.py", TELLS)
    write("recipe/__main__.py", TELLS)
    words = [*target.split(), "--policy", "mine", "-m", "--", "-h", "--help", "-model", "two words", ""]
    ours = call(sys.executable, "-Ou", *NANGUARD_RUN[1:], "--patience", "none", *words)
    assert json.loads(ours.stdout) == json.loads(call(sys.executable, "-Ou", *words).stdout)
    (line,) = said_in(ours.stderr)
    assert line.startswith(NOTHING)


@pytest.mark.parametrize(
    "script",
    [
        "raise SystemExit(3)",
        "raise SystemExit('why')",
        "import os; os._exit(4)",
        "1 / 0",
        "def (",
        "import absent",
    ],
)
def test_the_exit_status_and_the_last_words_are_pythons(script):
    ours, theirs = (call(*python, write("train.py", script)) for python in (NANGUARD_RUN, [sys.executable]))
    assert ours.returncode == theirs.returncode != 0
    assert [line for line in ours.stderr.splitlines() if NOTHING not in line] == theirs.stderr.splitlines()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("import sys\ntry: 1 / 0\nexcept Exception: sys.exit(1)", []),
        ("import sys; sys.exit(0)", [NOTHING]),
        pytest.param(
            "import torch; torch.optim.SGD([torch.ones(1)]); raise SystemExit(1)",
            ["train.py ended before its first training step"],
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["as hydra fails", "succeeds", "has an optimizer"],
)
def test_a_script_that_fails_early_is_not_told_that_it_has_no_optimizer(script, said):
    lines = said_in(call(*NANGUARD_RUN, write("train.py", script)).stderr)
    assert all(line.startswith(start) for line, start in zip(lines, said, strict=True))


@pytest.mark.heavy
def test_nanguard_may_be_what_first_imports_torch():
    done = call(*NANGUARD_RUN, write("train.py", f"from nanguard import load_capture\n{TRAINS}"))
    assert done.returncode == 0, done.stderr


DIES_OF_A_NAN = """
import torch
from harness.unedited import batches, net
model = net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in batches(bad=[2]):
    torch.distributions.Normal(model(x), 1.0).log_prob(y).mean().backward()
    optimizer.step()
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.version_info < (3, 11), reason="this Python shows no notes")
def test_an_error_that_a_nan_has_led_to_gains_the_cause():
    done = call(*NANGUARD_RUN, write("train.py", DIES_OF_A_NAN))
    error, note = done.stderr.split("nanguard: a non-finite value led to this error")
    assert done.returncode == 1
    assert "ValueError: Expected parameter loc" in error
    assert "row 3 of the batch" in note


@pytest.mark.parametrize(
    ("number", "handler"),
    [
        (signal.SIGTERM, "signal.SIG_DFL"),
        (signal.SIGINT, "signal.default_int_handler"),
        (signal.SIGUSR1, "leave"),
    ],
)
def test_a_signal_reaches_the_script(number, handler):
    script = f"""
import os, signal, sys, time
leave = lambda *_: sys.exit(7)
signal.signal({int(number)}, {handler})
print(os.getpid(), flush=True)
time.sleep(500)
"""
    with subprocess.Popen([*NANGUARD_RUN, write("train.py", script)], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.send_signal(number)
    assert (pid, process.returncode) == (process.pid, 7 if handler == "leave" else -number)


def test_an_existing_sitecustomize_still_runs():
    write("site/sitecustomize.py", "mark = 'theirs'")
    done = call(
        *NANGUARD_RUN,
        write("train.py", "import sys; print(sys.modules['sitecustomize'].mark)"),
        PYTHONPATH="site",
    )
    assert (done.returncode, done.stdout) == (0, "theirs\n")
    assert NOTHING in done.stderr


def test_a_commands_child_is_guarded_wherever_it_goes():
    """The parent trains nothing itself, and does not say that nothing was guarded."""
    write("recipe/train.py", TRAINS)
    write("alerts.py", "def tell(incident): print('told of', incident.step)")
    starts = "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, 'train.py'], cwd='recipe'))"
    os.chmod(write("bin/trainer", f"#!{sys.executable}\n{starts}"), 0o755)
    flags = "--log_dir", "logs", "--on-incident", "alerts:tell"
    done = call(*NANGUARD_RUN, *flags, "trainer", PATH=Path("bin").resolve(), TMPDIR=Path("bin").resolve())
    assert (done.returncode, done.stdout) == (0, "told of 2\n"), done.stderr
    assert [line.split()[0] for line in said_in(done.stderr)] == ["guarding", "skipped", "summary:"]
    assert [incident["step"] for incident in incidents_in("logs")] == [2]
    assert not list(Path("bin").glob("nanguard*"))


@pytest.mark.heavy
def test_the_accelerate_launcher_runs_a_module():
    write("recipe/train.py", "import launcher.test_frameworks as loops\nloops.in_accelerate(bad=[2])")
    done = call(sys.executable, "-m", "accelerate_nanguard", "--policy", "zero", "-m", "recipe.train")
    assert done.returncode == 0, done.stderr
    assert [(each["step"], each["action"]) for each in incidents_in("nanguard_logs")] == [(2, "zeroed")]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("", "name the script to run"),
        ("-m", "name the script to run"),
        ("absent.py", "the script absent.py does not exist, and no command has that name"),
        ("--policy nope train.py", "invalid choice: 'nope'"),
        ("--patience 0 train.py", "patience must be a positive integer"),
        ("--capture some train.py", "must be a positive integer or none, not 'some'"),
        ("--on-incident absent:tell train.py", "cannot import 'absent:tell'"),
        ("--on-incident os:sep train.py", "on_incident must be callable"),
        ("--pol skip train.py", "unrecognized arguments: --pol"),
    ],
)
def test_a_bad_command_line_is_named(words, text):
    write("train.py", "print('ran')")
    done = call(*NANGUARD_RUN, *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert text in done.stderr
