"""Catches non-finite rewards and observations before a normaliser, a buffer or the policy sees them.

Skipping steps would not do: one such value makes a whole rollout's advantages NaN, stays in a replay buffer,
and never leaves a running mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from nanguard import Cause, Incident, NonFiniteError
from nanguard._api import GuardState, Patches
from nanguard.sb3 import _internals
from nanguard.sb3._rewards import WorstRewards

_KINDS: dict[str, Callable[..., Any]] = {"NaN": np.isnan, "+Inf": np.isposinf, "-Inf": np.isneginf}
_HINT = "fix the environment; if the value is meant, pass exempt=[{!r}]"
_worst_rewards: WeakKeyDictionary[VecEnv, WorstRewards] = WeakKeyDictionary()  # they outlast a ``learn``


@dataclass(frozen=True)
class _Fault:
    """One non-finite reward or part of an observation, in one environment."""

    environment: int
    name: str  # "reward", "observation", or "observation.KEY"
    kinds: str
    where: str

    @classmethod
    def of(cls, environment: int, name: str, values: np.ndarray, remark: str = "") -> _Fault:
        kinds = ", ".join(kind for kind, test in _KINDS.items() if test(values).any())
        at = f" at {np.argwhere(~np.isfinite(values))[0].tolist()}" if values.ndim else ""
        return cls(environment, name, kinds, at + remark)

    def __str__(self) -> str:
        return f"{self.kinds} in environment {self.environment}'s {self.name}{self.where}"


def _layers(env: VecEnv) -> Iterator[VecEnv]:
    yield env
    if isinstance(env, VecEnvWrapper):
        yield from _layers(env.venv)


def _is_stock_wrapper(env: VecEnv) -> bool:
    return isinstance(env, VecEnvWrapper) and type(env).__module__.startswith("stable_baselines3.")


def _arrays(observation: Any) -> dict[str, np.ndarray]:
    """Return the parts of an observation that can be non-finite, by name."""
    parts = (
        {f"observation.{key}": part for key, part in observation.items()}
        if isinstance(observation, dict)
        else {"observation": observation}
    )
    return {
        name: part for name, part in parts.items() if isinstance(part, np.ndarray) and part.dtype.kind == "f"
    }


def _is_finite(part: np.ndarray) -> bool:
    return bool(np.isfinite(part).all())


def _with(observation: Any, name: str, part: np.ndarray) -> Any:
    """Return a new observation with one part replaced, as the environment may still be using its own."""
    return {**observation, name.partition(".")[2]: part} if isinstance(observation, dict) else part


def exemptable_names(model: Any) -> list[str]:
    """List the names by which ``exempt`` may refer to what the environments return."""
    keys = getattr(model.observation_space, "spaces", ())
    return ["reward", "observation", *(f"observation.{key}" for key in keys)]


def check_environments(model: Any, state: GuardState, patches: Patches) -> None:
    """Wrap the environments beneath the stock wrappers, but above the user's own, which may handle a NaN."""
    layers = list(_layers(model.env))
    normalizers = [each for each in layers if isinstance(each, VecNormalize)]
    outermost = next(each for each in layers if not _is_stock_wrapper(each))
    sources = [outermost, *(each.venv for each in normalizers)]
    checks = {each: _EnvironmentCheck(each, model, state, patches) for each in dict.fromkeys(sources)}
    # The first reset comes before any callback.
    source = normalizers[-1].venv if normalizers else model.env
    first = normalizers[-1].get_original_obs() if normalizers else _internals.latest_observation(model)
    if faults := checks[outermost].faults_in(first):
        is_lost = not all([_restart(each) for each in normalizers])  # noqa: C419
        stop = "It reached VecNormalize's statistics before the guard was called. Load them again"
        checks[outermost].report(faults, "the environments were reset again", stop if is_lost else None)
        _internals.reset_environments(model)
    elif source in checks:
        checks[source].replace(first)  # so that there are previous values


def _restart(normalizer: VecNormalize) -> bool:
    """Start a normaliser's statistics anew. Return false if more than one reset is lost by that."""
    statistics = vars(normalizer).get("obs_rms", {})
    for each in statistics.values() if isinstance(statistics, dict) else [statistics]:
        if not np.isfinite(each.var).all():
            if each.count >= normalizer.num_envs + 1:
                return False
            fresh = RunningMeanStd(shape=each.mean.shape)
            each.mean, each.var, each.count = fresh.mean, fresh.var, fresh.count
    return True


