"""What it costs to explain a bad step, and the share of a run that goes to it."""

import statistics
from itertools import pairwise

import torch
from timing import now
from torch import nn
from work import TinyPolicy, build

import nanguard
from nanguard._diagnosis.diagnoser import Diagnoser

ROWS, TOKENS, GUILTY_ROW = 8, 16, 5
FAULTS = {"input": torch.nan, "forward": -1.0, "backward": 0.0}


def narrow_llama():
    """So narrow that Python is the cost, as it is on a GPU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=24, use_cache=False, **sizes))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()


MODELS = {"24-layer Llama of width 64": narrow_llama, "distilgpt2": distilgpt2}


class WithFault(nn.Module):
    """A language model with a root before its first layer and one after its last, which ``dial`` can spoil.

    A negative dial fails in the first root's forward, and 0 in the last one's backward. Either NaN then
    passes through every layer.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, dial):
        embedded = self.model.get_input_embeddings()(ids)
        embedded = embedded * torch.where(dial == 0, 1.0, dial).sqrt()
        logits = self.model(inputs_embeds=embedded).logits
        spread = (logits[..., :8] * dial).square().sum(-1).sqrt()
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()) + 1e-3 * spread.mean()


def explained_step(title, device, rounds=3):
    """The time of a bad step in clean steps, for a fault that is new to the guard and for its repeat."""
    torch.manual_seed(0)
    model = WithFault(MODELS[title]()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    ids = torch.randint(256, (ROWS, TOKENS), device=device)

    def timed_step(compute_loss, value):
        dial = torch.ones(ROWS, 1, 1, device=device)
        dial[GUILTY_ROW] = value
        start = now()
        optimizer.zero_grad()
        compute_loss(ids, dial).backward()
        optimizer.step()
        return now() - start

    print(f"\nexplained step: {title}, {device}, in clean steps")
    for phase, value in FAULTS.items():
        firsts, repeats = [], []
        for _ in range(rounds):
            guard = nanguard.protect(model, optimizer, repair=False)
            compute_loss = guard.watch(model)
            clean = statistics.median(timed_step(compute_loss, 1.0) for _ in range(5))
            firsts.append(timed_step(compute_loss, value) / clean)
            repeats.append(timed_step(compute_loss, value) / clean)
            for incident in guard.incidents:
                assert (incident.cause.phase, incident.cause.samples) == (phase, (GUILTY_ROW,)), incident
            guard.remove()
        first, repeat = statistics.median(firsts), statistics.median(repeats)
        print(f"  fault in {phase:<10}{first:>6.1f}, a repeat {repeat:.1f}", flush=True)


def share_of_a_run(device, steps=15_000):
    """The share of a run's time that goes to explaining, when a third of its steps are bad."""
    model, good = build(TinyPolicy, device, torch.float32)
    bad = good | {"value": good["value"].index_fill(0, torch.tensor([5], device=device), 1e30)}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    guard = nanguard.protect(model, optimizer, repair=False)
    compute_loss, original, spent, marks = guard.watch(model), Diagnoser.explain, [], []

    def explain(*arguments, **keywords):
        start = now()
        cause = original(*arguments, **keywords)
        spent.append(now() - start)
        return cause

    Diagnoser.explain = explain
    for step in range(steps + 1):
        if step % (steps // 3) == 0:
            marks.append((now(), sum(spent)))
        optimizer.zero_grad()
        compute_loss(bad if step % 3 == 0 else good).backward()
        optimizer.step()
    Diagnoser.explain = original
    guard.remove()
    shares = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(marks)]
    print(f"\ndiagnosis: tiny MLP, {device}, a third of {steps} steps bad")
    print(f"  share of the time: {shares[0]:.1%} in the first third, then {statistics.mean(shares[1:]):.1%}")
