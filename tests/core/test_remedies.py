"""With no option set, a run whose steps are often bad learns all the same, or stops with its cause."""

import json
import logging
import math
import sys
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

from harness import Job, assert_same, batch_for, in_accelerate, in_lightning, in_trainer, run
from harness.loop import Loop
from harness.processes import run_together
from harness.ranks import environment


def actions(guard):
    return [each.action for each in guard.incidents]


def remedies(guard):
    return [str(each) for each in guard.incidents if each.action == "repaired"]


def test_rare_bad_steps_are_skipped_exactly():
    faults = ["loss" if step % 12 == 0 else None for step in range(240)]
    auto, never = Loop(diagnose=False).run(*faults), Loop(diagnose=False, repair=False).run(*faults)
    assert_same(auto.state, never.state)
    assert set(actions(auto.guard)) == {"skipped"}


@pytest.mark.parametrize("way", ["torch", "lightning", "accelerate", "trainer"])
def test_finite_gradients_are_applied_once_ten_steps_were_skipped(way):
    job = Job(steps=16, faults=dict.fromkeys(range(16), "loss"))
    guarded = run(way, job)
    assert actions(guarded.guard) == ["skipped"] * 10 + ["repaired"] + ["applied"] * 6
    assert guarded.guard.metrics.compute()["bad_steps"] == 16
    assert_same(guarded, run(way, Job(steps=16, left_out=tuple(range(10))), guarded=False))


def accumulate(loop, steps, bad, of=4):
    for step in range(steps):
        loop.optimizer.zero_grad()
        for part in range(of):
            loop.loss(batch_for(step, "input" if part < bad else None)).backward()
        loop.optimizer.step()
    return loop


def test_a_few_bad_micro_batches_are_dropped_and_a_resumed_run_goes_on_so():
    loop = accumulate(Loop(diagnose=False), 12, bad=1)
    assert actions(loop.guard) == ["skipped"] * 10 + ["repaired"] + ["dropped"] * 2
    resumed = Loop(diagnose=False)
    resumed.guard.load_state_dict(loop.guard.state_dict())
    assert actions(accumulate(resumed, 1, bad=1).guard) == ["dropped"]
    resumed.guard.audit()


def test_no_remedy_leaves_out_more_than_half():
    with pytest.raises(NonFiniteError, match="20 bad steps in a row"):
        accumulate(Loop(diagnose=False, patience=20), 20, bad=3)


def test_a_remedy_that_does_not_help_is_taken_back():
    loop = accumulate(Loop(diagnose=False), 10, bad=1).run(*["nan"] * 10)
    assert "taken back" in remedies(loop.guard)[1]
    assert actions(accumulate(loop, 12, bad=1).guard)[-12:] == ["skipped"] * 12


