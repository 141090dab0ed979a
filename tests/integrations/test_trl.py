"""TRL's trainers, on whole models and on PEFT's adapters."""

import os
import re
from functools import partial
from pathlib import Path

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

import nanguard
from accelerate_nanguard import NanGuardPlugin

from harness import assert_same
from harness.fine_tuning import SIZES, fragile, in_order, settings, text, tokenizer, trained
from harness.in_accelerate import pass_for_gpus
from harness.in_trainer import fsdp_settings
from harness.ranks import FSDP2_RUNS_ON_CPU, on_ranks

pytestmark = pytest.mark.heavy
MANUAL = Path(__file__).parents[2] / "docs" / "hugging-face.md"
each_trainer = pytest.mark.parametrize("kind", ["sft", "sft+lora", "dpo", "dpo+lora"])


def llama(dropout=0.0):
    return fragile(LlamaForCausalLM, LlamaConfig(**SIZES, attention_dropout=dropout))


def record(kind, index, is_bad):
    if kind.startswith("sft"):
        return {"text": text(index, is_bad)}
    return {"prompt": f"{text(index)} ", "chosen": text(100 + index), "rejected": text(200 + index, is_bad)}


def make(kind, guard=None, bad=(), records=range(16), dropout=0.0, **overrides):
    import trl  # here, as the default suite has no need of these slow imports
    from datasets import Dataset
    from peft import LoraConfig

    name, _, lora = kind.upper().partition("+")
    arguments = settings(getattr(trl, f"{name}Config"), **overrides)
    if arguments.fsdp:
        pass_for_gpus()
    extra = {"ref_model": llama()} if kind == "dpo" else {}
    return getattr(trl, f"{name}Trainer")(
        llama(dropout),
        args=arguments,
        train_dataset=Dataset.from_list([record(kind, index, index in bad) for index in records]),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM") if lora else None,
        callbacks=[guard] if guard else None,
        **extra,
    )


def assert_names_the_record(guard, index, row=None):
    (incident,) = guard.incidents
    cause = incident.cause
    assert (cause.op, os.path.basename(cause.file or "")) == ("sqrt", "fine_tuning.py"), incident
    assert cause.module.endswith("embed_tokens")
    assert cause.indices == (index,), incident
    assert len(cause.samples) == 1
    assert cause.samples[0] in (range(4) if row is None else [row])


@each_trainer
def test_a_healthy_run_is_untouched(kind):
    run = partial(make, kind, dropout=0.1, gradient_accumulation_steps=2)
    guard = NanGuardPlugin()
    (state, logs), (plain_state, plain_logs) = trained(run(guard)), trained(run())
    assert_same(state, plain_state)
    assert (logs, guard.state_dict()["steps"]) == (plain_logs, 2)


@each_trainer
def test_a_bad_record_is_skipped_and_named(kind):
    run = partial(make, kind, lr_scheduler_type="constant")
    state, _ = trained(in_order(run(guard := NanGuardPlugin(), bad=[6])))
    assert_same(state, trained(in_order(run(records=[*range(4), *range(8, 16)])))[0])
    assert_names_the_record(guard, 6, row=2)


@each_trainer
def test_a_replay_leaves_the_trainers_metrics_as_they_were(kind):
    run = partial(make, kind, bad=[9], dropout=0.1, gradient_accumulation_steps=2)
    state, logs = trained(run(guard := NanGuardPlugin()))
    quiet_state, quiet_logs = trained(run(NanGuardPlugin(diagnose=False)))
    assert_same(state, quiet_state)
    assert logs == quiet_logs
    assert_names_the_record(guard, 9)


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_pair_is_one_record_in_evaluation_too(is_iterable):
    pairs = make("dpo", bad=[3], records=range(6)).train_dataset
    trainer = make("dpo", guard := NanGuardPlugin(), per_device_eval_batch_size=2)
    trainer.eval_dataset = pairs.to_iterable_dataset() if is_iterable else pairs
    trainer.evaluate()
    (incident,) = guard.incidents
    assert (incident.action, incident.cause.samples) == ("noted", (1,))
    assert incident.cause.indices == (() if is_iterable else (3,))


@pytest.mark.parametrize(
    "packing", [{"packing": True, "max_length": 16}, {"padding_free": True, "max_length": None}]
)
def test_packed_rows_are_given_no_wrong_index(packing):
    trainer = make("sft", guard := NanGuardPlugin(), bad=[9], per_device_train_batch_size=2, **packing)
    trainer.train()
    (incident,) = guard.incidents
    assert incident.cause.op == "sqrt"
    rare = tokenizer().convert_tokens_to_ids("rare")
    assert all(rare in trainer.train_dataset[index]["input_ids"] for index in incident.cause.indices)


@pytest.mark.parametrize("kind", ["sft+lora", "dpo"])
def test_a_capture_brings_the_step_back(kind):
    make(kind, guard := NanGuardPlugin(capture=1), bad=[9]).train()
    trainer = make(kind)
    args, kwargs = nanguard.load_capture(guard.incidents[0].capture, trainer.model)
    assert trainer.compute_loss(*args, **kwargs).isnan()


def test_the_manuals_example():
    (example,) = re.findall(r"^```py\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    given = make("sft", bad=[9])
    tokenizer().save_pretrained("model")
    model = llama()
    model.config.save_pretrained("model")
    model.config._name_or_path = "model"  # where TRL looks for the tokenizer
    exec(example, names := {"model": model, "args": given.args, "dataset": given.train_dataset})
    assert_names_the_record(names["guard"], 9)


def on_two_ranks(*names):
    for name in names:
        kind, _, version = name.partition(":fsdp")
        # TRL 0.23 checkpoints reentrantly by default, which DDP cannot do on DPO's adapters.
        unsharded = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
        extra = fsdp_settings(int(version)) if version else unsharded
        run = partial(make, kind, records=range(24), lr_scheduler_type="constant", **extra)
        state, logs = trained(in_order(run(guard := NanGuardPlugin(), bad=[14])))
        assert_names_the_record(guard, 14, row=2)
        assert guard.incidents[0].ranks == (1,)
        assert logs == trained(in_order(run(NanGuardPlugin(diagnose=False), bad=[14])))[1]
        assert_same(state, trained(in_order(run(records=[*range(8), *range(16, 24)])))[0])


def test_metrics_that_the_loss_gathers_do_not_hide_the_cause():
    on_ranks(on_two_ranks, "sft", "dpo+lora")


def test_sharding_does_not_hide_the_cause():
    names = ["dpo:fsdp1", *(["sft+lora:fsdp2", "dpo:fsdp2"] if FSDP2_RUNS_ON_CPU else [])]
    on_ranks(on_two_ranks, *names, ACCELERATE_USE_CPU="false")
