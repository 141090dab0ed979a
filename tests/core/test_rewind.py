"""``rewind``: a diverged run goes back, and a run whose data is bad does not."""

import copy
import gc
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError
from nanguard._core.copies import TensorCopy
from nanguard._extensions.rollback.saved_states import SavedState

from harness import Job, Net, assert_same, assert_skips_exactly, batch_for, in_accelerate, run
from harness.events import scalars
from harness.in_lightning import Module, make_trainer
from harness.in_trainer import guarded, state_of_trainer
from harness.job import state_of
from harness.loop import Loop
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks
from harness.wrecks import assert_rewinds_exactly, with_labels, wrecking

QUIET = {"rewind": True, "diagnose": False}


def rewinds(guard):
    return [incident for incident in guard.incidents if incident.action == "rolled_back"]


def wrecked(loop, value=1e30):
    loop.model.gain.data.fill_(value)
    return loop


@pytest.mark.parametrize("way", ["torch", "fabric", "lightning", "accelerate", "trainer"])
def test_a_rewind_is_exact_and_lowers_the_rate_the_second_time(way, device):
    first, second = rewinds(assert_rewinds_exactly(way, Job(device=device), log_dir="logs").guard)
    assert "The weights are at fault" in str(first)
    assert "times the learning rate" not in str(first)
    assert "at 0.5 times the learning rate" in str(second)
    assert scalars("logs", "nanguard/lr_factor")[-1][1] == 0.5


@pytest.mark.parametrize("changes", [{"precision": "16-mixed"}, {"accumulate": 2}], ids=str)
def test_under_a_scaler_accumulation_and_little_patience(way, changes):
    assert_rewinds_exactly(way, Job(**changes), patience=2, diagnose=False)


@pytest.mark.parametrize(
    "options", [{}, {"policy": "zero"}, {"policy": "drop"}, {"rollback_every": 7}], ids=str
)
def test_it_returns_to_the_older_of_two_states(options):
    loop = Loop(**QUIET, **options).run(*[None] * 200)
    older = loop.state
    wrecked(loop.run(*[None] * 110)).run(*[None] * 13)
    assert not rewinds(loop.guard)
    assert_same(loop.run(None).state, older)
    assert "before step 200" in str(rewinds(loop.guard)[0])
    gc.collect()
    states = [
        each for each in gc.get_objects() if type(each) is SavedState and loop.model in each._training.models
    ]
    assert len(states) == 1
    if "rollback_every" in options:  # which must not lead back to the run that was given up
        assert_same(wrecked(loop, torch.nan).run(None).state, older)


def test_the_memory_that_the_manual_states():
    def bytes_a_parameter():
        gc.collect()
        held = (each for each in gc.get_objects() if type(each) is TensorCopy and each.value.shape == (7, 13))
        return sum(each.copy.element_size() for each in held)

    model = nn.Linear(13, 7, bias=False)
    loop = Loop(model, loss=lambda value: model(torch.full([13], value)).square().sum(), **QUIET)
    for value in [1.0] * 301 + [torch.nan] * 10:
        loop.step_on(value)
    assert bytes_a_parameter() == 24
    loop.loss(1.0)
    assert bytes_a_parameter() == 28
    loop.guard.remove()
    assert bytes_a_parameter() == 0


def test_a_failed_audit_rewinds_at_once_even_with_audits_off():
    model = Net()
    model.register_buffer("table", torch.zeros(2))
    loop = Loop(model, audit_every=None, **QUIET)
    start = loop.state
    loop.run(None, None).model.table.fill_(torch.nan)
    loop.run(*[None] * 98)
    assert [(each.step, each.reasons) for each in rewinds(loop.guard)] == [(99, ("buffers",))]
    assert_same(loop.state, start)


@pytest.mark.parametrize(("watch", "value"), [(True, 1e3), (False, 1e6)])
def test_a_blow_up_that_stays_finite(watch, value):
    loop = Loop(watch=watch, **QUIET)
    start = loop.state
    wrecked(loop.run(None, None), value).run(*[None] * 14)
    assert_same(loop.state, start)
    assert [each.reasons for each in loop.guard.incidents] == [("rewind",), ("rewind",), ("spike",)]


def test_gradients_that_grow_while_the_loss_falls_are_healthy():
    def train(**options):
        model = nn.ParameterList(torch.ones(()) for _ in range(4))
        optimizer = torch.optim.Adam(model.parameters(), 1.0)
        loop = Loop(model, optimizer, lambda: (torch.stack(list(model)).prod() - 1e6).square(), **options)
        norms = [loop.step_on() or model[0].grad.abs().item() for _ in range(40)]
        assert sum(norm > 1000 * norms[0] for norm in norms) > 14
        return loop.state

    assert_same(train(**QUIET), train(guarded=False))


