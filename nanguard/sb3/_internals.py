"""Holds every use of stable-baselines3's private parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard._api import Patches


def before_saving(model: Any, patches: Patches, action: Callable[[], None]) -> None:
    """Call ``action`` before each ``save``. That pickles every attribute, so the patch leaves itself out."""
    own = set(vars(model))

    def excluded(original: Callable[[], list[str]]) -> list[str]:
        action()
        return [*original(), *added]

    patches.wrap(model, "_excluded_save_params", excluded)
    added = set(vars(model)) - own


def latest_observation(model: Any) -> Any:
    """Return the observation that the policy is about to see."""
    return model._last_obs


def reset_environments(model: Any) -> None:
    """Reset the environments, as ``learn`` does before it calls any callback."""
    model._last_obs = model.env.reset()
    model._last_episode_starts[:] = True
    if normalizer := model.get_vec_normalize_env():
        model._last_original_obs = normalizer.get_original_obs()
