"""Finds non-finite values in gradients and in the training state, and merges the ranks' reports."""
