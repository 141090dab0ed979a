"""Adds to a step's first cause the records that are at fault in its other micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from nanguard._diagnosis.batch import find_anomalies
from nanguard._diagnosis.calls import Call
from nanguard._diagnosis.find_cause import Diagnosis
from nanguard._diagnosis.history import RunHistory
from nanguard._incident import Cause


def names_rows(cause: Cause) -> bool:
    return bool(cause.samples or cause.indices or cause.ids)


def joined(first: Cause, others: Sequence[Cause | None]) -> Cause:
    """Return a cause with those of other batches at fault. One that names no rows leaves the list short."""
    named = [each for each in others if each and names_rows(each)]
    more = [part for each in named for part in (replace(each, _more=()), *each._more)]
    is_partial = len(named) < len(others) or any(each._is_partial for each in (first, *named))
    return replace(first, _more=(*first._more, *more), _is_partial=is_partial)


def with_other_batches(
    cause: Cause,
    guilty: Call,
    calls: Sequence[Call],
    search: Callable[[Call], Diagnosis],
    history: RunHistory,
) -> Cause:
    """Search each further call like the ``guilty`` one that has a non-finite loss or an odd input.

    A fault that did not show in the loss may hide in any call. Those are replayed while the budget is ample.
    """
    may_hide = cause.phase != "input" and not guilty.has_nonfinite_loss()
    others: list[Cause | None] = []
    for call in calls:
        if call is guilty or not (call.watched or call.function == guilty.function):
            continue
        is_bad = call.has_nonfinite_loss()
        if is_bad or find_anomalies([call]).keys() - (history.usual_anomalies or ()):
            found = search(call)
        elif may_hide or (call.was_released and call.loss is None):
            found = search(call) if history.budget.is_ample() else Diagnosis()
        else:
            continue
        if is_bad or not found.is_cleared:
            others.append(found.cause)
        call.is_guilty = False  # a capture is of the first
    return joined(cause, others)
