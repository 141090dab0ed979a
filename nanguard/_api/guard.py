"""Defines ``Guard``, the object that users hold."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nanguard._api.extensions import new_state
from nanguard._core.guard import Origin
from nanguard._incident import Incident
from nanguard._options import Options
from nanguard._torch.modules import is_a

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

    from nanguard._core.attachment import Attachment

Watchable = TypeVar("Watchable", bound=Callable[..., Any] | DataLoader[Any])


class Guard:
    """What ``protect`` returns, and what the callbacks and the plugin are. Do not make one yourself.

    Examples:
        >>> import torch, nanguard
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = nanguard.protect(model, optimizer)
        >>> compute_loss = guard.watch(lambda x: model(x.log()).mean())
        >>> compute_loss(-torch.ones(4, 2)).backward()
        >>> optimizer.step()
        >>> guard.incidents[0].cause.op, int(guard.metrics.compute()["skipped_steps"])
        ('log', 1)
    """

    _attached: Attachment | None = None

    def __init__(self, options: Mapping[str, Any], origin: Origin = Origin.FRAMEWORK) -> None:
        self._state = new_state(Options.parse(options), origin)

    def _attachment(self) -> Attachment | None:
        """Return the guard's hooks on the model that is being trained, or was trained last."""
        return self._attached

    def _to_pickle(self) -> dict[str, Any]:
        """Return what a copy of a callback or a plugin gets: the options and the counters, as plain data."""
        options = dict(vars(self._state.options))
        options["log_dir"] = options["log_dir"] and os.fspath(options["log_dir"])
        is_launchers = self._state.origin is Origin.LAUNCHER
        return {"options": options, "state": self.state_dict(), "is_launchers": is_launchers}

    def _from_pickle(self, pickled: Mapping[str, Any]) -> None:
        origin = Origin.LAUNCHER if pickled.get("is_launchers") else Origin.FRAMEWORK
        self._state = new_state(Options.parse(pickled["options"]), origin)
        self._state.load_state_dict(pickled["state"])

    def watch(self, function: Watchable) -> Watchable:
        """Wrap the function that turns a batch into a loss, so that the guard can run a bad step again.

        Under ``no_grad`` and in eval mode, a non-finite loss is logged as a validation result.

        Args:
            function: A function that returns the loss, a tuple that starts with it, or an object with a
                ``loss`` key or attribute. It must not step the optimizer. Or a ``DataLoader``, so that
                causes give the dataset indices of the samples at fault.

        Returns:
            The function to call in place of ``function``, or the same loader.
        """
        watched: Watchable = self._watch(function)
        return watched

    def _watch(self, function: Any) -> Any:
        if isinstance(function, DataLoader) or is_a(function, "_FabricDataLoader"):
            self._state.events.follow_loader(function)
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

    def remove(self) -> None:
        """Take the guard off the model and the optimizer. The counters stay readable."""
        if attachment := self._attachment():
            attachment.step_aside()
            self._attached = None
            self._state.events.stop_following()
            self._state.log.finish()

    @property
    def metrics(self) -> MetricCollection:
        """The counters of the run and its resumes, as torchmetrics.

        They are equal on all ranks, so one rank alone may call ``guard.metrics.compute()``.
        """
        return self._state.log.metrics

    @property
    def incidents(self) -> list[Incident]:
        """The latest hundred incidents, oldest first. The incident log has them all."""
        return list(self._state.log.incidents)

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step left the weights without its update.

        That is so after a skip, a rollback or a GradScaler's overflow. Test it before you step your own
        scheduler or weight average.
        """
        self._state.log.script_checks_skips = True
        return self._state.step_was_skipped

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
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` returned.

        Args:
            state_dict: The state, from this release or an earlier one.

        Raises:
            ValueError: If it is damaged, or from a newer release. The guard is then left as it was.
        """
        self._state.load_state_dict(state_dict)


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
