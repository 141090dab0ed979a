"""Finds what a non-finite reward is worth: so little that breaking the simulator never pays.

A constant would not do. Where rewards are costs, 0 is the best reward there is.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np


class WorstRewards:
    """The lowest finite rewards that one ``VecEnv`` has given, in any of its environments.

    Attributes:
        single: The lowest reward, or Inf before the first.
        stretch: The lowest discounted sum of consecutive rewards in an episode. It is what an agent could
            save at most by ending its episode early.
    """

    def __init__(self, environments: int) -> None:
        self.single = self.stretch = math.inf
        self._costs = [0.0] * environments  # of the worst stretch that ends at each one's latest step
        self._unknown: list[tuple[int, int]] = []  # the buffer's places that were filled before any reward

    def note(self, rewards: list[float], dones: list[bool], model: Any) -> None:
        """Learn from one step's finite rewards. For so few numbers, Python is faster than numpy."""
        gamma, costs = getattr(model, "gamma", 1.0), self._costs
        for index, reward in enumerate(rewards):
            total = costs[index] * gamma
            if math.isfinite(reward):
                total += reward
                self.single, self.stretch = min(self.single, reward), min(self.stretch, total)
            costs[index] = 0.0 if dones[index] or total > 0 else total
        if self._unknown and self.single < math.inf:
            self._correct_buffer(model)

    def stand_in(self, environment: int, is_terminal: bool, model: Any) -> float:
        """Return the reward to give in place of a non-finite one. After a terminal step no cost follows."""
        if self.single < math.inf:
            return self.stretch if is_terminal else self.single
        if (buffer := _buffer_of(model)) is not None:  # which may have begun a new rollout
            self._unknown = [each for each in self._unknown if each[0] <= buffer.pos]
            self._unknown.append((buffer.pos, environment))
        return 0.0

    def _correct_buffer(self, model: Any) -> None:
        """Lower the zeros that stood in before the first finite reward, if that has turned out a cost."""
        places, self._unknown, buffer = self._unknown, [], _buffer_of(model)
        cost, normalizer = min(self.single, 0.0), model.get_vec_normalize_env()
        if normalizer and hasattr(model, "rollout_buffer"):  # a replay buffer holds the raw rewards
            cost = normalizer.normalize_reward(np.array([cost]))[0]
        for position, environment in places:
            if position < buffer.pos:
                buffer.rewards[position, environment] += cost


def _buffer_of(model: Any) -> Any:
    return getattr(model, "rollout_buffer", getattr(model, "replay_buffer", None))
