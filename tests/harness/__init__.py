"""One small training job that can be run through every framework, for bitwise comparison."""

from harness.job import Job, Net, Poisonable, Result, assert_same, batch_for
from harness.ways import assert_skips_exactly, run

__all__ = ["Job", "Net", "Poisonable", "Result", "assert_same", "assert_skips_exactly", "batch_for", "run"]
