"""Finds the rows of a batch that bring a fault back, by replays with other rows in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from nanguard._diagnosis import hints
from nanguard._diagnosis.batch import guilty_rows, inputs, row_count, with_rows
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.history import KnownSource
from nanguard._diagnosis.indices import holds
from nanguard._diagnosis.loaded_batches import Loaders
from nanguard._diagnosis.replay.run import Replay, ReplayResult
from nanguard._diagnosis.tensors import has_plain_rows
from nanguard._diagnosis.trace.provenance import Source
from nanguard._incident import Cause
from nanguard._tree import rebuild_batch

_Trial = Callable[[Sequence[int]], bool]  # is given the rows to make a batch of
_MOST_READ_ROWS = 8  # rows that are each confirmed by a replay of their own


def with_guilty_rows(
    cause: Cause,
    replay: Replay,
    source: Source | None,
    result: ReplayResult,
    known: KnownSource,
    may_search: bool,
) -> Cause:
    """Add the rows that bring the same source back, and note in ``known`` how they were found.

    The tensor in which the source appeared mostly shows them. That is confirmed by replays once for each
    source, and trusted in a repeat. Where it shows nothing, or misleads, the batch is bisected.
    """
    arguments, size = replay.call.arguments, row_count(replay.call.arguments)
    shown = source.rows if source and source.op else ()
    is_readable = 0 < len(shown) < min(size, _MOST_READ_ROWS + 1)

    def is_faulty(rows: Sequence[int]) -> bool:
        again = replay.run(with_rows(arguments, rows), sought=source).sources
        return again is not None and (source is None or source in again)

    def is_cured(rows: Sequence[int]) -> bool:
        """Spare the trace for a trial that is expected to show no symptom at all."""
        untracked = replay.run(with_rows(arguments, rows), sought=source, is_tracking=False)
        return untracked.sources is None or not is_faulty(rows)

    def blaming(rows: tuple[int, ...]) -> Cause:
        return hints.with_proof(replace(cause, samples=rows), rows=bool(rows))

    def unconfirmed() -> Cause:
        known.rows = "unconfirmed"
        return with_unconfirmed_rows(cause, shown if is_readable else (), size)

    if known.rows == "read" and is_readable:
        return blaming(shown)
    if known.rows in ("read", "whole batch") and source and source.op and not is_readable:
        return blaming(())
    # What a custom kernel makes of other indices cannot be checked.
    has_indices = any(not tensor.is_floating_point() for _, tensor in inputs(arguments))
    is_unsafe = result.saw_custom_code and has_indices and replay.call.device.type != "cpu"
    if is_unsafe or known.rows == "unconfirmed":
        return unconfirmed()
    if not may_search:
        return cause
    try:
        if is_readable and _are_guilty(shown, size, is_faulty, is_cured):
            known.rows = "read"
            return blaming(shown)
        is_everywhere = len(shown) > _MOST_READ_ROWS or len(shown) == size > 0
        is_readable = False  # it has misled, whatever comes of the bisection
        if is_everywhere and all(is_faulty([row] * size) for row in (shown[0], shown[-1])):
            rows: tuple[int, ...] = ()
        else:
            rows = guilty_rows(size, is_faulty)
    except ReplayAborted:  # a device could not be given the trial batch, or time is up
        return unconfirmed() if is_readable else cause
    except Exception:  # the function does not take its rows in another order
        rows = ()
    if not replay.ran_out_of_memory:
        known.rows = "bisection" if rows else "whole batch"
    return blaming(rows)


def with_unconfirmed_rows(cause: Cause, shown: tuple[int, ...], size: int) -> Cause:
    """Add the rows that a tensor shows, if they are a few of the batch's ``size``."""
    note = "the rows are those in which the value appeared, and could not be confirmed"
    is_readable = 0 < len(shown) < min(size, _MOST_READ_ROWS + 1)
    return hints.with_note(replace(cause, samples=shown), note) if is_readable else cause


def _without(rows: Sequence[int], size: int, kept: int | None = None) -> list[int]:
    """List a batch's rows, with the others repeated in place of these."""
    filler = cycle(row for row in range(size) if row not in rows)
    return [next(filler) if row in rows and row != kept else row for row in range(size)]


def _are_guilty(suspects: Sequence[int], size: int, is_faulty: _Trial, is_cured: _Trial) -> bool:
    """Return whether the fault goes away without these rows, and comes back with each of them.

    One suspect needs one replay, since the step itself was the trial with it.
    """
    return is_cured(_without(suspects, size)) and (
        len(suspects) == 1 or all(is_faulty(_without(suspects, size, kept=row)) for row in suspects)
    )


def drawn_inputs(rows: Sequence[int], replay: Replay, source: Source | None, loaders: Loaders) -> list[str]:
    """Return the inputs that the loop made itself, such as timesteps, if the rows fail only with those.

    An input stands for the record if a loader delivered it. So does the bulk of a row, which may be a frozen
    encoder's, and an input with the shape of a float field that went unused, such as a normalised target.
    """
    arguments, size = replay.call.arguments, row_count(replay.call.arguments)
    tensors = {path: each for path, each in inputs(arguments) if has_plain_rows(each) and len(each) == size}
    batches = [each for recent in list(loaders.recent.values()) for each in list(recent.batches)]

    def with_other_rows(leaf: Any) -> Any:
        if not any(leaf is each for each in own.values()):
            return leaf
        return leaf.detach()[_without(rows, size)].requires_grad_(leaf.requires_grad)

    with suppress(Exception, ReplayAborted):  # the function does not take such a batch
        own = {path: each for path, each in tensors.items() if not any(holds(one, each) for one in batches)}
        delivered = [each for path, each in tensors.items() if path not in own]
        floats = (
            field for each in batches for field in each.fingerprints if field.values.is_floating_point()
        )
        unused = {field.shape.numel() for field in floats} - {each.numel() for each in delivered}
        bulk = max(each.numel() for each in tensors.values())
        bulk = 0 if any(each.numel() == bulk for each in delivered) else bulk
        own = {
            path: each
            for path, each in own.items()
            if each.numel() != bulk and not (each.is_floating_point() and each.numel() in unused)
        }
        if (
            own
            and delivered
            and replay.run(rebuild_batch(arguments, with_other_rows), sought=source).sources is None
        ):
            return list(own)
    return []
