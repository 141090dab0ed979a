"""Puts back what a bad step has changed, and returns a run to an earlier state."""
