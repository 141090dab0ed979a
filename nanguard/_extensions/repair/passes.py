"""Tells the passes over a loader that are trained on from those that validate or score.

A batch has to be repaired before the loop shows what it is for, and a scoring pass may use the training
loader with neither ``no_grad`` nor ``eval``. So a pass counts once a step has trained on it. Its first
batches count only if earlier passes that began alike were trained on: at the same lines of code, over the
same dataset, with the model in the same mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nanguard._diagnosis._internals.loaders import LoaderInfo, LoaderPass
from nanguard._log.log import Log


@dataclass
class _Loop:
    """What is known of the passes that begin alike.

    Attributes:
        latest: The latest of them, and how many steps the guard had seen when it began.
        before_first_step: The most batches that one has yielded before its first step.
        also_scores: Whether one has yielded more than that, and was never trained on.
    """

    latest: tuple[LoaderPass, int]
    before_first_step: int = 0
    also_scores: bool = False

    def begin(self, loader_pass: LoaderPass, steps: int) -> int:
        """Learn from the pass before, and return how many of this one's batches may be taken on trust."""
        (earlier, steps_then), self.latest = self.latest, (loader_pass, steps)
        if earlier.before_first_step and steps != steps_then:
            self.before_first_step = max(self.before_first_step, earlier.before_first_step)
        elif not earlier.is_open() and earlier.delivered > self.before_first_step:
            self.also_scores = True
        return 0 if self.also_scores else self.before_first_step


class TrainingPasses:
    """Remembers which loops train. It has to be asked about every pass, repaired or not, to learn that.

    Only this guard's steps count, as another model may train on the same loader.
    """

    def __init__(self, log: Log, is_training: Callable[[], bool]) -> None:
        """``is_training`` tells whether the model is in training mode."""
        self._log, self._is_training = log, is_training
        self._loops: dict[tuple[int, int, bool], _Loop] = {}
        # For each pass, the batches that are taken on trust, and the steps before it began.
        self._begun: weakref.WeakKeyDictionary[LoaderPass, tuple[int, int]] = weakref.WeakKeyDictionary()

    def is_trained_on(self, loader: LoaderInfo, loader_pass: LoaderPass) -> bool:
        """Return whether the batch that a pass is loading now is for training."""
        if not torch.is_grad_enabled():
            return False
        steps = self._log.counters.steps
        if (begun := self._begun.get(loader_pass)) is None:
            # A launcher's guard comes on in the middle of the first pass.
            start = -1 if loader_pass.before_first_step else steps
            key = loader_pass.call_site, id(loader.dataset), self._is_training()
            loop = self._loops.setdefault(key, _Loop((loader_pass, start)))
            begun = self._begun[loader_pass] = loop.begin(loader_pass, start), start
        trusted, start = begun
        return (loader_pass.before_first_step > 0 and steps != start) or loader_pass.delivered < trusted
