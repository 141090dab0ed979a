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

from nanguard._diagnosis.batch import Arguments, inputs
from nanguard._diagnosis.lineage import is_bad, storage_of
from nanguard._diagnosis.random_state import RandomState
from nanguard._names import is_a
from nanguard._torch.replay import storage_id
from nanguard._torch.tensors import version
from nanguard._tree import batch_leaves, rebuild_batch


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
        self._arrays: list[np.ndarray[Any, Any]] = []
        args, kwargs = arguments
        hold = self._hold
        self.arguments: Arguments = rebuild_batch(args, hold), rebuild_batch(kwargs, hold) if kwargs else {}
        kind = _kind_of(device)
        self.random = RandomState(None if kind == "cpu" else device, streams)
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _hold(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            if isinstance(leaf, np.ndarray):
                self._arrays.append(leaf)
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

    def has_nonfinite_loss(self) -> bool:
        """Return whether the call's loss is known to be non-finite. This reads from the loss's device."""
        try:
            return self.loss is not None and is_bad(self.loss)
        except RuntimeError:  # a CUDA graph made the loss, and its next run has freed that memory
            return False

    def suspicion(self) -> tuple[bool, bool]:
        """Return whether its loss, and whether an input, is non-finite. Only CPU tensors are read."""
        on_host = (tensor for _, tensor in inputs(self.arguments) if tensor.is_cpu)
        return self.loss is not None and self.loss.is_cpu and is_bad(self.loss), any(map(is_bad, on_host))

    def memory(self) -> dict[int, int]:
        """Return the size of each storage and numpy array that this call keeps alive, by its id."""
        tensors = [tensor for tensor, _ in self._versions]
        if self._cloned:
            tensors += [leaf for _, leaf in batch_leaves(self.arguments) if isinstance(leaf, Tensor)]
        sizes = {storage_id(each): each.nbytes() for each in map(storage_of, tensors) if each is not None}
        for array in self._arrays:
            owner = array.base if isinstance(array.base, np.ndarray) else array
            sizes[id(owner)] = owner.nbytes
        return sizes

    def compact(self) -> None:
        """Keep only the batch's own values: not the originals of clones, nor a dataset that it is a slice of.

        Slices are copied on the CPU alone, as on an accelerator that would add launches to a healthy step.
        """
        tensors = [tensor for tensor, _ in self._versions]
        if not self._cloned:
            if not all(each.is_cpu and each.layout is torch.strided for each in tensors):
                return
            own_bytes = sum(each.nbytes for each in tensors) + sum(each.nbytes for each in self._arrays)
            if self.was_written_to() or 2 * own_bytes > sum(self.memory().values()):
                return
            self.arguments, self._cloned = rebuild_batch(self.arguments, fresh_copy), True
            self._arrays = [leaf for _, leaf in batch_leaves(self.arguments) if isinstance(leaf, np.ndarray)]
        self._versions = []

    def let_go(self) -> None:
        self.arguments, self._versions, self._arrays, self.was_let_go = ((), {}), [], [], True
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
