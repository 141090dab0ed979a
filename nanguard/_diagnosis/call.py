"""One forward of a step, kept until the verdict so that it can be run again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanguard._diagnosis.batch import Arguments, leaves
from nanguard._diagnosis.lineage import storage_of
from nanguard._diagnosis.random_state import RandomState
from nanguard._names import is_a
from nanguard._torch.replay import storage_id
from nanguard._torch.tensors import version
from nanguard._tree import rebuild_batch


@cache
def _kind_of(device: torch.device) -> str:
    return device.type


class Call:
    """Made at every step, so what is rare is left to these defaults."""

    loss: Tensor | None = None
    obstacle: str | None = None  # why it cannot be replayed
    is_downstream = False  # whether backward goes on into one of its arguments
    is_guilty = False  # whether diagnosis has found the fault in it
    was_let_go = False

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        device: torch.device,
        watched: bool,
        clone: bool,
        streams: Iterable[str],
    ) -> None:
        self.function, self.device, self.watched, self._cloned = function, device, watched, clone
        self._versions: list[tuple[Tensor, int]] = []
        args, kwargs = arguments
        hold = self._hold
        self.arguments: Arguments = rebuild_batch(args, hold), rebuild_batch(kwargs, hold) if kwargs else {}
        kind = _kind_of(device)
        self.random = RandomState(None if kind == "cpu" else device, streams)
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _hold(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.requires_grad:  # or the graph behind it would stay alive
            self.is_downstream |= not leaf.is_leaf
            leaf = leaf.detach().requires_grad_()
        self._versions.append((leaf, version(leaf)))
        return fresh_copy(leaf) if self._cloned else leaf

    @property
    def trainer(self) -> Any:
        """The transformers Trainer whose method this is, if any. Lightning's has no ``args``."""
        inner = inspect.unwrap(self.function, stop=inspect.ismethod)
        owner = getattr(inner, "__self__", None)
        return (
            owner
            if is_a(owner, "Trainer") and hasattr(getattr(owner, "args", None), "train_batch_size")
            else None
        )

    def was_written_to(self) -> bool:
        return any(version(tensor) != before for tensor, before in self._versions)

    def is_intact(self) -> bool:
        return self._cloned or not self.was_written_to()

    def device_memory(self) -> dict[int, int]:
        """The size of each storage that this call keeps alive on an accelerator."""
        held = (tensor for _, tensor in leaves((self.arguments, self._versions), None) if not tensor.is_cpu)
        return {storage_id(each): each.nbytes() for each in map(storage_of, held) if each is not None}

    def let_go(self) -> None:
        self.arguments, self._versions, self.was_let_go = ((), {}), [], True
        self.obstacle = "the step's batches are too large to keep them all"

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """The random state and autocast under which the call ran."""
        self.random.restore()
        with ExitStack() as stack:
            if torch.amp.is_autocast_available(self.device.type):
                enabled = self.autocast is not None
                stack.enter_context(
                    torch.autocast(self.device.type, self.autocast, enabled, cache_enabled=False)
                )
            yield


def fresh_copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
