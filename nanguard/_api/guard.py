"""The guard object that users hold: what the callback, the plugin and ``protect``'s result have in common."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nanguard._diagnosis import Loaders
from nanguard._extensions.repair.repairer import Repairer
from nanguard._extensions.validation import Validation
from nanguard._incident import Incident
from nanguard._log.log import Log
from nanguard._options import Options
from nanguard._torch.modules import is_a

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

    from nanguard._core.attachment import Attachment

Watchable = TypeVar("Watchable", bound=Callable[..., Any] | DataLoader[Any])


class GuardCore:
    """The parts of a guard that outlive any one run, and that hold no model.

    Attributes:
        options: What the user asked for.
        recorder: The counts, the incidents and the logs.
        loaders: The DataLoaders that are followed, for the dataset indices of their batches.
        repairer: Makes and applies the repairs.
        validation: Notes non-finite validation results.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.recorder = Log(options)
        self.loaders = Loaders()
        self.repairer = Repairer(options, self.recorder)
        self.validation = Validation(options, self.recorder, self.loaders)

    def follow(self, loader: Any) -> None:
        """Learn the dataset indices of a loader's batches, from its next iterator on."""
        if self.options.diagnose:
            self.loaders.follow(loader)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored state, with its repairs."""
        self.recorder.counters.load_state_dict(state)
        self.repairer.keep_in_float32()


class BaseGuard:
    """The members that the guard has in every integration."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._core = GuardCore(Options.parse(options))

    def _attachment(self) -> Attachment | None:
        """Return the guard's hooks on the model that is being trained, or was trained last."""
        raise NotImplementedError

    def _to_pickle(self) -> dict[str, Any]:
        """Return what a copy of a callback or a plugin gets: the options and the counters, as plain data."""
        options = dict(vars(self._core.options))
        options["log_dir"] = options["log_dir"] and os.fspath(options["log_dir"])
        return {"options": options, "state": self.state_dict()}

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
        """The counters of the run and its resumes, as torchmetrics.

        They are equal on all ranks, so one rank alone may call ``guard.metrics.compute()``.
        """
        return self._core.recorder.metrics

    @property
    def incidents(self) -> list[Incident]:
        """The latest hundred incidents, oldest first. The incident log has them all."""
        return list(self._core.recorder.incidents)

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update.

        That is so after a skip, a rollback or a GradScaler's overflow. Test it before you step your own
        scheduler or weight average.
        """
        return self._core.recorder.decision.update != "apply"

    def audit(self) -> None:
        """Check this rank's weights, buffers and optimizer state. Call it before you save them yourself.

        It involves no other rank.

        Raises:
            NonFiniteError: If a tensor that was finite no longer is.
        """
        if (attachment := self._attachment()) is None:
            raise RuntimeError("nanguard: there is nothing to audit, as no model is being guarded")
        attachment.audit()

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and what the guard has learnt, as plain dicts, lists, strings and numbers.

        Lightning, Accelerate and the Trainer store it in their checkpoints by themselves.
        """
        return self._core.recorder.counters.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` returned.

        Args:
            state_dict: The state, from this release or an earlier one.

        Raises:
            ValueError: If it is damaged, or from a newer release. The guard is then left as it was.
        """
        self._core.load_state_dict(state_dict)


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
