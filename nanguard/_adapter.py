"""All that a way in may use. It says what is being trained and where logs go, and decides nothing."""

from nanguard._attachment import Attachment
from nanguard._base_guard import BaseGuard, Function
from nanguard._hooks.gate import is_guarded
from nanguard._incident import refusal
from nanguard._logbook import Logbook
from nanguard._names import is_a
from nanguard._options import POLICIES, Options, takes_options
from nanguard._patches import Patches, WeakHook, replaced
from nanguard._record.counters import COUNTERS
from nanguard._record.destination import Destination
from nanguard._record.recorder import finish_all
from nanguard._tree import leaves, tensors_in

__all__ = [
    "COUNTERS",
    "POLICIES",
    "Attachment",
    "BaseGuard",
    "Destination",
    "Function",
    "Logbook",
    "Options",
    "Patches",
    "WeakHook",
    "finish_all",
    "is_a",
    "is_guarded",
    "leaves",
    "refusal",
    "replaced",
    "takes_options",
    "tensors_in",
]
