"""Loops that are healthy without the guard stay so with it."""

import copy
import gc
import threading
import weakref
from dataclasses import replace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nanguard
from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

from harness import Job, Net, assert_same, batch_for, run
from harness.in_lightning import Module, make_trainer
from harness.job import state_of
from harness.loop import Loop
from harness.marks import needs_torchscript

NAN, INF = torch.nan, torch.inf


def test_gradients_that_no_optimizer_applies_decide_nothing(way):
    def only_the_last_layer(parameters):
        return torch.optim.SGD(list(parameters)[-2:], 0.1, momentum=0.9)

    job = Job(faults={1: "nan"}, optimizer=only_the_last_layer, clip=None)
    guarded = run(way, job)
    assert_same(guarded, run(way, job, guarded=False))
    assert guarded.guard.incidents == []


@pytest.mark.parametrize("is_in_the_model", [True, False])
def test_unless_they_are_clipped_together_with_some_that_are(is_in_the_model):
    model, other = nn.Linear(2, 1), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam(model.parameters())
    guard = nanguard.protect(model, optimizer)
    if is_in_the_model:
        model.other = other
    (model(torch.ones(2)) + other * INF).backward()
    nn.utils.clip_grad_norm_([model.weight, model.bias, other], 1.0)
    optimizer.step()
    assert guard.step_was_skipped
    assert not optimizer.state


@pytest.mark.parametrize("way", ["torch", "lightning", "accelerate", "trainer"])
def test_a_loss_that_reaches_no_parameter(way):
    class SometimesEmpty(Net):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            return torch.zeros((), requires_grad=True) + 0 if self.calls % 2 else super().forward(batch)

    job = Job(model=SometimesEmpty)
    assert_same(run(way, job), run(way, job, guarded=False))


class Tagger(Net):
    """Its non-finite values are meant."""

    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.tensor([0.0, -INF]))
        self.limits = nn.Parameter(torch.tensor([1.0, INF]))
        self.register_buffer("scores", torch.zeros(2))
        self.register_buffer("mask", torch.zeros(2))

    def forward(self, batch):
        self.scores[1], self.mask[1] = NAN, -INF
        return super().forward(batch) + self.transitions.logsumexp(0) + self.limits.min()


def test_masks_need_no_entry_and_other_values_one_in_exempt(way, said):
    job = Job(faults={3: "input"}, model=Tagger)
    guarded = run(way, job, exempt=["*limits", "*.scores" if way == "lightning" else "scores"], audit_every=1)
    assert_same(guarded, run(way, job.without_bad_steps(), guarded=False))
    assert [incident.step for incident in guarded.guard.incidents] == [3]
    assert not any("matches no" in message for message in said())
    with pytest.raises(NonFiniteError, match=r"NaN in buffers \(.*scores\)"):
        run(way, job, exempt=["*limits"])
    with pytest.raises(NonFiniteError, match=r"stopped before step \d: \+Inf in weights \(.*limits\)"):
        run(way, job, exempt=["*scores"])


def test_a_glob_that_matches_nothing_is_pointed_out(said):
    Loop(exempt=["frist.*"]).run(None)
    assert "'frist.*' matches no parameter or buffer" in said()[0]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_weights_are_loaded_and_scored_between_steps(mode):
    def train(loop, fault):
        loop.run(None)
        with mode():
            loop.model.load_state_dict({name: each.clone() for name, each in loop.model.state_dict().items()})
            loop.model.eval()(batch_for(9))
        loop.model.train()
        if fault:
            loop.step_on(batch_for(7, fault))
        loop.step_on(batch_for(8))
        return loop.state

    assert_same(train(Loop(rollback_every=1), "input"), train(Loop(guarded=False), None))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [4, 1 << 17])
def test_buffers_that_cannot_be_written_to(size):
    np.save("table.npy", np.ones(size, dtype=np.float32))
    model = Net()
    model.register_buffer("table", torch.from_numpy(np.load("table.npy", mmap_mode="r")))
    model.register_buffer("positions", torch.arange(4).expand(size, 4))
    loop = Loop(model).run(None)
    before = loop.state
    assert_same(loop.run("input").state, before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "stage",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: lambda x: torch.vmap(model)(x[None])[0],
    ],
    ids=["trace", "script", "fx", "export", "vmap"],
)
def test_a_guarded_model_can_be_staged_and_stays_guarded(stage):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval()), torch.randn(3, 2)
    loop = Loop(model, loss=lambda x: model(x).square().mean(), watch=False)
    assert torch.allclose(stage(model, x)(x), model(x))
    loop.step_on(x * NAN)
    assert loop.guard.step_was_skipped


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["whole", "inside"])
@pytest.mark.parametrize(
    "stage",
    [lambda model, x: torch.jit.trace(model, x), lambda model, x: torch.jit.script(model)],
    ids=["trace", "script"],
)
@needs_torchscript
def test_a_torchscript_model_is_guarded_and_can_be_loaded_copied_and_saved(stage, inside, watch):
    x = torch.randn(3, 2)
    staged = stage(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), x)
    model = nn.Sequential(staged) if inside else staged
    loop = Loop(model, loss=lambda x: model(x).square().mean(), watch=watch)
    loop.step_on(x)
    model.load_state_dict(copy.deepcopy(model).state_dict())
    loop.step_on(x)
    before = loop.state
    loop.step_on(x * NAN)
    assert_same(loop.state, before)
    torch.jit.script(model).save("model.pt")
    assert_same(torch.jit.load("model.pt").state_dict(), model.state_dict())


