"""Guards the optimizers that no framework and no guard of the script's has taken.

An optimizer waits from its creation until training begins: by then the script has wrapped its model, or
handed it to a framework. The scaler and the loop's own collectives are learnt as the loop uses them.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from nanguard._adapter import (
    Attachment,
    Logbook,
    Options,
    WeakHook,
    collectives_so_far,
    is_guarded,
    is_in_backward,
    unwrap_optimizer,
)
from nanguard._launch.discovery import Models, Tripwires, is_sharded, layers, spans_ranks, updating
from nanguard._launch.frameworks import around


class Logbooks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._writers: dict[Logbook, Callable[[], Attachment | None]] = {}  # the latest of each
        self.free()  # a loop begins to read its data before any guard is on

    def __contains__(self, logbook: Logbook) -> bool:
        return logbook in self._writers

    def open_attachments(self) -> list[Attachment]:
        return [each for writer in self._writers.values() if (each := writer()) and each.is_open]

    def free(self) -> Logbook:
        """A script that makes one optimizer after another has one count of steps, and one log."""
        in_use = self.open_attachments()
        logbook = next((each for each, writer in self._writers.items() if writer() not in in_use), None)
        if logbook is None:
            logbook = Logbook(self._options)
            self._writers[logbook] = lambda: None
        return logbook

    def give(self, logbook: Logbook, attachment: Attachment) -> None:
        self._writers[logbook] = weakref.ref(attachment)
        logbook.finish_at_exit()
        Finalize(None, logbook.finish, exitpriority=0)  # a forked worker runs no atexit handler

    def follow(self, loader: Any) -> None:
        for logbook in self._writers:
            logbook.follow(loader)


_ADVICE = "Make it before training begins, or give it to nanguard.protect"
Reference = Callable[[], Any]


def _nothing() -> None:
    return None


@dataclass
class _Known:
    """Of one optimizer. It keeps nothing alive."""

    attachment: Reference = _nothing
    proxy: Reference = _nothing  # Fabric's
    scaler: Reference = _nothing  # that has unscaled it or is stepping it, until that step
    is_alone: bool = False  # whether its guard asks no other rank
    is_averaged: bool = False  # by the loop's own collectives
    has_stepped: bool = False

    def open_attachment(self) -> Attachment | None:
        return each if (each := self.attachment()) and each.is_open else None


class Loops:
    def __init__(self, options: Mapping[str, Any], before_training: Callable[[], None]) -> None:
        self._logbooks, self._before_training = Logbooks(Options.parse(options)), before_training
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._left: weakref.WeakSet[Any] = weakref.WeakSet()  # to others
        self._tripwires = Tripwires(self._guard)
        self._has_scaled_loss, self._collectives = False, 0
        # A loop may compile its whole step.
        self._before_backward_eagerly = torch.compiler.disable(self._before_backward)
        self._adopt_eagerly = torch.compiler.disable(self._adopt)
        self._before_step_eagerly = torch.compiler.disable(self._before_step)
        around(torch.autograd, "backward", self._backward)
        around(torch.amp.GradScaler, "scale", self._scale)
        around(torch.amp.GradScaler, "unscale_", self._unscale)
        around(torch.amp.GradScaler, "step", self._scaler_step)
        around(torch.utils.data.DataLoader, "__iter__", self._iterate)
        register_optimizer_step_post_hook(WeakHook(self._after_update))

    # What the script makes

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self._known and optimizer not in self._left:
            self._known[optimizer] = _Known()
            self._tripwires.wait_for(optimizer)

    def add_proxy(self, proxy: Any) -> None:
        if known := self._known.get(unwrap_optimizer(proxy)):
            known.proxy = weakref.ref(proxy)
            self._tripwires.wait_for(unwrap_optimizer(proxy))

    def look_again(self) -> None:
        """The guards stay on until they are made anew, at the next forward."""
        for optimizer in list(self._known):
            self._tripwires.wait_for(optimizer)

    def leave(self, optimizers: Iterable[Any]) -> None:
        """Another guard takes these."""
        for optimizer in (layer for each in optimizers for layer in layers(each)):
            self._left.add(optimizer)
            self._tripwires.forget(optimizer)
            if known := self._known.pop(optimizer, None):
                for other in self._close(known):
                    self._tripwires.wait_for(other)

    def make_way(self, logbook: Logbook, optimizers: Sequence[Any]) -> None:
        if logbook not in self._logbooks:
            self.leave(optimizers)

    # Guarding them

    def _close(self, known: _Known) -> list[Any]:
        """Returns the optimizers that shared the guard."""
        if not (attachment := known.open_attachment()):
            return []
        attachment.close()
        return [optimizer for optimizer, each in self._known.items() if each.attachment() is attachment]

    def _guard(self, due: weakref.WeakSet[Any], called: nn.Module | None) -> None:
        due.update([other for each in due for other in self._close(self._known[each])])
        gc.collect()  # what the script has let go of is not to be found, and kept
        models = Models(called)
        optimizers = [each for each in updating(list(self._known)) if each in due and not is_guarded(each)]
        groups: dict[bool, list[Any]] = defaultdict(list)
        for optimizer in optimizers:
            is_shared = self._known[optimizer].is_averaged or any(map(spans_ranks, models.of(optimizer)))
            groups[collectives_so_far() is not None and not is_shared].append(optimizer)
        for is_alone, group in groups.items():
            self._attach(group, models, is_alone)

    def _attach(self, optimizers: list[Any], found: Models, is_alone: bool) -> None:
        known = [self._known[each] for each in optimizers]
        models = list(dict.fromkeys(model for each in optimizers for model in found.of(each)))
        others = [] if any(map(is_sharded, models)) else found.with_state_only()
        logbook = self._logbooks.free()
        if not any(each.has_stepped for each in known):
            logbook.begin_run()
        try:
            attachment = Attachment(
                logbook,
                list(dict.fromkeys([*models, *others])),
                [each.proxy() or optimizer for each, optimizer in zip(known, optimizers, strict=True)],
                advice=_ADVICE,
                follows=list(dict.fromkeys(found.entrances(models))),
                is_alone=is_alone,
            )
        except RuntimeError as refusal:  # the script has not asked for this optimizer by name
            if len(optimizers) == 1:
                reason = str(refusal).partition(": ")[2] or str(refusal)
                logbook.warn(reason, f"this {type(optimizers[0]).__name__} is not guarded, as {reason}")
            for optimizer in optimizers if len(optimizers) > 1 else ():
                self._attach([optimizer], found, is_alone)
            return
        self._logbooks.give(logbook, attachment)
        for each, optimizer in zip(known, optimizers, strict=True):
            each.attachment, each.is_alone = weakref.ref(attachment), is_alone
            attachment.patches.wrap(optimizer, "step", partial(self._step, each))

    # What the loop does

    def _iterate(self, original: Callable[..., Any], loader: Any) -> Any:
        if self._known:
            self._logbooks.follow(loader)
        return original(loader)

    def _note_losses(self, tensors: Any) -> None:
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(tensor, Tensor) and tensor.numel() == 1:
                for attachment in self._logbooks.open_attachments():
                    attachment.expect_backward(tensor)

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """The loss before scaling tells a bad batch from an overflow."""
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            self._tripwires.trip()
            for attachment in self._logbooks.open_attachments():
                attachment.use_scaler(scaler)
            self._note_losses(outputs)
            self._has_scaled_loss = True
        return original(scaler, outputs)

    def _before_backward(self, tensors: Any) -> None:
        if is_in_backward():  # reentrant checkpointing runs one within another
            return
        self._tripwires.trip()
        self._before_training()
        if not self._has_scaled_loss:
            self._note_losses(tensors)
        self._has_scaled_loss = False
        self._collectives = collectives_so_far() or 0

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_backward_eagerly(tensors)
        return original(tensors, *args, **kwargs)

    def _adopt(self, scaler: Any, optimizer: Any) -> bool:
        """Returns whether a guard has only now been put before this scaler's step of this optimizer."""
        if not scaler.is_enabled():
            return False
        optimizer, is_new = unwrap_optimizer(optimizer), False
        if not is_guarded(optimizer) and (
            inner := [each for each in layers(optimizer)[1:] if each in self._known]
        ):
            is_new = self._move_outwards(inner, optimizer)
        if not ((known := self._known.get(optimizer)) and (attachment := known.open_attachment())):
            return False
        known.scaler = weakref.ref(scaler)
        return attachment.use_scaler(scaler) or is_new

    def _move_outwards(self, inner: Sequence[Any], outer: Any) -> bool:
        """A scaler that finds an overflow calls neither, so the guard must be on the one it is given."""
        attachments = list(filter(None, (self._known[each].open_attachment() for each in inner)))
        for attachment in attachments:
            attachment.undo_forward_if_spoiled()  # or the next guard would take that for a sound state
        if attachments:
            self.leave(inner)
            self.add_optimizer(outer)
            self._tripwires.wait_for(outer)
            self._tripwires.trip()
        return bool(attachments)

    def _unscale(self, original: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
        self._adopt_eagerly(scaler, optimizer)
        return original(scaler, optimizer)

    def _step(self, known: _Known, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before_step_eagerly(known)
        return original(*args, **kwargs)

    def _before_step(self, known: _Known) -> None:
        """Beside a scaled optimizer there may be one that is not."""
        self._before_training()  # a loop may set the gradients with no backward
        if attachment := known.open_attachment():
            attachment.use_scaler(known.scaler())
        known.scaler = _nothing

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._adopt_eagerly(scaler, optimizer):
            return scaler.step(optimizer, *args, **kwargs)
        return original(scaler, optimizer, *args, **kwargs)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not (known := self._known.get(optimizer)) or known.has_stepped:
            return
        # Beside a DDP model, the collectives are that model's.
        has_no_ddp = all(
            each.is_alone or each.is_averaged or not each.attachment() for each in self._known.values()
        )
        known.has_stepped = True
        if known.is_alone and has_no_ddp and collectives_so_far() != self._collectives:
            known.is_averaged = True
            self._tripwires.wait_for(optimizer)
