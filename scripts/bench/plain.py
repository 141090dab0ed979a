"""The scan alone, and whole steps of a plain loop."""

from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from processes import apart
from timing import interleave, ratio, show
from torch import nn
from work import Adapters, TinyPolicy, build

import nanguard
from nanguard._core.kernels import magnitudes, stack


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def one_read(model):
    return torch.stack([gradient.sum() for gradient in gradients(model)]).sum().item()


def isfinite_loop(model):
    return all(gradient.isfinite().all() for gradient in gradients(model))


def steps_own_read(model):
    """What a step takes of a large model, which unlike ``nanguard.scan`` must see a norm overflow too."""
    return stack(magnitudes(gradients(model))[0]).tolist()


def fused_check(model):
    found = gradients(model)
    flag = torch.zeros(1, device=found[0].device)
    torch._amp_foreach_non_finite_check_and_unscale_(found, flag, torch.ones_like(flag))
    return flag.item()


def checks(device, dtype):
    found = {"one read (sum)": one_read, "isfinite loop": isfinite_loop, "GradScaler's check": fused_check}
    if device == "cuda" and dtype is torch.bfloat16:  # which that kernel may not take
        del found["GradScaler's check"]
    return found


def with_gradients(make, device, dtype):
    model, _ = build(make, device, dtype)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def scan(title, make, device, dtype, seconds):
    model = with_gradients(make, device, dtype)
    contenders = checks(device, dtype) | {"nanguard.scan": nanguard.scan}
    if make is not TinyPolicy:
        contenders["a step's own read"] = steps_own_read
    times = interleave({name: partial(check, model) for name, check in contenders.items()}, seconds)
    show(f"scan: {title}", times, "one read (sum)")


def scaling(device, seconds):
    models = {
        f"{n} tensors": with_gradients(partial(Adapters, n), device, torch.float32) for n in (1000, 10000)
    }
    times = interleave({name: partial(nanguard.scan, model) for name, model in models.items()}, seconds)
    show(f"scan by number of tensors: {device}", times, "1000 tensors")


def make_step(make, device, dtype, check=None, around=nullcontext, watch=False, options=None, clip=True):
    model, batch = build(make, device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    guard = None if options is None else nanguard.protect(model, optimizer, **options)
    compute_loss = guard.watch(model) if watch else model

    def step():
        optimizer.zero_grad()
        with around():
            compute_loss(batch).backward()
        if check:
            check(model)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


_CONTENDERS = {"no guard": {}, "isfinite loop": {"check": isfinite_loop}, "protect": {"options": {}}}


def _compare(title, contenders, make, device, dtype, seconds):
    # The tiny MLP's ratios differ by a few percent, which takes hundreds of rounds to resolve.
    repeat, seconds = (20, 12 * seconds) if make is TinyPolicy else (1, seconds)
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(apart(partial(make_step, make, device, dtype, **how), repeat))
            for name, how in contenders.items()
        }
        times = interleave(runs, seconds, at_least=20, self_timed=True)
    show(title, {name: [each / repeat for each in own] for name, own in times.items()}, "no guard")
    print(f"  protect to the isfinite loop: {ratio(times['protect'], times['isfinite loop'])}")


def steps(title, make, device, dtype, seconds):
    contenders = _CONTENDERS | {"detect_anomaly": {"around": torch.autograd.detect_anomaly}}
    if make is TinyPolicy:
        contenders["protect, watch"] = {"options": {}, "watch": True}
        contenders["protect, diagnose=False"] = {"options": {"diagnose": False}}
    _compare(f"plain step: {title}", contenders, make, device, dtype, seconds)
    if make is TinyPolicy:
        unclipped = {name: how | {"clip": False} for name, how in _CONTENDERS.items()}
        _compare(f"plain step, no clipping: {title}", unclipped, make, device, dtype, seconds)
