import copy
import gc
import json
import os
import pickle
import re
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.nn.utils import clip_grad, clip_grad_norm_, clip_grad_value_

from accelerate_nanguard import NanGuardPlugin
from nanguard import Counts, NonFiniteError

from harness import Job, Net, Poisonable, assert_same, batch_for, run
from harness.events import scalars
from harness.in_accelerate import make_accelerator, prepare, steps
from harness.job import state_of
from harness.ranks import environment, free_port, run_together


def start(job, guarded=True, options=None, **settings):
    accelerator = make_accelerator(job, **settings)
    prepared = prepare(accelerator, job)
    guard = NanGuardPlugin(**options or {}).attach(accelerator) if guarded else None
    return accelerator, guard, prepared


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_attaching_after_prepare(precision):
    job = Job(faults={0: "input", 3: "loss"}, precision=precision)
    accelerator, guard, prepared = start(job)
    flags = [accelerator.optimizer_step_was_skipped for _ in steps(accelerator, job, *prepared)]
    assert flags == [True, False, False, True, False, False]
    assert guard.incidents[0].cause.input == "batch['x']"
    assert_same(
        state_of(*prepared, accelerator.scaler), run("accelerate", job.without_bad_steps(), guarded=False)
    )


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_accumulation_by_hand_with_torchs_own_clipping(clip, policy):
    def train(job, guarded):
        accelerator, guard, (model, optimizer, _) = start(
            replace(job, accumulate=1), guarded, {"policy": policy}
        )
        for index, batch in enumerate(job.batches(), 1):
            accelerator.backward(model(batch))
            for parameter in () if guarded else model.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)
            if index % 2 == 0:
                clip(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return guard, state_of(model, optimizer)

    job = Job(3, {0: "posinf"}, accumulate=2)
    guard, state = train(job, guarded=True)
    assert_same(state, train(job.without_bad_steps() if policy == "skip" else job, guarded=False)[1])
    assert guard.incidents[0].parameters == {"shift": Counts(posinf=1)}
    assert guard.metrics.compute()["steps"] == 3
    gc.collect()  # guards that other tests left in mid-step
    assert clip_grad._group_tensors_by_device_and_dtype.__module__.startswith("torch")


def test_several_models_and_optimizers():
    accelerator = make_accelerator()
    guard = NanGuardPlugin().attach(accelerator)
    pairs = [prepare(accelerator, Job())[:2] for _ in range(2)]
    for faults in (("loss", None), (None, None), (None, "nan")):
        for (model, _), fault in zip(pairs, faults, strict=True):
            accelerator.backward(model(batch_for(0, fault)))
        for (_, optimizer), fault in zip(pairs, faults, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.step_was_skipped == guard.step_was_skipped == (fault is not None)
    assert list(guard.incidents[1].parameters) == ["model[1].shift"]
    assert_same(*(state_of(*pair) for pair in pairs))


class Strict(GeneralTracker):
    """Like W&B, it would drop a row that arrives behind another."""

    name, requires_logging_directory, tracker = "strict", False, None

    def __init__(self):
        super().__init__()
        self.rows = []

    def store_init_configuration(self, values):
        pass

    def log(self, values, step=None, **kwargs):
        assert not self.rows or step >= self.rows[-1][0]
        self.rows.append((step, values))


def test_metrics_go_with_the_scripts_own_and_a_skip_between_reaches_tensorboard():
    job, strict = Job(12, {6: "nan", 11: "nan"}), Strict()
    accelerator, _, prepared = start(job, log_with=["tensorboard", strict], project_dir="logs")
    accelerator.init_trackers("run")
    for step, _ in enumerate(steps(accelerator, job, *prepared), 1):
        if step % 5 == 0:
            accelerator.log({"own": step / 2}, step=step)
    accelerator.end_training()
    rows = [(step, row.get("own"), row["nanguard/skipped_steps"]) for step, row in strict.rows]
    assert rows == [(5, 2.5, 0), (10, 5.0, 1), (10, None, 2)]
    assert scalars("logs/run", "nanguard/skipped_steps") == [(0, 0), (5, 0), (7, 1), (10, 1), (12, 2)]
    assert len(Path("logs/nanguard/incidents.jsonl").read_text().splitlines()) == 2


def test_a_script_that_logs_nothing_still_gets_events():
    job = Job(101, {70: "nan"})
    accelerator, _, prepared = start(job, project_dir="logs")
    list(steps(accelerator, job, *prepared))
    accelerator.end_training()
    assert scalars("logs", "nanguard/skipped_steps") == [(0, 0), (49, 0), (70, 1), (99, 1), (100, 1)]


def test_guarded_and_unguarded_checkpoints_load_either_way():
    job = Job(faults={2: "nan"})
    for guarded, folder in ((True, "guarded"), (False, "plain")):
        accelerator, _, prepared = start(job, guarded)
        list(steps(accelerator, job.without_bad_steps() if not guarded else job, *prepared))
        accelerator.save_state(folder)
    start(job, guarded=False)[0].load_state("guarded")
    for folder, skipped in (("guarded", 2), ("plain", 1)):
        accelerator, guard, prepared = start(job)
        accelerator.load_state(folder)
        list(steps(accelerator, job, *prepared))
        assert guard.metrics.compute()["skipped_steps"] == skipped
    Path("guarded/nanguard_state.json").write_text('{"version": 1, "st')  # as a killed release 3 left it
    accelerator.load_state("guarded")
    assert guard.metrics.compute()["skipped_steps"] == skipped
    Path("guarded/nanguard_state.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match=r"nanguard_state\.json: .* Delete that file"):
        accelerator.load_state("guarded")


def test_a_poisoned_state_rotates_no_checkpoint_out():
    job = Job(faults={3: "buffer"}, model=Poisonable)
    configuration = ProjectConfiguration("run", automatic_checkpoint_naming=True, total_limit=1)
    accelerator, _, prepared = start(job, project_config=configuration)
    with pytest.raises(NonFiniteError, match="must not be saved"):
        [accelerator.save_state() for _ in steps(accelerator, job, *prepared)]
    with pytest.raises(NonFiniteError):
        accelerator.save_model(prepared[0], "model")
    assert os.listdir("run/checkpoints") == ["checkpoint_2"]
    assert not os.path.exists("model")


def test_copies_and_remove():
    job = Job(faults={5: "nan"})
    accelerator, _, (model, optimizer, scheduler) = start(job, guarded=False)
    before = [set(vars(each)) for each in (accelerator, model, optimizer, optimizer.optimizer)]
    guard = NanGuardPlugin().attach(accelerator)
    list(steps(accelerator, job, model, optimizer, scheduler))
    assert b"nanguard" not in pickle.dumps((copy.deepcopy(model), optimizer))
    guard.remove()
    assert [
        set(vars(each)) - {"_opt_called"} for each in (accelerator, model, optimizer, optimizer.optimizer)
    ] == before
    assert not accelerator.optimizer_step_was_skipped


@pytest.mark.parametrize("another_is_prepared", [False, True])
def test_an_unprepared_optimizer_gets_one_warning(another_is_prepared, said):
    accelerator = make_accelerator()
    guard = NanGuardPlugin().attach(accelerator)
    model = accelerator.prepare(Net())
    if another_is_prepared:
        accelerator.prepare(torch.optim.SGD([model.gain], 0.1))
    accelerator.backward(model(batch_for(0)))
    own = torch.optim.Adam([model.shift])
    own.step()
    own.step()
    (warning,) = said()
    assert re.fullmatch(r"nanguard: this Adam .*is not guarded.* Pass it to accelerator\.prepare", warning)
    assert model.shift.all()
    guard.remove()


def test_free_memory_frees_the_model_and_until_then_it_stays_guarded():
    job = Job(faults={2: "nan"})
    accelerator, guard, prepared = start(job)
    accelerator.free_memory()
    list(steps(accelerator, job, *prepared))
    assert len(guard.incidents) == 1
    model = weakref.ref(prepared[0])
    del prepared
    gc.collect()
    assert model() is None


def test_a_loader_that_is_not_prepared_can_be_watched():
    accelerator, guard, (model, optimizer, *_) = start(Job())
    rows = [{key: value[0] for key, value in batch_for(index).items()} for index in range(8)]
    rows[5]["x"][1] = torch.nan
    loader = guard.watch(torch.utils.data.DataLoader(rows, 4))
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    assert [incident.cause.indices for incident in guard.incidents] == [(5,)]


def test_training_that_ends_with_poisoned_weights_raises():
    accelerator, _, (model, *_) = start(Job())
    accelerator.backward(model(batch_for(0)))
    model.gain.data.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="training has ended with NaN in weights"):
        accelerator.end_training()


def test_attach_says_what_it_takes():
    with pytest.raises(TypeError, match="an Accelerator or a Trainer, not Linear"):
        NanGuardPlugin().attach(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="has a plugin already"):
        NanGuardPlugin().attach(start(Job())[0])


SCRIPT = """
import json, pickle, sys
import torch
from accelerate import Accelerator
from harness import Job
from harness.in_accelerate import prepare, steps
import neighbour

class Defined:
    pass

if __name__ == "__main__":
    accelerator, job = Accelerator(), Job(faults={2: "input"}, faulty_rank=int(sys.argv[2]))
    prepared = prepare(accelerator, job)
    list(steps(accelerator, job, *prepared))
    pickle.dumps(Defined())
    if accelerator.is_main_process:
        accelerator.save_state("state")
        finite = all(bool(p.isfinite().all()) for p in prepared[0].parameters())
        json.dump([sys.argv, accelerator.num_processes, finite], open("result.json", "w"))
    accelerator.end_training()
"""


def launch(script, *arguments, launcher=()):
    Path("project").mkdir(exist_ok=True)
    Path("project/neighbour.py").touch()
    Path("project/train.py").write_text(script)
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *launcher,
        "-m",
        "accelerate_nanguard",
        *arguments,
    ]
    return run_together([(command, environment(ACCELERATE_USE_CPU="true"))])[0]


@pytest.mark.heavy
def test_the_launcher_guards_an_unedited_script():
    output = launch(
        SCRIPT, "--policy", "zero", "--patience", "none", "--no-diagnose", "project/train.py", "--policy", "0"
    )
    assert json.loads(Path("result.json").read_text()) == [["project/train.py", "--policy", "0"], 1, True]
    assert scalars("nanguard_logs", "nanguard/zeroed_steps")[-1] == (5, 1)
    assert json.loads(Path("nanguard_logs/nanguard/incidents.jsonl").read_text())["cause"] is None
    assert output.count("nanguard: summary: 1 of 6 steps was bad (1 zeroed)") == 1


@pytest.mark.heavy
def test_the_launcher_on_two_ranks_where_only_one_saves():
    ranks = ["--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    launch(SCRIPT, "--log-dir", "logs", "project/train.py", "--rank", "1", launcher=ranks)
    assert json.loads(Path("result.json").read_text())[1:] == [2, True]
    assert scalars("logs", "nanguard/skipped_steps") == [(0, 0), (2, 1), (5, 1)]
    assert json.loads(Path("logs/nanguard/incidents.jsonl").read_text())["ranks"] == [1]


@pytest.mark.heavy
def test_the_launcher_guards_a_trainer():
    script = "from harness import *\nassert run('trainer', Job(faults={2: 'nan'}), False).is_finite()"
    output = launch(script, "project/train.py")
    assert scalars("out", "nanguard/skipped_steps") == [(3, 1), (6, 1)]
    assert "row 3 of the batch" in output


@pytest.mark.heavy
def test_the_launcher_says_when_it_guarded_nothing():
    assert "nanguard: no optimizer was guarded" in launch("print('done')", "project/train.py")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "--rollback-every N|none"),
        (["--patience", "0", __file__], 2, "patience must be a positive integer"),
        (["--on-incident", "nowhere:f", __file__], 2, "cannot import 'nowhere:f'"),
        (["absent.py"], 2, "the script absent.py does not exist"),
    ],
)
def test_the_launchers_flags(arguments, status, text, monkeypatch, capsys):
    from accelerate_nanguard.__main__ import main

    monkeypatch.setattr(sys, "argv", ["launcher", *arguments])
    with pytest.raises(SystemExit) as caught:
        main()
    assert caught.value.code == status
    assert text in "".join(capsys.readouterr())
