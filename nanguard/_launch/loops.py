"""Guards the optimizers that no framework and no guard of the script's own has taken.

An optimizer waits from its creation until training begins: by then the script has wrapped its model, or
handed it to a framework. Optimizers that begin together share a guard. The loss, the GradScaler and the
loop's own collectives are learnt as the loop uses them.

A script that makes one optimizer after another drops the old ones, but only a garbage collection would show
that, and meanwhile their guards would slow every step. So a guard that seems to be done with is suspended:
it is taken off, and put back on if its optimizer is used again.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from nanguard._api import (
    Attachment,
    Options,
    Patches,
    Refusal,
    WeakHook,
    collectives_so_far,
    is_guarded,
    is_in_backward,
    parameters_of,
    unwrap_optimizer,
)
from nanguard._launch.discovery import (
    Models,
    ModuleRegistry,
    NextUse,
    TrainingStart,
    describe,
    is_sharded,
    parameter_ids,
    spans_ranks,
    with_inner_optimizers,
    without_duplicate_layers,
)
from nanguard._launch.runs import Run, Runs

_ADVICE = "Its weights can still go NaN. Train them with one of torch.optim's optimizers"
_MOST_EARLIER_GUARDS = 4  # that stay on beside a new one
_BACKENDS_THAT_COUNT = ("gloo", "nccl", "ucc")  # their collectives
Reference = Callable[[], Any]


def _nothing() -> None:
    return None


@dataclass
class _Record:
    """What is known of one optimizer. Its references are weak, so it keeps nothing of the script's alive."""

    run: Run | None = None  # that counts its steps, once it has been guarded
    attachment: Reference = _nothing  # its latest guard
    name: str | None = None  # by which its steps are counted, if it shares its guard
    next_use: Reference = _nothing  # the hooks that wait for it while it is suspended
    proxy: Reference = _nothing  # Fabric's
    scaler: Reference = _nothing  # that has unscaled it or is stepping it, until that step
    is_alone: bool = False  # whether its guard asks no other rank
    is_averaged: bool = False  # whether the loop averages its gradients over the ranks by hand
    is_refused: bool = False  # whether the script was told that it cannot be guarded
    has_stepped: bool = False
    was_suspended: bool = False

    def open_attachment(self) -> Attachment | None:
        return attachment if (attachment := self.attachment()) and attachment.is_open else None

    def note_closing(self) -> None:
        if (attachment := self.attachment()) and attachment.has_stepped_aside:
            self.is_refused = True

    def stop_waiting_for_use(self) -> None:
        if next_use := self.next_use():
            next_use.patches.undo()
        self.next_use = _nothing


