import inspect

from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from accelerate_nanguard import NanGuardPlugin

from harness.in_accelerate import pass_for_gpus, reset
from harness.job import Result, state_of
from harness.sharding import deepspeed_config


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


class Sharded(InOrder):
    """FSDP and DeepSpeed take no ready-made optimizer."""

    def create_optimizer(self, model=None):
        self.optimizer, self.schedule = self.job.build_optimizer((model or self.model).parameters())
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = self.schedule
        return self.schedule


def fsdp_settings(version):
    config = {"version": version, "sync_module_states": False}
    if version == 1:  # to offload a full one from the CPU crashes torch, guarded or not
        config["state_dict_type"] = "SHARDED_STATE_DICT"
    return {"fsdp": "full_shard", "fsdp_config": config}


def settings_for(job):
    settings = {"gradient_accumulation_steps": job.accumulate}
    settings |= {"bf16": job.precision == "bf16-mixed", "fp16": job.precision == "16-mixed"}
    if job.clip is None:
        settings["max_grad_norm"] = 0
    if (job.parallel or "").startswith("fsdp"):
        settings |= fsdp_settings(int(job.parallel[-1]))
    elif (job.parallel or "").startswith("zero"):
        config = deepspeed_config(job)
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        settings |= {"deepspeed": config, "per_device_train_batch_size": 6, "bf16": config["bf16"]["enabled"]}
        settings["fp16"] = config["fp16"]["enabled"]
    return settings


def make_trainer(job, callbacks=None, **overrides):
    settings = arguments(job.device, **settings_for(job) | overrides)
    model = ReturnsLoss(job.build_model().to(job.dtype))
    given = {"train_dataset": job.batches(), "callbacks": callbacks}
    if settings.fsdp or settings.deepspeed:
        if settings.fsdp and job.device == "cpu":
            pass_for_gpus()
        trainer = Sharded(model, settings, **given)
        trainer.job = job
        assert trainer.accelerator.distributed_type.name == ("FSDP" if settings.fsdp else "DEEPSPEED")
    else:
        trainer = InOrder(model, settings, optimizers=job.build_optimizer(model.parameters()), **given)
    if job.precision == "16-mixed":  # on the CPU it makes no scaler
        trainer.accelerator.scaler, trainer.accelerator.native_amp = job.build_scaler(), True
    return trainer


def guarded(job, **settings):
    """The guard's options and the Trainer's arguments may be mixed."""
    options = {
        name: settings.pop(name) for name in inspect.signature(NanGuardPlugin).parameters if name in settings
    }
    trainer = make_trainer(job, **settings)
    return trainer, NanGuardPlugin(**options).attach(trainer)


def state_of_trainer(trainer):
    return state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler)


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
    return Result(state_of_trainer(trainer), guard, skipped, trainer)


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]
