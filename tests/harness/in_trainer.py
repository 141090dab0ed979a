from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from accelerate_nanguard import NanGuardPlugin

from harness.in_accelerate import reset
from harness.job import Result, state_of


class ReturnsLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y, plant, offset):
        return {"loss": self.net({"x": x, "y": y, "plant": plant, "offset": offset})}


class InOrder(Trainer):
    """Trains on the given batches as they are."""

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, batch_size=1, collate_fn=lambda rows: rows[0])


def arguments(device="cpu", **overrides):
    reset()
    settings = {
        "output_dir": "out",
        "use_cpu": device == "cpu",
        "num_train_epochs": 1,
        "max_grad_norm": 0.5,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
    }
    return TrainingArguments(**settings | overrides)


def make_trainer(job, **overrides):
    model = ReturnsLoss(job.build_model())
    settings = arguments(job.device, gradient_accumulation_steps=job.accumulate, **overrides)
    return InOrder(
        model, settings, train_dataset=job.batches(), optimizers=job.build_optimizer(model.parameters())
    )


def train(job, options):
    trainer = make_trainer(job)
    assert trainer.args.world_size == (2 if job.parallel else 1)
    guard = None if options is None else NanGuardPlugin(**options).attach(trainer)
    skipped = []

    class Listener(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            skipped.append(bool(guard and guard.step_was_skipped))

    trainer.add_callback(Listener())
    trainer.train()
    return Result(state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler), guard, skipped, trainer)
