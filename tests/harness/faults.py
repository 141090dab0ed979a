"""Ways in which training goes non-finite, each with its model-labelled cause.

Row 2 of the bad batch has ``dial`` turned to the fault's value. The line to blame ends in "# guilty".
Where ``harmless`` is called, Inf and NaN values pass through the model and do no harm.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness.job import INF, NAN, Job

ROW = 2


@dataclass
class Fault:
    loss: Callable
    dial: float
    phase: str | None
    hint: str = ""
    samples: tuple = (ROW,)
    input: str | None = None
    optimizer: Any = "adamw"
    rows: Any = ROW

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.loss)
        return next((number for number, text in enumerate(lines, first) if "# guilty" in text), None)

    def make_batch(self, index, fault, rank):
        generator = torch.Generator().manual_seed(1000 * rank + index)
        batch = {"x": torch.randn(8, 4, generator=generator), "y": torch.randn(8, 4, generator=generator)}
        batch["y"][::3, 0] = NAN  # not measured
        batch["dial"] = torch.ones(8, 1)
        if fault:
            batch["dial"][self.rows] = self.dial
        return batch

    def job(self, **changes):
        settings = {
            "faults": {3: True},
            "make_batch": self.make_batch,
            "optimizer": self.optimizer,
            "clip": None,
        }
        return Job(model=lambda: Model(self.loss), **settings | changes)


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.linear, self.norm = loss, nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.spare = nn.Parameter(torch.zeros(4, dtype=torch.float16))
        self.register_buffer("causal", torch.full((4, 4), -INF).triu(1))

    def forward(self, batch):
        return self.loss(self, self.linear(batch["x"]), batch["dial"], batch)

    def harmless(self, h):
        weights = (h[:, :, None] * h[:, None, :] + self.causal).softmax(-1)
        return (weights @ h[:, :, None])[:, :, 0]


FAULTS = {}


def fault(*args, **kwargs):
    def register(loss):
        FAULTS[loss.__name__] = Fault(loss, *args, **kwargs)

    return register


@fault(200, "forward", "log space")
def exp_overflow_behind_a_clamp(model, h, dial, batch):
    ratio = (h.tanh() + dial).exp()  # guilty
    return ratio.clamp(max=5).mean()


@fault(200, "forward", "log space")
def overflow_meets_a_mask(model, h, dial, batch):
    grown = (h.tanh() + dial).exp()  # guilty
    return model.harmless(grown).mean()


@fault(0, "forward", "log at 0")
def entropy_of_a_certainty(model, h, dial, batch):
    p = model.harmless(h).sigmoid() * dial
    log_p = p.log()  # guilty
    return -(p * log_p).sum()


@fault(0, "backward", "sqrt at 0")
def distance_of_zero(model, h, dial, batch):
    squared = (model.harmless(h) * dial).square().sum(1)
    distance = squared.sqrt()  # guilty
    return distance.mean()


@fault(0, "backward", "sqrt at 0")
def in_place_on_a_view(model, h, dial, batch):
    squared = (h * dial).square() + 0
    squared[:, :2].sqrt_()  # guilty
    ones = torch.ones(4)
    return (squared * ones).mean()


@fault(0, "backward", "sqrt at 0")
def meets_harmless_nans_in_backward(model, h, dial, batch):
    hidden = torch.zeros(8, 4, dtype=torch.bool)
    hidden[7] = True
    weights = h.masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0.0)
    root = (weights * dial + hidden).sqrt()  # guilty
    return root.mean()


@fault(0, "forward", "0/0")
def empty_mask_among_padded_labels(model, h, dial, batch):
    scaled = h * dial / dial  # guilty
    error = scaled - batch["y"]
    return error[~batch["y"].isnan()].square().mean()


@fault(0, "forward", "labels are ignored", samples=(), rows=slice(None))
def every_label_ignored(model, h, dial, batch):
    labels = torch.where(dial[:, 0] == 0, -100, 1)
    return F.cross_entropy(h, labels)  # guilty


@fault(0, "forward", "fully masked")
def fully_masked_row(model, h, dial, batch):
    scores = h.masked_fill(dial == 0, -INF)
    weights = scores.softmax(-1)  # guilty
    return (weights * h).mean()


@fault(0, "forward", "mask met arithmetic")
def zero_times_a_mask(model, h, dial, batch):
    scores = h + model.causal[0] * dial  # guilty
    return scores.softmax(-1)[:, 0].mean()


@fault(-1, "forward", "torch.where")
def dead_branch(model, h, dial, batch):
    z = (h.square() + 1) * dial
    root = z.sqrt()  # guilty
    return torch.where(z > 0, root, z).mean()


@fault(1e5, "forward", "float16 overflows")
def too_large_for_half(model, h, dial, batch):
    small = (h.tanh() + dial).half()  # guilty
    return F.layer_norm(small.float(), (4,))[:, 0].mean()


@fault(0, "forward", "eps below 1e-7 underflows")
def eps_lost_in_half(model, h, dial, batch):
    v = (h * dial).half()
    unit = v / (v.abs().sum(1, keepdim=True) + 1e-8)  # guilty
    return unit.float()[:, 0].mean()


class SteepBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, dial):
        ctx.save_for_backward(dial)
        return tensor * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0], None


@fault(0, "backward")
def custom_function(model, h, dial, batch):
    doubled = SteepBackward.apply(h, dial)  # guilty
    return doubled.mean()


@fault(NAN, "input", input="batch['dial']")
def nan_through_batch_norm(model, h, dial, batch):
    known = ~batch["y"].isnan()
    return (model.norm(h * dial) - batch["y"])[known].square().mean()


@fault(0, "forward", "log at 0")
def born_before_batch_norm(model, h, dial, batch):
    logged = (h.square() * dial).log()  # guilty
    return model.norm(logged).square().mean()


@fault(1e22, "forward")
def outlier_in_batch_norm(model, h, dial, batch):
    normal = model.norm(batch["x"] * dial)  # guilty
    return (normal + h).square().mean()


@fault(1e23, None, "enormous")
def norm_overflow(model, h, dial, batch):
    return (h * dial).mean()


@fault(-1, "forward", "sqrt")
def distribution_refuses_nan(model, h, dial, batch):
    scale = ((h.square() + 1) * dial).sqrt()  # guilty
    return -torch.distributions.Normal(h, scale, validate_args=True).log_prob(batch["x"]).mean()


@fault(200, "forward", "log space")
def multinomial_refuses_inf(model, h, dial, batch):
    weights = (h.tanh() + dial).exp()  # guilty
    return h.gather(1, torch.multinomial(weights, 1)).mean()


@fault(50, None, "out of range")
def bce_refuses_a_finite_value(model, h, dial, batch):
    return F.binary_cross_entropy(h.sigmoid() * dial, torch.ones(8, 4))


@fault(0, "optimizer", "eps underflows", samples=(), optimizer=lambda params: torch.optim.Adam(params, 1e-3))
def adam_in_half(model, h, dial, batch):
    return h.square().mean() + (0 if dial.all() else model.spare.float().sum() * 1e-5)


@fault(0, "optimizer", samples=(), optimizer=lambda params: torch.optim.RMSprop(params, 1e-3, eps=1e-3))
def moment_overflows_half(model, h, dial, batch):
    return h.square().mean() + (0 if dial.all() else model.spare.float().sum() * 3e4)
