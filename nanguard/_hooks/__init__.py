"""Hooks into forward, backward, clipping and the optimizer's step, and tells the supervisor of each."""
