import os
from importlib import import_module

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_nanguard import NanGuard

from harness.job import Result, state_of
from harness.sharding import deepspeed_config, shard

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}


class Training:
    def __init__(self, job):
        super().__init__()
        self.job, self.net, self.skipped = job, job.build_model(), []
        if job.before_clipping:  # not otherwise, as the guard looks before a hook that might clip
            self.on_before_optimizer_step = lambda optimizer: job.before_clipping(self)

    def training_step(self, batch, batch_idx):
        return self.net(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.job.accumulate == 0:
            self.skipped.append(
                any(getattr(each, "step_was_skipped", False) for each in self.trainer.callbacks)
            )

    def on_train_end(self):  # before teardown moves and unwraps things
        trainer = self.trainer
        scheduler = next((config.scheduler for config in trainer.lr_scheduler_configs), None)
        self.final = state_of(
            self, trainer.optimizers[0], scheduler, getattr(trainer.precision_plugin, "scaler", None)
        )

    def configure_optimizers(self):
        optimizer, scheduler = self.job.build_optimizer(self.parameters())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []

    def train_dataloader(self):
        return DataLoader(self.job.batches(), batch_size=None)


class Module(Training, pl.LightningModule):
    pass


class ShardedModule(Module):
    def configure_model(self):
        shard(
            self.net,
            self.job.parallel,
            self.device_mesh["tensor_parallel" if self.job.parallel == "tp" else "data_parallel"],
        )


class FSDPOnAnyDevice(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


class DeepSpeedOnAnyDevice(pl.strategies.DeepSpeedStrategy):
    @property
    def root_device(self):  # DeepSpeed wants an index
        device = super().root_device
        return torch.device(device.type, device.index or 0)

    def setup_environment(self):
        pl.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def strategy_for(job):
    if job.parallel in ("fsdp2", "tp"):
        data, tensor = (1, 2) if job.parallel == "tp" else (2, 1)
        return pl.strategies.ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
    if job.parallel.startswith("zero"):
        config = deepspeed_config(job)
        del config["gradient_accumulation_steps"]
        return DeepSpeedOnAnyDevice(config=config)
    return FSDPOnAnyDevice() if job.parallel == "fsdp1" else "ddp"


def make_trainer(job, callbacks, namespace=pl, **overrides):
    settings = QUIET | {"max_epochs": 1, "accelerator": job.device, "devices": 1, "precision": job.precision}
    if job.precision == "16-mixed":  # by name, Lightning gives the CPU bfloat16 instead
        del settings["precision"]
        settings["plugins"] = namespace.plugins.MixedPrecision(
            "16-mixed", job.device, scaler=job.build_scaler()
        )
    if job.parallel:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        settings |= {
            "strategy": strategy_for(job),
            "devices": devices,
            "num_nodes": int(os.environ["WORLD_SIZE"]) // devices,
        }
    if job.clip and job.parallel != "fsdp1":
        settings |= {
            "gradient_clip_algorithm": job.clip,
            "gradient_clip_val": 0.5 if job.clip == "norm" else 0.1,
        }
    return namespace.Trainer(
        callbacks=callbacks, accumulate_grad_batches=job.accumulate, **settings | overrides
    )


def train(job, options, namespace=pl, module_class=Module):
    guard = None if options is None else NanGuard(**options)
    module = (ShardedModule if job.parallel in ("fsdp2", "tp") else module_class)(job)
    trainer = make_trainer(job, [guard] if guard else [], namespace)
    trainer.fit(module)
    assert trainer.world_size == (torch.distributed.get_world_size() if job.parallel else 1)
    return Result(module.final, guard, module.skipped, trainer)


def train_with_old_name(job, options):
    namespace = import_module("pytorch_lightning")
    return train(job, options, namespace, type("Module", (Training, namespace.LightningModule), {}))
