"""The user's side of a long run: a model, a loop, and what may happen to them between two steps."""

import copy
import io
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

from harness.job import NAN, OPTIMIZERS, Plant, batch_for

LOWERING = 0.01  # more than any schedule here lowers the rate


def seed(number):
    torch.default_generator.manual_seed(number)


def make_batch(index, fault=None):
    batch = batch_for(index, None if fault in ("error", "spike") else fault)
    batch["spread"] = torch.full((6,), -1.0 if fault == "error" else 1.0)
    if fault == "spike":
        batch["y"][3, 0] = 1e12
    return batch


class Bank(nn.Module):
    """Remembers its latest inputs' means in a plain attribute, and adds the oldest and the newest."""

    def __init__(self, setup):
        super().__init__()
        self.kind, self.length = setup.bank, setup.bank_length
        self.fill(torch.zeros(self.length, 6))

    def fill(self, rows):
        rows = rows.clone()
        self.entries = rows if self.kind == "tensor" else [row.clone() for row in rows]
        if self.kind == "deque":
            self.entries = deque(self.entries, self.length)

    def rows(self):
        return self.entries.clone() if self.kind == "tensor" else torch.stack(list(self.entries))

    def forward(self, hidden):
        out = hidden + 0.1 * (self.entries[0] + self.entries[-1])
        if self.training:
            mean = hidden.detach().mean(0)
            if self.kind == "tensor":
                self.entries = torch.cat([self.entries[1:], mean[None]])
            else:
                self.entries.append(mean)
                if self.kind == "list":
                    del self.entries[0]
        return out


def block(inputs, setup):
    return nn.Sequential(nn.Linear(inputs, 6), nn.BatchNorm1d(6), nn.Tanh(), Bank(setup))


class Model(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.blocks, self.head = nn.Sequential(block(4, setup)), nn.Linear(6, 2)
        self.shift, self.points = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))
        self.added = nn.ParameterList()
        self.register_buffer("best", torch.zeros(1))

    def forward(self, batch):
        out = self.head(F.dropout(self.blocks(batch["x"]), 0.1, self.training))
        loss = F.mse_loss(out + Plant.apply(self.shift, batch["plant"].max()), batch["y"])
        if batch["spread"][0] < 0:
            torch.distributions.Normal(0.0, batch["spread"], validate_args=True)
        return loss + batch["offset"].sum() + sum(each.square().mean() for each in (self.points, *self.added))


class Training:
    """The objects of a run. ``changes`` are the calls that would give fresh ones the same structure."""

    def __init__(self, plan):
        seed(0)
        self.plan, self.setup, self.changes = plan, plan.setup, []
        self.model = Model(plan.setup)
        self.optimizer = OPTIMIZERS[self.setup.optimizer](self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", 2.0**8, growth_interval=9, enabled=self.setup.scaler)
        self.schedulers, self.bad_updates_to_come = [], 0
        if self.setup.scheduler:
            self.schedulers.append(torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999))

    # Parts of a step

    def backward(self, loss):
        self.scaler.scale(loss / self.setup.accumulate).backward()

    def clip(self):
        parameters = list(self.model.parameters())
        if self.setup.clip:
            self.scaler.unscale_(self.optimizer)
        if self.setup.clip == "by hand":
            for parameter in parameters:
                parameter.grad.data.clamp_(-1, 1)
        if self.setup.clip == "value":
            nn.utils.clip_grad_value_(parameters, 0.3)
        elif self.setup.clip:
            nn.utils.clip_grad_norm_(parameters, 0.5)

    def step_schedulers(self):
        for scheduler in self.schedulers:
            scheduler.step()

    # Changes

    def add_scheduler(self):
        self.schedulers.append(torch.optim.lr_scheduler.StepLR(self.optimizer, 10, 0.98))

    def lower_rate(self):
        self.optimizer.param_groups[0]["lr"] *= LOWERING

    def add_group(self):
        self.model.added.append(torch.ones(3))
        self.optimizer.add_param_group({"params": [self.model.added[-1]], "lr": 0.003})

    def add_parameter(self):
        self.model.added.append(torch.ones(3))
        self.optimizer.param_groups[0]["params"].append(self.model.added[-1])

    def add_module(self):
        self.model.blocks.append(block(6, self.setup))
        self.optimizer.add_param_group({"params": self.model.blocks[-1].parameters()})

    def replace_head(self):
        old, self.model.head = self.model.head, nn.Linear(6, 2)
        successors = dict(zip(old.parameters(), self.model.head.parameters(), strict=True))
        group = self.optimizer.param_groups[0]
        group["params"] = [successors.get(each, each) for each in group["params"]]
        for parameter in successors:
            self.optimizer.state.pop(parameter, None)

    def resize_parameter(self):
        points = self.model.points
        points.data, points.grad = torch.cat([points.data, torch.ones(1)]), None
        self.optimizer.state.pop(points, None)

    def list_parameter_twice(self):
        self.optimizer.param_groups[0]["params"].append(self.model.shift)

    # Work between steps

    def evaluate_averaged_weights(self):
        own = copy.deepcopy(self.model.state_dict())
        averaged = {name: 0.9 * each.detach() for name, each in self.model.named_parameters()}
        self.model.load_state_dict(own | averaged)
        with torch.no_grad():
            self.model.eval()(make_batch(0))
        self.model.train().load_state_dict(own)

    def forward_without_step(self, fault):
        for index in range(3):
            self.model(make_batch(index, fault))

    def mark_best(self):
        """A NaN that is meant, if the plan says so by ``exempt``. Otherwise nothing."""
        if "exempt" in self.plan.options:
            self.model.best.fill_(NAN)

    # Faults in the state. They go to the newest block, which may have been added during the run

    def poison(self, what):
        linear, norm, *_ = self.model.blocks[-1]
        if what == "weight":
            linear.weight.data[0, 0] = NAN
        elif what == "buffer":
            norm.running_var[0] = NAN
        elif what == "optimizer state":
            for name, moment in self.optimizer.state.get(linear.weight, {}).items():
                if name != "step":
                    moment[0, 0] = NAN
        else:
            self._poison_in_next_update(linear.weight)

    def _poison_in_next_update(self, weight):
        def hook(optimizer, *_):
            # A scaler calls a fused optimizer after an overflow too, and that makes no update.
            if self.bad_updates_to_come and not getattr(optimizer, "found_inf", False):
                self.bad_updates_to_come -= 1
                weight.data[0, 0] = NAN

        self.bad_updates_to_come += 1
        self.optimizer.register_step_post_hook(hook)

    def wreck(self):
        for parameter in self.model.head.parameters():
            parameter.data.fill_(1e19)

    # Saving

    def banks(self):
        return {name: each for name, each in self.model.named_modules() if isinstance(each, Bank)}

    def save(self):
        parts = [self.model, self.optimizer, self.scaler, *self.schedulers]
        states = [part.state_dict() for part in parts]  # first: it undoes a bad batch that had no step
        banks = [bank.rows() for bank in self.banks().values()]
        torch.save((states, banks), file := io.BytesIO())
        return file.getvalue()

    def load(self, saved):
        states, banks = torch.load(io.BytesIO(saved))
        for part, state in zip(
            [self.model, self.optimizer, self.scaler, *self.schedulers], states, strict=True
        ):
            part.load_state_dict(state)
        for bank, rows in zip(self.banks().values(), banks, strict=True):
            bank.fill(rows)

    def take_structure_of(self, other):
        for name in other.changes:
            self.change(name)

    def change(self, name):
        seed(len(self.changes))
        self.changes.append(name)
        getattr(self, name)()
