"""The stable-baselines3 callback, on the real algorithms."""

import csv
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)
from torch.utils._pytree import tree_leaves

from nanguard import NonFiniteError
from nanguard.sb3 import NanGuardCallback

from harness.events import scalars

ALGORITHMS = [PPO, A2C, SAC, TD3, DQN]
EPISODE = 10


class Walk(gym.Env):
    """``observations`` and ``rewards`` map a step to the value that it gives, and ``resets`` an episode."""

    def __init__(self, discrete=False, keyed=False, observations=(), rewards=(), resets=(), blows_up=None):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))
        box = gym.spaces.Box(-9, 9, (3,))
        self.observation_space = gym.spaces.Dict({"arm": box, "leg": box}) if keyed else box
        self.keyed, self.blows_up = keyed, blows_up
        self.observations, self.rewards, self.resets = dict(observations), dict(rewards), dict(resets)
        self.steps, self.episodes = 0, -1

    def see(self, value):
        seen = np.float32([self.age / EPISODE + 1, self.steps / 100 if value is None else value, 1])
        return {"arm": np.ones(3, np.float32), "leg": seen} if self.keyed else seen

    def reset(self, *, seed=None, options=None):
        self.age, self.is_broken, self.episodes = 0, False, self.episodes + 1
        return self.see(self.resets.get(self.episodes)), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        self.is_broken |= self.steps == self.blows_up
        seen = self.see(np.nan if self.is_broken else self.observations.get(self.steps))
        return seen, self.rewards.get(self.steps, float(np.sum(action))), False, self.age == EPISODE, {}


def make(algorithm, env=None, policy="MlpPolicy", extractor=None, **settings):
    if algorithm in (PPO, A2C):
        settings |= {"n_steps": 8} | ({"batch_size": 8, "n_epochs": 1} if algorithm is PPO else {})
    else:
        settings |= {"learning_starts": 8, "batch_size": 8, "buffer_size": 100, "train_freq": 4}
    networks = {"net_arch": [8]} | ({"features_extractor_class": extractor} if extractor else {})
    env = env or Walk(discrete=algorithm is DQN)
    return algorithm(policy, env, seed=0, device="cpu", policy_kwargs=networks, **settings)


def learn(agent, steps=32, **options):
    guard = NanGuardCallback(**options)
    agent.learn(steps, callback=guard)
    return guard


def state(agent):
    return [each.clone() for each in tree_leaves(agent.get_parameters()) if isinstance(each, torch.Tensor)]


def are_same(these, those):
    return len(these) == len(those) > 0 and all(map(torch.equal, these, those))


def is_finite(agent):
    return all(each.isfinite().all() for each in state(agent))


def vectorised(*envs):
    return DummyVecEnv([partial(Monitor, env) for env in envs])


