"""Holds all that an integration may import from the core.

An integration says what is trained and where logs go, and decides nothing.
"""

from nanguard._api.extensions import new_state
from nanguard._api.guard import Guard
from nanguard._core.attachment import Attachment
from nanguard._core.copies import kinds_in as non_finite_kinds
from nanguard._core.extension import ValidationStep
from nanguard._core.guard import GuardState, Origin, is_guarded, open_attachments
from nanguard._core.guarded_optimizer import parameters_of, unwrap_optimizer
from nanguard._core.kernels import read_norms
from nanguard._core.training import alive
from nanguard._extensions.validation import Screen
from nanguard._incident import Refusal, warn
from nanguard._log.backends import LogBackend
from nanguard._log.counters import COUNTERS
from nanguard._options import Options, takes_options
from nanguard._patches import Patches, WeakHook, before_any_step, replaced
from nanguard._torch.autograd import before_compiling, is_in_backward, is_staging, leaves_behind
from nanguard._torch.distributed import collectives_so_far
from nanguard._torch.modules import is_a, is_scripted, unwrapped
from nanguard._tree import SCALARS, are_same, leaves, parts_of, per_type, rebuild, tensors_in

__all__ = [
    "COUNTERS",
    "SCALARS",
    "Attachment",
    "Guard",
    "GuardState",
    "LogBackend",
    "Options",
    "Origin",
    "Patches",
    "Refusal",
    "Screen",
    "ValidationStep",
    "WeakHook",
    "alive",
    "are_same",
    "before_any_step",
    "before_compiling",
    "collectives_so_far",
    "is_a",
    "is_guarded",
    "is_in_backward",
    "is_scripted",
    "is_staging",
    "leaves",
    "leaves_behind",
    "new_state",
    "non_finite_kinds",
    "open_attachments",
    "parameters_of",
    "parts_of",
    "per_type",
    "read_norms",
    "rebuild",
    "replaced",
    "takes_options",
    "tensors_in",
    "unwrap_optimizer",
    "unwrapped",
    "warn",
]
