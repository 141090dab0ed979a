"""Traces a few real steps, for faults that cannot be replayed."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.lineage import Birth, Births, faults
from nanguard._diagnosis.onlooker import Onlooker
from nanguard._diagnosis.sandbox import is_replaying
from nanguard._global_hooks import after_any_forward, before_any_forward
from nanguard._patches import Patches
from nanguard._setup import Setup
from nanguard._torch.autograd import current_node

STEPS = 16
_MOST_CALLS = 200_000  # a loop that stops stepping must not stay traced
# Out of training these have a fused path, which rounds differently and which they do not take under a mode.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_armed: weakref.WeakSet[Live] = weakref.WeakSet()


class Live:
    """The tracer is on from a step's first forward with gradients until its verdict, on the step's thread."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._hooks = Patches()
        self._harmless: set[Birth] = set()
        self._at_loss: Births = frozenset()
        self._thread: int | None = None
        self._paused_for: nn.Module | None = None
        self._running = False
        self.steps_left = 0
        self.tracer: Onlooker | None = None
        weakref.finalize(self, self._hooks.undo)
        for earlier in list(_armed):  # a new run is starting, so that one has most likely ended
            if earlier.is_on_its_thread():
                earlier.disarm()

    def is_on_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def arm(self) -> None:
        if not self.steps_left:
            self.steps_left = STEPS + 1  # the step that is ending is not one of them
            self._thread = threading.get_ident()
            _armed.add(self)
            self._ours = {id(module) for _, module in self._setup.modules}
            # Global hooks, because a loop may never call the model's own forward.
            self._hooks.on_undo(before_any_forward.add(self._before_any_forward))
            self._hooks.on_undo(after_any_forward.add(self._after_any_forward))

    def disarm(self) -> None:
        self.stop()
        self._hooks.undo()
        _armed.discard(self)
        self.steps_left, self.tracer = 0, None

    def _before_any_forward(self, module: nn.Module, args: Any) -> None:
        if not self.is_on_its_thread() or is_replaying() or current_node() is not None:
            return
        if self.tracer is not None and self.tracer.calls > _MOST_CALLS:
            self.disarm()
        elif id(module) in self._ours and torch.is_grad_enabled():
            self.start()
        is_shy = isinstance(module, _SHY) and not module.training
        if is_shy and self._running and self.tracer is not None and self._paused_for is None:
            self._paused_for = module
            self.tracer.look(False)

    def _after_any_forward(self, module: nn.Module, args: Any, result: Any) -> None:
        if module is self._paused_for and self.is_on_its_thread() and self.tracer is not None:
            self._paused_for = None
            self.tracer.look(True)

    def start(self) -> None:
        if self.steps_left and not self._running and self.is_on_its_thread() and current_node() is None:
            self.tracer = self.tracer or Onlooker(self._setup)
            self.tracer.look(True)
            self._running = True

    def stop(self) -> None:
        if self._running and self.tracer is not None:
            self.tracer.look(False)
            self._running, self._paused_for = False, None

    def note_inputs(self, arguments: Arguments) -> None:
        self.start()
        if tracer := self.tracer:
            tracer.safely(lambda: tracer.label_inputs(inputs(arguments)))

    def note_loss(self, loss: Tensor) -> None:
        if self.tracer is not None and not self._at_loss:
            self._at_loss = self.tracer.safely(self.tracer.births_of, loss) or frozenset()

    def culprit(self) -> Birth | None:
        """A step cannot be run again to choose between births, but those seen in clean steps are harmless."""
        if self.tracer is None or self.tracer.failed:
            return None
        suspects = faults(self._at_loss) or faults(self.tracer.at_gradients)
        if any(birth.unseen for birth in suspects):
            return None
        suspects = [birth for birth in suspects if birth.phase or birth.stored_in]  # not other ranks'
        if len(suspects) > 1:
            suspects = [birth for birth in suspects if birth not in self._harmless]
        places = {(birth.site, birth.input) for birth in suspects}
        return suspects[0] if len(places) == 1 else None

    def end_step(self, clean: bool) -> bool:
        """Returns whether the step was traced."""
        self.stop()
        tracer, self.tracer, self._at_loss = self.tracer, None, frozenset()
        if tracer is not None and clean:
            self._harmless |= tracer.born
        self.steps_left -= 1
        if self.steps_left <= 0:
            self.disarm()
        return tracer is not None
