"""Computes, pools and checks dataset statistics, so that one bad dataset cannot make them all NaN."""

import typing as _typing

from nanguard.stats._aggregate import aggregate_feature_stats, aggregate_stats, check_stats
from nanguard.stats._findings import Finding

__all__ = ["Finding", "FiniteStats", "aggregate_feature_stats", "aggregate_stats", "check_stats"]

if _typing.TYPE_CHECKING:
    from nanguard.stats._metric import FiniteStats
else:

    def __getattr__(name: str) -> object:
        if name != "FiniteStats":
            raise AttributeError(f"module 'nanguard.stats' has no attribute {name!r}")
        from nanguard.stats._metric import FiniteStats  # On first use: only this name needs torch.

        return FiniteStats


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
