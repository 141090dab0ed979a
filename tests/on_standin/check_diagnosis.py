"""Diagnosis on a device: no assert, no memory kept, and no guess at what a kernel did."""

import gc
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanguard
from nanguard._incident import proved

from harness import assert_same
from harness.loop import Loop
from harness.standin import ASSERTS, BYTES, DEVICE, LIMIT, PEAK, REFUSED, cost, counters
from harness.standin_kernels import fused_attention, raw
from harness.tower import SEEN, Root, Tower, guilty_line, rows, see, seen


def on_device(loss, model=None, **options):
    model = (model or Tower()).to(DEVICE)
    return Loop(
        model, torch.optim.SGD(model.parameters(), 0.0), lambda *batch: loss(model, *batch), **options
    )


def mean(model, x):
    return model(x).mean()


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward"), (torch.nan, "input")])
def test_the_cause_is_found_and_no_memory_outlasts_the_step(watch, value, phase):
    loop = on_device(mean, watch=watch)
    loop.step_on(rows(512).to(DEVICE))
    gc.collect()
    gc.disable()
    before = counters[BYTES]
    loop.step_on(rows(512, r5=value).to(DEVICE))
    after = counters[BYTES]
    gc.enable()
    assert (loop.cause.phase, loop.cause.samples) == (phase, (5,))
    assert after == before


def test_no_memory_outlasts_a_replay_that_was_stopped():
    counter = itertools.count()
    loop = on_device(lambda model, x: (mean(model, x), next(counter))[0])
    loop.step_on(rows().to(DEVICE))
    gc.collect()
    gc.disable()
    before = counters[BYTES]
    loop.step_on(rows(512, r5=-1).to(DEVICE))
    after = counters[BYTES]
    gc.enable()
    assert "not replayed" in loop.cause.hint
    assert after == before


def ends(lengths):
    return lengths.cumsum(0) - 1


