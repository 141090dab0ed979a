"""nanguard as a Lightning callback."""

from lightning_nanguard._callback import NanGuard

__all__ = ["NanGuard"]
