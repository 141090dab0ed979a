"""How much diagnosis a run may do. It counts steps and not seconds, so that runs repeat."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal

STEPS_PER_RUN = 600  # training steps that pay for one traced run
_SAVINGS = 32  # traced runs
_MOST_SYMPTOMS = 256
Work = Literal["replay", "look"]  # a look at the batch needs far less memory


class Budget:
    """A fault that keeps coming back spends what has been earned. A new one may go into debt."""

    def __init__(self) -> None:
        self._balance = float(_SAVINGS)
        self._step = 0
        self._symptoms: set[Hashable] = set()
        self._rests_until: dict[Work, int] = {}

    def advance_to(self, step: int) -> None:
        earned = max(step - self._step, 0) / STEPS_PER_RUN
        self._balance, self._step = min(self._balance + earned, _SAVINGS), step

    def allows(self, symptom: Hashable) -> bool:
        if symptom not in self._symptoms and self._balance > -4 * _SAVINGS:
            if len(self._symptoms) >= _MOST_SYMPTOMS:
                self._symptoms.clear()
            self._symptoms.add(symptom)
            return True
        return self._balance >= 1

    def rest(self, work: Work) -> None:
        """It has run out of memory, and each further try would flush the allocator's cache again."""
        self._rests_until[work] = self._step + STEPS_PER_RUN

    def is_resting(self, work: Work) -> bool:
        return self._step < self._rests_until.get(work, 0)

    def is_ample(self) -> bool:
        return self._balance > _SAVINGS / 2

    def spend(self, runs: int) -> None:
        self._balance -= runs
