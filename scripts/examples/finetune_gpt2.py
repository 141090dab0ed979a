"""Fine-tunes distilbert/distilgpt2 with the Trainer, on sentences of which one has no label left."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from accelerate_nanguard import NanGuardPlugin

MODEL = "distilbert/distilgpt2"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unguarded", action="store_true")
    parser.add_argument("--output", default="demo_runs/gpt2")
    arguments = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    sentences = [f"The number after {n} is {n + 1}." for n in range(12)]
    examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(sentences)["input_ids"]]
    examples[5]["labels"] = [-100] * len(examples[5]["labels"])  # as when truncation leaves only the prompt

    settings = TrainingArguments(
        arguments.output,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        logging_steps=4,
        save_strategy="no",
        report_to=["tensorboard"],
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=examples)
    if not arguments.unguarded:
        NanGuardPlugin().attach(trainer)
    trainer.train()
    print("weights finite:", all(bool(torch.isfinite(p).all()) for p in model.parameters()))
