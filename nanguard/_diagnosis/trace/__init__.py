"""Follows non-finite values from op to op, back to where they first appeared.

There are two tracers, and both are needed. ``dispatch`` sees every op of forward and backward, but under a
dispatch mode torch takes other formulas for some gradients, so it serves only replays. ``live`` sees less,
from a function mode, and leaves a real step bitwise the same. Both feed the ``NanTracker`` of ``provenance``.
"""
