"""Skip the NaN step before it kills a PyTorch run, and learn what caused it."""

from importlib import import_module as _import_module

from nanguard._incident import Cause, Counts, Incident, NonFiniteError
from nanguard._loop import Guard, protect
from nanguard._scan import ScanReport, scan, zero_nonfinite_

__all__ = [
    "Cause",
    "Counts",
    "Guard",
    "Incident",
    "NonFiniteError",
    "ScanReport",
    "protect",
    "scan",
    "zero_nonfinite_",
]


def __getattr__(name: str) -> object:
    if name == "stats":  # on first use, as it imports torchmetrics, which takes seconds
        return _import_module("nanguard.stats")
    raise AttributeError(f"module 'nanguard' has no attribute {name!r}")