def test_rows_are_replaced_and_nothing_is_imported_until_then():
    x = torch.randn(640, 4)
    x[::16, 1] = torch.nan
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = nanguard.protect(model, optimizer)
    for (batch,) in guard.watch(DataLoader(TensorDataset(x), 32)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    assert actions(guard) == ["skipped"] * 10 + ["repaired"]
    assert guard.metrics.compute()["replaced_rows"] == 20


def test_good_steps_that_are_scattered_do_not_keep_a_run_alive():
    with pytest.raises(NonFiniteError, match="36 of the last 40 steps"):
        Loop(diagnose=False, patience=20).run(*[None, *["nan"] * 14] * 4)


def test_steps_that_are_zeroed_whole_are_lost():
    model = nn.Linear(2, 1, bias=False)
    loop = Loop(model, loss=lambda x: model(x).sum(), policy="zero", patience=5)
    with pytest.raises(NonFiniteError, match="5 bad steps in a row"):
        [loop.step_on(torch.full((2,), torch.nan)) for _ in range(5)]


@pytest.mark.parametrize("way", ["lightning", "trainer"])
def test_a_short_run_that_has_lost_nearly_all_steps_raises_at_its_end(way):
    job = Job(steps=12, faults=dict.fromkeys(range(1, 12), "nan"))
    with pytest.raises(NonFiniteError, match=r"(?s)11 of its 12 steps lost.*Plant"):
        run(way, job)
    assert run(way, job, patience=None).guard.metrics.compute()["skipped_steps"] == 11


def test_under_protect_the_summary_is_an_error_and_resumes_count(caplog):
    first, resumed = Loop(diagnose=False).run(*["nan"] * 6), Loop(diagnose=False)
    resumed.guard.load_state_dict(first.guard.state_dict())
    resumed.run(*["nan"] * 6).guard.remove()
    assert (caplog.records[-1].levelno, "hardly learnt" in caplog.text) == (logging.ERROR, True)


LOST = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
unclosed = open("unclosed", "w")
for _ in range(12):
    model(torch.full((2,), torch.nan)).backward()
    optimizer.step()
unclosed.write("all of it")
"""
CALLER = "import subprocess, sys; print('status', subprocess.call(sys.argv[1:]))"


def test_a_launched_script_then_fails_and_loses_no_output(tmp_path):
    (tmp_path / "train.py").write_text(LOST)
    command = [sys.executable, "-c", CALLER, sys.executable, "-m", "nanguard", "run", "train.py"]
    assert "status 1" in run_together([(command, environment())])[0]
    assert (tmp_path / "unclosed").read_text() == "all of it"


def test_a_total_that_a_skipped_step_made_nan_is_no_plateau(said):
    loop = Loop(diagnose=False)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer, patience=0)
    for _ in range(3):
        loop.run(None, "input")
        scheduler.step(torch.nan)
    assert loop.optimizer.param_groups[0]["lr"] == 0.01
    assert sum("passed over it" in message for message in said()) == 1
    for value in (1.0, torch.nan):  # no bad step is behind this NaN
        scheduler.step(value)
    assert loop.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    assert "step" not in scheduler.state_dict()


# A remedy must not hide a bug


def holed(share=1 / 12, rows=960):
    x = torch.randn(rows, 4, generator=(generator := torch.Generator().manual_seed(0)))
    y = x.sum(1, keepdim=True)
    x[torch.rand(rows, generator=generator) < share, 1] = torch.nan
    return TensorDataset(x, y)


def train(model, loss, dataset=None, size=32, watch=True, **options):
    loop = Loop(model, loss=loss, watch=watch, **options)
    for batch in loop.guard.watch(DataLoader(dataset or holed(), size)):
        loop.step_on(*batch)
    return loop.guard


def replaced(guard):
    return int(guard.metrics.compute()["replaced_rows"])


def scorer(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, outputs))


TOGETHER = {
    "halves": lambda net, x: -F.logsigmoid(torch.sub(*net(x).chunk(2))).mean(),
    "neighbours": lambda net, x: -F.logsigmoid((scores := net(x))[::2] - scores[1::2]).mean(),
    "two forwards": lambda net, x: -F.logsigmoid(net(x[:16]) - net(x[16:])).mean(),
    "groups": lambda net, x: -net(x).view(-1, 4).log_softmax(1)[:, 0].mean(),
}


@pytest.mark.parametrize(("watch", "repair"), [(True, "auto"), (False, "auto"), (False, True)])
@pytest.mark.parametrize("name", TOGETHER)
def test_pairs_and_groups_of_rows_are_not_replaced(name, watch, repair, said):
    net = scorer()
    guard = train(net, lambda x, _: TOGETHER[name](net, x), watch=watch, repair=repair)
    assert (replaced(guard), remedies(guard)) == (0, [])
    assert sum("belong together" in message for message in said()) == 1


def test_groups_that_the_loop_has_made_before_the_call():
    loop = Loop(net := nn.Linear(4, 1), loss=lambda x: -net(x).log_softmax(1)[:, 0].mean())
    for x, _ in loop.guard.watch(DataLoader(holed(), 32)):
        loop.step_on(x.view(-1, 2, 4))
    assert (replaced(loop.guard), remedies(loop.guard)) == (0, [])


class Carrying(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.cell, self.head, self.state = nn.GRUCell(4, 6), nn.Linear(6, 1), None
        if where == "buffer":
            del self.state
            self.register_buffer("state", torch.zeros(32, 6))

    def forward(self, x, given=None):
        state = self.cell(x, self.state if given is None else given)
        self.state = state.detach() if given is None else None
        return self.head(state), state


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("where", ["attribute", "buffer", "loop"])
def test_rows_are_not_replaced_under_a_carried_state_though_it_is_still_empty(where, watch, said):
    def loss(x, y, given):
        out, state = net(x, given)
        return F.mse_loss(out, y), state

    net, state = Carrying(where), torch.zeros(32, 6) if where == "loop" else None
    loop = Loop(net, loss=loss, watch=watch)
    for x, y in loop.guard.watch(DataLoader(holed(1 / 5), 32)):
        loop.optimizer.zero_grad()
        value, new = loop.loss(x, y, state)
        value.backward()
        loop.optimizer.step()
        state = None if state is None else new.detach().nan_to_num()
    assert (replaced(loop.guard), remedies(loop.guard)) == (0, [])
    assert sum("belong together" in message for message in said()) == 1


@pytest.mark.parametrize("watch", [True, False])
def test_a_contrastive_loss_is_repaired_and_learns(watch):
    def loss(one, other):
        scores = F.normalize(net(one)) @ F.normalize(net(other)).T
        return F.cross_entropy(scores / 0.1, torch.arange(len(scores)))

    def views(share):
        x = holed(share, 3200).tensors[0]
        return TensorDataset(x, x.nan_to_num() * torch.tensor([1, 1, 0, 0]))

    losses = []
    for share in (0, 1 / 12):
        guard = train(net := scorer(8), loss, views(share), watch=watch)
        with torch.no_grad():
            net.eval()
            losses.append(loss(*views(0)[:64]))
    assert (actions(guard).count("skipped"), len(remedies(guard))) == (10, 1)
    assert losses[0] < math.log(64) / 2
    assert losses[1] < 1.1 * losses[0]


def test_noise_and_attention_dropout_are_not_taken_for_rows_that_belong_together():
    net = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
    for noise in (torch.zeros_like, torch.randn_like):
        guard = train(net, lambda x, y, f=noise: (net((x + f(x)).view(-1, 2, 2))[:, 0] - y).square().mean())
        assert replaced(guard) > 0
        guard.remove()


def test_rows_are_not_replaced_if_most_are_bad_though_some_batches_have_few(said):
    guard = train(net := scorer(), lambda x, y: F.mse_loss(net(x), y), holed(0.65), 8, patience=None)
    assert (replaced(guard), remedies(guard)) == (0, [])
    assert sum("more than half of the rows" in message for message in said()) == 1


def test_rows_are_no_longer_replaced_once_most_have_been_bad():
    dataset = holed(0.1, 320) + holed(0.65, 3200)
    guard = train(net := scorer(), lambda x, y: F.mse_loss(net(x), y), dataset, 8, patience=None, repair=True)
    assert replaced(guard) > 0
    assert guard.state_dict()["consecutive"][0] > 100


def test_batches_are_not_dropped_if_most_are_bad_though_most_steps_have_few():
    loop = Loop(diagnose=False)
    for bad in [4, 2, 2] * 8:
        accumulate(loop, 1, bad)
    assert remedies(loop.guard) == []


def test_dropping_ends_once_most_batches_are_bad():
    loop = accumulate(accumulate(Loop(diagnose=False), 12, bad=1), 40, bad=3)
    assert "more than half" in remedies(loop.guard)[1]
    assert actions(loop.guard)[-1] == "skipped"


# Circumstances


def test_replaced_rows_are_logged_with_their_ids_and_their_fold(tmp_path):
    x = holed().tensors[0]
    records = [{"x": row, "id": f"clip-{number}"} for number, row in enumerate(x)]
    loop = Loop(net := scorer(), loss=lambda batch: net(batch["x"]).square().mean(), log_dir="logs")
    for batch in loop.guard.watch(DataLoader(records, 32)):
        loop.step_on(batch)
    lines = (tmp_path / "logs/nanguard/incidents.jsonl").read_text().splitlines()
    causes = [each["cause"] for each in map(json.loads, lines) if each["action"] == "replaced"]
    assert sum(len(each["ids"]) for each in causes) == replaced(loop.guard) > 0
    assert all(each["ids"] == [f"clip-{index}" for index in each["indices"]] for each in causes)
    assert loop.guard.incidents[0].cause._digest
    assert all(loop.guard.incidents[0].cause._digest in line for line in lines)


class Regressor(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.mse_loss(super().forward(x), labels)}


def test_rows_are_replaced_under_the_trainer_and_accelerate_though_they_fetch_ahead():
    records = [{"x": x, "labels": y} for x, y in holed()]
    settings = in_trainer.arguments(per_device_train_batch_size=32, num_train_epochs=2)
    trainer = in_trainer.Trainer(Regressor(4, 1), settings, train_dataset=records)
    guards = [NanGuardPlugin().attach(trainer)]
    trainer.train()
    guards.append(NanGuardPlugin().attach(accelerator := in_accelerate.make_accelerator()))
    optimizer = torch.optim.SGD((net := Regressor(4, 1)).parameters(), 0.01)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(records, 32))
    for batch in chain(loader, loader):
        optimizer.zero_grad()
        accelerator.backward(net(**batch)["loss"])
        optimizer.step()
    for guard in guards:
        assert actions(guard) in (["skipped"] * 10 + ["repaired"] + ["skipped"] * ahead for ahead in (0, 1))


def test_float32_is_taken_though_the_budget_for_replays_ran_out_before_it_was_due():
    def loss(x):
        with torch.autocast("cpu", torch.float16):
            return net(x).float().tanh().mean() + 0 * net(x).float().mean()

    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    net[0].weight.data.fill_(300), net[1].weight.data.fill_(300)
    loop = Loop(net, torch.optim.SGD(net.parameters(), 0.0), loss)
    for step in range(40 * 12):
        loop.step_on(torch.full((2, 4), float(step % 12 == 0)))
    assert (loop.cause, remedies(loop.guard)) == (None, [])
    for step in range(24):
        loop.step_on(torch.full((2, 4), float(step % 2)))
    assert "float32" in remedies(loop.guard)[0]
    assert not loop.guard.step_was_skipped


@pytest.mark.parametrize("fault", ["loss", "input"])
def test_under_a_scaler_a_remedy_leaves_the_scale_to_grow(fault):
    job = Job(16, dict.fromkeys(range(0, 32, 2), fault), accumulate=2, precision="16-mixed")
    result = run("torch", job, diagnose=False)
    assert result.skipped == [True] * 10 + [False] * 6
    assert (result.is_finite(), result.state["/scaler/scale"]) == (True, 4 * job.init_scale)


def test_one_of_two_optimizers_gets_its_remedy_and_the_other_is_untouched():
    def weights(guarded):
        nets = nn.ModuleList(Job().build_model() for _ in range(2))
        optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in nets]
        guard = guarded and nanguard.protect(nets, optimizers)
        for step in range(14):
            for net, optimizer, fault in zip(nets, optimizers, (None, "loss"), strict=True):
                if guard or not fault or step >= 10:
                    optimizer.zero_grad()
                    net(batch_for(step, fault)).backward()
                    optimizer.step()
        return nets.state_dict()

    assert_same(weights(guarded=True), weights(guarded=False))


@pytest.mark.parametrize("way", ["lightning", "accelerate", "trainer"])
def test_a_run_that_a_framework_resumes_goes_on_dropping(way):
    job = Job(12, dict.fromkeys(range(0, 24, 2), "input"), accumulate=2)
    first = run(way, job, diagnose=False).framework
    if way == "lightning":
        first.save_checkpoint("saved")
        trainer = in_lightning.make_trainer(job, [guard := NanGuard(diagnose=False)], max_epochs=2)
        trainer.fit(in_lightning.Module(job), ckpt_path="saved")
    elif way == "accelerate":
        first.save_state("saved")
        guard = NanGuardPlugin(diagnose=False).attach(accelerator := in_accelerate.make_accelerator(job))
        parts = in_accelerate.prepare(accelerator, job)
        accelerator.load_state("saved")
        list(in_accelerate.steps(accelerator, job, *parts))
    else:
        in_trainer.guarded(job, diagnose=False, save_strategy="epoch")[0].train()
        trainer, guard = in_trainer.guarded(job, diagnose=False, num_train_epochs=2)
        trainer.train(resume_from_checkpoint=True)
    assert actions(guard) == ["dropped"] * 12