def test_and_so_is_a_loss_whose_weight_warms_up():
    def train(**options):
        model = Job().build_model()
        loop = Loop(model, loss=lambda batch, weight: weight * model(batch), **options)
        for index in range(40):
            loop.step_on(batch_for(index), 0.1 + 200 * index)
        return loop.state

    assert_same(train(**QUIET), train(guarded=False))


@pytest.mark.parametrize("length", [9, 11, 22, 45])
def test_a_burst_of_bad_data_costs_nothing(way, length):
    faults = {step: "input" if step % 2 else 1e9 for step in range(3, 3 + length)}
    job = Job(length + 6, faults=faults, make_batch=with_labels)
    assert assert_skips_exactly(way, job, skip_spikes=True, **QUIET).counts["rollbacks"] == 0


def test_a_burst_that_ends_as_a_trial_starts_costs_one_batch():
    job = Job(30, faults=dict.fromkeys([*range(3, 13), *range(16, 26)], "input"))
    result = run("torch", job, **QUIET)
    assert_same(result, run("torch", replace(job, left_out=(*job.faults, 13, 26)), guarded=False))
    assert [each.step for each in result.guard.incidents if each.reasons == ("rewind",)] == [13, 26]


def test_between_steps_the_model_holds_its_own_weights():
    loop = Loop(**QUIET).run(None, None)
    own = loop.state
    for _ in range(12):
        assert_same(loop.run("input").state, own)
    loop.run(*["input"] * 9)
    with torch.no_grad():
        loop.model.eval()(batch_for(0))
    assert_same(loop.state, own)
    for interrupt in (loop.guard.audit, loop.guard.remove):
        loop.model(batch_for(0))
        assert not torch.equal(loop.model.gain, own["/weights/gain"])
        interrupt()
        assert_same(loop.state, own)


def test_a_cache_that_has_grown_stays_through_a_trial():
    class Caching(Net):
        def forward(self, batch):
            if self.size < len(batch["x"]):
                self.size, self.cache = len(batch["x"]), torch.zeros(len(batch["x"]))
            return super().forward(batch) + self.cache[len(batch["x"]) - 1]

    model = Caching()
    model.size = 3
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    loop = Loop(model, **QUIET)
    loop.step_on({key: value[:3] for key, value in batch_for(0).items()})
    assert len(rewinds(wrecked(loop.run(None)).run(*[None] * 15).guard)) == 1


def test_a_lasting_change_of_scale_becomes_the_level():
    loop = Loop(**QUIET).run(None, None)
    for index in range(220):
        batch = batch_for(index)
        loop.step_on(batch | {"y": 1e5 * batch["y"]})
    assert [each.step for each in loop.guard.incidents] == [12, 23, 44, 85]
    assert all(each.reasons == ("rewind",) for each in loop.guard.incidents)


@pytest.mark.parametrize(("patience", "last"), [(100, 101), (3, 5)])
def test_data_that_stays_bad_ends_the_run_with_its_weights(patience, last):
    loop = Loop(patience=patience, **QUIET).run(None, None)
    own = loop.state
    with pytest.raises(NonFiniteError, match="bad steps in a row") as caught:
        loop.run(*["input"] * 200)
    assert caught.value.incident.step == last
    assert_same(loop.state, own)


def test_a_run_that_cannot_be_rescued_raises_with_its_cause():
    job = Job(200, optimizer=partial(wrecking, at=range(200)))
    with pytest.raises(NonFiniteError, match=r"6 rewinds in a row .* 0\.00391 times the learning") as caught:
        run("torch", job, rewind=True, patience=1)
    assert caught.value.incident.cause.phase


def test_a_forward_that_the_guard_cannot_see():
    model = Net()
    loop = Loop(model, loss=model.forward, watch=False, **QUIET).run(None)
    assert len(rewinds(wrecked(loop).run(*[None] * 14).guard)) == 1
    assert not loop.run(None).guard.step_was_skipped


