"""The members that the callback, the plugin and ``protect``'s guard have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from nanguard._attachment import Attachment
from nanguard._incident import Incident
from nanguard._logbook import Logbook
from nanguard._options import Options

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

Function = TypeVar("Function", bound=Callable[..., Any])


class BaseGuard:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._logbook = Logbook(Options.parse(options))

    def _attachment(self) -> Attachment | None:
        raise NotImplementedError

    def _watch(self, function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"nanguard: watch takes the function that computes the loss, not {function!r}")

        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            attachment = None if torch.compiler.is_compiling() else self._attachment()
            return attachment.call(function, args, kwargs) if attachment else function(*args, **kwargs)

        return cast(Function, wrapper)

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