class _EnvironmentCheck:
    """Checks what one ``VecEnv`` returns, and replaces the non-finite values."""

    def __init__(self, env: VecEnv, model: Any, state: GuardState, patches: Patches) -> None:
        self._env, self._model, self._state = env, model, state
        self._options = state.options
        self._held: dict[str, np.ndarray] = {}  # the latest observations that were passed on
        self._in_a_row: dict[int, int] = {}  # bad steps, by environment
        self._was_bad: set[int] = set()  # the environments whose latest observation was bad
        self._worst = _worst_rewards.setdefault(env, WorstRewards(env.num_envs))
        patches.wrap(env, "step_wait", self._step_wait)
        patches.wrap(env, "reset", self._reset)

    def _bad_parts(self, observation: Any) -> Iterator[tuple[str, np.ndarray]]:
        for name, part in _arrays(observation).items():
            if not _is_finite(part) and not self._options.exempts(name):
                yield name, part

    def faults_in(self, observations: Any) -> list[_Fault]:
        return [
            _Fault.of(index, name, row)
            for name, part in self._bad_parts(observations)
            for index, row in enumerate(part)
            if not np.isfinite(row).all()
        ]

    def _filled(self, name: str, part: np.ndarray, rows: int | slice) -> np.ndarray:
        held = self._held[name][rows] if name in self._held else 0
        return np.where(np.isfinite(part), part, held).astype(part.dtype)

    def replace(self, observations: Any, is_bad: bool = False) -> Any:
        """Give bad elements their previous values, and remember the observations for the next time."""
        for name, part in list(self._bad_parts(observations)) if is_bad else ():
            observations = _with(observations, name, self._filled(name, part, slice(None)))
        self._held = {name: part.copy() for name, part in _arrays(observations).items()}
        return observations

    def _reset(self, original: Callable[[], Any]) -> Any:
        observations = original()
        if faults := self.faults_in(observations):
            self.report(faults)
        return self.replace(observations, bool(faults))

    def _step_wait(self, original: Callable[[], Any]) -> Any:
        """Return what the environments have returned, made finite. Restart any that is bad twice in a row."""
        observations, rewards, dones, infos = original()
        values, ended, parts = rewards.tolist(), dones.tolist(), _arrays(observations)
        self._worst.note(values, ended, self._model)
        if not any(ended) and math.isfinite(sum(values)) and all(map(_is_finite, parts.values())):  # as usual
            self._was_bad, self._in_a_row = set(), {}
            self._held = {name: part.copy() for name, part in parts.items()}
            return observations, rewards, dones, infos
        faults = self.faults_in(observations)
        is_bad_now = {fault.environment for fault in faults}
        stuck, self._was_bad = [index for index in is_bad_now & self._was_bad if not dones[index]], is_bad_now
        for index in np.flatnonzero(dones).tolist():
            faults += self._replace_in_ending(index, infos[index])
        if not np.isfinite(rewards).all() and not self._options.exempts("reward"):
            bad = np.flatnonzero(~np.isfinite(rewards)).tolist()
            faults += [_Fault.of(index, "reward", np.asarray(rewards[index])) for index in bad]
            rewards = rewards.copy()
            for index in bad:
                is_terminal = dones[index] and not infos[index].get("TimeLimit.truncated")
                rewards[index] = self._worst.stand_in(index, is_terminal, self._model)
        self._in_a_row = {each.environment: self._in_a_row.get(each.environment, 0) + 1 for each in faults}
        stuck = stuck if isinstance(self._env, DummyVecEnv | SubprocVecEnv) else []
        if faults:
            self.report(faults, restarted=stuck, ahead=self._env.num_envs)
        for index in stuck:
            observations = self._start_again(
                index, self.replace(observations, is_bad=True), dones, infos[index]
            )
        return self.replace(observations, bool(is_bad_now)), rewards, dones, infos

    def _replace_in_ending(self, index: int, info: dict[str, Any]) -> list[_Fault]:
        """Clean ``info``, which carries an episode's last observation and the return that Monitor summed."""
        if not math.isfinite(np.sum(info.get("episode", {}).get("r", 0))):
            del info["episode"]
        parts = list(self._bad_parts(info.get("terminal_observation")))
        for name, part in parts:
            info["terminal_observation"] = _with(
                info["terminal_observation"], name, self._filled(name, part, index)
            )
        return [_Fault.of(index, name, part, ", the last of an episode") for name, part in parts]

    def _start_again(self, index: int, observations: Any, dones: np.ndarray, info: dict[str, Any]) -> Any:
        """End an episode as a time limit would, because a simulation that has blown up stays so."""
        ((first, _),) = self._env.env_method("reset", indices=index)
        is_dict = isinstance(observations, dict)
        last = (
            {key: part[index].copy() for key, part in observations.items()}
            if is_dict
            else observations[index].copy()
        )
        for key in observations if is_dict else [...]:
            observations[key][index] = first[key] if is_dict else first
        dones[index] = True
        info.update({"terminal_observation": last, "TimeLimit.truncated": True})
        return observations

    def report(
        self,
        faults: list[_Fault],
        remedy: str | None = None,
        stop: str | None = None,
        restarted: list[int] | None = None,
        ahead: int = 0,
    ) -> None:
        """Report one incident for each environment. The algorithm has yet to count ``ahead`` timesteps."""
        timestep, options = self._model.num_timesteps + ahead, self._options
        for index in sorted({fault.environment for fault in faults}):
            own = [fault for fault in faults if fault.environment == index]
            reasons = tuple(dict.fromkeys(fault.name.partition(".")[0] for fault in own))
            if options.patience and self._in_a_row.get(index, 0) >= options.patience:
                stop = f"That is {self._in_a_row[index]} of its steps in a row (patience={options.patience})"
            stops = bool(stop) or options.policy == "raise"
            when = f"environment {index}'s step {timestep // self._env.num_envs} (timestep {timestep})"
            headline = f"{'stopped at' if stops else 'fixed'} {when}: non-finite {' and '.join(reasons)}"
            if stops:
                headline += f". {stop}" if stop else ""
            else:
                headline += f"; {remedy or _remedies(reasons, index in (restarted or ()))}"
            cause = Cause(
                phase="input",
                input=f"environment[{index}].{own[0].name}",
                hint=_HINT.format(own[0].name),
                _what="; ".join(map(str, own)),
            )
            incident = Incident(
                step=timestep,
                action="raised" if stops else "replaced",
                reasons=reasons,
                cause=cause,
                _headline=headline,
            )
            self._state.counters.bad_transitions += 1
            self._state.log.report(incident)
            if stops:
                raise NonFiniteError(incident)


def _remedies(reasons: tuple[str, ...], was_restarted: bool) -> str:
    held = "the episode was cut short" if was_restarted else "the bad elements keep their previous values"
    return ", and ".join(
        "it counts as the worst so far" if reason == "reward" else held for reason in reasons
    )
