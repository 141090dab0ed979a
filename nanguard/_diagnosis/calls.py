"""The calls of the step in progress, and what earlier steps have shown of how to keep them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments
from nanguard._diagnosis.call import Call
from nanguard._diagnosis.random_state import SLOW_STREAMS

_MOST_CALLS = 256
_MOST_UNUSED = 64  # calls whose loss was not seen in backward: an evaluation may have forgotten no_grad
_MOST_BYTES = 128 << 20  # of an accelerator's memory, for a step's batches other than the latest
_FIRST_STEPS = 2  # in which it is learnt whether a step writes to its batch, and which streams it draws from


class Calls:
    def __init__(self) -> None:
        self._kept: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._forwards: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self._pending: deque[Call] = deque(maxlen=_MOST_UNUSED)
        self._latest: Call | None = None
        self._memory: dict[int, int] = {}
        self._steps_to_learn = _FIRST_STEPS
        self._writes_to_inputs: bool | None = None
        self.streams: set[str] = set()  # the slow random streams that the step is known to draw from

    def note(
        self, function: Callable[..., Any], arguments: Arguments, device: torch.device, watched: bool
    ) -> Call:
        streams = SLOW_STREAMS if self._steps_to_learn else self.streams
        call = Call(function, arguments, device, watched, self._writes_to_inputs is not False, streams)
        if self._latest is not None and device.type != "cpu":
            self._charge(self._latest, call)
        self._latest = call
        (self._pending if watched else self._forwards).append(call)
        return call

    def _charge(self, earlier: Call, latest: Call) -> None:
        """Memory that the latest call shares, such as a dataset that lives on the device, costs nothing."""
        shared = latest.device_memory()
        memory = self._memory | {
            key: size for key, size in earlier.device_memory().items() if key not in shared
        }
        if sum(memory.values()) <= _MOST_BYTES:
            self._memory = memory
        else:
            self._writes_to_inputs = self._writes_to_inputs or earlier.was_written_to()
            earlier.let_go()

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
        self._memory = {}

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
        self._memory.clear()
        self._latest = None
