"""Stock stable-baselines3 PPO with 9,000 action dimensions.

The log-probability is a sum over all of them, so after one update the probability ratio overflows.
Unguarded, the run dies a step later, in an error that names a victim. One callback keeps it alive
and names the line.
"""

import argparse

import gymnasium
import numpy as np
from stable_baselines3 import PPO

from nanguard.sb3 import NanGuardCallback


class Pose(gymnasium.Env):
    """Move every joint to a target pose, which changes at each step."""

    def __init__(self, joints):
        self.action_space = self.observation_space = gymnasium.spaces.Box(-1.0, 1.0, (joints,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pose = self.np_random.choice(np.float32([-0.6, 0.6]), self.action_space.shape)
        return self.pose, {}

    def step(self, action):
        miss = float(np.abs(action - self.pose).mean())
        return self.reset()[0], -miss, True, False, {}


def make_agent(**settings):
    networks = {"net_arch": [128, 128]}
    return PPO(
        "MlpPolicy", Pose(9_000), n_steps=256, seed=1, device="cpu", policy_kwargs=networks, **settings
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unguarded", action="store_true")
    agent = make_agent()
    agent.learn(512, callback=None if parser.parse_args().unguarded else NanGuardCallback())
    print("weights finite:", all(bool(p.isfinite().all()) for p in agent.policy.parameters()))
