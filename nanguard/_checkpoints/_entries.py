"""What the readers hand to the rules."""

from __future__ import annotations

from dataclasses import dataclass

from nanguard._checkpoints._tensors import PlainFloats, Stored

# Where trainers keep the step, most trusted first.
STEP_KEYS = (
    "global_step",
    "global_steps",
    "step",
    "steps",
    "iteration",
    "iter_num",
    "iter",
    "num_updates",
    "num_timesteps",
)
# Where trainers keep their counters, if not at the top.
COUNTER_HOMES = (
    "train_state",
    "trainer_state",
    "training_state",
    "trainer",
    "extra_state",
    "state",
    "meta",
    "app",
)


@dataclass(frozen=True)
class Place:
    """Where a value sits in a checkpoint."""

    keys: tuple[str, ...] = ()
    in_state_dict: bool = False
    in_optimizer: bool = False
    in_tensor: bool = False  # A part of a tensor, such as a quantised one's scale.
    plain: bool = False  # Python's numbers or a numpy scalar, outside an optimizer.
    trainable: bool = False  # Known only for pickled Parameters; a state dict does not say.

    @property
    def name(self) -> str:
        return "/".join(self.keys) or "(top level)"


@dataclass(frozen=True)
class Counters:
    """How far training had got, by the file's own account."""

    step: int | None = None
    optimizer_step: int | None = None
    epoch: int | None = None


@dataclass(frozen=True)
class Contents:
    tensors: list[tuple[Place, Stored | PlainFloats]]
    counters: Counters
    is_capture: bool = False  # Whether it is nanguard's own record of a bad step.
