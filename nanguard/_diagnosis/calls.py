"""The calls of the step in progress, and what earlier steps have shown of how to keep them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.lineage import is_bad
from nanguard._diagnosis.random_state import SLOW_STREAMS
from nanguard._setup import Setup

_MOST_CALLS = 256
_MOST_UNUSED = 64  # calls whose loss was not seen in backward: an evaluation may have forgotten no_grad
_MOST_BYTES = 128 << 20  # on the host and on devices together, besides the latest batch and one suspect
_FIRST_STEPS = 2  # in which it is learnt whether a step writes to its batch, and which streams it draws from
_NO_SUSPECT = None, (False, False)


class Calls:
    def __init__(self, setup: Setup, other_bytes: Callable[[], int]) -> None:
        """``other_bytes`` tells how much of the memory limit the record of loaded batches has taken."""
        self._kept: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._forwards: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self._pending: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self._latest: Call | None = None
        self._setup, self._other_bytes = setup, other_bytes
        # What each earlier call keeps alive, oldest first, and a figure that their sum does not exceed.
        self._memory: weakref.WeakKeyDictionary[Call, dict[int, int]] = weakref.WeakKeyDictionary()
        self._bytes = 0
        self._suspect: tuple[Call | None, tuple[bool, bool]] = _NO_SUSPECT
        self._gradients_went_bad = False
        self._steps_to_learn = _FIRST_STEPS
        self._writes_to_inputs: bool | None = None
        self.streams: set[str] = set()  # the slow random streams that the step is known to draw from

    def note(
        self, function: Callable[..., Any], arguments: Arguments, device: torch.device, watched: bool
    ) -> Call:
        streams = SLOW_STREAMS if self._steps_to_learn else self.streams
        call = Call(function, arguments, device, watched, self._writes_to_inputs is not False, streams)
        if self._latest is not None:
            self._charge(self._latest, call)
        self._latest = call
        (self._pending if watched else self._forwards).append(call)
        return call

    def _charge(self, earlier: Call, latest: Call) -> None:
        """Count an earlier call against the memory limit, and release the oldest batches to stay under it.

        Memory that the latest call shares, such as a dataset that is one tensor, costs nothing. Once the
        gradients on the CPU are non-finite, the guilty batch is among those held, and newer ones go instead.
        """
        shared = latest.memory()

        def cost() -> dict[int, int]:
            return {key: size for key, size in earlier.memory().items() if key not in shared}

        memory, limit = cost(), _MOST_BYTES - self._other_bytes()
        if self._bytes + sum(memory.values()) > limit:
            self._writes_to_inputs = self._writes_to_inputs or earlier.was_written_to()
            earlier.compact()
            memory = cost()
        self._memory[earlier] = memory
        self._bytes += sum(memory.values())
        if self._bytes <= limit or self._recount() <= max(limit, 0):
            return
        if not self._gradients_went_bad and self._has_bad_gradient_on_host():
            self._gradients_went_bad = True
            self._release(earlier, is_suspect=True)
        elif self._gradients_went_bad or sum(memory.values()) > limit:  # it would push all others out in vain
            self._release(earlier)
        while self._recount() > max(limit, 0):
            self._release(next(iter(self._memory)))

    def _has_bad_gradient_on_host(self) -> bool:
        gradients = (parameter.grad for parameter in self._setup.parameters)
        return any(each is not None and each.is_cpu and is_bad(each) for each in gradients)

    def _recount(self) -> int:
        """Count each storage once, and leave out the calls that have been freed."""
        sizes = {key: size for memory in self._memory.values() for key, size in memory.items()}
        self._bytes = sum(sizes.values())
        return self._bytes

    def _release(self, call: Call, is_suspect: bool = False) -> None:
        """Let go of a call's batch, unless it is the likeliest so far to be the cause of a bad step."""
        del self._memory[call]
        self._writes_to_inputs = self._writes_to_inputs or call.was_written_to()
        released: Call | None = call
        if (suspicion := max(call.suspicion(), (is_suspect, False))) > self._suspect[1]:
            released, self._suspect = self._suspect[0], (call, suspicion)
        if released is not None:
            released.let_go()

    def keep(self, call: Call, loss: Tensor) -> None:
        call.loss = loss
        self._kept.append(call)
        if self._steps_to_learn:  # now, before the loader draws for the next batch
            self.streams |= call.random.moved()

    def of_this_step(self) -> list[Call]:
        """Failing all else, watched calls whose loss backward never passed through, such as a cached one."""
        return list(self._kept or self._forwards or self._pending)

    def forget_finished(self) -> None:
        """Each module's latest forward may be the next step's, if ``zero_grad`` follows forward."""
        latest = {id(call.function): call for call in self._forwards}
        self._forwards = deque((c for c in self._forwards if c is latest[id(c.function)]), _MOST_UNUSED)
        self._pending = deque((call for call in self._pending if call.loss is None), _MOST_UNUSED)
        self._kept.clear()
        self._gradients_went_bad = False
        if self._suspect[0] not in (*self._forwards, *self._pending):
            self._suspect = _NO_SUSPECT

    def end_step(self, clean: bool) -> None:
        if (self._steps_to_learn or not clean) and (calls := self._kept or self._forwards or self._pending):
            self._writes_to_inputs = self._writes_to_inputs or any(map(Call.was_written_to, calls))
            if self._steps_to_learn:
                self._steps_to_learn -= 1
                self.streams |= set() if self._kept else calls[0].random.moved()
        self.clear()

    def clear(self) -> None:
        self._kept.clear()
        self._forwards.clear()
        self._pending.clear()
        if self._bytes:
            self._memory.clear()
        self._bytes, self._suspect, self._gradients_went_bad = 0, _NO_SUSPECT, False
        self._latest = None
