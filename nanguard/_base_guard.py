"""The members that the callback, the plugin and ``protect``'s guard have in common."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nanguard._attachment import Attachment
from nanguard._incident import Incident
from nanguard._logbook import Logbook
from nanguard._names import is_a
from nanguard._options import Options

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
        self._logbook = Logbook(Options.parse(options))

    def _attachment(self) -> Attachment | None:
        raise NotImplementedError

    def _watch(self, function: Any) -> Any:
        if isinstance(function, DataLoader) or is_a(function, "_FabricDataLoader"):
            self._logbook.follow(function)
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
        return self._logbook.metrics

    @property
    def incidents(self) -> list[Incident]:
        """The latest hundred incidents, oldest first. The log file has them all."""
        return self._logbook.incidents

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update."""
        return self._logbook.step_was_skipped

    def audit(self) -> None:
        """Raise ``NonFiniteError`` if this rank's weights, buffers or optimizer state are poisoned.

        Call it before saving a checkpoint yourself. It involves no other rank.
        """
        if (attachment := self._attachment()) is None:
            raise RuntimeError("nanguard: there is nothing to audit, as no model is being guarded")
        attachment.audit()

    def state_dict(self) -> dict[str, Any]:
        return self._logbook.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._logbook.load_state_dict(state_dict)
