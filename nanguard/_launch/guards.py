"""Keeps track of every guard in a launched process, whoever made it, and says what each one guards."""

from __future__ import annotations

import gc
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn

from nanguard._api import (
    Attachment,
    Options,
    Origin,
    Patches,
    alive,
    is_a,
    new_state,
    open_attachments,
)
from nanguard._launch.discovery import Guarded, ModuleRegistry, describe
from nanguard._launch.frameworks import detach_plugins
from nanguard._launch.loops import PlainLoops
from nanguard._launch.saving import SaveCheck
from nanguard._launch.unguarded import UnguardedUpdates

if TYPE_CHECKING:
    from nanguard._launch.command import Settings

Action = Callable[[Any], None]
_COUNT = re.compile(r"\d+ x ")
_FRAMEWORK_BY_CLASS = {
    "LightningOptimizer": "Lightning",
    "AcceleratedOptimizer": "Accelerate",
    "_FabricOptimizer": "Fabric",
    "BasePolicy": "stable-baselines3",
    "_BaseOptimizer": "fastai",
}


class Guards:
    """The part of the launcher that needs torch. It owns the patches, and hears of each guard that is made.

    ``on_guarding`` is called when training begins under a guard. For ``is_late``, see ``Process``.
    """

    def __init__(self, settings: Settings, is_late: bool, on_guarding: Callable[[], None]) -> None:
        self.settings, self._is_late, self._on_guarding = settings, is_late, on_guarding
        self.patches = Patches()
        self.modules = ModuleRegistry()
        self.unguarded = UnguardedUpdates(self.modules, self.open_guards, self._parameters_left_alone)
        self.saving = SaveCheck(
            self.patches, self.modules, self.open_guards, settings.flags.get("exempt", ())
        )
        self._loops: PlainLoops | None = None
        self._unannounced: weakref.WeakKeyDictionary[Attachment, str] = weakref.WeakKeyDictionary()
        self._announced: set[str] = set()
        Attachment.observers.append(self._before_attaching)
        self.patches.on_undo(partial(Attachment.observers.remove, self._before_attaching))
        if is_late:
            gc.collect()  # or the objects that earlier cells have dropped would be found, and kept

    @cached_property
    def _options(self) -> Options:
        """Read on first use, because it imports the module of ``--on-incident``, which may import torch."""
        return Options.parse(self.settings.options())

    @property
    def loops(self) -> PlainLoops:
        """The guard of plain loops. It is made with the first optimizer, as it imports torch's compiler."""
        if self._loops is None:
            self._loops = PlainLoops(self._options, self.patches, self.modules, self._announce)
        return self._loops

    @property
    def awaits_first_step(self) -> bool:
        """Whether the script has made an optimizer, and has not run any backward."""
        return self._loops is not None and not self.unguarded.backwards

    def open_guards(self) -> list[Guarded]:
        """Return the guards that are on, oldest first."""
        return [
            Guarded(each, each.training.models, [guarded.optimizer for guarded in each.training.optimizers])
            for each in open_attachments()
        ]

    def remove(self) -> None:
        """Take off the launcher's own guards, and then its patches."""
        if self._loops:
            self._loops.remove()
        self.patches.undo()

    # Learning of the script's objects

    def after(self, owner: type, name: str, action: Action) -> None:
        """Call ``action(instance)`` whenever this method of the class has returned."""

        def wrapper(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            action(instance)
            return result

        self.patches.wrap_global(owner, name, wrapper)

    def on_new(self, owner: type[Any], action: Action, existing: Action | None = None) -> None:
        """Call ``action`` with each new instance, and ``existing`` with those that a notebook has already."""
        self.after(owner, "__init__", action)
        if existing:
            self.for_existing(owner, existing)

    def for_existing(self, owner: type[Any], action: Action) -> None:
        """Call ``action`` with each instance that a notebook has made already. It searches the whole heap."""
        for instance in alive(owner) if self._is_late else ():
            action(instance)

    def wrap_function(self, module: ModuleType, name: str, around: Callable[..., Any]) -> None:
        """Wrap a library's function. In a notebook, also wrap it wherever it was imported by name before."""
        places = [(module, name)]
        if self._is_late:
            function = inspect.unwrap(getattr(module, name))
            places = [
                (owner, key)
                for owner in list(sys.modules.values())
                if issubclass(type(owner), ModuleType)
                for key, value in list(vars(owner).items())
                if type(value) is FunctionType and inspect.unwrap(value) is function
            ]
        for owner, key in places:
            self.patches.wrap_global(owner, key, around)

    def add_optimizer(self, optimizer: Any) -> None:
        self.loops.add_optimizer(optimizer)

    def add_existing_optimizer(self, optimizer: Any) -> None:
        self.loops.add_existing_optimizer(optimizer)

    def _parameters_left_alone(self) -> set[int]:
        return self._loops.parameters_left_alone() if self._loops else set()

    # Hearing of guards

    def _before_attaching(
        self, attachment: Attachment, models: Sequence[nn.Module], optimizers: Sequence[Any]
    ) -> None:
        """Note a guard that is about to be made. If it is the script's own, the launcher's makes way."""
        detach_plugins(optimizers)
        state = attachment.state
        state.log.fallback_folder = self.settings.log_folder
        attachment.hides_losses = True
        if self.settings.only_accelerate:
            self._on_guarding()
            return
        if self._loops:
            self._loops.make_way(optimizers)
        self._unannounced[attachment] = self._announcement(state.options, models, optimizers)

    def _announcement(self, options: Options, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> str:
        """Say what a guard is on, and which of the launcher's flags its own options overrule."""
        parts = (*optimizers, *models)
        frameworks = (name for cls, name in _FRAMEWORK_BY_CLASS.items() if any(is_a(p, cls) for p in parts))
        text = f"{describe(models, optimizers)} ({next(frameworks, 'plain torch')})"
        ignored = [
            f"--{name.replace('_', '-')}"
            for name in self.settings.flags
            if name != "log_dir" and getattr(options, name) != getattr(self._options, name)
        ]
        return f"{text} with the script's own guard, which ignores {', '.join(ignored)}" if ignored else text

    def _announce(self) -> None:
        """Print what is newly guarded. It waits for training, as set-up may replace a guard."""
        if not self._unannounced:
            return
        due = {text: attachment for attachment, text in self._unannounced.items() if attachment.is_open}
        self._unannounced.clear()
        kinds = {text: _COUNT.sub("", text) for text in due}  # one more of the same is no news
        if new := [text for text in due if kinds[text] not in self._announced]:
            self._announced.update(kinds.values())
            due[new[0]].state.log.warn(tuple(new), f"guarding {'; '.join(new)}")
        if due:
            self._on_guarding()

    # Errors

    def explain(self, error: BaseException) -> None:
        """Log the cause of an error that a NaN has led to, as in ``Normal(nan, 1)``, and add it as a note."""
        guards = self.open_guards()
        if not any(each.attachment.explain_crash(error) for each in reversed(guards)):
            state = new_state(self._options, Origin.LAUNCHER)  # for a model that has no guard
            state.log.fallback_folder = self.settings.log_folder
            state.events.on_crash(error)
        for each in guards:
            each.attachment.settle()

    def end_cell(self, has_failed: bool) -> None:
        """Print the summary of a notebook's cell. After an error, restore the buffers that it left bad."""
        if self._loops:
            self._loops.pause(has_failed)
