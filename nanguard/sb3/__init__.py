"""nanguard as a stable-baselines3 callback."""

try:
    import stable_baselines3  # noqa: F401
except ImportError as error:
    raise ImportError('nanguard.sb3 needs stable-baselines3: pip install "nanguard[sb3]"') from error

from nanguard.sb3._callback import NanGuardCallback

__all__ = ["NanGuardCallback"]
