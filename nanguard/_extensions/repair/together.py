"""Tells whether the rows of a batch belong together, so that another row cannot stand in for one.

They do if their places matter: as pairs or groups, or under a state that is carried from batch to batch. A
loss that treats all rows alike does not change when they are shuffled, even if it mixes them, as a
contrastive one does. What the loop has done before the call shows only in the shapes.
"""

from __future__ import annotations

import copy
import math
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nanguard._core.attachment import Attachment
from nanguard._diagnosis._internals.groups import search_deadline
from nanguard._diagnosis.batch import inputs, named_tensors, row_count, with_rows
from nanguard._diagnosis.calls import Call, RandomState, fresh_copy
from nanguard._diagnosis.errors import ReplayAborted
from nanguard._diagnosis.loaded_batches import LoadedBatch
from nanguard._diagnosis.replay.run import Replay, Symptom
from nanguard._diagnosis.tensors import has_nonfinite, has_plain_rows
from nanguard._extensions.repair.rows import stand_ins
from nanguard._tree import loss_in, rebuild_batch

_ROUNDING = 1e-4  # of a float32 loss whose terms are added in another order, with a wide margin


def belong_together(attachment: Attachment, call: Call, guilty: Sequence[int], loaded: LoadedBatch) -> bool:
    """Return whether a call on a loaded batch shows that. One that cannot be replayed may show nothing."""
    delivered, size = Counter(each.shape for each in loaded.fingerprints), row_count(call.arguments)
    given = [tensor for each in call.forwards or [call] for _, tensor in inputs(each.arguments)]
    given = list(filter(has_plain_rows, given))
    if any(_is_regrouped(shape, fields, given) for shape, fields in delivered.items() if len(shape) > 1):
        return True
    if attachment.obstacle or call.obstacle or attachment.training.is_sharded or not call.is_intact():
        return False
    is_as_delivered = size > 1 and any(shape[0] == size for shape in delivered)
    with suppress(Exception, ReplayAborted):  # as when the function wants its rows sorted by length
        trials = _Trials(attachment, call, stand_ins(size, guilty if is_as_delivered else (), False))
        first = trials.run(range(size))
        if _may_be_state(given, delivered) & trials.shapes:
            return True
        if trials.drew and is_as_delivered:  # dropout within a larger module, such as attention
            trials.is_all_in_eval = True
            first = trials.run(range(size))
        orders = [*range(1, size), 0], random.Random(0).sample(range(size), size)
        for order in orders if is_as_delivered and not trials.drew else ():
            # A result that is not finite shows nothing, and is above no bound.
            if abs(trials.run(order) - first) > trials.rounding * max(abs(first), 0.01):
                return True
    return False


def _is_regrouped(shape: torch.Size, fields: int, given: Sequence[Tensor]) -> bool:
    """Return whether all rows of the fields of this shape were passed, but cut up or stacked in groups."""
    parts = (each for each in given if shape[0] not in each.shape[:2] and each.ndim >= len(shape))
    return sum(each.numel() for each in parts if each.shape[1 - len(shape) :] == shape[1:]) == (
        fields * shape.numel()
    )


def _may_be_state(given: Sequence[Tensor], delivered: Counter[torch.Size]) -> set[torch.Size]:
    """Return the shapes of the inputs that the loop has added to the batch. The fault came in another."""
    bad = list(filter(has_nonfinite, given))
    floats = [each for each in given if each.is_floating_point() and each.ndim > 1]
    added = Counter(each.shape for each in floats) - delivered
    return {each.shape for each in floats if added[each.shape] and any(other is not each for other in bad)}


class _Trials:
    """Replays a call on its sound rows, in any order, and with dropout off.

    Each replay first makes the call in the rows' own order, which fills a state that is still empty.

    Attributes:
        is_all_in_eval: Whether all modules run in eval mode, and not only the innermost ones.
        drew: Whether the latest replay drew random numbers all the same. Those go by place too.
        shapes: Those of the tensors that it returned.
        rounding: By what part its result may change with the order alone.
    """

    def __init__(self, attachment: Attachment, call: Call, rows: Sequence[int]) -> None:
        self._training, self._call, function = attachment.training, copy.copy(call), call.function
        self._batch = rebuild_batch(with_rows(call.arguments, rows), _without_nan)
        self.is_all_in_eval = self.drew = False
        self.shapes: set[torch.Size] = set()
        self.rounding, self._value = _ROUNDING, math.nan

        def twice(*args: Any, **kwargs: Any) -> Any:  # a closure, through which a replay saves the function
            for _, module in self._training.modules:
                module.training &= not self.is_all_in_eval and any(True for _ in module.children())
            before = RandomState(None if call.device.type == "cpu" else call.device)
            earlier = rebuild_batch(self._batch, fresh_copy)
            function(*earlier[0], **earlier[1])
            self._note(result := function(*args, **kwargs), before)
            return result

        self._call.function = twice
        self._replay = Replay(self._training, attachment.buffers, self._call, Symptom(), search_deadline())

    def run(self, order: Sequence[int]) -> float:
        """Return the loss, or for a module that returns none, the sum of squares of its results."""
        shown = self._replay.run(with_rows(self._batch, order), is_tracking=False)
        call = (self._call.forwards or [self._call])[0]
        if dtype := call.autocast or self._call.inner_autocast:
            self.rounding = max(self.rounding, torch.finfo(dtype).eps)
        self.drew |= shown.drew_elsewhere
        return self._value

    def _note(self, result: Any, before: RandomState) -> None:
        then = before.by_stream()
        now = RandomState(None if self._call.device.type == "cpu" else self._call.device, ()).by_stream()
        self.drew = bool(before.moved()) or any(
            state is not None and not state.equal(then[name]) for name, state in now.items()
        )
        floats = [each.detach() for _, each in named_tensors(result) if each.is_floating_point()]
        self.shapes = {each.shape for each in floats}
        if self._call.watched and (loss := loss_in(result)) is not None:
            floats, self._value = [loss], float(loss.detach().sum())
        else:
            self._value = sum(float(each.float().square().sum()) for each in floats)
        self.rounding = max([self.rounding, *(2 * torch.finfo(each.dtype).eps for each in floats)])


def _without_nan(leaf: Any) -> Any:
    """Clear a NaN that is left in the sound rows' inputs, as in a state that the loop passes on."""
    is_bad = isinstance(leaf, Tensor) and has_nonfinite(leaf)
    return leaf.detach().nan_to_num(0, 0, -math.inf).requires_grad_(leaf.requires_grad) if is_bad else leaf
