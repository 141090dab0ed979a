"""Which rank's own gradients went bad, noted before the reduction mixes them."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

import torch
from torch import Tensor, nn

from nanguard._hooks.patches import Patches
from nanguard._measure.kernels import probe, stack
from nanguard._setup import Setup

_OVERFLOWS = 2.0**64  # the square of a larger norm is beyond float32
_MOST_KEPT = 1 << 18


class Origin:
    """Keeps one scalar per gradient and backward on the device, and reads them only after a bad step."""

    def __init__(self, setup: Setup, patches: Patches) -> None:
        self._setup, self._patches = setup, patches
        self._hooked: set[int] = set()
        self._seen_modules: set[int] = set()
        self._arrivals: Counter[int] = Counter()
        self._probes: deque[tuple[int, Tensor]] = deque(maxlen=_MOST_KEPT)
        for module in setup.fsdp2:
            patches.after_unshard(module, self._hook_unsharded)
        self.refresh()

    def refresh(self) -> None:
        if not self._setup.fsdp2:
            self._hook(self._setup.leaves())

    def _hook_unsharded(self, module: nn.Module, args: Any) -> None:
        """FSDP2 runs backward on stand-ins, which are on the module only during its forward."""
        if id(module) not in self._seen_modules and torch.is_grad_enabled():
            self._seen_modules.add(id(module))
            self._hook([p for p in module.parameters() if id(p) not in self._setup.names])

    def _hook(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                self._hooked.add(id(leaf))
                if self._setup.engine:  # it takes the gradient away as soon as it is accumulated
                    self._patches.on_gradient(leaf, self._note, accumulated=False)
                else:
                    self._patches.on_gradient(leaf, self._note_accumulated)

    def _note_accumulated(self, leaf: Tensor) -> None:
        self._arrivals[id(leaf)] += 1
        self._note(leaf.grad, self._arrivals[id(leaf)])

    def _note(self, gradient: Tensor | None, backward: int = 0) -> None:
        if gradient is not None:
            self._probes.append((backward, probe([gradient.detach()])[0][0]))

    def first_bad_backward(self) -> int | None:
        """From the next backward on, a rank's gradients may hold what it was sent by others."""
        if not self._probes:
            return None
        backwards, scalars = zip(*self._probes, strict=True)
        found = zip(backwards, stack(scalars).tolist(), strict=True)
        return min((backward for backward, scalar in found if not scalar < _OVERFLOWS), default=None)

    def clear(self) -> None:
        self._probes.clear()
        self._arrivals.clear()
