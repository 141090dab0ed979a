"""Restores the normalisation layers that a bad batch has reached outside the model, such as a teacher's."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import nn

from nanguard._core.attachment import Attachment
from nanguard._core.buffers import put_back
from nanguard._core.copies import Slot, Snapshot, TensorCopy, have_gone_non_finite
from nanguard._core.extension import Extension
from nanguard._core.guard import open_attachments
from nanguard._core.guarded_optimizer import GuardedOptimizer
from nanguard._core.replaying import is_replaying
from nanguard._patches import before_any_forward
from nanguard._torch.autograd import is_staging
from nanguard._torch.modules import is_scripted, own_buffers


class OtherLayers(Extension):
    """Finds such layers, and saves their running statistics after each step.

    Only a hook on every module of the process can find them, and that slows each one's forward. So it is on
    until the first step, and for one step after each audit. With a compiled model, torch would warn of it.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._thread = attachment, threading.get_ident()
        self._layers: dict[int, nn.Module] = {}
        self._guarded: set[int] = set()  # the ids of the modules that a guard knows
        self._snapshot, self._saving = Snapshot(), _Saving(self)
        self._stop_searching: weakref.finalize[..., Any] | None = None
        attachment.patches.on_undo(self._end_search)
        self._search()

    def after_audit(self, optimizer: GuardedOptimizer) -> None:
        self._search()

    def _search(self) -> None:
        if self._stop_searching is None and not self._attachment.training.is_compiled():
            self._guarded = {id(m) for guard in open_attachments() for _, m in guard.training.modules}
            self._stop_searching = weakref.finalize(self, before_any_forward.add(self._note))
            if self._saving not in self._attachment.events.extensions:
                self._attachment.events.add(self._saving)

    def _end_search(self) -> None:
        if stop := self._stop_searching:
            self._stop_searching = None
            stop()

    def _note(self, module: nn.Module, _: Any) -> None:
        if is_scripted(module) or "running_var" not in own_buffers(module) or not module.training:
            return
        is_known = id(module) in self._guarded or id(module) in self._layers
        if is_known or threading.get_ident() != self._thread or is_replaying() or is_staging():
            return
        self._layers[id(module)] = module
        with torch.inference_mode(False), torch.no_grad():
            for name, buffer in own_buffers(module).items():
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    self._snapshot.saved[Slot(module, name)] = TensorCopy(buffer, buffer.clone())

    def save(self) -> None:
        """End a search, and copy the layers' buffers."""
        if self._stop_searching:
            self._end_search()
            guarded = {id(m) for guard in open_attachments() for _, m in guard.training.modules}
            self._layers = {key: layer for key, layer in self._layers.items() if key not in guarded}
        if not self._layers:
            self._snapshot = Snapshot()
            self._attachment.events.remove(self._saving)
            return
        buffers = {
            Slot(m, name): each for m in self._layers.values() for name, each in own_buffers(m).items()
        }
        with torch.inference_mode(False), torch.no_grad():
            if not self._snapshot.take_again(buffers):
                self._snapshot.take(buffers)

    def after_restore(self) -> None:
        """Put back each layer that has gone non-finite. The others may be another optimizer's to train."""
        if saved := self._snapshot.saved:
            pairs = [(own_buffers(slot.module).get(slot.name), copy.value) for slot, copy in saved.items()]
            bad = {
                id(slot.module)
                for slot, is_bad in zip(saved, have_gone_non_finite(pairs), strict=True)
                if is_bad
            }
            put_back((slot, copy) for slot, copy in saved.items() if id(slot.module) in bad)


class _Saving(Extension):
    """Listens to every step, but only during a search, or once that has found a layer."""

    def __init__(self, layers: OtherLayers) -> None:
        self._layers = layers

    def after_step(self, optimizer: GuardedOptimizer) -> None:
        self._layers.save()
