"""Traces a few real steps, for faults that cannot be replayed."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.lineage import Birth, Births, faults
from nanguard._diagnosis.tracer import Tracer
from nanguard._patches import Patches, WeakHook
from nanguard._setup import Setup

STEPS = 16
_MOST_OPS = 200_000  # a loop that stops stepping must not stay under the tracer
_armed: weakref.WeakSet[Live] = weakref.WeakSet()


class Live:
    """The tracer is on from a step's first forward with gradients until its verdict."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._hooks = Patches()
        self._harmless: set[Birth] = set()
        self._at_loss: Births = frozenset()
        self._running = False
        self.steps_left = 0
        self.tracer: Tracer | None = None
        weakref.finalize(self, self._hooks.undo)
        for earlier in list(_armed):  # a new run is starting, so that one has most likely ended
            earlier.disarm()

    def is_possible(self) -> bool:
        """Compiled code hides its ops, and an older torch would run it eagerly, which rounds differently."""
        if self._setup.is_compiled():
            return False
        frames = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)
        return hasattr(TorchDispatchMode, "ignore_compile_internals") or not frames

    def arm(self) -> None:
        if not self.steps_left:
            self.steps_left = STEPS + 1  # the step that is ending is not one of them
            _armed.add(self)
            self._ours = {id(module) for _, module in self._setup.modules}
            # A global hook, because a loop may never call the model's own forward.
            hook = nn.modules.module.register_module_forward_pre_hook(WeakHook(self._before_any_forward))
            self._hooks.on_undo(hook.remove)

    def disarm(self) -> None:
        self.stop()
        self._hooks.undo()
        _armed.discard(self)
        self.steps_left = 0
        self.tracer = self.tracer if self._running else None

    def _before_any_forward(self, module: nn.Module, args: Any) -> None:
        if torch._C._current_graph_task_id() != -1:
            return
        if self.tracer is not None and self.tracer.ops > _MOST_OPS:
            if _get_current_dispatch_mode() in (self.tracer, None):
                self.disarm()
        elif id(module) in self._ours and torch.is_grad_enabled():
            self.start()

    def start(self) -> None:
        # Under another mode, the two would have to be left in an order that is not the guard's to choose.
        if self.steps_left and not self._running and _get_current_dispatch_mode() is None:
            self.tracer = self.tracer or Tracer(self._setup)
            self.tracer.__enter__()
            self._running = True

    def stop(self) -> None:
        if self._running and self.tracer is not None and _get_current_dispatch_mode() is self.tracer:
            self.tracer.__exit__(None, None, None)
            self._running = False

    def note_inputs(self, arguments: Arguments) -> None:
        self.start()
        if self.tracer is not None:
            with _disable_current_modes():
                self.tracer.label_inputs(inputs(arguments))

    def note_loss(self, loss: Tensor) -> None:
        if self.tracer is not None and not self._at_loss:
            with _disable_current_modes():
                self._at_loss = self.tracer.births_of(loss)

    def culprit(self) -> Birth | None:
        """A step cannot be run again to choose between births, but those seen in clean steps are harmless."""
        if self.tracer is None or self.tracer.failed:
            return None
        suspects = faults(self._at_loss) or faults(self.tracer.at_gradients)
        suspects = [
            birth for birth in suspects if birth.phase or birth.stored_in
        ]  # not those from other ranks
        if len(suspects) > 1:
            suspects = [birth for birth in suspects if birth not in self._harmless]
        places = {(birth.site, birth.input) for birth in suspects}
        return suspects[0] if len(places) == 1 else None

    def end_step(self, clean: bool) -> bool:
        """Returns whether the step was traced."""
        tracer, self.tracer, self._at_loss = self.tracer, None, frozenset()
        if tracer is not None and clean:
            self._harmless |= tracer.born
        self.steps_left -= 1
        if self.steps_left <= 0:
            self.disarm()
        return tracer is not None
