"""A way in's view of the options and the records. They outlive any one run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nanguard._diagnosis import Loaders
from nanguard._incident import Incident, NonFiniteError
from nanguard._options import Options
from nanguard._policy import Update
from nanguard._record.backends import LogBackend
from nanguard._record.recorder import Recorder
from nanguard._torch.modules import is_a
from nanguard._validation import Validation

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

    from nanguard._adapter.attachment import Attachment


class GuardCore:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.recorder = Recorder(options)  # for the core
        self.loaders = Loaders()  # for the core
        self.validation = Validation(options, self.recorder, self.loaders)

    @cached_property
    def metrics(self) -> MetricCollection:
        from nanguard._record.metrics import as_metrics  # torchmetrics takes seconds to import

        return as_metrics(self.recorder.counters)

    @property
    def incidents(self) -> list[Incident]:
        return list(self.recorder.incidents)

    @property
    def label(self) -> str:
        return self.recorder.label

    @label.setter
    def label(self, label: str) -> None:
        self.recorder.label = self.recorder.console.label = label

    @property
    def script_has_guard(self) -> bool:
        return self.recorder.console.script_has_guard

    @script_has_guard.setter
    def script_has_guard(self, has_guard: bool) -> None:
        self.recorder.console.script_has_guard = has_guard

    @property
    def steps(self) -> int:
        return self.recorder.counters.steps

    @property
    def is_main(self) -> bool:
        """Whether this rank prints and writes."""
        return self.recorder.is_main

    @property
    def step_was_skipped(self) -> bool:
        return self.recorder.decision.update is not Update.APPLY

    @property
    def step_was_withheld(self) -> bool:
        """Unlike ``step_was_skipped``, false for a routine overflow."""
        return self.recorder.decision.update is Update.SKIP

    def counts(self) -> dict[str, float]:
        return self.recorder.counts()

    def scalars(self, per_parameter: bool = True) -> dict[str, float]:
        """The counts and the rest, under the names by which they are logged."""
        return self.recorder.scalars(per_parameter)

    def follow(self, loader: Any) -> None:
        """Learn the dataset indices of this loader's batches, from its next iterator on."""
        if self.options.diagnose:
            self.loaders.follow(loader)

    def unfollow(self) -> None:
        self.loaders.stop()

    def log_to(self, backend: LogBackend) -> None:
        self.recorder.backend = backend

    def serve_launcher(self, folder: str) -> None:
        """``folder`` takes the incident log if neither the options nor the framework name a place."""
        self.recorder.launchers_folder = folder

    def note_checkpoint(self, path: str, backup_folder: str | None = None) -> None:
        self.recorder.note_checkpoint(path, backup_folder)

    def back_up_checkpoint(self) -> None:
        self.recorder.back_up_checkpoint()

    def publish(self, to_framework: bool = True) -> None:
        self.recorder.publish(to_framework=to_framework)

    def warn(self, topic: Hashable, message: str) -> None:
        """Once for each topic, from one rank."""
        self.recorder.warn(topic, message)

    def surviving(self, what: str) -> AbstractContextManager[None]:
        """Turns an error in the block into one warning."""
        return self.recorder.surviving(what)

    def record_bad_transition(self, incident: Incident) -> None:
        """An environment's fault, which is no optimizer's step. Raises if the incident says so."""
        self.recorder.counters.bad_transitions += 1
        self.recorder.report(incident)
        if incident.action == "raised":
            raise NonFiniteError(incident)

    def begin_run(self) -> None:
        """The counts go on, but not an earlier run's streak or history. A resume then loads its own."""
        self.recorder.counters.begin_run()

    def finish_at_exit(self) -> None:
        """And not when the present guard goes, as another may carry the run on."""
        self.recorder.finish_with(self)

    def finish(self) -> None:
        self.recorder.finish()

    def state_dict(self) -> dict[str, Any]:
        return self.recorder.counters.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.recorder.counters.load_state_dict(state)


if TYPE_CHECKING:
    from torchmetrics import MetricCollection

Watchable = TypeVar("Watchable", bound=Callable[..., Any] | DataLoader[Any])


def _as_method(watched: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind ``watched`` to the object behind ``function``, which is a method or any other callable.

    ``copy.deepcopy`` shares a plain function, so after ``model.loss = guard.watch(model.loss)`` a copy of the
    model would run on the original's weights. A bound method is copied with its object, and is not watched.
    """
    owner: Any = function.__self__ if inspect.ismethod(function) else function
    unbound: Any = function.__func__ if inspect.ismethod(function) else type(function).__call__

    @functools.wraps(unbound, updated=())
    def method(this: Any, /, *args: Any, **kwargs: Any) -> Any:
        return watched(*args, **kwargs) if this is owner else unbound(this, *args, **kwargs)

    return MethodType(method, owner)


class BaseGuard:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._core = GuardCore(Options.parse(options))

    @property
    def _logbook(self) -> GuardCore:
        return self._core

    def _attachment(self) -> Attachment | None:
        raise NotImplementedError

    def _watch(self, function: Any) -> Any:
        if isinstance(function, DataLoader) or is_a(function, "_FabricDataLoader"):
            self._core.follow(function)
            return function
        if not callable(function):
            raise TypeError(
                f"nanguard: watch takes the function that computes the loss, or a loader, not {function!r}"
            )

        def watched(*args: Any, **kwargs: Any) -> Any:
            attachment = None if torch.compiler.is_compiling() else self._attachment()
            return attachment.call(function, args, kwargs) if attachment else function(*args, **kwargs)

        if inspect.isfunction(function) or inspect.isbuiltin(function):
            return functools.wraps(function, updated=())(watched)
        return _as_method(watched, function)

    @property
    def metrics(self) -> MetricCollection:
        """The counters of the run and its resumes. They are equal on all ranks, and need no sync."""
        return self._core.metrics

    @property
    def incidents(self) -> list[Incident]:
        """The latest hundred incidents, oldest first. The log file has them all."""
        return self._core.incidents

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update."""
        return self._core.step_was_skipped

    def audit(self) -> None:
        """Raise ``NonFiniteError`` if this rank's weights, buffers or optimizer state are poisoned.

        Call it before saving a checkpoint yourself. It involves no other rank.
        """
        if (attachment := self._attachment()) is None:
            raise RuntimeError("nanguard: there is nothing to audit, as no model is being guarded")
        attachment.audit()

    def state_dict(self) -> dict[str, Any]:
        return self._core.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._core.load_state_dict(state_dict)
