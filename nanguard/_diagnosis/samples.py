"""Finds the guilty rows by bisection.

Every trial batch keeps the size of the real one, and the rows on trial keep their places. Dropout then
draws for them what it drew before, and BatchNorm never sees a batch of one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import cycle

_MOST_ROWS = 8


def as_records(
    rows: Sequence[int], size: int, records: int, cuts: Collection[tuple[int, bool]]
) -> tuple[int, ...]:
    """Rows as the loader's records, of which there are at most ``records``.

    A collator may make two rows of a record, as for preference pairs. The step then cuts its rows in two.
    """
    ways = [row_by_row for length, row_by_row in cuts if length == size]
    if size <= records:
        return () if ways else tuple(rows)  # it may be a short batch of pairs
    if len(ways) != 1 or size > 2 * records:
        return ()
    return tuple(sorted({row // 2 if ways[0] else row % (size // 2) for row in rows}))


def guilty_rows(size: int, is_faulty: Callable[[Sequence[int]], bool]) -> tuple[int, ...]:
    """The rows that each bring the fault about. Empty if it belongs to the batch as a whole.

    ``is_faulty`` is given the rows to build a batch from, and must be true of ``range(size)``.
    """

    def trial(suspects: Sequence[int], innocents: Sequence[int]) -> bool:
        kept, filler = set(suspects), cycle(innocents or suspects)
        return is_faulty([row if row in kept else next(filler) for row in range(size)])

    guilty: list[int] = []
    innocents: list[int] = []
    remaining = list(range(size))
    while len(remaining) > 1 and len(guilty) < _MOST_ROWS:
        suspects = remaining
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if trial(first, innocents):
                suspects = first
            else:
                suspects = second
                innocents = sorted({*innocents, *first})
        row = suspects[0]
        remaining = [other for other in remaining if other != row]
        if not trial([row], innocents):
            return ()
        guilty.append(row)
        if not trial(remaining, []):
            return tuple(sorted(guilty))
        if guilty == [0] and all(trial([other], []) for other in {1, size // 2, size - 1}):
            return ()
    return ()
