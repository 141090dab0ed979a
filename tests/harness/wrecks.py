"""Finite faults: a placeholder label, and an update that leaves the weights finite and useless."""

from dataclasses import replace
from functools import partial

import torch

from harness.job import assert_same, batch_for
from harness.ways import run


def with_labels(index, fault=None, rank=0):
    """A fault that is a number becomes a label in row 3."""
    if not isinstance(fault, float):
        return batch_for(index, fault, rank)
    batch = batch_for(index, None, rank)
    batch["y"][3, 0] = fault
    return batch


def wrecking(parameters, at=(), lr=0.01, value=1e19):
    """AdamW, except that the updates numbered ``at`` fill the weights with ``value``."""
    optimizer, updates = torch.optim.AdamW(parameters, lr=lr, eps=1e-3), []

    def wreck(*_):
        if len(updates) in at:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                getattr(parameter, "_local_tensor", parameter).data.fill_(value)
        updates.append(None)

    optimizer.register_step_post_hook(wreck)
    return optimizer


def assert_rewinds_exactly(way, job, patience=100, **options):
    """Wrecked twice, the run must equal one that starts after the second rewind, at half the rate."""
    lost = 3 + min(patience, 10) + 4  # updates, bad steps, and the trial
    job = replace(job, steps=2 * lost + 3, optimizer=partial(wrecking, at=(2, 5)))
    result = run(way, job, rewind=True, patience=patience, **options)
    oracle = replace(job, optimizer=partial(wrecking, lr=0.005), left_out=range(2 * lost))
    expected = run(way, oracle, guarded=False).state
    rates = {key: 2 * expected[key] for key in expected if key.startswith(("/lr/", "/schedule/_last_lr/"))}
    assert_same(result, expected | rates)  # the scheduler has not seen the lower rate
    assert result.skipped == ([False] * 3 + [True] * (lost - 3)) * 2 + [False] * 3
    assert result.counts["rollbacks"] == 2
    return result
