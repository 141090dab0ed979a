import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

NAN, INF = float("nan"), float("inf")
# These leave the batch and the loss finite, and put one value into one element of one gradient.
IN_GRADIENT = {None: 0.0, "nan": NAN, "posinf": INF, "neginf": -INF, "overflow": 1e25, "large": 1e4}

OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3),
    "fused_adamw": lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3, fused=True),
    "fused_sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, fused=True),
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01, eps=1e-3),
}


class Plant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, value):
        ctx.save_for_backward(value)
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[0] += list(IN_GRADIENT.values())[int(ctx.saved_tensors[0])]
        return gradient, None


class Net(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.last = nn.Linear(8, 2)
        self.shift = nn.Parameter(torch.zeros(2))
        self.gain = nn.Parameter(torch.ones(1))  # on two ranks, one shard of it is empty

    def forward(self, batch):
        hidden = self.norm(self.first(batch["x"].to(self.gain.dtype))).tanh()
        out = self.last(hidden) * self.gain + Plant.apply(self.shift, batch["plant"].max())
        return F.mse_loss(out.float(), batch["y"].float()) + batch["offset"].sum()


class Poisonable(Net):
    """The fault "buffer" makes its ``total`` infinite, which only an audit finds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, batch):
        self.total += (batch["plant"].min() + 1).reciprocal()
        return super().forward(batch)


def batch_for(index, fault=None, rank=0):
    generator = torch.Generator().manual_seed(1000 * rank + index)
    batch = {
        "x": torch.randn(6, 4, generator=generator),
        "y": torch.randn(6, 2, generator=generator),
        "plant": torch.zeros(6),
        "offset": torch.zeros(6),
    }
    if fault in IN_GRADIENT:
        batch["plant"][3] = list(IN_GRADIENT).index(fault)
    elif fault == "input":
        batch["x"][3, 1] = NAN
    elif fault == "loss":
        batch["offset"][3] = INF
    elif fault == "buffer":
        batch["plant"][3] = -1
    elif fault == "outlier":  # BatchNorm's variance overflows; the loss and the gradients stay finite
        batch["x"][3, 1] = 1e22
    else:
        raise KeyError(fault)
    return batch


@dataclass(frozen=True)
class Job:
    steps: int = 6
    faults: dict = field(default_factory=dict)  # by micro-batch
    faulty_rank: int = 0
    left_out: tuple = ()  # steps
    accumulate: int = 1
    optimizer: Any = "adamw"
    model: Callable = Net
    make_batch: Callable = batch_for
    clip: str | None = "norm"
    schedule: bool = True
    precision: str = "32-true"
    init_scale: float = 256.0
    parallel: str | None = None
    offloads: bool = False  # DeepSpeed's optimizer
    device: str = "cpu"
    before_clipping: Callable | None = None  # called with the model

    def without_bad_steps(self):
        return replace(self, left_out=tuple({index // self.accumulate for index in self.faults}))

    def batches(self):
        rank = 0 if self.parallel == "tp" else int(os.environ.get("RANK", 0))
        faults = self.faults if rank == self.faulty_rank else {}
        indices = range(self.steps * self.accumulate)
        return [
            self.make_batch(i, faults.get(i), rank)
            for i in indices
            if i // self.accumulate not in self.left_out
        ]

    def build_model(self):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        return self.model()

    def build_optimizer(self, parameters):
        optimizer = OPTIMIZERS.get(self.optimizer, self.optimizer)(parameters)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if self.schedule else None

    def build_scaler(self):
        return torch.amp.GradScaler(self.device, init_scale=self.init_scale, growth_interval=3)

    @property
    def dtype(self):
        names = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
        return names.get(self.precision)


@dataclass
class Result:
    state: dict
    guard: Any
    skipped: list  # what the loop was told after each step
    framework: Any = None

    @property
    def counts(self):
        return {key: value.item() for key, value in self.guard.metrics.compute().items()}

    def is_finite(self):
        return all(value.isfinite().all() for value in self.state.values() if isinstance(value, torch.Tensor))


def flatten(value, path=""):
    if isinstance(value, dict):
        return {k: v for key, each in value.items() for k, v in flatten(each, f"{path}/{key}").items()}
    if isinstance(value, list | tuple):
        return flatten(dict(enumerate(value)), path)
    if isinstance(value, torch.Tensor):
        if hasattr(value, "ds_tensor"):  # without the padding
            start = torch.distributed.get_rank() * len(value.ds_tensor)
            value = value.ds_tensor[: max(value.ds_numel - start, 0)]
        return {path: getattr(value, "_local_tensor", value).detach().cpu().clone()}
    return {path: value}


def state_of(model, optimizer, scheduler=None, scaler=None):
    """This rank's weights, buffers, optimizer state, schedule and loss scale."""
    engines = optimizer.optimizer if type(optimizer).__name__ == "DeepSpeedOptimizerWrapper" else optimizer
    scale = getattr(engines, "loss_scaler", None) or getattr(engines, "loss_scale_config", engines)
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    schedule = scheduler.state_dict() if scheduler else {}
    return flatten(
        {
            "weights": dict(model.named_parameters()),
            "buffers": dict(model.named_buffers()),
            "optimizer": list(optimizer.state.values()),
            "lr": [group["lr"] for group in optimizer.param_groups],
            "schedule": {key: schedule.get(key) for key in ("last_epoch", "_last_lr")},
            "deepspeed": {key: getattr(scale, key, None) for key in ("cur_scale", "last_overflow_iter")},
            "scaler": scaler.state_dict() if scaler else None,
        }
    )


def assert_same(first, second):
    first, second = (each.state if isinstance(each, Result) else each for each in (first, second))
    assert first.keys() == second.keys()
    for key, value in first.items():
        if isinstance(value, torch.Tensor):
            raw = [each.contiguous().view(-1).view(torch.uint8) for each in (value, second[key])]
            assert torch.equal(*raw), f"{key}: {value} != {second[key]}"
        else:
            assert value == second[key], key
