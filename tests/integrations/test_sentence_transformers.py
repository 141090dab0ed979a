"""sentence-transformers, whose cached losses run the model's backward from a hook on the loss."""

from functools import partial

import pytest
import torch
from transformers import BertConfig, BertModel

from accelerate_nanguard import NanGuardPlugin

from harness import assert_same
from harness.fine_tuning import SIZES, Fragile, settings, text, tokenizer, trained

pytestmark = pytest.mark.heavy
each_loss = pytest.mark.parametrize("is_cached", [False, True])


def make(is_cached, guard=None, bad=(), records=range(16), dropout=0.0, shuffles=True, **overrides):
    import sentence_transformers as st  # here, as the default suite has no need of these slow imports
    from datasets import Dataset
    from torch.utils.data import BatchSampler

    torch.manual_seed(0)
    config = BertConfig(**SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    BertModel(config).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    model = st.SentenceTransformer("bert", device="cpu")
    model[0].auto_model.get_input_embeddings().__class__ = Fragile
    losses = getattr(st, "sentence_transformer", st).losses
    if is_cached:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    else:
        loss = losses.MultipleNegativesRankingLoss(model)
    pairs = [{"anchor": text(index), "positive": text(100 + index, index in bad)} for index in records]
    trainer = st.SentenceTransformerTrainer(
        model,
        settings(st.SentenceTransformerTrainingArguments, **overrides),
        train_dataset=Dataset.from_list(pairs),
        loss=loss,
        callbacks=[guard] if guard else None,
    )
    if not shuffles:
        trainer.get_batch_sampler = lambda *_, **__: BatchSampler(range(len(pairs)), 4, drop_last=False)
    return trainer


@each_loss
def test_a_healthy_run_is_untouched(is_cached):
    run = partial(make, is_cached, dropout=0.1, gradient_accumulation_steps=2)
    guard = NanGuardPlugin()
    (state, logs), (plain_state, plain_logs) = trained(run(guard)), trained(run())
    assert_same(state, plain_state)
    assert (logs, guard.state_dict()["steps"]) == (plain_logs, 2)


@each_loss
def test_a_bad_pair_is_skipped_and_named(is_cached):
    run = partial(make, is_cached, shuffles=False, lr_scheduler_type="constant")
    state, _ = trained(run(guard := NanGuardPlugin(), bad=[6]))
    assert_same(state, trained(run(records=[*range(4), *range(8, 16)]))[0])
    (incident,) = guard.incidents
    assert (incident.cause.op, incident.cause.samples) == ("sqrt", (2,)), incident
    assert incident.cause.module.endswith("word_embeddings")
    assert incident.cause.indices in [(), (6,)]


@each_loss
def test_a_replay_changes_nothing(is_cached):
    run = partial(make, is_cached, bad=[9], dropout=0.1, gradient_accumulation_steps=2)
    state, logs = trained(run(guard := NanGuardPlugin()))
    quiet_state, quiet_logs = trained(run(NanGuardPlugin(diagnose=False)))
    assert_same(state, quiet_state)
    assert logs == quiet_logs
    (incident,) = guard.incidents
    assert incident.cause.op == "sqrt", incident
    assert incident.cause.indices in [(), (9,)]


def test_a_cached_loss_is_dropped_or_skipped():
    trainer = make(True, guard := NanGuardPlugin(policy="drop"), bad=[9], gradient_accumulation_steps=2)
    trainer.train()
    assert [incident.action for incident in guard.incidents] == ["dropped"]
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
