"""Dataset statistics that one bad dataset cannot poison."""

from nanguard.stats._aggregate import aggregate_feature_stats, aggregate_stats, check_stats
from nanguard.stats._findings import Finding
from nanguard.stats._metric import FiniteStats

__all__ = ["Finding", "FiniteStats", "aggregate_feature_stats", "aggregate_stats", "check_stats"]
