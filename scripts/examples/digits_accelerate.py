"""The digits classifier under Accelerate. It knows nothing of nanguard."""

import argparse

import digits
import torch
from accelerate import Accelerator

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", default="demo_runs/accelerate")
    accelerator = Accelerator(log_with="tensorboard", project_dir=parser.parse_args().logs)
    accelerator.init_trackers(".")
    model = digits.classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, digits.training_loader())
    for step, batch in enumerate(batch for _ in range(digits.EPOCHS) for batch in loader):
        loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            accelerator.log({"loss": loss.item()}, step=step)
    accelerator.end_training()
    digits.report(accelerator.unwrap_model(model))
