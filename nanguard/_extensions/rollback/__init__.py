"""Returns a run to an earlier state, for ``rollback_every`` and ``rewind``."""
