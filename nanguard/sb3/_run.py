"""Attaches the guard to one ``learn``, and sends its logs to the algorithm's logger."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from stable_baselines3.common.logger import HumanOutputFormat, TensorBoardOutputFormat
from torch import nn
from torch.optim import Optimizer

from nanguard._api import Attachment, GuardState, LogBackend, Origin, Refusal
from nanguard.sb3 import _internals
from nanguard.sb3._environment import check_environments, exemptable_names


class AlgorithmLogs(LogBackend):
    """The logs of one algorithm. The counts are recorded, and the algorithm dumps them with its own."""

    is_own_loop = False

    def __init__(self, model: Any, state: GuardState) -> None:
        self._model, self._logger = weakref.ref(model), model.logger
        self._state = weakref.proxy(state)  # whose on_incident may hold the model
        self._has_log_dir = bool(state.options.log_dir)
        self._timestep = 0

    def record(self) -> None:
        self._record(self._state.log.scalars())

    def _record(self, scalars: Mapping[str, float], step: int = 0) -> None:
        for key, value in scalars.items():
            # Not the counts by parameter: the console table cuts names short, and raises if two then agree.
            if key.startswith("nanguard/"):
                self._logger.record(key, value)

    def log_dir(self) -> str | None:
        """Return the logger's folder if it writes a file. Any other has only a temporary one."""
        formats = self._logger.output_formats
        writes = any(not isinstance(each, HumanOutputFormat) or each.own_file for each in formats)
        folder: str | None = self._logger.get_dir() if writes else None
        return folder

    def tensorboard_writers(self) -> list[Any]:
        return [
            each.writer for each in self._logger.output_formats if isinstance(each, TensorBoardOutputFormat)
        ]

    def loggers(self) -> list[Callable[[Mapping[str, float], int], Any]]:
        return [self._record]

    def step(self, steps: int) -> int:
        self._timestep = getattr(self._model(), "num_timesteps", self._timestep)
        return self._timestep

    def step_in_messages(self, steps: int) -> int:
        """Number the updates, as one timestep has many."""
        return super().step(steps)

    def sets_the_pace(self) -> bool:
        return not self._has_log_dir


# The algorithms train through these methods, and a forward hook sees none of them.
_TRAINING_METHODS = ("evaluate_actions", "action_log_prob", "q1_forward")
_runs: weakref.WeakSet[Learn] = weakref.WeakSet()


def optimizers_of(model: Any) -> list[Optimizer]:
    """List every optimizer that the algorithm saves, which takes in SAC's third and those of a subclass."""
    saved = (attrgetter(name)(model) for name in model.get_parameters())
    return [each for each in saved if isinstance(each, Optimizer)]


def end_abandoned_runs(model: Any, learning: object = None) -> None:
    """Close the guard of a ``learn`` that an exception has ended, of which no callback hears."""
    for run in list(_runs):
        if run.model is model or run.model.env is model.env:
            if run.learning is learning:
                raise Refusal("an algorithm twice", "give learn one NanGuardCallback")
            run.close()


class Learn:
    """The guard's hooks on one ``learn``: on its optimizers, networks, saves and environments."""

    def __init__(self, model: Any, state: GuardState, learning: object) -> None:
        """``learning`` is the same object for all the callbacks of one ``learn``."""
        if state.options.skip_errors and state.origin is not Origin.LAUNCHER:
            raise Refusal("skip_errors in stable-baselines3", "no stand-in loss can be handed to its train()")
        end_abandoned_runs(model, learning)
        self.model, self.learning, self._state = model, learning, state
        policy = model.policy
        networks = [policy] if hasattr(policy, "evaluate_actions") else list(policy.children())
        state.begin_run()
        self.attachment = attachment = Attachment(
            state,
            [policy],
            optimizers_of(model),
            advice="List it in the algorithm's _get_torch_save_params",
            follows=networks,
            other_names=exemptable_names(model),
            hides_losses=True,  # the algorithms compute their losses in a plain loop
        )
        _runs.add(self)
        self._logs = AlgorithmLogs(model, state)
        state.log.backend = self._logs
        self._is_training = False
        self._calls: dict[nn.Module, tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        for network in networks:
            for name in filter(partial(hasattr, network), _TRAINING_METHODS):
                attachment.patches.wrap(network, name, partial(self._forward, network))
            if hasattr(network, "action_log_prob"):
                attachment.patches.wrap(network.optimizer, "zero_grad", partial(self._zero_grad, network))
        self._skipped: dict[nn.Module, bool] = {}
        for name, network in policy.named_children():
            if hasattr(network, "optimizer") and (target := getattr(policy, f"{name}_target", None)):
                attachment.patches.wrap(network.optimizer, "step", partial(self._step, target))
                attachment.patches.wrap(target, "parameters", partial(self._target_parameters, target))
        _internals.before_saving(model, attachment.patches, attachment.audit)
        check_environments(model, state, attachment.patches)

    def _forward(self, network: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        function = partial(original, **kwargs)
        if torch.is_grad_enabled():
            self._calls[network] = function, args
        self.attachment.before_forward(function, args)
        return original(*args, **kwargs)

    def _zero_grad(self, actor: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the actor's batch again, as SAC's other steps come between its forward and its backward."""
        result = original(*args, **kwargs)
        if call := self._calls.pop(actor, None):
            self.attachment.note_batch(*call)
        return result

    def _step(self, target: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._skipped[target] = self._state.step_was_skipped
        return result

    def _target_parameters(
        self, target: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Give ``polyak_update`` copies after a skip, so that the target network does not move either."""
        parameters = original(*args, **kwargs)
        is_held = self._is_training and self._skipped.get(target)
        return (each.clone() for each in parameters) if is_held else parameters

    def before_rollout(self) -> None:
        self._is_training = False
        self._calls.clear()
        self._logs.record()

    def after_rollout(self) -> None:
        self._is_training = True

    def close(self) -> None:
        _runs.discard(self)
        if self.attachment.is_open:
            self.attachment.close()
            self._logs.record()
            self._state.log.finish()
            self._state.log.backend = LogBackend()
