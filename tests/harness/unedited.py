"""Loops as people write them, which know of no guard. Each returns what it has trained."""

import copy
import gc
import io
import os
import pickle

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

from harness.job import flatten

STEPS = 6


def net(seed=0, outputs=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, outputs))


def batches(bad=(), left_out=()):
    """Row 3 of those in ``bad`` holds a NaN, on the last rank."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    generator = torch.Generator().manual_seed(rank)
    made = [torch.randn(8, 4, generator=generator) for _ in range(STEPS)]
    pairs = [(x, x.sum(1, keepdim=True)) for x in made]
    for index in bad if rank == size - 1 else ():
        made[index][3, 1] = torch.nan
    return [pair for index, pair in enumerate(pairs) if index not in left_out]


def state(*things):
    return flatten([each.state_dict() if hasattr(each, "state_dict") else each for each in things])


def fit(model, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return state(model, optimizer)


def plain(**data):
    model = net()
    return fit(model, AdamW(model.parameters()), batches(**data))


def two_models_one_optimizer(**data):
    encoder, head = net(outputs=4), net(1)
    optimizer = Adam([{"params": encoder.parameters()}, {"params": head.parameters(), "lr": 0.1}])
    for x, y in batches(**data):
        mse_loss(head(encoder(x)), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return state(encoder, head, optimizer)


def one_model_two_optimizers(**data):
    model = net()
    optimizers = SGD(model[:2].parameters(), 0.1, momentum=0.9), Adam(model[2:].parameters())
    for x, y in batches(**data):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return state(model, *optimizers)


def _adversarial(scalers, data):
    maker, critic = net(outputs=4), net(1)
    of_maker, of_critic = Adam(maker.parameters()), Adam(critic.parameters())
    for x, _ in data:
        fake = maker(x)
        of_critic.zero_grad()
        scalers[0].scale(critic(fake.detach()).mean() - critic(x).square().mean()).backward()
        scalers[0].step(of_critic)
        of_maker.zero_grad()
        scalers[-1].scale(-critic(fake).square().mean()).backward()
        scalers[-1].step(of_maker)
        for scaler in scalers:
            scaler.update()
    return state(maker, critic, of_maker, of_critic, *scalers)


def gan(**data):
    return _adversarial([GradScaler("cpu", enabled=False)], batches(**data))


def gan_with_one_scaler(**data):
    return _adversarial([GradScaler("cpu")], batches(**data))


def gan_with_two_scalers(**data):
    return _adversarial([GradScaler("cpu"), GradScaler("cpu", 1024.0)], batches(**data))


def scaled(**data):
    """Its first scale is too large, so it has routine overflows too."""
    model = net()
    optimizer, scaler = AdamW(model.parameters()), GradScaler("cpu", 2.0**16)
    for x, y in batches(**data):
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return state(model, optimizer, scaler)


def new_scaler_each_epoch(**data):
    model = net()
    optimizer, made = Adam(model.parameters()), batches(**data)
    for epoch in made[:-1], made[-1:]:
        scaler = GradScaler("cpu")
        for x, y in epoch:
            optimizer.zero_grad()
            scaler.scale(mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    return state(model, optimizer)


def unused_scaler(**data):
    _scaler = GradScaler("cpu")
    return plain(**data)


def closure(**data):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(**data):

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            loss = mse_loss(model(x), y)
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return state(model, optimizer)


def no_module(**data):
    weight = torch.ones(4, 1, requires_grad=True)
    optimizer = Adam([weight])
    for x, y in batches(**data):
        optimizer.zero_grad()
        mse_loss(x @ weight, y).backward()
        optimizer.step()
    return state(weight, optimizer)


def no_backward(**data):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(**data):
        gradients = torch.autograd.grad(mse_loss(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return state(model, optimizer)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net()
        self.optimizer = Adam(self.parameters())

    def learn(self, x, y):
        self.optimizer.zero_grad()
        mse_loss(self.body(x), y).backward()
        self.optimizer.step()


def by_a_method(**data):
    agent = Agent()
    for x, y in batches(**data):
        agent.learn(x, y)
    return state(agent, agent.optimizer)


def by_calling_forward(**data):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(**data):
        optimizer.zero_grad()
        mse_loss(model.forward(x), y).backward()
        optimizer.step()
    return state(model, optimizer)


def with_a_teacher(**data):
    student, teacher = net(), net(1).requires_grad_(False)
    optimizer = Adam(student.parameters())
    for x, _ in batches(**data):
        with torch.no_grad():
            target = teacher(x)
        optimizer.zero_grad()
        mse_loss(student(x), target).backward()
        optimizer.step()
    return state(student, teacher, optimizer)


def lazy(**data):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1))
    return fit(model, Adam(model.parameters()), batches(**data))


def checkpointed(**data):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(**data):
        optimizer.zero_grad()
        mse_loss(checkpoint(model[3], model[:3](x), use_reentrant=True), y).backward()
        optimizer.step()
    return state(model, optimizer)


def evaluated_and_resumed_first(**data):
    model = net()
    optimizer = Adam(model.parameters())
    with torch.no_grad():
        model.eval()(torch.ones(2, 4))
    model.load_state_dict(net(1).state_dict())
    optimizer.load_state_dict(Adam(model.parameters(), 0.1).state_dict())
    return fit(model.train(), optimizer, batches(**data))


def two_stages(**data):
    model, made = net(), batches(**data)
    fit(model, SGD(model[3].parameters(), 0.1), made[:-1])
    return fit(model, Adam(model.parameters()), made[-1:])


def copied(**data):
    model = net()
    both = copy.deepcopy((model, Adam(model.parameters())))
    return fit(*pickle.loads(pickle.dumps(both)), batches(**data))


def saved_whole(**data):
    model = net()
    fit(model, optimizer := Adam(model.parameters()), batches(**data))
    torch.save((model, optimizer), file := io.BytesIO())
    assert b"nanguard" not in file.getvalue()
    return state(model)


def scripted_afterwards(**data):
    model = net()
    fit(model, Adam(model.parameters()), batches(**data))
    return state(torch.jit.script(model), torch.jit.trace(model.eval(), torch.ones(2, 4)))


def frozen_heap(**data):
    model = net()
    optimizer = Adam(model.parameters())
    gc.freeze()
    try:
        return fit(model, optimizer, batches(**data))
    finally:
        gc.unfreeze()


def kept_step(**data):
    model = net()
    step = (optimizer := Adam(model.parameters())).step
    for x, y in batches(**data):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        step()
    return state(model, optimizer)


class Lookahead(torch.optim.Optimizer):
    """Like many a wrapper, it never initialises its base class."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, {}, {}
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))


