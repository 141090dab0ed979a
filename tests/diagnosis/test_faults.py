"""Each kind of fault is survived with one incident, and traced to its cause."""

import pytest

from harness import assert_same, faults, run
from harness.faults import FAULTS


@pytest.mark.parametrize("name", FAULTS)
def test_the_run_survives_and_the_cause_is_named(way, name):
    fault = FAULTS[name]
    result = run(way, fault.job(), skip_errors=True, rollback_every=1)
    (incident,) = result.guard.incidents
    cause = incident.cause
    is_noted = incident.action == "noted"  # only a buffer was bad, so the step has been applied and counted
    assert (incident.step, cause.phase, cause.line) == (3 + is_noted, fault.phase, fault.line), incident
    assert cause.file == (faults.__file__ if fault.line else None)
    assert (cause.samples, cause.input) == (fault.samples, fault.input)
    assert fault.hint in (cause.hint or "")
    if fault.phase == "optimizer":
        assert [name.removeprefix("net.") for name in incident.parameters] == ["spare"]
    if not is_noted:
        assert_same(result, run(way, fault.job(faults={}, left_out=(3,)), guarded=False))
    result.guard.audit()


@pytest.mark.parametrize(
    "name", ["exp_overflow_behind_a_clamp", "distance_of_zero", "nan_through_batch_norm"]
)
def test_the_guilty_micro_batch_is_the_one_replayed(way, name):
    fault = FAULTS[name]
    (incident,) = run(way, fault.job(steps=2, accumulate=3, faults={4: True})).guard.incidents
    assert (incident.cause.line, incident.cause.samples) == (fault.line, fault.samples)


@pytest.mark.parametrize("name", ["distribution_refuses_nan", "multinomial_refuses_inf"])
def test_by_default_a_value_check_reaches_the_user(way, name):
    with pytest.raises((ValueError, RuntimeError), match=r"Expected parameter scale|probability tensor"):
        run(way, FAULTS[name].job())