LOOK_UPS = {
    "index": lambda tokens, lengths: tokens[ends(lengths)],
    "gather": lambda tokens, lengths: tokens.gather(0, ends(lengths)),
    "index_select": lambda tokens, lengths: tokens.index_select(0, ends(lengths)),
    "take": lambda tokens, lengths: tokens.take(ends(lengths)),
    "embedding": lambda tokens, lengths: F.embedding(ends(lengths), tokens[:, None]),
    "index_add": lambda tokens, lengths: tokens.index_add(0, ends(lengths), lengths.float()),
    "nll_loss": lambda tokens, lengths: F.nll_loss(tokens.expand(8, -1), ends(lengths)),
    "masked_scatter": lambda tokens, lengths: lengths.float().masked_scatter(lengths > 6, tokens[:2]),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_trial_batch_gives_no_kernel_an_index_out_of_range(name):
    loop = on_device(lambda model, x, tokens, lengths: mean(model, x) + LOOK_UPS[name](tokens, lengths).sum())
    batch = rows(r5=-1), torch.ones(31)[:30], torch.tensor([9, 7, 5, 3, 2, 1, 1, 1])
    loop.step_on(*(each.to(DEVICE) for each in batch))
    assert counters[ASSERTS] == 0
    assert (loop.cause.op, loop.cause.samples) == ("sqrt", (5,))
    assert "could not be confirmed" in loop.cause.hint


@pytest.mark.parametrize("room", [2**12, 2**14, 2**16])
def test_replays_rest_after_one_runs_out_of_memory(room):
    loop, refusals = on_device(mean), []
    for step in range(10):
        loop.optimizer.zero_grad()
        loop.loss(rows(4096, r1=-1 if step % 2 else 1).to(DEVICE)).backward()
        counters[LIMIT], counters[REFUSED] = counters[BYTES] + room, 0
        loop.optimizer.step()
        counters[LIMIT] = 0
        refusals.append(counters[REFUSED])
    assert sum(refusals) == 1
    assert [each.action for each in loop.guard.incidents] == ["skipped"] * 5


def test_few_of_a_long_windows_batches_are_held():
    loop = on_device(lambda model, x: mean(model, x[:, :3]))
    loop.step_on(rows().to(DEVICE))
    counters[PEAK] = before = counters[BYTES]
    for _ in range(12):
        loop.loss(torch.ones(8, 2**20, device=DEVICE)).backward()
    loop.optimizer.step()
    assert counters[PEAK] - before < (128 + 2 * 32 + 1) * 2**20


class FusedLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        with np.errstate(all="ignore"):
            raw(y)[:] = np.log(raw(x))
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_what_a_kernel_wrote_is_unknown_and_not_put_on_the_next_op():
    loop = on_device(lambda model, x: FusedLog.apply(model(x)).softmax(1).square().mean())
    x = rows()
    x[2] = 0
    loop.step_on(x.to(DEVICE))
    assert (loop.cause.phase, loop.cause.op) == (None, None)
    assert "a custom kernel" in loop.cause.hint


def test_a_kernels_fault_that_does_not_come_back_may_be_the_kernels():
    def loss(model, x):
        see()
        return FusedLog.apply(model(x) * (-1 if len(SEEN) == 1 else 1)).mean()

    seen()
    loop = on_device(loss)
    loop.step_on(rows().to(DEVICE))
    assert loop.cause.phase is None
    assert loop.cause.repeated is False
    assert "a custom kernel or the device" in loop.cause.hint


def test_a_replayed_kernel_does_not_reach_the_real_gradients():
    model = Tower().to(DEVICE)
    model.weight.grad = torch.zeros(3, device=DEVICE)

    class Accumulates(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            raw(model.weight.grad)[0] += np.nan
            return gradient

    loop = Loop(model, loss=lambda x: Accumulates.apply(model(x)).mean(), policy="zero")
    loop.loss(rows(r1=0).to(DEVICE)).backward()
    loop.optimizer.step()
    assert loop.cause.op == "sqrt"
    assert model.weight.cpu().isfinite().all()


def test_the_padding_of_fused_attention_is_no_suspect():
    attend = fused_attention(torch.inf)

    def loss(model, x):
        h = model.mix(torch.ones(8, 5, 3, device=DEVICE))
        for _ in range(6):
            h = attend(h)
        return model(x * h.square().mean()).mean()

    model = Tower()
    model.mix = nn.Linear(3, 3)
    loop = on_device(loss, model)
    loop.step_on(rows(r2=0).to(DEVICE))
    assert (loop.cause.phase, loop.cause.line) == ("backward", guilty_line(Root))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_recomputed_on_the_devices_thread_is_traced_live(reentrant):
    counter = itertools.count()
    loop = on_device(lambda model, x: (next(counter), mean(model, x))[1], Tower(reentrant))
    for _ in range(2):
        loop.step_on(rows(r1=0).to(DEVICE))
    assert (loop.cause.phase, loop.cause.op, loop.cause.module) == ("backward", "sqrt", "blocks.1")


def test_a_kernel_beside_token_ids_gets_rows_that_are_marked_as_unconfirmed():
    loop = on_device(lambda model, x, ids: FusedLog.apply(model(x).nan_to_num(1) + 1).mean() + mean(model, x))
    loop.step_on(rows(r5=-1).to(DEVICE), torch.arange(8).to(DEVICE))
    assert (loop.cause.samples, proved(loop.cause).rows) == ((5,), False)


@pytest.mark.parametrize(
    "check", [lambda h: torch.multinomial(h, 1), lambda h: F.binary_cross_entropy(h / 2, torch.ones_like(h))]
)
def test_explain_gets_past_a_kernel_that_would_assert(check):
    model = Tower().to(DEVICE)
    cause = nanguard.explain(lambda x: check(model(x)), rows(r5=-1).to(DEVICE))
    assert (cause.op, cause.samples, counters[ASSERTS]) == ("sqrt", (5,), 0)


def cross_entropy(model, x, y, reduction="mean"):
    return F.binary_cross_entropy(model(x) / 3, y, reduction=reduction).sum()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_nan_before_binary_cross_entropy_costs_only_its_step(reduction):
    good = (rows() + torch.rand(8, 3), torch.rand(8, 3))
    bad = [(rows(r2=-1), good[1]), (good[0], rows(r4=torch.nan))]

    def train(batches, guarded):
        model = Tower().to(DEVICE)
        loop = Loop(model, loss=lambda x, y: cross_entropy(model, x, y, reduction), guarded=guarded)
        for batch in batches:
            loop.step_on(*(each.to(DEVICE) for each in batch))
        return loop

    gc.collect()
    plain, loop = train([good, good], False), train([good, *bad, good], True)
    assert [each.cause.samples for each in loop.guard.incidents] == [(2,), (4,)]
    assert_same(loop.state, plain.state)
    batch = [each.to(DEVICE) for each in good]
    assert cost(lambda: cross_entropy(loop.model, *batch, reduction))[1] == 0


def scripted_loss(p, y):
    return F.binary_cross_entropy(p, y)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_binary_cross_entropy_still_compiles_and_is_put_back():
    gc.collect()
    original, loop, p = torch._C._nn.binary_cross_entropy, on_device(mean), torch.rand(4)
    loop.step_on(rows().to(DEVICE))
    assert torch._C._nn.binary_cross_entropy is not original
    for function in (
        torch.jit.script(scripted_loss),
        torch.compile(scripted_loss, backend="eager", fullgraph=True),
    ):
        assert function(p, p) == scripted_loss(p, p)
    del loop
    gc.collect()
    assert torch._C._nn.binary_cross_entropy is original


@pytest.mark.parametrize("place", [DEVICE, "cpu"])
def test_a_clip_that_is_too_short_for_ctc_is_named(place):
    def loss(model, audio, text, frames):
        return F.ctc_loss(
            model(audio).log_softmax(-1).transpose(0, 1), text, frames, torch.full_like(frames, 5)
        )

    loop, frames = on_device(loss, nn.Linear(3, 6)), torch.tensor([12, 12, 3, 12])
    loop.step_on(torch.randn(4, 12, 3).to(DEVICE), torch.randint(1, 6, (4, 5)).to(DEVICE), frames.to(place))
    assert (loop.cause.samples, proved(loop.cause).rows) == ((2,), True)
