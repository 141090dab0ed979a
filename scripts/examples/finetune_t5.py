"""Fine-tunes google/flan-t5-small under float16 autocast, where its feed-forward layers overflow.

Without --repair every step is skipped, until the guard's patience ends the run. With it, the model learns to
name the next day of the week. A CPU runs float16 slowly, so the task is tiny.
"""

import argparse

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import nanguard

MODEL = "google/flan-t5-small"
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repair", action="store_true")
    parser.add_argument("--policy", default="skip", choices=["skip", "zero"])
    parser.add_argument("--float32", action="store_true", help="train without autocast, for comparison")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    questions = [f"What day follows {day}?" for day in DAYS]
    batch = tokenizer(questions, text_target=DAYS[1:] + DAYS[:1], return_tensors="pt").to(device)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 3e-4)
    scaler = torch.amp.GradScaler(device, init_scale=128.0, enabled=not arguments.float32)
    guard = nanguard.protect(
        model, optimizer, scaler, repair=arguments.repair, policy=arguments.policy, patience=10
    )

    @guard.watch
    def compute_loss(batch):
        with torch.autocast(device, torch.float16, enabled=not arguments.float32):
            return model(**batch).loss

    try:
        for step in range(arguments.steps):
            optimizer.zero_grad()
            loss = compute_loss(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            print(f"step {step}: loss {loss.item():.3f}")
    finally:
        guard.remove()
        with torch.no_grad():
            print(f"final loss, in float32 and without dropout: {model.eval()(**batch).loss:.3f}")
