"""Notices the training forwards that no backward follows, as after ``if not loss.isfinite(): continue``.

To look at a forward's result reads from the device, which a loop that always steps must not pay for. So this
picks the forwards that are worth a look, by two signs that cost no read:

* A loop that has always run the same number of forwards before each backward begins one more.
* A forward's graph is freed before any backward has reached it, more often than in the last steps.

The first is at once, so the next forward begins from finite buffers. The second is for all other loops.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from nanguard._core.extension import Forward
from nanguard._core.replaying import is_replaying

_MOST_FORWARDS = 64
_MOST_BYTES = 4 << 20  # of a result that is kept. A larger one, such as logits, would raise the peak memory
_RECENT_BACKWARDS, _RECENT_STEPS = 64, 4


class _Arrival:
    """A hook on a forward's results. Only their graph keeps it alive, so it also shows when that is freed."""

    def __init__(self, forward: Finished) -> None:
        self._forward = weakref.ref(forward)

    def __call__(self, *_: Any) -> None:
        if (forward := self._forward()) and not is_replaying():
            forward.is_reached = True


class Finished:
    """A forward or a watched call that has returned.

    Attributes:
        forward: The forward.
        results: Its loss, or else its small floating-point results, detached.
        is_reached: Whether a backward is known to have come through its results.
    """

    is_reached = False
    _arrival: weakref.ref[_Arrival] | None = None

    def __init__(self, forward: Forward, results: Sequence[Tensor], follows_graph: bool) -> None:
        self.forward = forward
        self.results = []
        for each in results:
            if each.numel() * each.itemsize <= _MOST_BYTES:
                self.results.append(each.detach())
        if follows_graph and (nodes := [each.grad_fn for each in results if each.grad_fn is not None]):
            arrival = _Arrival(self)
            self._arrival = weakref.ref(arrival)
            for node in nodes:
                node.register_prehook(arrival)

    def is_abandoned(self) -> bool:
        """Return whether it is certain that no backward will reach it."""
        return self._arrival is not None and not self.is_reached and self._arrival() is None

    def may_be_abandoned_later(self) -> bool:
        return self._arrival is not None and not self.is_reached


class PendingForwards:
    """The forwards that may yet lead to a backward. Each method that returns some hands them over for good.

    Attributes:
        latest: The forwards since the latest backward or step.
        usual: How many forwards nearly every recent backward had before it. It is 0 if that varies.
    """

    def __init__(self) -> None:
        self.latest: deque[Finished] = deque(maxlen=_MOST_FORWARDS)
        self.usual = 0
        self._earlier: list[Finished] = []  # of this step, which a backward has passed by
        self._finite: list[Finished] = []  # that have been looked at, and whose graph may still be alive
        self._moment: Hashable = None
        self._count = self._run = 0  # forwards since the latest backward; backwards in a row that were usual
        self._counts: deque[int] = deque(maxlen=_RECENT_BACKWARDS)
        # How many forwards were abandoned and finite, in each recent step. The last is this step.
        self._harmless = deque([0], maxlen=_RECENT_STEPS + 1)

    def add(self, forward: Forward, results: Sequence[Tensor]) -> None:
        self.latest.append(Finished(forward, results, follows_graph=self.usual != 1 or self._count > 0))
        self._count += 1

    def advance_to(self, moment: Hashable) -> None:
        """Learn of backwards and steps. ``moment`` changes with each of them."""
        if moment == self._moment:
            return
        self._moment, self._finite = moment, []
        if self._count:
            self._counts.append(self._count)
            self._run = self._run + 1 if self._count == self.usual else 0
            if self._run < 2:
                count, times = Counter(self._counts).most_common(1)[0]
                self.usual = count if times >= max(len(self._counts) - 1, len(self._counts) // 2 + 1) else 0
        if self._earlier or self.usual != 1 or self._count > 1:
            every = (*self._earlier, *self.latest)
            self._earlier = [each for each in every if each.may_be_abandoned_later()][-_MOST_FORWARDS:]
        self.latest.clear()
        self._count = 0

    def before_forward(self) -> list[Finished]:
        """Return the forwards to look at, now that one more is about to run."""
        if self.latest and self.usual and self._count % self.usual == 0:
            return self.take_all()
        return self._take_abandoned() if self.latest or self._earlier else []

    def before_update(self, has_backwards: bool) -> list[Finished]:
        """Return the forwards to look at, now that a step has been judged."""
        if not (self.latest or self._earlier or any(self._harmless)):
            return []
        found = self.take_all() if self.latest and has_backwards and self.usual else self._take_abandoned()
        self._harmless[-1] += sum(each.is_abandoned() for each in self._earlier)
        self._harmless.append(0)
        self._earlier = []
        return found

    def end_step(self) -> None:
        """Let go of the step's forwards."""
        if self._count or self.latest or self._finite:
            self.advance_to(None)
        self._earlier = []

    def _take_abandoned(self) -> list[Finished]:
        """Return the abandoned forwards, unless that many are routine, as with a GAN's ``fake.detach()``."""
        *before, now = self._harmless
        routine = max(before) if sum(map(bool, before)) >= 2 else 0
        found = [each for each in (*self._earlier, *self.latest) if each.is_abandoned()]
        if now + len(found) <= routine:
            return []
        self._harmless[-1] += len(found)
        self._earlier = [each for each in self._earlier if each not in found]
        self.latest = deque((each for each in self.latest if each not in found), _MOST_FORWARDS)
        return found

    def take_all(self) -> list[Finished]:
        """Return every forward that is not known to have led to a backward."""
        found = [*(each for each in self._earlier if each.is_abandoned()), *self.latest]
        self._earlier = []
        self.latest.clear()
        return found

    def done_with(self, finite: list[Finished]) -> list[Forward]:
        """Take back forwards that were found finite, and return those that no step can need any more."""
        every = [*self._finite, *finite]
        self._finite = [each for each in every if each.may_be_abandoned_later() and not each.is_abandoned()]
        del self._finite[:-_RECENT_STEPS]
        return [each.forward for each in every if each.is_abandoned()]

    def leave_out(self, forwards: int) -> None:
        """Learn nothing about the loop from these, as they were passed over for being non-finite."""
        self._count = max(self._count - forwards, len(self.latest))
        self._harmless = deque([0], maxlen=_RECENT_STEPS + 1)
