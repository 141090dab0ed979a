"""How a guard gets onto a transformers Trainer, how long it stays, and what it saves."""

import contextlib
import copy
import gc
import os
import pickle
import weakref
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from accelerate_nanguard import NanGuardPlugin
from accelerate_nanguard._plugin import attach_for_launcher
from nanguard import NonFiniteError

from harness import Job, Poisonable, assert_same, assert_skips_exactly, run
from harness.in_trainer import (
    InOrder,
    ReturnsLoss,
    arguments,
    guarded,
    logged,
    make_trainer,
    state_of_trainer,
)


def in_callbacks(job, guard, **settings):
    return make_trainer(job, [guard], **settings)


def added_later(job, guard, **settings):
    trainer = make_trainer(job, **settings)
    trainer.add_callback(guard)
    return trainer


def by_its_accelerator(job, guard, **settings):
    trainer = make_trainer(job, **settings)
    guard.attach(trainer.accelerator)
    return trainer


def both_ways(job, guard, **settings):
    trainer = in_callbacks(job, guard, **settings)
    guard.attach(trainer)
    return trainer


WAYS_ON = [in_callbacks, added_later, by_its_accelerator, both_ways]


@pytest.mark.parametrize("make", WAYS_ON)
def test_every_natural_way_to_attach_guards_and_resumes(make):
    job = Job(faults={1: "nan", 4: "input"})
    make(job, NanGuardPlugin(), save_strategy="steps", save_steps=3).train()
    trainer = make(job, guard := NanGuardPlugin(), save_steps=3)
    trainer.train(resume_from_checkpoint="out/checkpoint-3")
    assert_same(state_of_trainer(trainer), run("trainer", job.without_bad_steps(), guarded=False))
    (incident,) = guard.incidents
    assert (incident.step, incident.cause.input) == (4, "batch['x']")
    assert logged(trainer, "nanguard/skipped_steps") == [2]


@pytest.mark.parametrize("make", WAYS_ON)
def test_remove_takes_it_off_for_good(make):
    trainer = make(Job(faults={1: "nan"}), guard := NanGuardPlugin())
    trainer.train()
    guard.remove()
    trainer.train()
    assert trainer.model.net.shift.isnan().all()
    assert guard.state_dict()["steps"] == 6
    assert not {"train", "log", "compute_loss"} & vars(trainer).keys()


@pytest.mark.parametrize("make", WAYS_ON)
def test_the_scripts_own_plugin_takes_over_from_the_launchers(make, monkeypatch):
    from accelerate import Accelerator

    def initialise(accelerator, *args, original=Accelerator.__init__, **kwargs):
        original(accelerator, *args, **kwargs)
        attach_for_launcher(accelerator, {"policy": "raise"})

    initialise.__wrapped__ = Accelerator.__init__
    monkeypatch.setattr(Accelerator, "__init__", initialise)
    job = Job(faults={1: "nan"})
    with pytest.raises(NonFiniteError, match="stopped at step 2 "):
        make_trainer(job).train()
    make(job, guard := NanGuardPlugin()).train()
    assert [incident.action for incident in guard.incidents] == ["skipped"]


def test_one_plugin_serves_trainers_in_turn():
    guard, job = NanGuardPlugin(), Job(faults={1: "nan"})
    trainers = [in_callbacks(job, guard, output_dir=name) for name in "ab"]
    for trainer in trainers:
        trainer.train()
        assert_same(state_of_trainer(trainer), run("trainer", job.without_bad_steps(), guarded=False))
        assert len(Path(trainer.args.output_dir, "nanguard/incidents.jsonl").read_text().splitlines()) == 1
    assert guard.state_dict()["skipped_steps"] == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_of_a_trainer_has_a_guard_of_its_own(duplicate):
    job = Job(faults={1: "nan"})
    trainer = InOrder(ReturnsLoss(job.build_model()), arguments(), train_dataset=job.batches())
    guard = NanGuardPlugin(policy="zero").attach(trainer)
    twin = duplicate(trainer)
    twin.train()
    assert logged(twin, "nanguard/zeroed_steps") == [1]
    assert guard.state_dict()["steps"] == 0
    trainer.train()
    assert (guard.state_dict()["steps"], guard.state_dict()["zeroed_steps"]) == (6, 1)
    assert_same(state_of_trainer(trainer), state_of_trainer(twin))


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("second_is_guarded", [False, True])
def test_a_second_trainer_on_the_same_model_meets_nothing_of_the_first(stops, second_is_guarded, said):
    first, guard = guarded(Job(faults={5: "nan"}), policy="raise" if stops else "skip")
    with pytest.raises(NonFiniteError) if stops else contextlib.nullcontext():
        first.train()
    first.accelerator.prepare(torch.utils.data.DataLoader([0]), torch.nn.Linear(1, 1))  # as evaluate() does
    before = said()
    models = first.model, copy.deepcopy(first.model)
    assert not models[0]._forward_pre_hooks
    InOrder(models[1], arguments(), train_dataset=Job().batches()).train()
    callbacks = [NanGuardPlugin()] * second_is_guarded
    InOrder(models[0], arguments(), train_dataset=Job().batches(), callbacks=callbacks).train()
    assert_same(*(model.state_dict() for model in models))
    assert (said(), guard.state_dict()["steps"]) == (before, 6)


