"""nanguard for Accelerate and the transformers Trainer."""

try:
    import accelerate  # noqa: F401
except ImportError as error:
    raise ImportError('accelerate_nanguard needs Accelerate: pip install "nanguard[accelerate]"') from error

from accelerate_nanguard._plugin import NanGuardPlugin

__all__ = ["NanGuardPlugin"]