class PlainLoops:
    """Puts guards on plain loops, and tells them what the loop does.

    ``before_training`` is called ahead of every backward and step, in frameworks too.
    """

    def __init__(
        self,
        options: Options,
        patches: Patches,
        modules: ModuleRegistry,
        before_training: Callable[[], None],
    ) -> None:
        self._runs, self._modules, self._before_training = Runs(options), modules, before_training
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._left_to_others: weakref.WeakSet[Any] = weakref.WeakSet()
        self._training = TrainingStart(self._guard)
        self._made_after_backward: weakref.WeakSet[Any] = weakref.WeakSet()  # the latest one
        self._is_attaching = False
        self._collectives = 0  # before the latest backward
        # A loop may compile its whole step, and these must run for real each time.
        self._before_backward_eagerly = torch.compiler.disable(self._before_backward)
        self._adopt_scaler_eagerly = torch.compiler.disable(self._adopt_scaler)
        self._before_step_eagerly = torch.compiler.disable(self._before_step)
        self._after_step_eagerly = torch.compiler.disable(self._after_step)
        patches.wrap_global(torch.autograd, "backward", self._backward)
        patches.wrap_global(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap_global(torch.amp.GradScaler, "unscale_", self._unscale)
        patches.wrap_global(torch.amp.GradScaler, "step", self._scaler_step)
        patches.wrap_global(torch.utils.data.DataLoader, "__iter__", self._iterate)
        patches.on_undo(register_optimizer_step_post_hook(WeakHook(self._after_update)).remove)

    # What the script makes

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self._records and optimizer not in self._left_to_others:
            self._records[optimizer] = _Record()
            self._training.wait_for(optimizer)

    def add_existing_optimizer(self, optimizer: Any) -> None:
        """Guard an optimizer from an earlier cell of a notebook, when it is next used.

        It may never be, and its model may have died of a NaN, which must not stop the training of another.
        A wrapper is passed over, as the optimizer inside it is found too.
        """
        if is_guarded(optimizer):
            self._left_to_others.add(optimizer)
        elif len(with_inner_optimizers(optimizer)) == 1 and hasattr(optimizer, "param_groups"):
            self._records[optimizer] = _Record()
            self._wait_for_use([optimizer], self._modules.models())

    def add_proxy(self, proxy: Any) -> None:
        if record := self._records.get(optimizer := unwrap_optimizer(proxy)):
            record.proxy = weakref.ref(proxy)
            if not record.next_use():
                self._training.wait_for(optimizer)

    def find_models_again(self) -> None:
        """Have the guards replaced at the next forward, because a model has been wrapped."""
        for optimizer, record in list(self._records.items()):
            if not record.next_use():
                self._training.wait_for(optimizer)

    def leave(self, optimizers: Iterable[Any]) -> None:
        """Leave these optimizers to another guard. Any that shared a guard with them get a new one."""
        for optimizer in (layer for each in optimizers for layer in with_inner_optimizers(each)):
            self._left_to_others.add(optimizer)
            self._training.forget(optimizer)
            if record := self._records.pop(optimizer, None):
                record.stop_waiting_for_use()
                for other in self._close(record.open_attachment()):
                    self._training.wait_for(other)

    def make_way(self, optimizers: Sequence[Any]) -> None:
        """Leave these optimizers to the guard that is being made, unless it is one of this object's."""
        if not self._is_attaching:
            self.leave(optimizers)

    def parameters_left_alone(self) -> set[int]:
        """Return the ids of the parameters whose optimizer was refused, or is a framework's to guard."""
        refused = [optimizer for optimizer, record in self._records.items() if record.is_refused]
        return parameter_ids(
            each for each in (*refused, *self._left_to_others) if hasattr(each, "param_groups")
        )

    def pause(self, has_failed: bool) -> None:
        """Print the summaries so far. After an error, undo a bad forward that no step will now follow."""
        for attachment in self._runs.open_attachments() if has_failed else ():
            attachment.undo_non_finite_forward()
        self._runs.summarize()

    def remove(self) -> None:
        """Take every guard and hook off the script's objects."""
        self._training.stop_waiting()
        for attachment in reversed(self._runs.open_attachments()):
            attachment.close()
        for record in list(self._records.values()):
            record.stop_waiting_for_use()
        self._runs.finish_closed()
        self._runs.common.events.stop_following()

    # Putting guards on

    def _close(self, attachment: Attachment | None) -> list[Any]:
        """Take a guard off, and return the optimizers that it was on."""
        if attachment is None:
            return []
        attachment.close()
        return [optimizer for optimizer, each in self._records.items() if each.attachment() is attachment]

    def _guard(self, due: weakref.WeakSet[Any], called: nn.Module | None) -> None:
        """Guard the optimizers that begin to train now. ``called`` is the module that is about to run."""
        if called is None and all(map(self._is_new_and_has_gradients, due)):
            # Pyro makes an optimizer for each parameter after backward, and steps it before the next is made.
            self._made_after_backward.update(due)
            due.update(each for each in self._made_after_backward if each in self._records)
        due.update([other for each in due for other in self._close(self._records[each].open_attachment())])
        self._modules.drop_garbage(only_if_cheap=not self._involves_other_ranks(due))
        models = self._modules.models(called)
        unguarded = [each for each in list(self._records) if each in due and not is_guarded(each)]
        unguarded = [each for each in unguarded if not self._records[each].is_refused]
        groups: dict[bool, list[Any]] = defaultdict(list)
        for optimizer in self._without_duplicate_layers(unguarded):
            self._records[optimizer].stop_waiting_for_use()
            groups[self._is_alone(optimizer, models)].append(optimizer)
        suspended = self._suspend_if_many()
        for is_alone, group in groups.items():
            suspended += self._attach(group, models, is_alone)
        self._wait_for_use(suspended, models)
        self._runs.finish_closed()

    def _is_new_and_has_gradients(self, optimizer: Any) -> bool:
        has_gradients = any(each.grad is not None for each in parameters_of(optimizer))
        return has_gradients and self._records[optimizer].run is None

    def _without_duplicate_layers(self, due: list[Any]) -> list[Any]:
        """Leave out each optimizer that another wraps, as a wrapper may be made after its guard was on."""
        inner = [layer for each in due for layer in with_inner_optimizers(each)[1:] if layer in self._records]
        kept = without_duplicate_layers(list(dict.fromkeys([*due, *inner])))
        return [each for each in due if each in kept]

    def _involves_other_ranks(self, due: Iterable[Any]) -> bool:
        """Return whether garbage could change which ranks talk, and so must be collected at any cost.

        A dropped DDP wrapper would make a guard wait for ranks that no longer train its model, and a dropped
        guard would hide that the loop now averages its gradients by hand.
        """
        if collectives_so_far() is None:
            return False
        models = self._modules.models()
        owners = [model for each in due for model in models.owners(each)]
        return any(map(spans_ranks, owners)) or bool(owners and any(r.spans_ranks for r in self._runs.open()))

    def _is_alone(self, optimizer: Any, models: Models) -> bool:
        """Return whether there are other ranks, and they have no part in this optimizer's steps."""
        if collectives_so_far() is None or self._records[optimizer].is_averaged:
            return False
        return not any(map(spans_ranks, models.trained_by(optimizer)))

    def _attach(self, optimizers: list[Any], models: Models, is_alone: bool) -> list[Any]:
        """Put one guard on these optimizers. Return the optimizers whose guard it has replaced."""
        records = [self._records[each] for each in optimizers]
        owners = list(dict.fromkeys(model for each in optimizers for model in models.owners(each)))
        trained = list(dict.fromkeys(model for each in optimizers for model in models.trained_by(each)))
        untrained = [] if any(map(is_sharded, trained)) else models.with_buffers_only()
        entry_points = list(dict.fromkeys(models.entry_points(trained)))
        run = self._run_for(optimizers, owners)
        replaced = self._suspend(run)
        if not any(record.run for record in records):
            run.state.begin_run()
            run.is_lasting = False
        self._is_attaching = True
        try:
            attachment = Attachment(
                run.state,
                list(dict.fromkeys([*trained, *untrained])),
                [record.proxy() or each for record, each in zip(records, optimizers, strict=True)],
                advice=_ADVICE,
                follows=entry_points,
                is_alone=is_alone,
            )
        except Refusal as refusal:  # the script has not asked for a guard, so its run goes on
            if len(optimizers) > 1:
                return replaced + [
                    old for each in optimizers for old in self._attach([each], models, is_alone)
                ]
            records[0].is_refused = True
            message = f"this {type(optimizers[0]).__name__} is not guarded, as {refusal.reason}"
            self._runs.common.log.warn(message, message)
            return replaced
        finally:
            self._is_attaching = False
        self._runs.resume(run, attachment, optimizers, owners, describe(trained, optimizers))
        run.entry_points = set(map(id, entry_points))
        run.spans_ranks = collectives_so_far() is not None and not is_alone
        for number, (record, optimizer) in enumerate(zip(records, optimizers, strict=True), start=1):
            record.run, record.attachment, record.is_alone = run, weakref.ref(attachment), is_alone
            name = f"optimizer {number} ({describe(models.owners(optimizer), [optimizer])})"
            record.name = name if len(optimizers) > 1 else None
            attachment.patches.wrap(optimizer, "step", partial(self._step, record))
            attachment.patches.on_undo(record.note_closing)
        return replaced

    def _run_for(self, optimizers: Sequence[Any], owners: Sequence[nn.Module]) -> Run:
        """Choose the run for these optimizers: their own, one that they continue, or a new one."""
        if own := [run for each in optimizers if (run := self._records[each].run)]:
            return next((run for run in own if not run.open_attachment()), None) or self._runs.new()
        earlier = self._runs.continued_by(optimizers, owners)
        if earlier is None or (
            earlier.open_attachment() and (earlier.is_lasting or not earlier.state.counters.steps)
        ):
            return self._runs.new()
        return earlier

    # Suspending guards

    def _suspend(self, run: Run) -> list[Any]:
        """Take a run's guard off, if it is on. Return its optimizers."""
        if attachment := run.open_attachment():
            attachment.undo_non_finite_forward()  # or the next guard would take those buffers as given
        optimizers = self._close(attachment)
        for optimizer in optimizers:
            self._records[optimizer].was_suspended = True
        return optimizers

    def _suspend_if_many(self) -> list[Any]:
        """Suspend the earlier guards once they are many, and return their optimizers.

        They go all at once, and newest first. Each may have wrapped the same GradScaler's ``step``, and only
        the outermost wrapper can be removed. A guard that spans ranks stays: the other ranks may have fewer
        guards, and a new guard on one rank alone would audit at other steps than theirs.
        """
        earlier = [run for run in self._runs.open() if not (run.is_lasting or run.spans_ranks)]
        if len(earlier) <= _MOST_EARLIER_GUARDS:
            return []
        return [optimizer for run in reversed(earlier) for optimizer in self._suspend(run)]

    def _guard_that_sees(self, module: nn.Module) -> Attachment | None:
        return next((run.attachment() for run in self._runs.open() if id(module) in run.entry_points), None)

    def _wait_for_use(self, optimizers: Iterable[Any], models: Models) -> None:
        for optimizer in optimizers:
            entry_points = models.entry_points(models.owners(optimizer))
            unseen = [module for module in entry_points if not self._guard_that_sees(module)]
            self._records[optimizer].next_use = weakref.ref(NextUse(optimizer, unseen, self._resume))

    def _resume(
        self, optimizer: Any, called: nn.Module | None = None, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> None:
        """Guard a suspended optimizer again, as it is being used, or its model ``called`` is."""
        if called is not None and self._guard_that_sees(called):  # then another optimizer may be the one
            return
        self._records[optimizer].stop_waiting_for_use()
        if called is None:  # the step's forward may be over, and only another guard can have seen it
            models = self._modules.models()
            for module in models.entry_points(models.owners(optimizer)):
                if other := self._guard_that_sees(module):
                    other.undo_non_finite_forward()
            del models  # it would keep garbage alive
        self._guard(weakref.WeakSet([optimizer]), called)
        if called is not None and (attachment := self._records[optimizer].open_attachment()):
            # torch has listed this forward's hooks already, without the new guard's.
            attachment.before_forward(partial(called, **kwargs) if kwargs else called, args)

    # What the loop does: data and backward

    def _iterate(self, original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._records:
            self._runs.common.events.follow_loader(loader)
        return original(loader, *args, **kwargs)

    def _backward(self, original: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_backward_eagerly()
        return original(tensors, *args, **kwargs)

    def _before_backward(self) -> None:
        if is_in_backward():  # reentrant checkpointing runs one within another
            return
        self._training.start()
        if self._made_after_backward:
            self._made_after_backward.clear()
        self._before_training()
        self._collectives = collectives_so_far() or 0

    # What the loop does: loss scaling

    def _scale(
        self, original: Callable[..., Any], scaler: Any, /, outputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Tell the guards that the loss of the coming backward is scaled, and by which scaler."""
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            self._training.start()
            for attachment in self._runs.open_attachments():
                self._use_scaler(attachment, scaler)
        return original(scaler, outputs, *args, **kwargs)

    def _unscale(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._adopt_scaler_eagerly(scaler, optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._adopt_scaler_eagerly(scaler, optimizer):
            return scaler.step(optimizer, *args, **kwargs)  # looked up again, to go through the guard
        return original(scaler, optimizer, *args, **kwargs)

    def _use_scaler(self, attachment: Attachment, scaler: Any) -> bool:
        """Tell a guard which scaler is at work. Return whether it has only now wrapped that one's step."""
        if is_new := attachment.optimizer_hooks.use_scaler(scaler):
            attachment.patches.wrap(scaler, "step", self._count_scaler_step)
        return is_new

    def _adopt_scaler(self, scaler: Any, optimizer: Any) -> bool:
        """Note that this scaler serves this optimizer. Return whether a guard has only now come before it."""
        if not scaler.is_enabled():
            return False
        optimizer = unwrap_optimizer(optimizer)
        layers = [each for each in with_inner_optimizers(optimizer) if each in self._records]
        for suspended in [each for each in layers if self._records[each].next_use()]:
            self._resume(suspended)
        has_moved = not is_guarded(optimizer) and self._move_guard_outwards(optimizer, layers)
        if not ((record := self._records.get(optimizer)) and (attachment := record.open_attachment())):
            return False
        record.scaler = weakref.ref(scaler)
        return self._use_scaler(attachment, scaler) or has_moved

    def _move_guard_outwards(self, outer: Any, layers: Sequence[Any]) -> bool:
        """Move the guard from inside a wrapper onto it, and return whether there was one to move.

        A scaler that finds an overflow calls neither optimizer, so the guard must be on the one it is given.
        """
        inner = [each for each in layers if self._records[each].open_attachment()]
        if not inner:
            return False
        run = self._records[inner[0]].run
        for attachment in filter(None, (self._records[each].open_attachment() for each in inner)):
            attachment.undo_non_finite_forward()  # or the next guard would take those buffers as given
        self.leave(each for each in layers if each is not outer)
        self._records.setdefault(outer, _Record()).run = run
        self._training.wait_for(outer)
        self._training.start()
        return True

    def step_if_loss_is_bad(self, optimizer: Any, loss: Tensor) -> None:
        """Let the guard judge a step that a framework's scaler has cancelled, unless it was a mere overflow.

        On several ranks it does nothing, as the others may have a finite loss, and would not take part.
        """
        is_ours = any(is_guarded(each) and each in self._records for each in with_inner_optimizers(optimizer))
        if is_ours and collectives_so_far() is None and not loss.isfinite().all():
            optimizer.step()

    # What the loop does: steps

    def _step(self, record: _Record, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_step_eagerly(record)
        result = original(*args, **kwargs)
        if record.name:
            self._after_step_eagerly(record)
        return result

    def _count_scaler_step(
        self, original: Callable[..., Any], /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Count a scaler's step, since one that is skipped never reaches the optimizer."""
        result = original(optimizer, *args, **kwargs)
        self._after_step_eagerly(None, optimizer)
        return result

    def _before_step(self, record: _Record) -> None:
        self._before_training()  # a loop may set the gradients with no backward
        if attachment := record.open_attachment():
            # The scaler is None for an unscaled optimizer beside a scaled one.
            self._use_scaler(attachment, record.scaler())
        record.scaler = _nothing
        if record.was_suspended and record.run:
            record.run.is_lasting = True

    def _after_step(self, record: _Record | None, optimizer: Any = None) -> None:
        """Count a step for the optimizer that took it, given either its record or itself."""
        record = record or self._records.get(unwrap_optimizer(optimizer))
        if record and record.run and record.name:
            record.run.count_for(record.name)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        """Learn from an optimizer's first step whether the loop averages its gradients by hand.

        Such a loop has no wrapper to show for it. The sign is a collective between backward and the update.
        From then on the ranks agree on each step, as they do under DDP.
        """
        if not (record := self._records.get(optimizer)) or record.has_stepped:
            return
        record.has_stepped = True
        if not record.is_alone or any(self._has_wrapper(each) for each in self._records.values()):
            return  # beside a DDP model, the collectives are that model's
        if collectives_so_far() != self._collectives:
            record.is_averaged = True
            self._training.wait_for(optimizer)
        elif not self._collectives:
            self._warn_if_backend_does_not_count()

    @staticmethod
    def _has_wrapper(record: _Record) -> bool:
        return bool(record.open_attachment()) and not (record.is_alone or record.is_averaged)

    def _warn_if_backend_does_not_count(self) -> None:
        """Such a backend's count stays at 0. Each rank then judges its own steps, which can hang none."""
        backend = str(torch.distributed.get_backend())
        if not any(name in backend for name in _BACKENDS_THAT_COUNT):
            self._runs.common.log.warn(
                "backend",
                f"the {backend} backend does not show whether this loop averages gradients by hand, so each "
                "rank judges its own steps. If the loop does, call nanguard.protect(model, optimizer) in it",
            )
