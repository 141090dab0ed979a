"""Random loops under the guard, each against an oracle. ``NANGUARD_LOOPS=5000`` makes a longer search.

The short ones vary what happens within a step, with several optimizers and on two ranks. The long ones vary
the options, the faults and what happens between steps. Those with frequent faults go through each framework.
"""

import inspect
import logging
import os

import pytest
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings

import nanguard

from harness import assert_same
from harness.long_runs import frequent_faults
from harness.long_runs.plans import OPTIONS, draw_plan, simplest
from harness.long_runs.promises import check
from harness.random_loops import Guarded, Oracle, programs
from harness.ranks import on_ranks

LOOPS = int(os.environ.get("NANGUARD_LOOPS", 200))
seeded = settings(
    max_examples=LOOPS,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def compare(program):
    guarded = Guarded(program)
    try:
        assert_same(guarded.go(program), Oracle(program).go(program))
        guarded.guard.audit()
    finally:
        guarded.guard.remove()


@seeded
@given(programs())
def test_on_one_rank(program):
    compare(program)


def shared(program=None):
    dist.broadcast_object_list(holder := [program])
    return holder[0]


def compare_on_a_rank():
    logging.disable(logging.WARNING)

    @settings(seeded, max_examples=LOOPS // 3, phases=[Phase.generate])
    @given(programs(ranks=2))
    def lead(program):
        compare_or_leave(shared(program))

    def compare_or_leave(program):
        try:
            compare(program)
        except Exception:  # at once, as the other rank may be waiting in a collective
            logging.critical("%s", program, exc_info=True)
            os._exit(1)

    if dist.get_rank() == 0:
        lead()
        shared(None)
    else:
        for program in iter(shared, None):
            compare_or_leave(program)


@pytest.mark.heavy
def test_on_two_ranks_with_work_that_only_one_does():
    on_ranks(compare_on_a_rank)


def fails(plan):
    try:
        check(plan)
    except Exception:
        return True
    return False


@pytest.mark.parametrize("seed", range(LOOPS // 10))
def test_a_long_run_keeps_the_promises(seed):
    plan = draw_plan(seed)
    try:
        check(plan)
    except Exception as error:
        raise AssertionError(f"the simplest plan that fails is {simplest(plan, fails)}") from error


@pytest.mark.parametrize("seed", range(LOOPS // 50))
@pytest.mark.parametrize("way", frequent_faults.WAYS)
def test_frequent_faults_get_their_remedy(way, seed):
    frequent_faults.check(way, seed)


def frequent_faults_on_a_rank():
    logging.disable(logging.WARNING)
    for way in frequent_faults.WAYS:
        for seed in range(LOOPS // 66):
            frequent_faults.check(way, seed)


@pytest.mark.heavy
def test_frequent_faults_on_one_of_two_ranks():
    on_ranks(frequent_faults_on_a_rank)


def test_the_long_runs_draw_every_option():
    parameters = inspect.signature(nanguard.protect).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    del defaults["on_incident"]  # through which the runs collect their incidents
    assert {name: values[0] for name, values in OPTIONS.items()} == defaults
