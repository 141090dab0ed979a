"""Healthy and sick training runs. Each function takes a seed and returns a new ``Run``."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: list
    loss: Callable  # of one batch's tensors
    score: Callable  # the final loss, on held-out data
    corrupt: Collection = ()  # steps
    schedule: Callable = lambda step: 1.0


def cosine(warm_up, steps):
    return lambda step: min((step + 1) / warm_up, 1) * math.cos(math.pi / 2 * step / steps) ** 2


class Half(nn.Module):
    """Rounds and overflows as float16 does, without its slow kernels on a CPU."""

    def forward(self, x):
        return x.half().float()


def perceptron(outputs=1, activation=nn.ReLU, depth=2):
    hidden = [each for width in (10, *[32] * (depth - 1)) for each in (nn.Linear(width, 32), activation())]
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


def samples(rows, noise=0.1):
    """Predicting zero scores 1."""
    x = torch.randn(rows, 10)
    y = x[:, :3].sum(1) + x[:, 3] * x[:, 4]
    return x, (y / 2 + noise * torch.randn(rows))[:, None]


def regression(seed, steps=400, make=perceptron, optimizer=None, noise=0.1, unit=1.0, **more):
    torch.manual_seed(seed)
    model, (x, y) = make(), samples(1000, noise=0)
    return Run(
        model,
        (optimizer or partial(torch.optim.Adam, lr=0.01))(model.parameters()),
        [samples(32, noise) for _ in range(steps)],
        lambda x, y: F.mse_loss(model(x), y),
        lambda: F.mse_loss(model(x) / unit, y),
        **more,
    )


def relabelled(run, change):
    run.batches = [(x, change(step, y)) for step, (x, y) in enumerate(run.batches)]
    return run


# Healthy


def rare_class(seed):
    """One positive in 50 batches, weighted by 200. The score is the balanced error."""
    run = regression(seed, 500)
    run.batches = [(x, torch.zeros(32, 1)) for x, _ in run.batches]
    for x, y in run.batches[49::50]:
        x[0] += 2
        y[0] = 1
    x, weight = torch.randn(1000, 10), torch.tensor(200.0)
    run.loss = lambda x, y: F.binary_cross_entropy_with_logits(run.model(x), y, pos_weight=weight)
    run.score = lambda: ((run.model(x) > 0).float().mean() + (run.model(x + 2) <= 0).float().mean()) / 2
    return run


def sparse_rewards(seed):
    """REINFORCE, where one arm of four pays, and seldom. The score is the chance of pulling another."""
    run = regression(seed, 500, partial(perceptron, 4, nn.Tanh))
    run.batches = [(x, torch.rand(32) < 0.002, torch.rand(32, 4)) for x, _ in run.batches]

    def loss(x, pays, draws):
        logs = run.model(x).log_softmax(1)
        arms = (logs.detach() - (-draws.log()).log()).argmax(1)
        return -(10 * (pays & (arms == 0)) * logs[:, 0]).mean() + 1e-4 * (logs.exp() * logs).sum(1).mean()

    x = torch.randn(1000, 10)
    run.loss, run.score = loss, lambda: 1 - run.model(x).softmax(1)[:, 0].mean()
    return run


def heavy_tails(seed):
    return relabelled(regression(seed), lambda step, y: y * (1.5 * torch.randn_like(y) - 1.125).exp())


def growing_gradients(seed):
    """A deep net grows into targets of a million, and its gradients grow with it."""
    run = regression(seed, 500, partial(perceptron, depth=4), unit=1e6)
    return relabelled(run, lambda step, y: 1e6 * y)


def new_units(seed):
    run = regression(seed, 700, optimizer=partial(torch.optim.Adam, lr=0.03), unit=3000.0)
    return relabelled(run, lambda step, y: y if step < 200 else 3000 * y)


def normalised(seed, change):
    """A regression with BatchNorm on its inputs and in its first layer. ``change`` maps the inputs."""
    layers = partial(nn.Linear, 10, 32), partial(nn.BatchNorm1d, 32), nn.ReLU, partial(nn.Linear, 32, 1)
    run = regression(seed, make=lambda: nn.Sequential(nn.BatchNorm1d(10), *(layer() for layer in layers)))
    run.batches = [(change(x), y) for x, y in run.batches]
    x, y = samples(1000, noise=0)
    run.score = lambda: F.mse_loss(run.model.eval()(change(x)), y)
    return run


def raw_units(seed):
    """The columns' scales run from 0.001 to a million, and their means are ten times that."""
    return normalised(seed, lambda x: (x + 10) * torch.logspace(-3, 6, 10))