def wrapped_optimizer(**data):
    model = net()
    return fit(model, Lookahead(Adam(model.parameters())), batches(**data))


class InitialisedLookahead(Lookahead):
    """torch calls its step hooks for this wrapper too."""

    def __init__(self, inner):
        torch.optim.Optimizer.__init__(self, inner.param_groups, {})
        super().__init__(inner)


def initialised_wrapper(**data):
    model = net()
    return fit(model, InitialisedLookahead(Adam(model.parameters())), batches(**data))


def by_keywords(**data):
    model = net()
    optimizer, scaler = Adam(params=model.parameters()), GradScaler("cpu")
    for x, y in batches(**data):
        optimizer.zero_grad(set_to_none=True)
        torch.autograd.backward(tensors=scaler.scale(outputs=mse_loss(model(x), y)))
        scaler.unscale_(optimizer=optimizer)
        scaler.step(optimizer=optimizer)
        scaler.update()
    return state(model, optimizer, scaler)


def wrapped_optimizer_scaled(**data):
    model = net()
    optimizer, scaler = Lookahead(Adam(model.parameters())), GradScaler("cpu")
    for x, y in batches(**data):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return state(model, optimizer, scaler)


def only_one_is_scaled(**data):
    first, second = net(), net(1)
    scaled, unscaled, scaler = Adam(first.parameters()), Adam(second.parameters()), GradScaler("cpu")
    for x, y in batches(**data):
        first.zero_grad()
        second.zero_grad()
        mse_loss(second(x), y).backward()
        scaler.scale(mse_loss(first(x), y)).backward()
        unscaled.step()
        scaler.step(scaled)
        scaler.update()
    return state(first, second, scaled, unscaled, scaler)


def inner_loop(**data):
    """Each step makes an optimizer of its own between forward and backward, to fit a latent."""
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(**data):
        optimizer.zero_grad()
        out, shift = model(x), torch.zeros(1, requires_grad=True)
        inner = SGD([shift], 0.1)
        (shift - 1).square().sum().backward()
        inner.step()
        mse_loss(out + shift.detach(), y).backward()
        optimizer.step()
    return state(model, optimizer)


def stepping_in_backward(**data):
    model = net()
    optimizers = {parameter: Adam([parameter]) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in batches(**data):
        mse_loss(model(x), y).backward()
    return state(model, *optimizers.values())


def scheduled(**data):
    model = net()
    optimizer = Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    for batch in batches(**data):
        fit(model, optimizer, [batch])
        scheduler.step()
    return state(model, optimizer.state_dict()["state"])


def scripted(**data):
    model = torch.jit.script(net())
    with torch.jit.optimized_execution(False):  # Optimized, a process's first run rounds unlike its second.
        return fit(model, Adam(model.parameters()), batches(**data))


class Improviser(nn.Module):
    """Its forward makes a module, slices another and rebinds a buffer, all of which dynamo must trace."""

    def __init__(self):
        super().__init__()
        self.body = net()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return self.body[3](nn.Tanh()(self.body[:2](x)))


def compiled_whole(**data):
    model = Improviser()
    whole = torch.compile(model, backend="eager", fullgraph=True)
    return fit(whole, Adam(model.parameters()), batches(**data))


def compiled(**data):
    model = net()
    return fit(torch.compile(model, backend="aot_eager"), Adam(model.parameters()), batches(**data))