@pytest.mark.parametrize("make", [in_callbacks, by_its_accelerator])
def test_a_kept_guard_and_a_kept_model_let_the_rest_go(make):
    trainer = make(Job(faults={5: "input"}), guard := NanGuardPlugin(rollback_every=2))
    trainer.train()
    model, rest = trainer.model, [weakref.ref(each) for each in (trainer, trainer.optimizer.optimizer)]
    del trainer
    gc.collect()
    assert [each() for each in rest] == [None, None]
    weight = weakref.ref(model.net.first.weight)
    del model
    gc.collect()
    assert weight() is None
    assert guard.metrics.compute()["skipped_steps"] == 1


@pytest.mark.skipif(version("transformers") < "5", reason="its search takes no catch=")
def test_every_trial_of_a_search_is_guarded_even_after_one_that_was_stopped():
    job, models = Job(faults={1: "nan", 2: "nan"}), []

    class Searching(InOrder):
        def evaluate(self):
            return {"eval_loss": self.model(**job.batches()[0])["loss"].item()}

        def get_train_dataloader(self):
            models.append(weakref.ref(self.model))
            self.train_dataset = job.batches()[: 6 if len(models) == 1 else 2]
            return super().get_train_dataloader()

    guard = NanGuardPlugin(patience=2)
    trainer = Searching(
        model_init=lambda: ReturnsLoss(job.build_model()), args=arguments(), callbacks=[guard]
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.02)},
        n_trials=3,
        backend="optuna",
        catch=NonFiniteError,
    )
    assert 0 < best.objective < 10
    assert [incident.action for incident in guard.incidents] == ["skipped", "raised", "skipped", "skipped"]
    assert all("skipped step 2 " in str(incident) for incident in guard.incidents[2:])
    assert [
        len(Path(f"out/run-{n}/nanguard/incidents.jsonl").read_text().splitlines()) for n in range(3)
    ] == [2, 1, 1]
    gc.collect()
    assert models[1]() is None


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_every_precision_skips_exactly(precision):
    assert_skips_exactly("trainer", Job(faults={1: "input", 4: "posinf"}, precision=precision))


@pytest.mark.parametrize("optimizer", ["adamw", "fused_adamw"])
def test_float16_tells_a_fault_from_a_routine_overflow(optimizer):
    job = Job(8, {0: "input", 3: "loss"}, precision="16-mixed", optimizer=optimizer)
    assert assert_skips_exactly("trainer", job).state["/scaler/scale"] == 1024
    job = Job(10, precision="16-mixed", init_scale=2.0**20, optimizer=optimizer)
    (trainer, guard), plain = guarded(job, logging_steps=1), make_trainer(job, logging_steps=1)
    trainer.train()
    plain.train()
    assert_same(state_of_trainer(trainer), state_of_trainer(plain))
    assert logged(trainer, "loss") == logged(plain, "loss")
    assert guard.state_dict()["scaler_overflows"] > 0 == len(guard.incidents)


def test_a_layerwise_optimizer_is_refused_with_the_name_to_use():
    job = Job(optimizer=lambda parameters: LayerWiseDummyOptimizer({}))
    with pytest.raises(RuntimeError, match=r'during backward.*optim="galore_adamw"'):
        guarded(job)[0].train()


@pytest.mark.parametrize("follows_the_advice", [False, True])
def test_the_advice_about_a_second_optimizer_can_be_followed(follows_the_advice, said):
    class Second(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.optimizer = torch.optim.SGD([model.net.shift], 0.1)
            if follows_the_advice:
                self.optimizer = trainer.accelerator.prepare(self.optimizer)

        def on_pre_optimizer_step(self, *args, **kwargs):
            self.optimizer.step()

    trainer, guard = guarded(Job())
    trainer.add_callback(Second)
    trainer.train()
    assert any("trainer.accelerator.prepare" in each for each in said()) != follows_the_advice
    assert guard.state_dict()["steps"] == (12 if follows_the_advice else 6)


@pytest.mark.parametrize(("was_guarded", "expected"), [(True, (6, 2)), (False, (3, 1))])
def test_counters_survive_a_resume(was_guarded, expected):
    settings = {"save_strategy": "steps", "save_steps": 3}
    job = Job(faults={1: "nan", 4: "nan"})
    (guarded(job, **settings)[0] if was_guarded else make_trainer(Job(), **settings)).train()
    trainer, guard = guarded(job)
    trainer.train(resume_from_checkpoint="out/checkpoint-3")
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped_steps"]) == expected
    make_trainer(Job()).train(resume_from_checkpoint="out/checkpoint-3")


def test_a_second_train_is_guarded_too():
    trainer, guard = guarded(Job(faults={1: "input"}))
    trainer.train()
    trainer.train()
    assert [incident.step for incident in guard.incidents] == [1, 7]
    guard.audit()


def test_a_poisoned_state_rotates_no_checkpoint_out():
    trainer, _ = guarded(
        Job(faults={3: "buffer"}, model=Poisonable), save_strategy="steps", save_steps=1, save_total_limit=1
    )
    with pytest.raises(NonFiniteError, match="must not be saved"):
        trainer.train()
    with pytest.raises(NonFiniteError):
        trainer.save_model("model")
    assert sorted(os.listdir("out")) == ["checkpoint-3", "nanguard"]