def skewed_columns(seed):
    """Five columns that do not matter are log-normal, like incomes."""
    return normalised(seed, lambda x: torch.cat([x[:, :5], (1.5 * x[:, 5:]).exp()], 1))


# Sick


def missing_value_mark(seed):
    run = normalised(seed, torch.clone)
    run.batches[380][0][0, 0], run.corrupt = -9999, {380}
    return run


def bad_labels(seed, corrupt, label=1e9, rows=1):
    run = regression(seed, corrupt=set(corrupt))
    for step in corrupt:
        run.batches[step][1][:rows] = label
    return run


def sgd_too_fast(seed, rate=0.5, activation=nn.Tanh, warm_up=250):
    optimizer = partial(torch.optim.SGD, lr=rate, momentum=0.9)
    return regression(seed, 900, partial(perceptron, 1, activation), optimizer, schedule=cosine(warm_up, 900))


def rate_jumps(seed):
    """A slip in the schedule multiplies Adam's rate by 1000 from step 250."""
    optimizer = partial(torch.optim.Adam, lr=0.003)
    return regression(seed, 1200, optimizer=optimizer, schedule=lambda step: 1 if step < 250 else 1000)


def float16_creep(seed):
    """A LayerNorm hides the activations' growth from the loss."""

    def make():
        trunk = perceptron(32, lambda: nn.Sequential(Half(), nn.ReLU()), depth=3)
        return nn.Sequential(trunk, Half(), nn.LayerNorm(32), nn.Linear(32, 1))

    return regression(seed, 900, make, partial(torch.optim.Adam, lr=0.5), 0.5, schedule=cosine(20, 900))


# A language model

CONTEXT, WIDTH, HEADS = 32, 48, 3


@cache
def text():
    """Python's language reference, as ``help`` shows it: the part to train on, and the part held out."""
    words = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    characters = torch.tensor(list(words.encode("ascii", "ignore")))
    return characters[:-20_000], characters[-20_000:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge, self.rounded = nn.Linear(WIDTH, WIDTH), Half()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.merge(attended)
        return self.rounded(x + self.mlp(x))


class Transformer(nn.Module):
    """Of characters, with a residual stream in float16."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, windows, weights):
        logits = self.body(self.tokens(windows[:, :-1]) + self.positions)
        losses = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
        return (weights * losses.view(-1, CONTEXT).mean(1)).mean()


def language_model(seed, rate=0.01, corrupt=(), steps=600, warm_up=50):
    """In a corrupt batch, one sequence has a weight of 1e9. The score is in nats a character."""
    torch.manual_seed(seed)
    model, (training, held_out) = Transformer(), (part.unfold(0, CONTEXT + 1, 1) for part in text())
    batches = [(training[torch.randint(len(training), (8,))], torch.ones(8)) for _ in range(steps)]
    for step in corrupt:
        batches[step][1][0] = 1e9
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    score = partial(model, held_out[::64], 1.0)
    return Run(model, optimizer, batches, model, score, set(corrupt), cosine(warm_up, steps))


HEALTHY = {
    "rare class": rare_class,
    "sparse rewards": sparse_rewards,
    "heavy tails": heavy_tails,
    "growing gradients": growing_gradients,
    "units change by 3000": new_units,
    "BatchNorm, raw units": raw_units,
    "BatchNorm, skewed columns": skewed_columns,
    "transformer": language_model,
}
SICK = {
    "three labels of 1e9": partial(bad_labels, corrupt=(110, 180, 300)),
    "one in the fourth step": partial(bad_labels, corrupt=[3]),
    "one in the first step": partial(bad_labels, corrupt=[0]),
    "a burst of 40": partial(bad_labels, corrupt=range(330, 370), rows=32),
    "three labels of 999": partial(bad_labels, corrupt=(110, 180, 300), label=999),
    "BatchNorm, an input of -9999": missing_value_mark,
    "SGD too fast": sgd_too_fast,
    "the same, with ReLUs": partial(sgd_too_fast, activation=nn.ReLU),
    "Adam's rate jumps": rate_jumps,
    "float16 creep": float16_creep,
    "transformer, weights of 1e9": partial(language_model, corrupt=(30, 150, 151, 400)),
    "transformer, rate 0.3": partial(language_model, rate=0.3),
    "transformer, rate 3": partial(language_model, rate=3.0, warm_up=200),
}
