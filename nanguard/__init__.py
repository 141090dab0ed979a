"""Skip the NaN step before it kills a PyTorch run, and learn what caused it."""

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
