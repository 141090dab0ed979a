"""Skip the NaN step before it kills a PyTorch run, and learn what caused it."""

import typing as _typing
from importlib import import_module as _import_module

from nanguard._incident import Cause, Counts, Incident, NonFiniteError

__version__ = "0.3.0"

__all__ = [
    "Cause",
    "Counts",
    "Guard",
    "Incident",
    "NonFiniteError",
    "ScanReport",
    "check_data",
    "explain",
    "keep_in_float32",
    "load_capture",
    "protect",
    "scan",
    "zero_nonfinite_",
]

# Imported on first use: torch takes seconds to import, and the command line has no need of it.
_HOMES = {
    "check_data": "nanguard._diagnosis.check_data",
    "explain": "nanguard._diagnosis.explain",
    "Guard": "nanguard._api.guard",
    "keep_in_float32": "nanguard._float32",
    "load_capture": "nanguard._diagnosis.capture",
    "protect": "nanguard._api.protect",
    "ScanReport": "nanguard._api.scan",
    "scan": "nanguard._api.scan",
    "zero_nonfinite_": "nanguard._api.scan",
}
_SUBMODULES = ("stats",)

if _typing.TYPE_CHECKING:
    from nanguard import stats as stats
    from nanguard._api.guard import Guard
    from nanguard._api.protect import protect
    from nanguard._api.scan import ScanReport, scan, zero_nonfinite_
    from nanguard._diagnosis.capture import load_capture
    from nanguard._diagnosis.check_data import check_data
    from nanguard._diagnosis.explain import explain
    from nanguard._float32 import keep_in_float32
else:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f"nanguard.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'nanguard' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


def load_ipython_extension(shell: _typing.Any) -> None:
    """Guard the training in a notebook, as ``nanguard run`` does. ``%load_ext nanguard`` calls this."""
    _import_module("nanguard._launch.notebook").load(shell)


def unload_ipython_extension(shell: _typing.Any) -> None:
    """Take those guards off again. ``%unload_ext nanguard`` calls this."""
    _import_module("nanguard._launch.notebook").unload(shell)
