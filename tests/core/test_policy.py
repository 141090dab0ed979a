"""The whole decision, as a table."""

from dataclasses import replace

import pytest

from nanguard import Counts
from nanguard._core.audit import AuditFailure, NonFiniteTensor
from nanguard._core.policy import CLEAN, LOWEST_SCALE, History, Rewinds, decide
from nanguard._core.reports import StepReport
from nanguard._options import Options

APPLY, SKIP, SCALER = "apply", "skip", "leave_to_scaler"


def found(*reasons, counts=Counts(nan=1), norm=0.1, **more):  # noqa: B008
    parameters = {"weight": counts} if "gradients" in reasons else {}
    loss = ("NaN",) if "loss" in reasons else ()
    error = "ValueError" if "exception" in reasons else None
    return StepReport(norm, frozenset(reasons), parameters, 1, loss, error, **more)


NAN, INF = found("gradients"), found("gradients", counts=Counts(posinf=1))
BOTH, LOSS, HUGE = found("loss", "gradients"), found("loss"), found("grad_norm")
DAMAGE = AuditFailure(
    {0: [NonFiniteTensor("weights", "weight", "weight", None, Counts(nan=1), trainable=True)]}
)
POISONED = StepReport(audit_failure=DAMAGE)
ZERO, RAISE, DROP = ({"policy": policy} for policy in ("zero", "raise", "drop"))
ROLLBACK, SCALED, AT_ONE = {"rollback_every": 5}, {"loss_scale": 256.0}, {"loss_scale": 1.0}
SPIKE, TRIED = found("spike", norm=1e6), found("rewind")
REWIND, KEPT = {"rewind": True}, {"older_step": 100}
OPEN, DATA, WEIGHTS = ({"at_fault": what} for what in ("open", "data", "weights"))

# The update, the action, what is done to the gradients, and which buffers are restored.
UNTOUCHED = APPLY, None, "keep", "keep"
SKIPPED, RAISED = (SKIP, "skipped", "zero", "all"), (SKIP, "raised", "zero", "all")
CLAMPED, ROUTINE = (APPLY, "zeroed", "clamp", "non-finite"), (SCALER, None, "keep", "non-finite")
STOPPED, ROLLED_BACK = (SKIP, "raised", "keep", "keep"), (SKIP, "rolled_back", "keep", "keep")
REWOUND = SKIP, "rolled_back", "zero", "all"

