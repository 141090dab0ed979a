"""Random runs with one frequent fault and the default ``repair``, through any framework and on any ranks.

The manual's table says which remedy is due, and when. The oracle is an unguarded run of the same framework,
on the batches that the model was given, without those that should have been skipped or dropped.
"""

import random
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from harness import Job, Net, assert_same, batch_for, run
from harness.job import NAN
from harness.long_runs.plans import OPTIONS

WAYS = ["torch", "lightning", "accelerate", "trainer"]
_DRAWN = ("patience", "audit_every", "rollback_every", "rewind", "skip_spikes", "skip_errors", "exempt")


class Recording(Net):
    """A batch whose offset is NaN has no effect, as if it were dropped."""

    def __init__(self, seen, norm):
        super().__init__(norm)
        self.note = seen.append  # from a list in an attribute, the guard would take out the bad batches

    def forward(self, batch):
        self.note(batch)  # which a replay has to undo
        if batch["offset"].isnan().any():
            return sum(0 * each.sum() for each in self.parameters())
        return super().forward(batch)


def check(way, seed):
    draw, ranks = random.Random(f"{way} {seed}"), dist.get_world_size() if dist.is_initialized() else 1
    kind, diagnose = [("input", True), ("loss", draw.random() < 0.5), ("input", False)][seed % 3]
    options = {name: draw.choice(OPTIONS[name]) for name in _DRAWN} | {"diagnose": diagnose}
    accumulate, steps = draw.choice([1, 2, 3][ranks == 1 and not diagnose :]), 24
    kinds = {step: kind for step in range(steps) if step % 3 or draw.random() < 0.3 * (step % 2)}
    options["patience"] = options["patience"] and 100
    kinds[draw.randrange(steps)] = "overflow"  # for which there is no remedy
    seen = []
    job = Job(
        steps,
        {step * accumulate + draw.randrange(accumulate): each for step, each in kinds.items()},
        faulty_rank=draw.randrange(ranks),
        accumulate=accumulate,
        model=partial(Recording, seen, norm=ranks == 1),
        clip=draw.choice([None, "norm"]),
        parallel="ddp" if ranks > 1 else None,
    )
    guarded = run(way, job, **options)
    assert len(seen) == steps * accumulate

    has_loader = way == "lightning"  # the other harnesses show the guard none
    remedy = "apply" if kind == "loss" else "rows" if diagnose and has_loader else "drop"
    remedy = None if remedy == "drop" and accumulate * ranks == 1 else remedy
    due = next(step for step in sorted(kinds)[9:] if kinds[step] == kind) if remedy else steps
    expected = dict.fromkeys(kinds, "skipped")
    later = [step for step in sorted(kinds) if step > due and kinds[step] == kind]
    expected |= dict.fromkeys(later, "applied" if remedy == "apply" else "dropped")
    found = {each.step: each.action for each in guarded.guard.incidents if each.action != "repaired"}
    if remedy == "rows":  # a batch that was fetched ahead is not repaired
        expected = {step: each for step, each in expected.items() if step not in later}
        expected |= {due + 1: "skipped"} if due + 1 in found else {}
    about = way, seed, job.faults, options
    assert found == expected, (found, expected, about)
    announced = [each.step for each in guarded.guard.incidents if each.action == "repaired"]
    assert announced == [due] * bool(remedy), about
    assert guarded.guard.state_dict().get("remedies", {}).get("taken", [None]) == [remedy], about

    def as_it_was_seen(index, fault, rank):
        batch, given = seen[index], batch_for(index, fault, rank)
        if expected.get(index // accumulate) == "dropped" and batch["x"].isnan().any():
            return batch | {"offset": batch["offset"] + NAN}
        assert batch["x"][given["x"].isfinite().all(1)].equal(given["x"][given["x"].isfinite().all(1)])
        return batch

    left_out = tuple(step for step, action in expected.items() if action == "skipped")
    model = partial(Recording, [], norm=ranks == 1)
    oracle = replace(job, left_out=left_out, make_batch=as_it_was_seen, model=model)
    assert_same(guarded, run(way, oracle, guarded=False))
