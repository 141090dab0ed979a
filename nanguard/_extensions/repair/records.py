"""Tells the finite records that are harmful from those that were merely unlucky.

One proof is not enough: a random augmentation, or a draw in the step, can make any record spoil a step once.
A record is harmful when it has done so the last two times that it came.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanguard._log.counters import Counters

Keys = list[Any]  # a batch's, which also stand for that one delivery of it


@dataclass
class _Suspect:
    """A record that has spoilt a step.

    Attributes:
        in_a_row: How many steps it has spoilt, since it last did no harm.
        blamed: The latest batch in which it did, as a loop may take several steps on one batch.
        passed: The later batches that had it, and were followed by a clean step. A loop that fetches ahead
            may not have used the last of them yet.
    """

    in_a_row: int = 0
    blamed: Keys | None = None
    passed: list[Keys] = field(default_factory=list)


class Suspects:
    """The records of one dataset object that have spoilt a step on this rank.

    Attributes:
        harmful: The indices of those that are proved harmful.
    """

    def __init__(self, stored: Iterable[int]) -> None:
        """``stored`` are a checkpoint's indices, for which one more bad step is enough."""
        self._suspects = {index: _Suspect(in_a_row=1) for index in stored}
        self._unlucky: set[int] = set()  # blamed in this run, and then seen to do no harm
        self._awaiting: list[tuple[int, Keys, int, int]] = []  # with the steps and the bad steps until then
        self.harmful: set[int] = set()

    def note_batch(self, keys: Keys, indices: Sequence[int], counters: Counters) -> None:
        """Note a batch that will be trained on, and what has come of the suspects in earlier ones."""
        awaiting, self._awaiting = self._awaiting, []
        for index, batch, steps, bad_steps in awaiting:
            if steps == counters.steps:
                self._awaiting.append((index, batch, steps, bad_steps))
            elif bad_steps == counters.bad_steps:
                suspect = self._suspects[index]
                suspect.passed = [*suspect.passed[-1:], batch]
                if suspect.blamed is not None:
                    self._unlucky.add(index)
        self._awaiting += [
            (index, keys, counters.steps, counters.bad_steps) for index in self._suspects.keys() & indices
        ]

    def blame(self, keys: Keys, indices: Sequence[int]) -> frozenset[int]:
        """Note records of a batch that have spoilt a step, and return those of them that are harmful."""
        for index in indices:
            suspect = self._suspects.setdefault(index, _Suspect())
            if suspect.blamed is keys:
                continue
            if any(batch is not keys for batch in suspect.passed):
                suspect.in_a_row = 0
            elif suspect.passed:  # the clean step was not yet its own
                self._unlucky.discard(index)
            suspect.in_a_row, suspect.blamed, suspect.passed = suspect.in_a_row + 1, keys, []
        # Among many unlucky records, one will be unlucky twice. So each fourfold of them asks for once more.
        needed = 2 + len(self._unlucky).bit_length() // 2
        found = frozenset(index for index in indices if self._suspects[index].in_a_row >= needed)
        self.harmful |= found
        return found

    def is_worth_a_search(self) -> bool:
        """Return whether to name a record is likely to save steps, as the faults do not look random."""
        return len(self._unlucky) <= 2 + len(self.harmful)


class Datasets:
    """The suspects of each dataset object, for as long as it lives.

    A plain list allows no weak reference, and its id may go to the next shard. So the latest such dataset
    is kept alive, and any other is forgotten.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, Suspects] = {}
        self._kept: Any = None

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def get(self, dataset: Any) -> Suspects | None:
        return self._by_id.get(id(dataset))

    def add(self, dataset: Any, suspects: Suspects) -> Suspects:
        try:
            weakref.finalize(dataset, self._by_id.pop, id(dataset), None)
        except TypeError:
            self._by_id.pop(id(self._kept), None)
            self._kept = dataset
        self._by_id[id(dataset)] = suspects
        return suspects

    def clear(self) -> None:
        self._by_id.clear()
        self._kept = None
