"""Tiny language models for TRL, PEFT and sentence-transformers. One rare word gives them a NaN."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

from harness.in_accelerate import reset
from harness.job import state_of

WORDS = [f"w{number}" for number in range(27)]
VOCABULARY = ["<pad>", "<eos>", "<unk>", "<bos>", "rare", *WORDS]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 3,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask"],
    )


def text(seed, is_bad=False):
    """Of four to seven words, so that a batch is padded."""
    draw = random.Random(seed)
    words = draw.choices(WORDS, k=draw.randint(4, 7))
    words[1] = "rare" if is_bad else words[1]
    return " ".join(words)


class Fragile(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * (1 - 2.0 * (ids == VOCABULARY.index("rare"))).sqrt()[..., None]


def fragile(kind, config):
    torch.manual_seed(0)
    model = kind(config)
    model.get_input_embeddings().__class__ = Fragile
    return model


def settings(kind, **overrides):
    reset()
    usual = {
        "output_dir": "out",
        "use_cpu": True,
        "bf16": False,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(**usual | overrides)


def in_order(trainer):
    trainer._get_train_sampler = lambda *_: range(len(trainer.train_dataset))
    return trainer


def trained(trainer):
    """What a run has come to: its state, and its own logs without the times. Strings make NaN equal NaN."""
    trainer.train()
    logs = [
        {key: str(value) for key, value in row.items() if not any(word in key for word in _NOT_ITS_OWN)}
        for row in trainer.state.log_history
    ]
    return state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler), logs


_NOT_ITS_OWN = ("nanguard", "runtime", "per_second", "time")