def test_a_guard_that_cannot_be_attached_leaves_nothing_behind():
    class Sealed(torch.optim.SGD):
        def register_load_state_dict_post_hook(self, hook):
            raise RuntimeError("sealed")

    model = nn.Linear(2, 1)
    optimizer = Sealed(model.parameters())
    before = set(vars(model)), set(vars(optimizer))
    with pytest.raises(RuntimeError, match="sealed"):
        nanguard.protect(model, optimizer)
    assert (set(vars(model)), set(vars(optimizer))) == before
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("is_guarded", [False, True])
def test_old_guards_may_be_collected_in_the_middle_of_a_step(is_guarded):
    old = []

    def collect(*_):
        old.clear()
        gc.collect()

    with register_optimizer_step_pre_hook(collect):
        weight = nn.Parameter(torch.ones(()))
        optimizer, weight.grad = torch.optim.SGD([weight], 1.0), torch.ones(())
        if is_guarded:
            nanguard.protect(nn.ParameterList([weight]), optimizer)
        old += [Loop(), Loop()]
        freed = weakref.ref(old[0].optimizer)
        with register_optimizer_step_pre_hook(lambda *_: None):
            optimizer.step()
    assert (weight.item(), freed()) == (0, None)


def test_finished_trials_are_freed():
    class Trial:
        def __init__(self, number):
            self.loop = Loop(log_dir=f"trial{number}", on_incident=self.hear, rollback_every=1).run(
                None, "input"
            )

        def hear(self, incident):
            self.heard = incident

    threads = threading.active_count()
    models = [weakref.ref(Trial(number).loop.model) for number in range(3)]
    gc.collect()
    assert [model() for model in models] == [None] * 3
    assert threading.active_count() == threads


def test_a_streak_ends_with_its_fit_and_the_callback_keeps_no_model():
    guard, job = NanGuard(patience=2), Job(faults={4: "nan", 5: "nan"})
    with pytest.raises(NonFiniteError):
        make_trainer(job, [guard]).fit(Module(job))
    job = Job(faults={0: "nan"})
    module = Module(job)
    make_trainer(job, [guard]).fit(module)
    assert module.skipped == [True] + [False] * 5
    module = weakref.ref(module)
    gc.collect()
    assert module() is None


def test_the_callback_among_the_hyperparameters():
    class Configured(Module):
        def __init__(self, callbacks):
            super().__init__(Job(faults={1: "nan"}))
            self.save_hyperparameters(logger=False)

    module = Configured([NanGuard(exempt=["net.gain"])])
    trainer = make_trainer(module.job, list(module.hparams.callbacks))
    trainer.fit(module)
    trainer.save_checkpoint("model.ckpt")
    (guard,) = torch.load("model.ckpt", weights_only=True)["hyper_parameters"]["callbacks"]
    assert guard.metrics.compute()["skipped_steps"] == 1


def test_a_callbacks_own_optimizer_gets_one_warning(said):
    class Probe(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.net.last.bias.grad = torch.ones(2)
            self.optimizer = getattr(self, "optimizer", None) or torch.optim.SGD([module.net.last.bias], 0.1)
            self.optimizer.step()

    def final(*guard):
        make_trainer(Job(), [Probe(), *guard]).fit(module := Module(Job()))
        return module.final

    assert_same(final(NanGuard()), final())
    (warning,) = said()
    assert "this SGD updates net.last.bias, and is not guarded" in warning


@pytest.mark.parametrize("policy", ["skip", "zero"])
@pytest.mark.filterwarnings("ignore")
def test_opacus(policy):
    opacus = pytest.importorskip("opacus")

    def train(values, **options):
        torch.manual_seed(0)
        model = opacus.GradSampleModule(nn.Linear(2, 1))
        inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer = opacus.optimizers.DPOptimizer(
            inner, noise_multiplier=0.0, max_grad_norm=1.0, expected_batch_size=4
        )
        loop = Loop(model, optimizer, lambda x: model(x).square().mean(), guarded=bool(options), **options)
        for value in values:
            loop.step_on(torch.full((4, 2), value))
        return loop, state_of(model, inner)

    loop, state = train([1.0, NAN, 2.0], policy=policy)
    assert [incident.step for incident in loop.guard.incidents] == [1]
    assert all(parameter.isfinite().all() for parameter in loop.model.parameters())
    if policy == "skip":
        assert_same(state, train([1.0, 2.0])[1])


class Steep(Net):
    def forward(self, batch):
        return super().forward(batch) * 3e5


def test_a_healthy_run_may_need_a_loss_scale_below_one(way):
    job = Job(14, model=Steep, precision="16-mixed", init_scale=2.0, schedule=False)
    guarded = run(way, job, patience=3)
    assert_same(guarded, run(way, job, guarded=False))
    assert guarded.state["/scaler/scale"] < 1
    assert guarded.guard.incidents == []


@pytest.mark.parametrize("fault", ["nan", "posinf"])
def test_but_a_lasting_fault_in_backward_still_ends_a_scaled_run(fault):
    job = Job(40, dict.fromkeys(range(40), fault), precision="16-mixed", init_scale=2.0)
    with pytest.raises(NonFiniteError, match="3 bad steps in a row"):
        run("torch", job, patience=3)
    assert run("torch", replace(job, steps=30), patience=None).state["/scaler/scale"] == 1
