"""A NaN that leads to no step is explained and logged: the script's own check found it, or it raised."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import nanguard
from accelerate_nanguard import NanGuardPlugin
from diagnosis.test_tape import BAD, log_of_the_targets, network, records, root_in_backward, taped
from lightning_nanguard import NanGuard
from nanguard._cli import main

from harness import assert_same
from harness.fine_tuning import SIZES, settings, text, tokenizer
from harness.records import BAD as BAD_RECORD
from harness.records import Lit, Records, lightning_trainer
from harness.tower import guilty_line


def with_a_nan_input(row=BAD):
    dataset = records()
    dataset.tensors[0][row, 2] = torch.nan
    return dataset


def squared_error(model, x, y):
    return F.mse_loss(model(x), y)


def checking_loop(
    dataset, loss=squared_error, protect=nanguard.protect, watch=False, accumulate=1, **options
):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = protect(model, optimizer, **options)
    loss_of = guard.watch(loss) if watch else loss
    for number, (x, y) in enumerate(guard.watch(DataLoader(dataset, 6)), 1):
        with suppress(AssertionError, ValueError):
            value = loss_of(model, x, y)
            if not value.isfinite():
                continue
            value.backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    guard.audit()
    assert all(each.isfinite().all() for each in model.state_dict().values())
    return guard


def asserting(model, x, y):
    loss = squared_error(model, x, y)
    assert loss.isfinite()
    return loss


def likelihood(model, x, y):
    return -torch.distributions.Normal(model(x), 1.0, validate_args=True).log_prob(y).mean()


@pytest.mark.parametrize("row", [1, BAD, 47])
@pytest.mark.parametrize("loss", [squared_error, asserting, likelihood])
@pytest.mark.parametrize("watch", [False, True])
def test_the_record_is_named_and_batch_norm_is_restored(row, loss, watch):
    (incident,) = checking_loop(with_a_nan_input(row), loss, watch=watch).incidents
    assert (incident.action, incident.cause.indices) == ("noted", (row,))


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"policy": "drop"}, {"diagnose": False}])
def test_it_works_with_other_options(options):
    (incident,) = checking_loop(with_a_nan_input(), **options).incidents
    assert incident.action == "noted"


def test_a_fault_in_the_loss_and_a_nan_label(capsys):
    (incident,) = checking_loop(records(0.0), log_of_the_targets, taped, log_dir="logs").incidents
    assert (incident.cause.line, incident.cause.indices) == (guilty_line(log_of_the_targets), (BAD,))
    (incident,) = checking_loop(records(torch.nan), log_dir="logs").incidents
    assert incident.cause.indices == (BAD,)
    assert main(["report", "logs", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {group["stage"] for group in report["groups"]} == {"training"}
    assert [each["dataset"] for each in report["indices"]] == ["training TensorDataset of 48"]


def test_a_watched_function_that_exits():
    def exiting(model, x, y):
        if not (loss := log_of_the_targets(model, x, y)).isfinite():
            sys.exit(3)
        return loss

    with pytest.raises(SystemExit, match="3"):
        checking_loop(records(0.0), exiting, watch=True, log_dir="logs")
    assert json.loads(Path("logs/nanguard/incidents.jsonl").read_text())["cause"]["op"] == "log"


def test_an_error_of_anomaly_mode_that_the_script_catches():
    model = network()
    guard = taped(model, optimizer := torch.optim.SGD(model.parameters(), 0.01))
    with torch.autograd.set_detect_anomaly(True):
        for x, y in DataLoader(records(0.0), 6):
            optimizer.zero_grad()
            with suppress(RuntimeError):
                root_in_backward(model, x, y).backward()
                optimizer.step()
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.cause.line) == ("backward", guilty_line(root_in_backward))


class Careful(Lit):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return None if loss.isnan() else loss


@pytest.mark.parametrize("fault", ["input", "forward"])
def test_lightnings_return_none(fault):
    lightning_trainer(guard := NanGuard()).fit(Careful(), DataLoader(Records(fault), 8))
    (incident,) = guard.incidents
    assert (incident.action, incident.cause.phase, incident.cause.indices) == ("noted", fault, (BAD_RECORD,))


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "isnan", "eq", "ne")
        return func(*args, **(kwargs or {}))


def siamese(model, x, step):
    (model(x) - model(x + 1)).square().mean().backward()


def accumulating(model, x, step):
    for part in x.split(2):
        model(part).mean().backward()


def with_a_detached_target(model, x, step):
    target = model(x + 1).detach()
    (model(x) - target).square().mean().backward()


def unrolled(model, x, step):
    sum(model(x + at).mean() for at in range(1 + step * 7 % 4)).backward()


@pytest.mark.parametrize("work", [siamese, accumulating, with_a_detached_target, unrolled])
def test_a_loop_that_always_steps_has_no_forward_read(work):
    def run(guarded):
        model, x, reads = network(), torch.ones(6, 4).cumsum(0), Reads()
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        guard = guarded and nanguard.protect(model, optimizer)
        if guard:
            model.register_forward_pre_hook(lambda *_: reads.__enter__() and None, prepend=True)
            model.register_forward_hook(lambda *_: reads.__exit__(None, None, None))
        for step in range(24):
            reads.count *= step > 8
            work(model, x, step)
            optimizer.step()
            optimizer.zero_grad()
        assert reads.count == 0
        return model.state_dict()

    assert_same(run(guarded=True), run(guarded=False))


def overflowing_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).eval()
    for weight in model.model.layers[1].mlp.parameters():
        weight.data *= 1500
    return model.half()


def test_a_crash_in_generate_between_steps():
    model = overflowing_llama()
    guard = nanguard.protect(model, torch.optim.SGD(model.parameters(), 0.01))
    with pytest.raises(RuntimeError, match="probability tensor") as caught:
        model.generate(torch.tensor([[3, 4, 5]]), do_sample=True, max_new_tokens=4, pad_token_id=0)
    for _ in range(2):  # as each of a framework's hooks would
        guard._attached.explain_crash(caught.value)
    (incident,), (note,) = guard.incidents, caught.value.__notes__
    assert incident.reasons == ("exception",)
    assert "layers.1.mlp" in incident.cause.module
    assert incident.cause.module in note


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0, validate_args=True)


def test_a_crash_inside_a_rollouts_forward_needs_no_excepthook():
    policy = Policy(2, 2)
    guard = nanguard.protect(policy, torch.optim.SGD(policy.parameters(), 0.01))
    with pytest.raises(ValueError, match="Expected parameter") as caught, torch.no_grad():
        policy(torch.tensor([[1.0, torch.nan]]))
    assert [each.cause.phase for each in guard.incidents] == ["input"]
    assert len(caught.value.__notes__) == 1


class Matcher(nn.Linear):
    def forward(self, x):
        cost = super().forward(x.log())  # guilty
        if not cost.sum() < 1e9:
            raise KeyError("no match")
        return cost


@pytest.mark.parametrize("has_grad", [False, True])
def test_an_error_that_does_not_speak_of_nan_is_tied_to_one_by_replay(has_grad):
    model = Matcher(2, 2)
    guard = nanguard.protect(model, torch.optim.SGD(model.parameters(), 0.01))
    with torch.set_grad_enabled(has_grad):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(1, 3))
        with pytest.raises(KeyError):
            model(torch.tensor([[1.0, -1.0]]))
    assert [each.cause.line for each in guard.incidents] == [guilty_line(Matcher)]


@pytest.mark.heavy
def test_a_crash_in_grpos_generation():
    import trl  # here, as the default suite has no need of these slow imports
    from datasets import Dataset

    model = LlamaForCausalLM(LlamaConfig(**SIZES))
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, result: result.log())
    guard = NanGuardPlugin()
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [0.0] * len(completions),
        settings(trl.GRPOConfig, num_generations=2, max_completion_length=3),
        Dataset.from_list([{"prompt": text(index)} for index in range(8)]),
        processing_class=tokenizer(),
        callbacks=[guard],
    )
    with pytest.raises(RuntimeError, match="probability tensor") as caught:
        trainer.train()
    (incident,) = guard.incidents
    assert (incident.cause.op, incident.cause.module) == ("log", "model.layers.0.mlp")
    assert len(caught.value.__notes__) == 1
