"""Restores the BatchNorm layers that a bad batch has reached outside the model, such as a teacher's.

They are found by a search of the heap. A hook on every module's forward would be simpler, but makes
``torch.compile`` warn and compile again.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nanguard._core.attachment import Attachment
from nanguard._core.buffers import put_back
from nanguard._core.copies import Slot, Snapshot, have_gone_non_finite
from nanguard._core.extension import Extension
from nanguard._core.guard import open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.training import alive
from nanguard._torch.modules import own_buffers
from nanguard._torch.tensors import version

_BATCH_NORM: Any = nn.BatchNorm1d.__base__  # of every kind, SyncBatchNorm too


class _EveryLayer:
    """The BatchNorm layers of the process.

    The search is slow. Each layer holds a reference to its class, so it is repeated only if the count of
    those shows a layer that is not known yet.
    """

    def __init__(self) -> None:
        self._found: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._other_references: int | None = None

    def __call__(self, known: Iterable[nn.Module]) -> list[Any]:
        """``known`` are modules that need no search, such as a guarded model's."""
        self._found.update({id(each): each for each in known if isinstance(each, _BATCH_NORM)})
        if self._count_other_references() != self._other_references:
            self._found.update({id(each): each for each in alive(_BATCH_NORM)})
            self._other_references = self._count_other_references()
        return [each for each in self._found.values() if hasattr(each, "num_batches_tracked")]

    def _count_other_references(self) -> int:
        kinds = [_BATCH_NORM]
        for kind in kinds:
            kinds += kind.__subclasses__()
        return sum(map(sys.getrefcount, kinds)) - len(self._found)


_every_layer = _EveryLayer()


class OtherLayers(Extension):
    """Looks at each audit for the layers that run in training mode, and that no guard knows."""

    def __init__(self, attachment: Attachment) -> None:
        self._events, self._saving = attachment.events, _Saving()
        self._batches: dict[int, int] = {}  # the version of each layer's count of batches, at the latest look
        self._look()

    def after_audit(self, optimizer: GuardedOptimizer) -> None:
        self._look()

    def _look(self) -> None:
        """Follow the layers that are new, or have seen a batch since the latest look."""
        guarded = {id(m): m for each in open_attachments() for _, m in each.training.modules}
        layers = [each for each in _every_layer(guarded.values()) if id(each) not in guarded]
        layers = [each for each in layers if each.training and each.num_batches_tracked is not None]
        before, self._batches = (
            self._batches,
            {id(each): version(each.num_batches_tracked) for each in layers},
        )
        if self._saving.layers:
            self._events.remove(self._saving)
        self._saving = _Saving([each for each in layers if self._batches[id(each)] != before.get(id(each))])
        if self._saving.layers:
            self._events.add(self._saving)


class _Saving(Extension):
    """Copies some layers' buffers after each step."""

    def __init__(self, layers: list[nn.Module] | None = None) -> None:
        self.layers, self._snapshot = layers or [], Snapshot()
        self.after_step(None)

    def after_step(self, optimizer: GuardedOptimizer | None) -> None:
        if not self._snapshot.take_again(each for m in self.layers for each in own_buffers(m).values()):
            with torch.inference_mode(False), torch.no_grad():
                self._snapshot.take(
                    {Slot(m, n): each for m in self.layers for n, each in own_buffers(m).items()}
                )

    def after_restore(self) -> None:
        """Put back each layer that has gone non-finite. The others may be another optimizer's to train."""
        saved = self._snapshot.saved
        pairs = [(own_buffers(slot.module).get(slot.name), copy.value) for slot, copy in saved.items()]
        are_bad = have_gone_non_finite(pairs)
        bad = {id(slot.module) for slot, is_bad in zip(saved, are_bad, strict=True) if is_bad}
        put_back((slot, copy) for slot, copy in saved.items() if id(slot.module) in bad)
