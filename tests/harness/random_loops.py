"""Random training loops, and two ways to run one: under the guard, and under an oracle of its own."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn

import nanguard

from harness.job import OPTIMIZERS, Net, batch_for, flatten


@dataclass(frozen=True)
class Program:
    optimizers: list  # each trains one part of the model
    has_norms: bool
    has_scaler: bool
    diagnose: bool
    actions: list  # the name of a method of ``Run``, and its arguments


@st.composite
def programs(draw, ranks=1):
    optimizers = draw(st.lists(st.sampled_from(["sgd", "adamw", "fused_adamw"]), min_size=1, max_size=3))
    has_norms, has_scaler, diagnose = draw(st.booleans()), draw(st.booleans()), draw(st.integers(0, 5)) == 5
    part, rank = st.integers(0, len(optimizers) - 1), st.integers(0, ranks - 1)
    parts = st.lists(part, min_size=1, unique=True)
    # An input that poisons BatchNorm in a backward that the loop then discards is for an audit to find.
    faults = ["nan", "posinf", "loss", *["input"] * (not has_norms), *["overflow"] * (not has_scaler)]
    fault = st.sampled_from([None] * 8 + faults)

    def action(name, *arguments):
        return st.tuples(st.just(name), *arguments)

    backward = action("backward", parts, fault, rank)
    zero = action("zero", part, st.sampled_from(["optimizer", "in place", "module"]))
    way = st.sampled_from(["in place", "data", "replace"])
    edit = action("edit", part, way, st.sampled_from([0.5, 0.5, math.nan, math.inf]), rank)
    aside = st.one_of(
        action("saliency", part, fault, rank), action("evaluate", part, rank), action("log_norm", part, rank)
    )
    anything = st.one_of(backward, backward, zero, edit, aside, action("backward_alone", part, fault, rank))
    clip = action("clip", parts, st.sampled_from(["norm", "value"]))
    actions = []
    for _ in range(draw(st.integers(1, 5))):
        actions += draw(st.lists(action("add_parameter", part), max_size=1))
        actions += draw(st.lists(anything, max_size=3))
        # Zeros that the update itself meets may be a hand-written clip's. There the guard goes by the loss.
        actions += draw(st.lists(action("zero", part, st.just("by hand")), max_size=1))
        everyone = list(range(len(optimizers)))
        actions += [("backward", everyone, draw(fault), draw(rank))]
        actions += draw(st.lists(st.one_of(edit, aside, *[zero, backward] * (not has_scaler)), max_size=2))
        actions += [("unscale",), *draw(st.lists(st.one_of(clip, clip, edit), max_size=2))]
        actions += [("step", draw(st.permutations(everyone)) if has_scaler else draw(parts))]
        if has_scaler or draw(st.booleans()):
            actions += [("zero", each, "optimizer") for each in everyone]
    return Program(optimizers, has_norms, has_scaler, diagnose, actions)


class Part(Net):
    def __init__(self, norm):
        super().__init__(norm)
        self.added = nn.ParameterList()

    def forward(self, batch):
        return super().forward(batch) + sum(each.square().sum() for each in self.added)


class Run:
    """What the user's loop does."""

    def __init__(self, program):
        torch.manual_seed(0)
        self.rank, self.batches, self.updates = dist.get_rank() if dist.is_initialized() else 0, 0, []
        self.parts = nn.ModuleList(Part(program.has_norms) for _ in program.optimizers)
        self.wrapped = self.parts
        if dist.is_initialized():
            ddp = nn.parallel.DistributedDataParallel
            self.wrapped = nn.ModuleList(ddp(part, broadcast_buffers=False) for part in self.parts)
        pairs = zip(program.optimizers, self.parts, strict=True)
        self.optimizers = [OPTIMIZERS[name](part.parameters()) for name, part in pairs]
        self.scaler = torch.amp.GradScaler("cpu", 2.0**12, enabled=program.has_scaler)

    def go(self, program):
        for name, *arguments in program.actions:
            getattr(self, name)(*arguments)
        pairs = zip(self.parts, self.optimizers, strict=True)
        states = [optimizer.state.get(p, {}) for part, optimizer in pairs for p in part.parameters()]
        states = [each if each.get("step", 1) else {} for each in states]  # an overflow starts a fused state
        found = flatten([self.parts.state_dict(), states, self.scaler.get_scale(), self.updates])
        return {key: value + 0 for key, value in found.items()}  # which makes -0.0 into 0.0

    def batch(self, fault, rank):
        self.batches += 1
        return batch_for(self.batches, fault if rank == self.rank else None, self.rank)

    def loss(self, parts, batch):
        return sum(self.wrapped[part](batch) for part in parts)

    def gradients(self, parts):
        return [p.grad for part in parts for p in self.parts[part].parameters() if p.grad is not None]

    def backward(self, parts, fault, rank):
        self.scaler.scale(self.loss(parts, self.batch(fault, rank))).backward()

    def backward_alone(self, part, fault, rank):
        if rank == self.rank:
            with getattr(self.wrapped[part], "no_sync", nullcontext)():
                self.backward([part], fault, rank)

    def saliency(self, part, fault, rank):
        if rank == self.rank:
            batch = self.batch(fault, rank)
            batch["x"].requires_grad_()
            torch.autograd.grad(self.parts[part].eval()(batch), batch["x"])
            self.parts[part].train()

    def evaluate(self, part, rank):
        if rank == self.rank:
            with torch.no_grad():
                self.parts[part].eval()(self.batch("input", rank))
            self.parts[part].train()

    def log_norm(self, part, rank):
        if rank == self.rank:
            nn.utils.get_total_norm(self.gradients([part]))

    def zero(self, part, way):
        if way == "by hand":
            for gradient in self.gradients([part]):
                gradient.zero_()
        else:
            (self.parts if way == "module" else self.optimizers)[part].zero_grad(way != "in place")

    def edit(self, part, way, factor, rank):
        parameter = list(self.parts[part].parameters())[-1]
        if parameter.grad is not None and (rank == self.rank or math.isfinite(factor)):
            if way == "replace":
                parameter.grad = parameter.grad * factor
            else:
                (parameter.grad.data if way == "data" else parameter.grad).mul_(factor)

    def add_parameter(self, part):
        self.parts[part].added.append(torch.ones(2))
        self.optimizers[part].add_param_group({"params": [self.parts[part].added[-1]]})

    def unscale(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def clip(self, parts, way):
        if parameters := [p for part in parts for p in self.parts[part].parameters() if p.grad is not None]:
            (nn.utils.clip_grad_norm_ if way == "norm" else nn.utils.clip_grad_value_)(parameters, 0.3)


class Guarded(Run):
    def __init__(self, program):
        super().__init__(program)
        self.guard = nanguard.protect(self.wrapped, self.optimizers, self.scaler, diagnose=program.diagnose)
        self.loss = self.guard.watch(self.loss)

    def step(self, parts):
        for part in parts:
            self.scaler.step(self.optimizers[part])
            self.updates.append(not self.guard.step_was_skipped)
        self.scaler.update()


class Oracle(Run):
    """Leaves out each update for which a loss, or a gradient before clipping, was bad on any rank."""

    def __init__(self, program):
        super().__init__(program)
        self.bad_loss, self.bad_gradients = set(), set()
        self.buffers, self.has_stepped = {}, True

    def save_buffers(self, part):
        self.buffers[part] = [buffer.clone() for buffer in self.parts[part].buffers()]

    def batch(self, fault, rank):
        if self.has_stepped and torch.is_grad_enabled():
            self.has_stepped = False
            for part in range(len(self.parts)):
                self.save_buffers(part)
        return super().batch(fault, rank)

    def loss(self, parts, batch):
        loss = super().loss(parts, batch)
        self.bad_loss.update(() if loss.isfinite() else parts)
        return loss

    def inspect(self, parts):
        if not sum(gradient.square().sum() for gradient in self.gradients(parts)) < math.inf:
            self.bad_gradients.update(part for part in parts if self.gradients([part]))
            # Unless a scaler may need to see it, the fault spreads no further.
            if not self.scaler.is_enabled() or self.bad_loss.intersection(parts):
                for gradient in self.gradients(parts):
                    gradient.zero_()

    def log_norm(self, part, rank):
        if rank == self.rank:
            self.inspect([part])

    def forget(self, part):
        self.bad_loss.discard(part)
        self.bad_gradients.discard(part)

    def zero(self, part, way):
        super().zero(part, way)
        self.forget(part)

    def clip(self, parts, way):
        for together in [parts] if way == "norm" else [[part] for part in parts]:
            self.inspect(together)
        super().clip(parts, way)

    def step(self, parts):
        has_overflowed = False
        for part in parts:
            self.inspect([part])
            bad = torch.tensor([part in self.bad_loss, part in self.bad_gradients], dtype=torch.int32)
            if dist.is_initialized():
                dist.all_reduce(bad)
            self.updates.append(not bad.any().item())
            if not bad.any():
                self.scaler.step(self.optimizers[part])
            elif self.scaler.is_enabled() and not bad[0]:
                has_overflowed = True
            else:
                super().zero(part, "by hand")
                for buffer, before in zip(self.parts[part].buffers(), self.buffers[part], strict=True):
                    buffer.copy_(before)
            self.forget(part)
            self.save_buffers(part)
        self.has_stepped = True
        self.scaler.update(self.scaler.get_scale() * (0.5 if has_overflowed else 1.0))