class Root(BaseFeaturesExtractor):
    """Its root has no slope while ``is_flat``."""

    is_flat = False

    def __init__(self, space):
        super().__init__(space, 3)
        self.project = torch.nn.Linear(3, 3)

    def forward(self, observations):
        return (self.project(observations).square() * (not self.is_flat)).sqrt()  # guilty


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_healthy_run_is_untouched_and_every_optimizer_is_counted(algorithm, said):
    def env():
        return VecNormalize(vectorised(Walk(discrete=algorithm is DQN)))

    oracle = make(algorithm, env()).learn(32)
    guard = learn(agent := make(algorithm, env()))
    assert are_same(state(agent), state(oracle))
    assert guard.metrics.compute()["steps"] == {PPO: 4, A2C: 4, SAC: 18, TD3: 9, DQN: 6}[algorithm]
    assert vars(agent).keys() == vars(oracle).keys()
    assert said() == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algorithm", "network"),
    [(PPO, ""), (A2C, ""), (SAC, "actor"), (SAC, "critic"), (TD3, "actor"), (TD3, "critic"), (DQN, "q_net")],
)
def test_a_bad_step_moves_neither_its_network_nor_the_target_and_is_explained(algorithm, network):
    agent = make(algorithm, extractor=Root).learn(16)
    faulty = agent.policy.get_submodule(network)
    held = torch.nn.ModuleList([faulty, getattr(agent.policy, f"{network}_target", faulty)])
    before = [each.clone() for each in held.parameters()]
    faulty.features_extractor.is_flat = True
    guard = NanGuardCallback()
    agent.learn(8, callback=guard, reset_num_timesteps=False)
    assert are_same(list(held.parameters()), before)
    assert is_finite(agent)
    assert {each.action for each in guard.incidents} == {"skipped"}
    cause = guard.incidents[0].cause
    assert cause.line, cause
    assert "# guilty" in Path(cause.file).read_text().splitlines()[cause.line - 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_bad_reward_or_observation_reaches_nothing_and_is_named(algorithm):
    def run(observations, rewards, callback=None):
        walk = partial(Walk, discrete=algorithm is DQN)
        env = VecNormalize(vectorised(walk(), walk(observations=observations, rewards=rewards)))
        return make(algorithm, env).learn(48, callback=callback)

    guard = NanGuardCallback()
    agent = run({7: np.nan, 2 * EPISODE: -np.inf}, {2: -9.0, 3: np.inf}, guard)
    assert are_same(state(agent), state(run({7: 0.06, 2 * EPISODE: 0.19}, {2: -9.0, 3: -9.0})))
    assert [(each.step, each.action, each.reasons, each.cause.input) for each in guard.incidents] == [
        (6, "replaced", ("reward",), "environment[1].reward"),
        (14, "replaced", ("observation",), "environment[1].observation"),
        (40, "replaced", ("observation",), "environment[1].observation"),
    ]
    assert "environment 1's step 7 (timestep 14)" in str(guard.incidents[1])
    assert "NaN in environment 1's observation at [1]" in str(guard.incidents[1])
    assert np.isfinite([episode["r"] for episode in agent.ep_info_buffer]).all()


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("episode", [0, 1])
def test_a_bad_first_observation_under_a_key(episode, stacks):
    env = vectorised(Walk(keyed=True, resets={episode: np.nan}))
    env = VecNormalize(VecFrameStack(env, 2) if stacks else env)
    guard = learn(agent := make(SAC, env, "MultiInputPolicy"))
    assert [each.cause.input for each in guard.incidents] == ["environment[0].observation.leg"]
    assert np.isfinite(env.obs_rms["leg"].var).all()
    assert np.isfinite(agent.replay_buffer.observations["leg"]).all()


def test_statistics_that_the_first_reset_has_reached_are_not_passed_off_as_fixed():
    agent = make(A2C, VecNormalize(vectorised(Walk(resets={1: np.nan})))).learn(8)
    with pytest.raises(NonFiniteError, match="reached VecNormalize's statistics"):
        learn(agent)


@pytest.mark.parametrize("kind", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
def test_a_simulation_that_has_blown_up_starts_again(kind):
    env = kind([Walk, partial(Walk, blows_up=3)])
    guard = learn(agent := make(TD3, env))
    env.close()
    assert [each.step for each in guard.incidents] == [6, 8]
    assert "cut short" in str(guard.incidents[1])
    assert agent.replay_buffer.timeouts[:5, 1].tolist() == [0, 0, 0, 1, 0]
    assert agent.replay_buffer.observations[4, 1, 0] == 1  # as after a reset
    assert is_finite(agent)


@pytest.mark.parametrize(("options", "step"), [({"patience": 3}, 7), ({"policy": "raise"}, 5)])
def test_an_environment_that_stays_bad_stops_the_run_and_the_next_learn_is_guarded(options, step):
    agent = make(A2C, Walk(rewards=dict.fromkeys(range(5, 9), np.nan)))
    with pytest.raises(NonFiniteError, match=f"stopped at environment 0's step {step} "):
        learn(agent, **options)
    assert len(learn(agent).incidents) == 8 - step
    assert is_finite(agent)


class Cleaned(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return np.nan_to_num(observations, posinf=5), *rest


class Clamped(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, observations):
        return observations.clamp(max=5)


@pytest.mark.parametrize("in_wrapper", [True, False])
def test_values_that_are_meant_are_left_alone(in_wrapper):
    def agent():
        env = vectorised(Walk(observations={4: np.inf}))
        return make(PPO, Cleaned(env)) if in_wrapper else make(PPO, env, extractor=Clamped)

    oracle = agent().learn(32)
    guard = learn(guarded := agent(), exempt=[] if in_wrapper else ["observation"])
    assert guard.incidents == []
    assert are_same(state(guarded), state(oracle))


def test_an_exempt_reward_is_not_taken_for_a_glob_that_matches_nothing(said):
    guard = learn(make(PPO), exempt=["reward"])
    assert (guard.incidents, said()) == ([], [])


def test_the_counts_and_the_log_go_where_the_logger_writes():
    agent = make(PPO, Walk(rewards={3: np.nan}), extractor=Root)
    agent.policy.features_extractor.is_flat = True
    agent.set_logger(configure("logs", ["stdout", "csv", "tensorboard"]))
    learn(agent, 24)
    with open("logs/progress.csv") as file:
        rows = [
            (row["nanguard/skipped_steps"], row["nanguard/bad_transitions"]) for row in csv.DictReader(file)
        ]
    assert rows == [("0", "1"), ("1", "1"), ("2", "1")]
    assert scalars("logs", "nanguard/skipped_steps")[-1] == (24, 3)
    lines = Path("logs/nanguard/incidents.jsonl").read_text().splitlines()
    assert [json.loads(line)["action"] for line in lines] == ["replaced", "skipped", "skipped", "skipped"]


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_what_is_saved_while_learning_has_no_trace_of_the_guard(algorithm):
    def save(_locals, _globals):
        agent.save("agent")
        agent.get_vec_normalize_env().save("statistics")
        saved[:] = state(agent)
        return True

    agent, saved = make(algorithm, VecNormalize(vectorised(Walk()))), []
    agent.learn(16, callback=[NanGuardCallback(), ConvertCallback(save)])
    assert b"nanguard" not in Path("statistics").read_bytes()
    loaded = algorithm.load("agent", VecNormalize.load("statistics", vectorised(Walk())), device="cpu")
    assert are_same(state(loaded), saved)
    assert not {"__getstate__", "_excluded_save_params"} & vars(loaded).keys()
    assert learn(loaded).metrics.compute()["steps"] > 0


def test_a_poisoned_model_is_not_saved():
    def poison_and_save(_locals, _globals):
        if agent.num_timesteps == 12:
            agent.policy.value_net.weight.data.fill_(np.nan)
            agent.save("agent")
        return True

    agent = make(A2C)
    with pytest.raises(NonFiniteError, match="must not be saved"):
        agent.learn(16, callback=[NanGuardCallback(), ConvertCallback(poison_and_save)])
    assert not Path("agent.zip").exists()


def test_what_it_refuses():
    with pytest.raises(RuntimeError, match="give learn one NanGuardCallback"):
        make(A2C).learn(8, callback=[NanGuardCallback(), NanGuardCallback()])
    with pytest.raises(RuntimeError, match="skip_errors in stable-baselines3"):
        learn(make(A2C), skip_errors=True)


BOTH = {"skip_spikes": True, "rewind": True}


def wreck(network):
    for parameter in network.parameters():
        parameter.data.fill_(1e19)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_skip_spikes_and_rewind_leave_a_healthy_run_alone(algorithm):
    oracle = make(algorithm).learn(32)
    learn(agent := make(algorithm), **BOTH)
    assert are_same(state(agent), state(oracle))


def test_a_placeholder_reward_is_a_spike():
    oracle = make(PPO).learn(16)
    guard = learn(agent := make(PPO, Walk(rewards={20: 1e9})), 24, **BOTH)
    assert [each.reasons for each in guard.incidents] == [("spike",)]
    assert are_same(state(agent), state(oracle))


def test_ppo_rewinds_twice_and_its_own_schedule_does_not_undo_the_lower_rate():
    agent, rates = make(PPO, learning_rate=0.01), []
    agent.n_epochs = 40

    def after_update(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"])
        if len(rates) in (2, 4):
            wreck(agent.policy.value_net)

    agent.policy.optimizer.register_step_post_hook(after_update)
    guard = learn(agent, 16, diagnose=False, **BOTH)
    assert guard.metrics.compute()["rollbacks"] == 2
    assert rates == [0.01] * 4 + [0.005] * (80 - 4 - 2 * 14)
    assert all(each.abs().max() < 10 for each in agent.policy.parameters())


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_a_rewind_restores_every_network_and_optimizer(algorithm):
    agent, rewound = make(algorithm), []
    start = state(agent)

    def on_step(*_):
        if agent.num_timesteps == 21:
            wreck(agent.critic)
        return not rewound

    def on_incident(incident):
        if incident.action == "rolled_back":
            rewound.append(state(agent))

    guard = NanGuardCallback(diagnose=False, on_incident=on_incident, **BOTH)
    agent.learn(200, callback=[guard, ConvertCallback(on_step)])
    assert are_same(*rewound, start)
    assert all(each.abs().max() < 10 for each in agent.policy.parameters())


@pytest.mark.parametrize("algorithm", [A2C, SAC])
def test_a_bad_first_reward_is_lowered_once_rewards_turn_out_to_be_costs(algorithm):
    learn(agent := make(algorithm, Walk(rewards={1: np.nan, 2: -7.0})), 4)
    buffer = agent.rollout_buffer if algorithm is A2C else agent.replay_buffer
    assert buffer.rewards[:2, 0].tolist() == [-7, -7]


def test_a_crash_that_ends_the_episode_saves_no_costs_even_in_a_later_learn():
    class Crashing(Walk):
        def step(self, action):
            seen, _, _, is_over, info = super().step(action)
            crashes = self.steps == 4 * EPISODE + 2
            return seen, np.nan if crashes else -1.0, crashes, is_over, info

    learn(agent := SAC("MlpPolicy", Crashing(), buffer_size=999, learning_starts=999), 4 * EPISODE + 1)
    learn(agent, 1)
    whole_episode = -sum(agent.gamma**step for step in range(EPISODE))
    assert agent.replay_buffer.rewards[4 * EPISODE + 1, 0] == pytest.approx(whole_episode)