TABLE = {
    "a clean step": (found(), {}, {}, UNTOUCHED),
    "a clean step at the end of patience": (found(), RAISE, {"in_a_row": 99}, UNTOUCHED),
    "bad gradients": (NAN, {}, {}, SKIPPED),
    "a bad loss": (LOSS, {}, {}, SKIPPED),
    "a norm overflow": (HUGE, {}, {}, SKIPPED),
    "raise": (LOSS, RAISE, {}, RAISED),
    "zero": (BOTH, ZERO, {}, CLAMPED),
    "zero has nothing to clamp in a norm overflow": (HUGE, ZERO, {}, SKIPPED),
    "or in an exception": (found("exception"), ZERO, {}, SKIPPED),
    "the last skip": (NAN, {"patience": 3}, {"in_a_row": 1}, SKIPPED),
    "patience ends": (NAN, {"patience": 3}, {"in_a_row": 2}, RAISED),
    "no patience to end": (NAN, {"patience": None}, {"in_a_row": 10**6}, SKIPPED),
    "zero needs no patience": (NAN, ZERO | {"patience": 1}, {}, CLAMPED),
    "drop": (found("loss", dropped=1), DROP, {}, (APPLY, "dropped", "keep", "non-finite")),
    "drop with nothing left": (LOSS, DROP, {}, SKIPPED),
    "drop with bad gradients all the same": (replace(BOTH, dropped=1), DROP, {}, SKIPPED),
    "drop and then an overflow": (
        replace(BOTH, dropped=1),
        DROP,
        SCALED,
        (SCALER, "dropped", "keep", "non-finite"),
    ),
    "a mend that the loop cleared": (
        replace(NAN, is_discarded=True),
        {},
        {},
        (APPLY, "zeroed", "keep", "non-finite"),
    ),
    "an overflow is routine": (INF, {}, SCALED, ROUTINE),
    "under every policy": (NAN, RAISE, SCALED, ROUTINE),
    "but not with a bad loss": (BOTH, {}, SCALED, SKIPPED),
    "an Inf may take the scale below 1": (INF, {}, AT_ONE, ROUTINE),
    "a lone NaN may not": (NAN, {}, AT_ONE, SKIPPED),
    "the lowest scale": (INF, {}, {"loss_scale": LOWEST_SCALE}, SKIPPED),
    "scaling has failed once": (INF, {}, AT_ONE | {"scaling_failed": True}, SKIPPED),
    "a failed audit": (POISONED, {}, {}, STOPPED),
    "a rollback": (POISONED, ROLLBACK, {"fruitless_rollbacks": 3}, ROLLED_BACK),
    "rollbacks end": (POISONED, ROLLBACK, {"fruitless_rollbacks": 4}, STOPPED),
    "a poisoned start": (replace(POISONED, is_new_state=True), ROLLBACK, {}, STOPPED),
    "a bad step on poisoned weights": (replace(NAN, audit_failure=DAMAGE), {}, {}, RAISED),
    "and its rollback": (
        replace(NAN, audit_failure=DAMAGE),
        ROLLBACK,
        {},
        (SKIP, "rolled_back", "zero", "all"),
    ),
    "a spike": (SPIKE, {}, SCALED, SKIPPED),
    "a spike under raise": (SPIKE, RAISE, {}, RAISED),
    "zero does not mend a spike": (found("gradients", "spike"), ZERO, {}, SKIPPED),
    "nor does drop": (found("loss", "spike", dropped=1), DROP, {}, SKIPPED),
    "spikes end patience": (SPIKE, {"patience": 3}, {"in_a_row": 2}, RAISED),
    "a good step of older weights is no fault": (TRIED, RAISE | {"patience": 1}, KEPT | OPEN, SKIPPED),
    "a good step during a trial": (found(), REWIND, KEPT | OPEN, UNTOUCHED),
    "patience waits for a trial": (NAN, {"patience": 1}, KEPT | OPEN, SKIPPED),
    "which blames the data": (NAN, {"patience": 1}, KEPT | DATA, RAISED),
    "or the weights": (NAN, {"patience": 1}, KEPT | WEIGHTS, REWOUND),
    "rewinds end": (
        NAN,
        REWIND,
        KEPT | WEIGHTS | {"rewinds": Rewinds(0.1, 6, 0)},
        RAISED,
    ),
    "a failed audit needs no trial": (POISONED, REWIND, KEPT, ROLLED_BACK),
    "a rewind when rollbacks end": (POISONED, ROLLBACK, KEPT | {"fruitless_rollbacks": 4}, ROLLED_BACK),
    "no rewind from a poisoned start": (replace(POISONED, is_new_state=True), REWIND, KEPT, STOPPED),
}


@pytest.mark.parametrize(("report", "options", "history", "expected"), TABLE.values(), ids=TABLE)
def test_the_decision(report, options, history, expected):
    decision = decide(report, Options(**options), History(**history))
    assert (decision.update, decision.action, decision.gradients, decision.buffers) == expected
    assert (decision == CLEAN) == (expected == UNTOUCHED)


def test_how_far_the_scale_may_fall():
    floors = [decide(each, Options(), History(**SCALED)).lowest_scale for each in (NAN, INF)]
    assert floors == [1.0, LOWEST_SCALE]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Rewinds(), Rewinds(1.0, 1, 5000)),
        (Rewinds(1.0, 1, 4900), Rewinds(0.5, 2, 5000)),
        (Rewinds(0.5, 0, 4500), Rewinds(0.25, 1, 5000)),
        (Rewinds(0.5, 0, 1000), Rewinds(0.5, 1, 5000)),
        (Rewinds(0.25, 3, 4990), Rewinds(0.0625, 4, 5000)),
    ],
)
def test_the_rate_is_lowered_only_if_the_failure_recurs(before, after):
    history = History(step=5000, rewinds=before, **KEPT)
    assert decide(POISONED, Options(**REWIND), history).rewinds == after
    assert decide(POISONED, Options(**REWIND, **ROLLBACK), history).rewinds is None
