"""Guards the optimizers that no framework and no guard of the script's has taken.

An optimizer waits from its creation until training begins: by then the script has wrapped its model, made
its scaler, or handed it to a framework. What cannot be known even then is learnt from the first step.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from nanguard._launch.models import Models, is_sharded, parameter_ids, spans_ranks
from nanguard._launch.patching import around
from nanguard._launch.tripwires import Tripwires

_ADVICE = "Make it before training begins, or give it to nanguard.protect"
Reference = Callable[[], Any]


def _nothing() -> None:
    return None


@dataclass
class _Known:
    """Of one optimizer. It keeps nothing alive."""

    attachment: Reference = _nothing
    proxy: Reference = _nothing  # Fabric's
    scaler: Reference | None = None  # None until a step has shown it
    guarded_scaler: Reference = _nothing
    is_alone: bool = False  # whether its guard asks no other rank
    is_averaged: bool = False  # by the loop's own collectives
    has_stepped: bool = False


def _layers(optimizer: Any) -> list[Any]:
    """An optimizer or a proxy, and all that it wraps."""
    found = [optimizer]
    for each in found:
        inner = (value for value in list(vars(each).values()) if _is_optimizer(value))
        found += [value for value in inner if not any(value is seen for seen in found)]
    return found


def _is_optimizer(thing: object) -> bool:
    return any("Optimizer" in kind.__name__ for kind in type(thing).__mro__) and hasattr(
        thing, "param_groups"
    )


def _updating(optimizers: Sequence[Any]) -> list[Any]:
    """Of a wrapper and what it wraps, those whose ``step`` is sure to be called for every parameter."""
    left_out: set[int] = set()
    for outer in optimizers:
        if inner := [each for each in _layers(outer)[1:] if each in optimizers]:
            is_covered = parameter_ids(outer) <= set().union(*map(parameter_ids, inner))
            left_out.update(map(id, [outer] if is_covered else inner))
    return [each for each in optimizers if id(each) not in left_out]


class Loops:
    def __init__(self, options: Mapping[str, Any], before_training: Callable[[], None]) -> None:
        self._options, self._before_training = Options.parse(options), before_training
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._left: weakref.WeakSet[Any] = weakref.WeakSet()  # to others
        self._scalers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # oldest first
        self._logbooks: dict[Logbook, Reference] = {}  # and the latest guard that wrote to each
        self._tripwires = Tripwires(self._guard, before_step=before_training)
        self._has_scaled_loss, self._collectives = False, 0
        # A loop may compile its whole step.
        self._before_backward_eagerly = torch.compiler.disable(self._before_backward)
        self._adopt_eagerly = torch.compiler.disable(self._adopt)
        around(torch.autograd, "backward", self._backward)
        around(torch.amp.GradScaler, "scale", self._scale)
        around(torch.amp.GradScaler, "step", self._scaler_step)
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

    def add_scaler(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self._scalers[scaler] = None
            for known in self._known.values():
                known.scaler = None
            self.look_again()

    def look_again(self) -> None:
        """The guards stay on until they are made anew, at the next forward."""
        for optimizer in list(self._known):
            self._tripwires.wait_for(optimizer)

    def leave(self, optimizers: Iterable[Any]) -> None:
        """Another guard takes these."""
        for optimizer in (layer for each in optimizers for layer in _layers(each)):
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
        if not ((attachment := known.attachment()) and attachment.is_open):
            return []
        attachment.close()
        return [optimizer for optimizer, each in self._known.items() if each.attachment() is attachment]

    def _guard(self, due: weakref.WeakSet[Any], called: nn.Module | None) -> None:
        due.update([other for each in due for other in self._close(self._known[each])])
        gc.collect()  # what the script has let go of is not to be found, and kept
        models = Models(called)
        optimizers = [each for each in _updating(list(self._known)) if each in due and not is_guarded(each)]
        groups: dict[tuple[Any, bool], list[Any]] = defaultdict(list)
        for optimizer, scaler in zip(optimizers, self._scalers_of(optimizers), strict=True):
            known = self._known[optimizer]
            is_shared = known.is_averaged or any(map(spans_ranks, models.of(optimizer)))
            groups[scaler, collectives_so_far() is not None and not is_shared].append(optimizer)
        for (scaler, is_alone), group in groups.items():
            self._attach(group, models, scaler, is_alone)

    def _scalers_of(self, optimizers: Sequence[Any]) -> Iterator[Any]:
        """Until a step shows otherwise: one each if they are as many, and else the newest."""
        scalers = list(self._scalers)
        guesses = scalers if len(scalers) == len(optimizers) else (scalers[-1:] or [None]) * len(optimizers)
        for optimizer, guess in zip(optimizers, guesses, strict=True):
            shown = self._known[optimizer].scaler
            yield shown() if shown else guess

    def _open_attachments(self) -> list[Attachment]:
        return [each for reference in self._logbooks.values() if (each := reference()) and each.is_open]

    def _free_logbook(self) -> Logbook:
        """A script that makes one optimizer after another has one count of steps, and one log."""
        in_use = self._open_attachments()
        free = (logbook for logbook, reference in self._logbooks.items() if reference() not in in_use)
        if (logbook := next(free, None)) is None:
            logbook = Logbook(self._options)
            Finalize(None, logbook.finish, exitpriority=0)  # a forked worker runs no atexit handler
        self._logbooks[logbook] = _nothing
        return logbook

    def _attach(self, optimizers: list[Any], found: Models, scaler: Any, is_alone: bool) -> None:
        known = [self._known[each] for each in optimizers]
        models = list(dict.fromkeys(model for each in optimizers for model in found.of(each)))
        others = [] if any(map(is_sharded, models)) else found.with_state_only()
        logbook = self._free_logbook()
        if not any(each.has_stepped for each in known):
            logbook.begin_run()
        try:
            attachment = Attachment(
                logbook,
                list(dict.fromkeys([*models, *others])),
                [each.proxy() or optimizer for each, optimizer in zip(known, optimizers, strict=True)],
                advice=_ADVICE,
                follows=list(dict.fromkeys(found.entrances(models))),
                scaler=scaler,
                is_alone=is_alone,
            )
        except RuntimeError as refusal:  # the script has not asked for this optimizer by name
            if len(optimizers) == 1:
                reason = str(refusal).partition(": ")[2] or str(refusal)
                logbook.warn(reason, f"this {type(optimizers[0]).__name__} is not guarded, as {reason}")
            for optimizer in optimizers if len(optimizers) > 1 else ():
                self._attach([optimizer], found, scaler, is_alone)
            return
        self._logbooks[logbook] = weakref.ref(attachment)
        for each in known:
            each.attachment, each.is_alone = weakref.ref(attachment), is_alone
            each.guarded_scaler = weakref.ref(scaler) if scaler else _nothing

    # What the loop does

    def _note_losses(self, tensors: Any) -> None:
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(tensor, Tensor) and tensor.numel() == 1:
                for attachment in self._open_attachments():
                    attachment.expect_backward(tensor)

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """The loss before scaling tells a bad batch from an overflow."""
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            self._tripwires.trip()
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
        """Returns whether the optimizer has got a new guard, because its scaler had been guessed wrong."""
        if not (scaler.is_enabled() and (known := self._known.get(optimizer := unwrap_optimizer(optimizer)))):
            return False
        is_new, known.scaler = known.scaler is None or known.scaler() is not scaler, weakref.ref(scaler)
        if not is_new or known.guarded_scaler() is scaler:
            return False
        self._tripwires.forget(optimizer)
        self._guard(weakref.WeakSet([optimizer]), None)
        return True

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._adopt_eagerly(scaler, optimizer):
            return scaler.step(optimizer, *args, **kwargs)
        return original(scaler, optimizer, *args, **kwargs)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not (known := self._known.get(optimizer)) or (known.has_stepped and known.scaler):
            return
        # Beside a DDP model, the collectives are that model's.
        has_no_ddp = all(
            each.is_alone or each.is_averaged or not each.attachment() for each in self._known.values()
        )
        is_averaged = known.is_alone and has_no_ddp and collectives_so_far() != self._collectives
        has_no_scaler = known.scaler is None and known.guarded_scaler() is not None
        known.has_stepped, known.scaler = True, known.scaler or _nothing
        known.is_averaged |= is_averaged
        if is_averaged or has_no_scaler:
            self._tripwires.wait_for(optimizer)