@pytest.mark.parametrize("shares_backward", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_no_optimizer_applies_gradients_of_other_weights(order, shares_backward):
    torch.manual_seed(0)
    model = Net(norm=False)
    halves = [[model.gain], [each for each in model.parameters() if each is not model.gain]][::order]
    optimizers = [torch.optim.Adam(each, 0.01) for each in halves]
    guard = nanguard.protect(model, optimizers, **QUIET)
    start = state_of(model, optimizers[0])
    for index in range(20):
        if index == 2:
            model.gain.data.fill_(1e30)
        for position, optimizer in enumerate(optimizers):
            if not (shares_backward and position):
                model.zero_grad()
                model(batch_for(index)).backward()
            optimizer.step()
        if rewinds(guard):
            break
    assert_same(state_of(model, optimizers[0]), start)
    assert not optimizers[1].state


def test_the_lowered_rate_survives_a_resume_and_no_other_run_inherits_it():
    job = Job(36, optimizer=partial(wrecking, at=(2, 5)))
    first = make_trainer(job, [guard := NanGuard(**QUIET)])
    first.fit(Module(job))
    first.save_checkpoint("lowered.ckpt")
    assert first.callback_metrics["nanguard/lr_factor"] == 0.5
    checkpoint = torch.load("lowered.ckpt", weights_only=True)

    def two_more_steps(checkpoint, callbacks):
        torch.save(checkpoint, "resumed.ckpt")
        module = Module(Job(2))
        make_trainer(job, callbacks, max_epochs=2).fit(module, ckpt_path="resumed.ckpt")
        return module.state_dict()

    halved = copy.deepcopy(checkpoint)
    halved["optimizer_states"][0]["param_groups"][0]["lr"] /= 2
    resumed = two_more_steps(checkpoint, [NanGuard(**QUIET)])
    assert_same(resumed, two_more_steps(halved, []))
    assert not torch.equal(resumed["net.gain"], checkpoint["state_dict"]["net.gain"])

    make_trainer(job, [guard]).fit(module := Module(Job()))
    assert_same(module.final, run("lightning", Job(), guarded=False))


def test_a_resumed_trainer_keeps_the_rate_and_knows_a_spike_at_once():
    def resume(checkpoint, job, **options):
        trainer, guard = guarded(job, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        return state_of_trainer(trainer), guard.incidents

    both = {"skip_spikes": True, **QUIET}
    job = Job(39, faults={36: 1e9}, make_batch=with_labels, optimizer=partial(wrecking, at=(2, 5)))
    unbroken = resume(None, job, save_strategy="steps", save_steps=36, **both)[0]
    resumed, incidents = resume("out/checkpoint-36", replace(job, optimizer=wrecking), **both)
    assert [(each.step, each.reasons) for each in incidents] == [(36, ("spike",))]
    assert_same(resumed, unbroken)


def test_and_so_does_a_resumed_accelerator():
    def train(job, checkpoint=None):
        accelerator = in_accelerate.make_accelerator(job)
        NanGuardPlugin(skip_spikes=True, **QUIET).attach(accelerator)
        parts = in_accelerate.prepare(accelerator, job)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for step, _ in enumerate(in_accelerate.steps(accelerator, job, *parts)):
            if step == 35:
                accelerator.save_state("lowered")
        return state_of(*parts)

    job = Job(39, faults={36: 1e9}, make_batch=with_labels, optimizer=partial(wrecking, at=(2, 5)))
    unbroken = train(job)
    assert_same(train(replace(job, optimizer=wrecking, left_out=range(36)), "lowered"), unbroken)


SCHEDULES = {
    "chained": lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.9),
    "rewritten": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, 50),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 20)], [2]
    ),
}


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)], ids=["number", "tensor"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_any_schedule_starts_over_and_is_followed_at_half_its_rate(schedule, rate):
    def rates(steps, at=(), **options):
        model, seen = Job().build_model(), []
        optimizer = wrecking(model.parameters(), at, copy.deepcopy(rate))
        optimizer.register_step_post_hook(lambda *_: seen.append(float(optimizer.param_groups[0]["lr"])))
        scheduler, loop = schedule(optimizer), Loop(model, optimizer, **options)
        for _ in range(steps):
            if not loop.run(None).guard.step_was_skipped:
                scheduler.step()
        return seen

    plain = rates(8)
    assert rates(2 * 17 + 8, (2, 5), **QUIET) == 2 * plain[:3] + [each / 2 for each in plain]


def on_a_rank(*setups):
    for way, parallel in (each.split(":") for each in setups):
        job = Job(
            parallel=parallel, faulty_rank=int(parallel != "tp"), clip=None if parallel == "tp" else "norm"
        )
        faults = {1: 1e9} | dict.fromkeys(range(3, 15), 1e9)
        spiky = replace(job, steps=17, faults=faults, make_batch=with_labels)
        assert assert_skips_exactly(way, spiky, skip_spikes=True, **QUIET).counts["spikes"] == 13, parallel
        assert_rewinds_exactly(way, job, patience=2, diagnose=False)


SHARDED = {"ACCELERATE_USE_CPU": "false"}
FSDP = ["fsdp1", "fsdp2"][: 1 + FSDP2_RUNS_ON_CPU]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("setups", "variables"),
    [
        ([f"torch:{parallel}" for parallel in ("ddp", "tp", *FSDP)], {}),
        (["lightning:ddp", "accelerate:ddp", "trainer:ddp"], {}),
        ([f"{way}:{parallel}" for way in ("lightning", "accelerate") for parallel in FSDP], SHARDED),
        ([f"accelerate:zero{stage}" for stage in range(4)], SHARDED | {"DS_ACCELERATOR": "cpu"}),
    ],
    ids=["torch", "ddp", "fsdp", "deepspeed"],
)
def test_all_ranks_skip_and_rewind_alike(setups, variables):
    on_ranks(on_a_rank, *setups, **variables)
