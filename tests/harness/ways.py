from dataclasses import replace
from importlib import import_module

from nanguard._log.log import finish_all

from harness.job import assert_same

WAYS = ["torch", "lightning", "accelerate"]  # those of the fixture ``way``
_WAYS = {
    "torch": ("in_torch", "train"),
    "fabric": ("in_torch", "train_with_fabric"),
    "lightning": ("in_lightning", "train"),
    "pytorch_lightning": ("in_lightning", "train_with_old_name"),
    "accelerate": ("in_accelerate", "train"),
    "trainer": ("in_trainer", "train"),
}


def run(way, job, guarded=True, **options):
    module, function = _WAYS[way]
    result = getattr(import_module(f"harness.{module}"), function)(job, options if guarded else None)
    finish_all()  # as the end of a process would
    return result


def assert_skips_exactly(way, job, **options):
    """The oracle of most tests: a second real run, unguarded, with the bad steps left out."""
    oracle = job.without_bad_steps()
    result = run(way, job, **options)
    assert_same(result, run(way, replace(oracle, faults={}), guarded=False))
    assert result.is_finite()
    assert result.skipped == [step in oracle.left_out for step in range(job.steps)]
    assert [incident.step for incident in result.guard.incidents] == sorted(oracle.left_out)
    assert result.counts["steps"] == job.steps
    return result
