"""The costs of a clean step that can be counted. Times belong to ``scripts/benchmark``."""

import gc
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nanguard

from harness import Job, Net, batch_for, run
from harness.loop import Loop
from harness.processes import CAN_FORK, fork_together
from harness.ranks import environment, on_ranks

LARGE = 70_000


class Wide(Net):
    def __init__(self, extra, size=2):
        super().__init__(norm=False)
        self.extra = nn.ParameterList(torch.ones(size) for _ in range(extra))

    def forward(self, batch):
        return super().forward(batch) + sum(each.sum() for each in self.extra)


class Tally(TorchDispatchMode):
    """Counts reads and collectives, and notes the size of each new tensor and each copy."""

    def __init__(self):
        super().__init__()
        self.counts, self.collectives, self.copied = Counter(), [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.counts["reads"] += name in ("_local_scalar_dense", "is_nonzero", "equal", "nonzero")
        self.counts["passes"] += name == "dot" and args[0].numel() == LARGE
        if func.namespace == "c10d":
            self.collectives.append(sum(t.numel() for t in tree_leaves(args[0]) if torch.is_tensor(t)))
        if name in ("clone", "copy_", "_to_copy", "_foreach_copy_"):
            self.copied += [t.numel() for t in (args[0] if isinstance(args[0], list) else args[:1])]
        return func(*args, **kwargs or {})

    def count_lists(self, frame, event, function):  # tolist() reads with no op
        self.counts["reads"] += event == "c_call" and function.__name__ in ("tolist", "numpy")


def tally(way, job, guarded):
    counter = Tally()
    sys.setprofile(counter.count_lists)
    try:
        with counter:
            run(way, job, guarded)
    finally:
        sys.setprofile(None)
    return counter


def added_by_four_steps(way, job):
    """Reads and collectives, as a difference of differences: without the set-up and the first audit."""
    short, long = replace(job, steps=3), replace(job, steps=7)
    run(way, short)  # imports
    signs = ((1, long, True), (-1, short, True), (-1, long, False), (1, short, False))
    runs = [(sign, tally(way, each, guarded)) for sign, each, guarded in signs]
    reads = sum(sign * counter.counts["reads"] for sign, counter in runs)
    sizes = Counter()
    for sign, counter in runs:
        sizes.update({size: sign * n for size, n in Counter(counter.collectives).items()})
    return reads, {size: n for size, n in sizes.items() if n}


@pytest.mark.parametrize(
    ("extra", "precision", "accumulate"), [(1, "32-true", 1), (40, "16-mixed", 1), (40, "32-true", 3)]
)
def test_one_read_a_step_and_one_more_for_clipping(way, extra, precision, accumulate):
    job = Job(model=partial(Wide, extra), optimizer="sgd", precision=precision, accumulate=accumulate)
    assert added_by_four_steps(way, job) == (4 if way == "lightning" else 8, {})
    assert added_by_four_steps(way, replace(job, clip=None)) == (4, {})


def test_lightning_reads_again_only_if_the_users_code_follows_its_hook():
    job = Job(model=partial(Wide, 1), optimizer="sgd", clip=None, before_clipping=lambda module: None)
    assert added_by_four_steps("lightning", job) == (8, {})


def test_the_clips_own_norm_spares_a_pass_over_the_gradients(way):
    job = Job(model=partial(Wide, 1, LARGE), optimizer="sgd")
    short, long = (tally(way, replace(job, steps=steps), True).counts["passes"] for steps in (3, 7))
    assert long - short == 4


def count_on_a_rank():
    for way in ("torch", "lightning", "accelerate"):
        job = Job(model=partial(Wide, 20), optimizer="sgd", parallel="ddp", accumulate=2)
        assert added_by_four_steps(way, job) == (4 if way == "lightning" else 8, {1: 4}), way


@pytest.mark.heavy
def test_one_collective_of_one_element_a_step():
    on_ranks(count_on_a_rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_no_temporary_the_size_of_a_gradient(dtype, layout):
    model = nn.ParameterList(
        torch.ones(size, 8, 4, 4, dtype=dtype).to(memory_format=layout) for size in (256, 8192)
    )
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), 0), lambda: sum(p.sum() for p in model) * 0, watch=False
    )
    loop.step_on()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        assert nanguard.scan(model).finite
        loop.optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < 1024


def test_the_work_grows_linearly_with_the_number_of_tensors():
    def calls(tensors):
        model = nn.ParameterList(torch.ones(2) for _ in range(tensors))
        loop = Loop(model, torch.optim.SGD(model.parameters(), 0), lambda: torch.cat(list(model)).sum())
        loop.step_on()
        events = Counter()
        sys.setprofile(lambda frame, event, function: events.update([event]))
        try:
            loop.step_on()
        finally:
            sys.setprofile(None)
        return events.total()

    assert calls(10_000) <= 10 * calls(1000)


def test_a_large_constant_buffer_is_not_copied_every_step():
    model = Net()
    model.register_buffer("mask", torch.full((512, 512), -torch.inf).triu(1))
    loop = Loop(model).run(None, None)
    with Tally() as counter:
        loop.step_on(batch_for(2))
    assert 0 < max(counter.copied) < 1000


def functions_run_by_a_step(norms):
    """Return how many calls of nanguard's own functions one clean step makes, with clipping."""
    model = nn.Sequential(nn.Linear(4, 4), *(nn.BatchNorm1d(4) for _ in range(norms)))
    optimizer, calls = torch.optim.SGD(model.parameters(), 0), []
    guard = nanguard.protect(model, optimizer)

    def note(frame, event, _):
        calls.append(event == "call" and frame.f_globals["__name__"].startswith("nanguard."))

    for step in range(5):
        sys.setprofile(note if step == 4 else None)
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    sys.setprofile(None)
    guard.remove()
    return sum(calls)


def count_functions():
    assert functions_run_by_a_step(norms=0) <= 115
    for_each_buffer = (functions_run_by_a_step(norms=11) - functions_run_by_a_step(norms=1)) / 30
    assert for_each_buffer <= 2  # one before the forward, and one after the step


@pytest.mark.skipif(not CAN_FORK, reason="needs a process in which no other test's guard hears of each step")
def test_a_clean_step_runs_little_python():
    fork_together(count_functions, [], [environment()])


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("fault", [None, "nan"])
def test_a_step_releases_no_reference_that_it_does_not_own(watch, fault):
    """A private function of torch's may do so. Before Python 3.12, a long run then dies freeing ``None``."""
    loop, steps = Loop(watch=watch, patience=None), 200

    def references_after_more_steps():
        loop.run(*[fault] * steps)
        gc.collect()
        return [sys.getrefcount(each) for each in (None, True, False)]

    before, after = references_after_more_steps(), references_after_more_steps()
    assert max(then - now for then, now in zip(before, after, strict=True)) < steps / 2
